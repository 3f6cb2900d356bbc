"""`ftswift rlhf` as a whole run: its reference, resuming, streams, images, plans and refusals."""

import json
import logging
import math
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file
from torch.nn.functional import logsigmoid

import preference_runs
import runs
import tiny
import tiny_vlm
from engine_runs import assert_same_weights
from ftswift import RlhfArguments, rlhf_main
from ftswift.data.templates import pair_examples
from ftswift.data.templates.encoder import serialize_for_digest
from ftswift.trainer.callbacks.chosen_likelihood import ChosenLikelihoodWarning
from ftswift.trainer.policy import ModelPolicy
from preference_runs import flags, logged, pair_rows, train

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return preference_runs.write_inputs(tmp_path_factory.mktemp("preferences"))


@pytest.fixture
def reference_rows(monkeypatch):
    """Counts the rows that each pass without gradients computes."""
    counts, compute = [], ModelPolicy.logprobs

    def counting(self, batch, **keywords):
        counts.append(int(batch.label_mask.any(1).sum()))
        return compute(self, batch, **keywords)

    monkeypatch.setattr(ModelPolicy, "logprobs", counting)
    return counts


@torch.no_grad()
def plain_logps(model, rows):
    """(pairs, 2), from stock transformers alone."""
    tokenizer, logps = tiny.tokenizer(preference_runs.TEMPLATE), []
    for row in rows:
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=False)
        for side in ("chosen", "rejected"):
            ids = torch.tensor([tokenizer.apply_chat_template(row["prompt"] + row[side], return_dict=False)])
            labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(prompt), -100)
            logps.append(-model(input_ids=ids, labels=labels).loss * (ids.shape[1] - len(prompt)))
    return torch.stack(logps).view(-1, 2)


