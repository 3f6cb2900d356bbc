"""GRPO and distillation as whole runs: learning, resuming, groups, the reference, warnings and refusals."""

import os
import re
import runpy
import shutil
import signal
import statistics
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel

import online_runs
import preference_runs
import runs
import tiny
import tiny_vlm
from engine_runs import assert_same_weights
from ftswift import InputError, RlhfArguments, rlhf_main
from ftswift.arguments.online import GrpoOptions
from ftswift.objectives.batch import StepBatch
from ftswift.objectives.grpo import GrpoObjective
from online_runs import GENERATIONS, completions, flags, override, prompt_rows
from preference_runs import logged, train, write

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return online_runs.write_inputs(tmp_path_factory.mktemp("online"))


def groups(run):
    rows = completions(run)
    return [rows[start : start + GENERATIONS] for start in range(0, len(rows), GENERATIONS)]


def mostly_flat(completions, solution, **_):
    """Only a prompt whose solution has an even number of words can teach anything."""
    pairs = zip(online_runs.colourful(completions), solution, strict=True)
    return [0.0 if len(text.split()) % 2 else reward for reward, text in pairs]


def sometimes_passing(completions, completion_ids, **_):
    pairs = zip(online_runs.colourful(completions), completion_ids, strict=True)
    return [None if sum(ids) % 3 == 0 else reward - 5 for reward, ids in pairs]


def constant(completions, completion_ids, **_):
    return [1.0 if ids[0] % 2 else None for ids in completion_ids]


@slow
def test_a_short_form_plans_learns_pushes_reports_and_exports(inputs, cli, hubs, tmp_path):
    more = [
        "--val_dataset",
        inputs / "prompts_test.jsonl",
        "--max_steps",
        20,
        "--save_steps",
        10,
        "--learning_rate",
        0.003,
    ]
    words = [*flags(inputs, "grpo", *more)[2:], "--output_dir", "out"]

    plan = cli("grpo", *words, "--dry_run").out
    assert "20 of 12 rows" in plan and "other models" not in plan
    trained = cli("grpo", *words, "--push_to_hub", "--hub_model_id", "hf:me/rewarded", "--use_vllm", "true")
    cli("export", "--ckpt_dir", "out", "--merge_lora", "true", "--output_dir", "merged")
    cli("report", "out", "--output", "report.html")
    cli("eval", "--ckpt_dir", "out", "--max_new_tokens", 4)

    rewards = [entry["reward"] for entry in logged("out") if "reward" in entry]
    assert statistics.fmean(rewards[-5:]) > statistics.fmean(rewards[:5]) + 0.1
    assert "A loss near 0 is normal" in trained.err and "built-in sampler" in trained.err
    validations = [entry for entry in logged("out") if "eval_reward" in entry]
    assert len(validations) == 2 and "eval_loss" not in validations[0]
    pushed = hubs.hf.repo("me/rewarded").files()
    assert "grpo" in pushed["README.md"].decode() and not any("completions" in name for name in pushed)
    page = (tmp_path / "report.html").read_text()
    assert "eval_reward" in page and completions("out")[-1]["prompt"] in page
    assert transformers.AutoModelForCausalLM.from_pretrained("merged").config.model_type == "llama"


def _train_until_killed(words, output):
    train(words, output, callbacks=[runs.At({4: lambda: os.kill(os.getpid(), signal.SIGKILL)})])


@slow
@pytest.mark.parametrize(
    "more",
    [
        "grpo --adapters SFT --num_iterations 2",  # killed between two steps on the same completions
        "grpo --sft_type full --num_iterations 2 --dynamic_sample true --reward_funcs test_grpo:mostly_flat",
        "gkd --top_p 0.9",
    ],
)
def test_a_killed_run_resumes_bit_for_bit_with_the_same_samples(inputs, more, tmp_path):
    parent = shutil.copytree(inputs / "sft", tmp_path / "sft")
    words = flags(inputs, *more.replace("SFT", str(parent)).split(), "--max_steps", 8, "--save_steps", 3)
    train(words, tmp_path / "whole")

    assert runs.finish(runs.start(_train_until_killed, words, tmp_path / "killed")) == -signal.SIGKILL
    shutil.rmtree(parent)  # the run keeps its reference
    rlhf_main(["--output_dir", str(tmp_path / "killed"), "--resume_from_checkpoint", "auto"])

    assert_same_weights(tmp_path / "killed/checkpoint-8", tmp_path / "whole/checkpoint-8")
    assert tiny.SYSTEM not in (tmp_path / "whole/checkpoint-3/ftswift_state.json").read_text()  # it may be pushed
    assert logged(tmp_path / "killed") == logged(tmp_path / "whole")
    assert completions(tmp_path / "killed") == completions(tmp_path / "whole") != []