def stock_model(inputs, adapter=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(inputs / "model")
    return PeftModel.from_pretrained(model, adapter) if adapter else model


@slow
@pytest.mark.parametrize(
    "start",
    [
        "",
        "--adapters SFT",
        "--sft_type full",
        "--init_lora_weights pissa",
        "--quantization_bit 4",
        "--lora_dropout 0.5",
    ],
)
def test_the_reference_is_the_starting_policy_and_is_computed_once(inputs, start, reference_rows, tmp_path):
    result = train(flags(inputs, "dpo"), tmp_path / "out", *start.replace("SFT", str(inputs / "sft")).split())

    first, *_, last = (entry for entry in result["log_history"] if "loss" in entry)
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert last["rewards/margins"] > 0.01
    assert sum(reference_rows) == 2 * (7 + 5)  # in two epochs and two validations


@slow
@pytest.mark.parametrize(
    ("named", "adapter"),
    [("--adapters SFT", "SFT"), ("--adapters SFT --ref_model BASE", None), ("--ref_adapters SFT", "SFT")],
)
def test_validation_agrees_with_stock_models_of_the_policy_and_reference(inputs, named, adapter, tmp_path):
    sft = str(inputs / "sft/checkpoint-4")
    words = named.replace("SFT", sft).replace("BASE", str(inputs / "model")).split()

    result = train(flags(inputs, "dpo"), tmp_path / "out", *words, "--metric_for_best_model", "rewards/margins")

    policy, reference = (stock_model(inputs, it) for it in (tmp_path / "out/checkpoint-4", adapter and sft))
    chosen, rejected = 0.1 * (plain_logps(policy, pair_rows(5, 1)) - plain_logps(reference, pair_rows(5, 1))).T
    *_, scores = (entry for entry in result["log_history"] if "eval_loss" in entry)
    assert scores["eval_loss"] == pytest.approx(-logsigmoid(chosen - rejected).mean().item(), rel=1e-4)
    assert scores["eval_rewards/chosen"] == pytest.approx(chosen.mean().item(), abs=1e-4)
    assert scores["eval_rewards/accuracies"] == pytest.approx((chosen > rejected).float().mean().item())
    assert result["best_metric"] == max(entry.get("eval_rewards/margins", -math.inf) for entry in result["log_history"])


def _train_until_killed(words, output):
    train(words, output, callbacks=[runs.At({3: lambda: os.kill(os.getpid(), signal.SIGKILL)})])


@slow
@pytest.mark.parametrize(
    ("method", "more"),
    [
        ("dpo", "--adapters SFT"),
        ("dpo", "--batch_size 2"),
        ("dpo", "--sft_type full"),
        ("dpo", "--adapters SFT --streaming"),
        ("kto", "--adapters SFT"),
        ("kto", "--streaming"),
        ("rm", "--adapters SFT"),
    ],
)
def test_a_killed_run_resumes_bit_for_bit(inputs, method, more, tmp_path):
    parent = shutil.copytree(inputs / "sft", tmp_path / "sft")
    words = flags(inputs, method, *more.replace("SFT", str(parent)).split(), "--max_steps", 5)
    train(words, tmp_path / "whole")

    assert runs.finish(runs.start(_train_until_killed, words, tmp_path / "killed")) == -signal.SIGKILL
    shutil.rmtree(parent)  # the run has all that it needs of the reference
    rlhf_main(["--output_dir", str(tmp_path / "killed"), "--resume_from_checkpoint", "auto"])

    assert_same_weights(tmp_path / "killed/checkpoint-5", tmp_path / "whole/checkpoint-5")
    assert logged(tmp_path / "killed") == logged(tmp_path / "whole")


@slow
def test_rows_that_a_newer_release_reads_anew_are_measured_against_the_same_reference(inputs, tmp_path, monkeypatch):
    train(flags(inputs, "dpo", "--adapters", inputs / "sft"), tmp_path / "whole")

    monkeypatch.setenv("FTSWIFT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(pair_examples, "serialize_for_digest", lambda example: serialize_for_digest(example) + b"new")
    train([], tmp_path / "resumed", "--resume_from_checkpoint", tmp_path / "whole/checkpoint-2")

    assert_same_weights(tmp_path / "resumed/checkpoint-4", tmp_path / "whole/checkpoint-4", 1e-4)


@slow
def test_a_stream_keeps_a_frozen_reference(inputs, tmp_path):
    words = flags(inputs, "dpo", "--adapters", inputs / "sft", "--batch_size", 7, "--train_sampler_random", "false")
    for name, more in {"cached": [], "streamed": ["--streaming"]}.items():
        train(words, tmp_path / name, *more)

    assert_same_weights(tmp_path / "streamed/checkpoint-4", tmp_path / "cached/checkpoint-4", 1e-4)


@slow
@pytest.mark.parametrize("method", ["dpo", "kto"])
def test_images_give_the_plain_paths_steps(method, tmp_path):
    model = tiny_vlm.save(tmp_path / "model", "llava")
    for seed in range(4):
        tiny_vlm.noise(seed).save(tmp_path / f"{seed}.png")
    rows = [
        {"messages": tiny.chat("Colour?", "blue"), "images": ["0.png"], "rejected_response": "red and green"},
        {"messages": tiny.chat("Colour?", "blue"), "images": ["1.png"], "rejected_images": ["2.png"]},
        {"messages": tiny.chat("Colour?", "blue"), "images": ["3.png"], "rejected_response": "red and green"},
        {"messages": tiny.chat("Colour of grass", "green"), "rejected_response": "red"},
    ]
    words = [
        "--rlhf_type",
        method,
        "--model",
        str(model),
        "--dataset",
        str(preference_runs.write(tmp_path / "rows.jsonl", rows)),
    ]
    words += [
        "--max_steps",
        "3",
        "--logging_steps",
        "1",
        "--learning_rate",
        "0.01",
        "--adam_epsilon",
        "0.01",
        "--report_to",
        "none",
    ]

    train(words, tmp_path / "tuned")
    train(words, tmp_path / "plain", "--fast_path", "false", "--batch_size", 1, "--gradient_accumulation_steps", 16)

    tuned, plain = ([entry["loss"] for entry in logged(tmp_path / name)] for name in ("tuned", "plain"))
    assert tuned == pytest.approx(plain, rel=1e-4) and tuned[2] < tuned[0] == pytest.approx(
        math.log(2) if method == "dpo" else 0.5
    )


@slow
def test_a_short_form_plans_trains_pushes_reports_and_exports(inputs, cli, hubs, tmp_path):
    words = [*flags(inputs, "dpo")[2:], "--output_dir", "out"]

    assert "4 of 6 rows" in cli("dpo", *words, "--dry_run").out
    trained = cli("dpo", *words, "--push_to_hub", "--hub_model_id", "hf:me/preferred")
    cli("export", "--ckpt_dir", "out/checkpoint-4", "--merge_lora", "true", "--output_dir", "merged")
    cli("report", "out", "--output", "report.html")

    assert "chosen: " in trained.err and "pair accuracy" in trained.err
    assert "rlhf_type" in hubs.hf.repo("me/preferred").files()["README.md"].decode().replace("\\", "")
    assert "rewards/accuracies" in (tmp_path / "report.html").read_text()
    merged, adapted = (
        transformers.AutoModelForCausalLM.from_pretrained("merged"),
        stock_model(inputs, "out/checkpoint-4"),
    )
    torch.testing.assert_close(
        plain_logps(merged, pair_rows(2)), plain_logps(adapted, pair_rows(2)), rtol=1e-4, atol=1e-3
    )
    assert "--beta is 0.5, but the run to resume had it 0.1" in (
        cli("rlhf", "--resume_from_checkpoint", "out/checkpoint-2", "--beta", 0.5, code=2).err
    )


@slow
@pytest.mark.parametrize(("method", "references"), [("dpo", 5), ("kto", 3)])
def test_the_commands_that_a_run_suggests_work_on_its_saved_rows(inputs, method, references, cli):
    suggested = cli("rlhf", *flags(inputs, method, "--max_steps", 1), "--output_dir", "out").out.partition("Next:")[2]
    _, infer, evaluate, _ = (line.split()[1:] for line in suggested.strip().splitlines())

    answers = tiny.read_lines(cli(*infer, "--max_new_tokens", 2).out)
    result = json.loads(cli(*evaluate, "--max_new_tokens", 2).out)

    assert (len(answers), sum(row["label"] is not None for row in answers)) == (5, references)
    assert result["rows"]["loss"] == references


@slow
def test_a_reference_with_other_tokens_is_refused(inputs, cli):
    words = flags(inputs, "dpo", "--new_special_tokens", "<new>", "--ref_adapters", inputs / "sft")
    assert "another vocabulary" in cli("rlhf", *words, "--output_dir", "out", code=2).err


@pytest.mark.parametrize(
    ("method", "flag", "folder"),
    [
        ("dpo", "--ref_adapters", "out"),
        ("kto", "--ref_adapters", "out/checkpoint-4"),
        ("gkd", "--teacher_model", "out"),
    ],
)
def test_overwriting_spares_another_model_that_the_run_reads(inputs, cli, method, flag, folder):
    shutil.copytree(inputs / "sft", "out")
    words = ["--rlhf_type", method, "--model", inputs / "model", flag, folder, "--overwrite_output_dir"]
    words += ["--dataset", inputs / ("sft.jsonl" if method == "gkd" else "pairs.jsonl"), "--output_dir", "out"]
    assert "which this run reads" in cli("rlhf", *words, code=2).err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("dpo --simpo_gamma 1", "--simpo_gamma has no effect with --rlhf_type dpo"),
        ("orpo --ref_model other", "--ref_model has no effect with --rlhf_type orpo"),
        ("dpo --loss_type aot", "for dpo, choose from sigmoid, hinge"),
        ("dpo --loss_type hinge --label_smoothing 0.1", "--label_smoothing has no effect with --loss_type hinge"),
        ("dpo --loss_type sigmoid sft --loss_weights 1", "--loss_weights needs 2 number(s)"),
        ("dpo --beta 0", "--beta 0"),
        ("dpo --rlhf_type kto", "is short for"),
        ("dpo --ref_adapters nowhere --dry_run", "--ref_adapters nowhere: no such folder"),
        ("rm --predict_with_generate", "--predict_with_generate has no effect"),
    ],
)
def test_flags_that_do_not_fit_the_method_are_refused(cli, model_folder, words, message):
    data = preference_runs.write("pairs.jsonl", pair_rows(2))
    assert message in cli(*words.split(), "--model", model_folder, "--dataset", data, code=2).err