@slow
@pytest.mark.parametrize(
    "start", ["--adapters SFT", "--quantization_bit 4", "--dtype bf16", "--init_lora_weights pissa"]
)
def test_the_sampler_follows_the_policy_and_never_writes_to_the_base(inputs, start, tmp_path):
    class FrozenWeights(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            seen.append({name: it.data.clone() for name, it in model.named_parameters() if not it.requires_grad})

    seen, more = [], [*start.replace("SFT", str(inputs / "sft")).split(), "--top_k", 20, "--temperature", 1.3]
    result = train(flags(inputs, "grpo", *more), tmp_path, callbacks=[FrozenWeights()])

    logs = [entry for entry in result["log_history"] if "kl" in entry]
    torch.testing.assert_close(seen[-1], seen[0], rtol=0, atol=0)
    assert logs[0]["kl"] < 1e-3 < logs[-1]["kl"]  # the reference is the start
    assert max(entry["sampling/logp_difference"] for entry in logs) < (1e-4 if "SFT" in start else 0.03)


@slow
def test_a_step_holds_whole_groups_whatever_the_batch_size(inputs, cli):
    more = ["--batch_size", 3, "--gradient_accumulation_steps", 3, "--reward_funcs", "test_grpo:sometimes_passing"]
    said = cli("rlhf", *flags(inputs, "grpo", *more), "--output_dir", "out").err

    assert "so it has 12, and not 9" in said
    assert len(groups("out")) == 7 + 3 and len({group[0]["prompt"] for group in groups("out")[:7]}) == 7
    assert any(row["rewards"]["sometimes_passing"] is None for row in completions("out"))
    for group in groups("out"):
        rewards = torch.tensor([row["reward"] or torch.nan for row in group], dtype=torch.float64)
        scored = rewards[~rewards.isnan()].tolist()
        deviation = statistics.stdev(scored) if len(scored) > 1 else 0
        expected = ((rewards - rewards.nanmean()) / (deviation + 1e-4)).nan_to_num()
        assert len({row["prompt"] for row in group}) == 1
        assert [row["advantage"] for row in group] == pytest.approx(expected.tolist())


@slow
def test_dynamic_sampling_replaces_flat_groups(inputs, tmp_path):
    words = flags(inputs, "grpo", "--reward_funcs", "test_grpo:mostly_flat")
    train(words, tmp_path / "plain")
    train(words, tmp_path / "dynamic", "--dynamic_sample", "true", "--max_resample_times", 12)

    plain, dynamic = ([entry["frac_reward_zero_std"] for entry in logged(tmp_path / it)] for it in ("plain", "dynamic"))
    assert max(plain) > 0 and max(dynamic) == 0


@slow
def test_flat_groups_and_cut_off_samples_are_warned_of_and_change_nothing(inputs, cli):
    more = ["--reward_funcs", "test_grpo:constant", "--max_completion_length", 1, "--overlong_filter", "true"]

    said = cli("rlhf", *flags(inputs, "grpo", *more, "--top_k", 2), "--output_dir", "out").err

    assert said.count("cut off at --max_completion_length") == said.count("got the same reward") == 1
    assert [(entry["loss"], entry["grad_norm"]) for entry in logged("out")] == [(0, 0)] * 4


def test_a_token_far_from_the_reference_has_a_finite_loss_and_gradient():
    objective = GrpoObjective(GrpoOptions(), None, loss_type="dapo", beta=0.5, temperature=1, max_length=8)
    zeros, rows = torch.zeros(1, 2), {"input_ids": torch.tensor([[5, 6]]), "labels": torch.tensor([[-100, 6]])}
    batch = StepBatch.from_collated(rows, causal=True)
    batch = batch.with_extras(advantages=torch.zeros(1), sampler_logps=zeros, reference_logps=zeros)
    outputs = torch.tensor([[0.0, -500.0]], requires_grad=True)

    loss, _ = objective.loss(outputs, batch)

    assert loss == 0.5 * 10 and torch.autograd.grad(loss, outputs)[0].isfinite().all()


@slow
def test_a_reward_model_scores_as_the_stock_classifier_does(inputs, tmp_path):
    pairs = ["--dataset", str(write(tmp_path / "pairs.jsonl", preference_runs.pair_rows(4))), "--max_steps", "2"]
    train(["--rlhf_type", "rm", "--model", str(inputs / "model"), "--report_to", "none", *pairs], tmp_path / "judge")
    more = ["--reward_funcs", "online_runs:colourful", "--reward_model", tmp_path / "judge", "--reward_weights", 2, -1]

    train(flags(inputs, "grpo", *more, "--max_steps", 1, "--top_k", 5), tmp_path / "out")

    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(inputs / "model", num_labels=1)
    judge, tokenizer = (
        PeftModel.from_pretrained(classifier, tmp_path / "judge/checkpoint-2"),
        tiny.tokenizer(preference_runs.TEMPLATE),
    )
    for row in completions(tmp_path / "out"):
        chat = tiny.chat(row["prompt"], row["completion"], system=tiny.SYSTEM)
        ids = tokenizer.apply_chat_template(chat, return_tensors="pt", return_dict=False)
        assert row["rewards"]["judge"] == pytest.approx(judge(input_ids=ids).logits.item(), abs=1e-4)
        assert row["reward"] == pytest.approx(2 * row["rewards"]["colourful"] - row["rewards"]["judge"])
    resume = ["--output_dir", str(tmp_path / "out"), "--resume_from_checkpoint", "auto", "--max_steps", "2"]
    train(["--rlhf_type", "rm", "--model", str(inputs / "model"), "--seed", "1", *pairs], tmp_path / "other")
    with pytest.raises(InputError, match="had its reward models with other weights"):
        rlhf_main([*resume, "--reward_model", str(tmp_path / "other")])
    assert rlhf_main(resume)["global_step"] == 2


@slow
def test_prompts_with_images_give_the_plain_paths_steps(inputs, tmp_path):
    for seed in range(3):
        tiny_vlm.noise(seed).save(tmp_path / f"{seed}.png")
    rows = [{"messages": tiny.chat("Colour?"), "images": [f"{seed}.png"]} for seed in range(3)]
    more = ["--model", tiny_vlm.save(tmp_path / "model", "llava"), "--dataset", write(tmp_path / "rows.jsonl", rows)]
    words = flags(
        inputs, "grpo", *more, "--reward_funcs", "online_runs:first_token", "--max_steps", 2, "--adam_epsilon", 0.01
    )

    result = train(words, tmp_path / "tuned")
    train(words, tmp_path / "plain", "--fast_path", "false")

    assert result["log_history"][1]["sampling/logp_difference"] < 0.01  # the sampler leaves the image token out
    assert logged(tmp_path / "tuned") == [
        pytest.approx(entry, rel=1e-3, abs=1e-5) for entry in logged(tmp_path / "plain")
    ]
    with pytest.raises(InputError, match="--reward_model takes only text"):
        train(words, tmp_path / "judged", "--reward_model", inputs / "model")


def test_a_plan_counts_the_samplers_cache_where_it_outweighs_a_pass(inputs, cli):
    more = ["--reward_funcs", "format", "--batch_size", 256, "--sampling_batch_size", 256, "--token_budget", 64]

    def memory(completion_length):
        plan = cli("rlhf", *flags(inputs, "grpo", *more, "--max_completion_length", completion_length), "--dry_run")
        number, unit = re.search(r"sampler's cache ([\d.]+) (\w+)", plan.out).groups()
        return float(number) * {"KiB": 2**10, "MiB": 2**20}[unit]

    config = transformers.AutoConfig.from_pretrained(inputs / "model")
    keys_and_values = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 4
    assert memory(108) - memory(8) == pytest.approx(256 * 100 * keys_and_values, rel=0.1)


@slow
def test_distillation_on_the_datas_answers_equals_the_formula_on_stock_models(inputs, tmp_path):
    """The teacher has padding rows, past the student's vocabulary."""
    more = [
        "--teacher_model",
        inputs / "padded_teacher",
        "--lmbda",
        0,
        "--beta",
        0,
        "--sft_alpha",
        0.5,
        "--batch_size",
        16,
    ]

    result = train(flags(inputs, "gkd", *more, "--temperature", 2, "--max_steps", 1), tmp_path)

    student, teacher = (
        transformers.AutoModelForCausalLM.from_pretrained(inputs / it) for it in ("model", "padded_teacher")
    )
    tokenizer, losses = tiny.tokenizer(preference_runs.TEMPLATE), []
    for row in tiny.read_lines((inputs / "chats.jsonl").read_text()):
        start = len(tokenizer.apply_chat_template(row["messages"][:-1], add_generation_prompt=True, return_dict=False))
        ids = tokenizer.apply_chat_template(row["messages"], return_tensors="pt", return_dict=False)
        own, taught = (model(ids).logits[0, start - 1 : -1, : tiny.VOCABULARY] for model in (student, teacher))
        kl = torch.distributions.kl_divergence(
            *(torch.distributions.Categorical(logits=it / 2) for it in (taught, own))
        )
        losses += (kl + 0.5 * torch.nn.functional.cross_entropy(own, ids[0, start:], reduction="none")).tolist()
    assert result["log_history"][0]["loss"] == pytest.approx(statistics.fmean(losses), rel=1e-4)
    assert completions(tmp_path) == []


@slow
def test_a_run_teaches_from_its_own_base_a_student_with_padding_rows(inputs, cli, tmp_path):
    student = tiny.save(tmp_path / "student", "llama", preference_runs.TEMPLATE, vocab_size=tiny.VOCABULARY + 64)
    more = ["--model", student, "--teacher_model", inputs / "sft", "--lmbda", 1, "--max_steps", 1]
    words = [*flags(inputs, "gkd", *more, "--max_completion_length", 32), "--output_dir", "out"]

    assert "other models" in cli("rlhf", *words, "--dry_run").out
    cli("rlhf", *words)

    assert logged("out")[0]["loss"] > 0


@slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("gkd --new_special_tokens <new>", "another vocabulary"),
        ("gkd --dataset PROMPTS", "--lmbda 1"),
        ("gkd --teacher_adapters MODEL", "is a full model"),
        ("gkd --teacher_model ./nowhere", "The teacher cannot be used"),
        ("grpo --sft_type full --new_special_tokens <new>", "lacks the run's new tokens"),
        ("grpo --fsdp --nproc_per_node 2 --dry_run", "cannot run on FSDP2"),
        ("grpo --deepspeed zero3 --dry_run", "cannot run on ZeRO-3"),
        ("grpo --reward_funcs math:sqrt", "The reward sqrt failed"),
        ("grpo --reward_funcs acuracy --dry_run", "choose from accuracy, format"),
        ("grpo --reward_model MODEL --dry_run", "no classifier with one score"),
    ],
)
def test_what_cannot_work_is_refused_before_training(inputs, cli, words, message):
    questions = write("questions.jsonl", [{"prompt": row["prompt"]} for row in prompt_rows(3)])
    words = words.replace("PROMPTS", questions).replace("MODEL", str(inputs / "model")).split()
    assert message in cli("rlhf", *flags(inputs, *words), "--output_dir", "out", code=2).err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("grpo", "needs a reward"),
        ("grpo --reward_funcs format --reward_weights 1 2", "--reward_weights needs 1 number(s)"),
        ("grpo --reward_funcs format --temperature 0", "learns from samples"),
        ("grpo --reward_funcs format --streaming --max_steps 2", "takes no stream"),
        ("grpo --reward_funcs format --beta 0 --ref_model other", "needs no reference"),
        ("grpo --reward_funcs soft_overlong", "needs --soft_cache_length"),
        ("grpo --reward_funcs format --lmbda 1", "--lmbda has no effect with --rlhf_type grpo"),
        ("grpo --reward_funcs format --sft_type full --vllm_server_base_url http://127.0.0.1:9", "full training"),
        ("grpo --reward_funcs format --vllm_server_base_url http://me:key@127.0.0.1:9", "VLLM_API_KEY"),
        ("grpo --reward_funcs format --neftune_noise_alpha 5", "than the one that samples"),
        ("dpo --num_generations 4", "--num_generations has no effect with --rlhf_type dpo"),
        ("gkd", "needs --teacher_model"),
        ("gkd --teacher_model other --seq_kd true", "ftswift infer"),
    ],
)
def test_flags_that_do_not_fit_are_refused(cli, model_folder, words, message):
    data = write("prompts.jsonl", prompt_rows(2))
    assert message in cli(*words.split(), "--model", model_folder, "--dataset", data, code=2).err