def test_the_defaults_are_ms_swifts():
    def defaults(method):
        args = RlhfArguments(rlhf_type=method, model="m", dataset=["d"]).with_method_defaults()
        return args.beta, args.loss_type, args.peak_learning_rate()

    assert defaults("dpo") == (0.1, ("sigmoid",), 1e-4)
    emptied = RlhfArguments(model="m", dataset=["d"], loss_type=[]).with_method_defaults()
    assert emptied.loss_type == ("sigmoid",)
    assert defaults("simpo") == (2.0, ("simpo",), 1e-4)


def test_a_lasting_fall_of_the_chosen_answers_is_warned_of_once(caplog):
    def warnings_after(rewards):
        caplog.clear()
        callback = ChosenLikelihoodWarning(beta=0.1)
        for reward in rewards:
            logs = {"rewards/chosen": reward, "logps/chosen": -100 + 10 * reward, "rewards/margins": 1.0}
            callback.on_log(None, None, None, logs=logs)
        return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]

    assert warnings_after([-1, -1, -1, -3, -3, -1, -3]) == []
    (warning,) = warnings_after([-3] * 7)
    assert "from -100.0 to -130.0" in warning and "--rpo_alpha" in warning


@slow
def test_ratings_that_are_all_alike_are_warned_of(inputs, cli):
    rows = preference_runs.rated_rows(6)
    for kept, is_warned in ((rows, False), ([row for row in rows if row["label"]], True)):
        said = cli(
            "kto", "--model", inputs / "model", "--dataset", preference_runs.write("rows.jsonl", kept), "--dry_run"
        )
        assert ("Every row is marked good" in said.err) == is_warned