def test_the_defaults_are_ms_swifts():
    given = {"model": "m", "dataset": ["d"]}
    grpo = RlhfArguments(rlhf_type="grpo", reward_funcs=["format"], top_p=0.9, **given).with_method_defaults()
    gkd = RlhfArguments(rlhf_type="gkd", teacher_model="t", **given).with_method_defaults()

    assert (grpo.beta, grpo.loss_type, grpo.temperature, grpo.top_k) == (0.04, ("grpo",), 0.9, -1)
    assert (grpo.num_generations, grpo.max_completion_length, grpo.epsilon) == (8, 512, 0.2)
    assert (gkd.beta, gkd.lmbda, gkd.temperature) == (0.5, 0.5, 0.9)


@slow
def test_the_example_runs(model_folder, tmp_path):
    main = runpy.run_path(str(Path(__file__).parents[1] / "examples/grpo.py"))["main"]

    main(["--model", str(model_folder), "--output_dir", str(tmp_path), "--max_steps", "1"])

    assert len(completions(tmp_path)) == 32 and "eval_reward" in logged(tmp_path)[0]


@slow
def test_a_resume_refuses_rewards_in_another_order(inputs, cli):
    words = [
        *flags(inputs, "grpo", "--reward_funcs", "format", "repetition", "--reward_weights", 1, 2),
        "--output_dir",
        "out",
    ]
    cli("rlhf", *override(words, "--max_steps", 1))

    swapped = override(words, "--reward_funcs", "repetition", "format", "--resume_from_checkpoint", "auto")

    assert "had it format repetition" in cli("rlhf", *swapped, code=2).err


@slow
def test_a_resume_takes_a_teacher_that_has_moved_and_refuses_one_that_has_changed(inputs, cli):
    shutil.copytree(inputs / "teacher", "teacher")
    cli("rlhf", *flags(inputs, "gkd", "--teacher_model", "teacher", "--max_steps", 1, "--output_dir", "out"))
    Path("teacher").rename("moved")
    shutil.copytree(inputs / "padded_teacher", "teacher")
    resume = ["rlhf", "--output_dir", "out", "--resume_from_checkpoint", "auto", "--max_steps", 2]

    assert "had its teacher with other weights" in cli(*resume, code=2).err
    cli(*resume, "--teacher_model", "moved")

    assert Path("out/checkpoint-2").is_dir()