@slow
@pytest.mark.parametrize("more", ["--streaming", ""])
def test_a_resume_knows_its_reference_by_its_weights(inputs, cli, more):
    """A stream reads the reference again, and other runs have all that they need in the checkpoint."""
    shutil.copytree(inputs / "sft/checkpoint-4", "reference")
    words = [*flags(inputs, "dpo"), "--ref_adapters", "reference", "--lr_scheduler_type", "constant", *more.split()]
    train(words, "whole")
    train(words, "out")
    shutil.rmtree("out/checkpoint-4")
    Path("reference").rename("moved")
    shutil.copytree("whole/checkpoint-4", "reference")
    resume = ["rlhf", "--output_dir", "out", "--resume_from_checkpoint", "out/checkpoint-2"]

    other = [] if more else ["--ref_adapters", "whole"]
    assert "had its reference with other weights" in cli(*resume, *other, code=2).err
    cli(*resume, "--ref_adapters", "moved")

    assert_same_weights(Path("out/checkpoint-4"), Path("whole/checkpoint-4"))
    repeated = cli("rlhf", "--config", "whole/sft_args.json", "--output_dir", "again").err
    assert "the weights of the reference differ" in repeated


@slow
def test_a_resume_takes_no_reference_that_the_run_did_not_have(inputs, cli):
    train(flags(inputs, "dpo"), "out")
    resume = ["rlhf", "--output_dir", "out", "--resume_from_checkpoint", "auto", "--max_steps", 6]

    assert "had its reference with other weights" in cli(*resume, "--ref_adapters", inputs / "sft", code=2).err


@slow
def test_a_resume_in_another_folder_knows_the_starting_adapter_that_was_its_reference(inputs, cli):
    shutil.copytree(inputs / "sft/checkpoint-4", "start")
    train([*flags(inputs, "dpo"), "--adapters", "start", "--streaming"], "whole")
    shutil.copytree("start", "moved")
    config = Path("start/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 1000}))
    Path("start/ftswift_manifest.json").unlink()
    resume = ["rlhf", "--output_dir", "out", "--resume_from_checkpoint", "whole/checkpoint-2"]

    assert "had its reference with other weights" in cli(*resume, code=2).err
    cli(*resume, "--ref_adapters", "moved")

    ours, whole = (load_file(f"{it}/checkpoint-4/adapter_model.safetensors") for it in ("out", "whole"))
    torch.testing.assert_close(ours, whole, rtol=0, atol=1e-5)


@slow
def test_a_run_from_a_sharded_checkpoint_has_it_as_its_reference(inputs, cli):
    full = [*flags(inputs, "dpo"), "--sft_type", "full"]
    cli("rlhf", *full, "--checkpoint_format", "sharded", "--output_dir", "first")
    cli("rlhf", *full, "--resume_from_checkpoint", "first/checkpoint-2", "--resume_only_model", "--output_dir", "out")

    assert logged(Path("out"))[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)


@slow
@pytest.mark.parametrize("stored", ["--checkpoint_format sharded", "--save_safetensors false"])
def test_a_resume_knows_a_reference_whose_weights_cannot_be_sampled(inputs, cli, stored):
    train([*flags(inputs, "dpo"), "--sft_type", "full", *stored.split()], "full")
    train([*flags(inputs, "dpo"), "--ref_adapters", "full/checkpoint-2"], "out")
    shutil.copytree("full/checkpoint-2", "moved")
    resume = ["rlhf", "--output_dir", "out", "--resume_from_checkpoint", "auto", "--max_steps", 6]

    assert "had its reference with other weights" in cli(*resume, "--ref_adapters", "full/checkpoint-4", code=2).err
    cli(*resume, "--ref_adapters", "moved")

    assert Path("out/checkpoint-6").is_dir()
