"""Command lines that were written for ms-swift work, or say why not."""

import json
import re
import shlex
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import tiny
import write_docs
from ftswift import DeployArguments, ExportArguments, InferArguments, InputError, SftArguments
from ftswift.arguments.accepted import find_acceptance
from ftswift.arguments.command_line import as_arguments, to_typed_command_line
from ftswift.utils.json_files import read_json

ARGUMENTS = {"sft": SftArguments, "export": ExportArguments, "infer": InferArguments, "deploy": DeployArguments}


@pytest.mark.parametrize("version", ["2.6.1", "4.6.0"])
@pytest.mark.parametrize("command", ["sft", "export", "deploy"])
def test_each_flag_is_taken_or_explained_by_name(command, version):
    arguments, theirs = ARGUMENTS[command], write_docs.ms_swift_flags()[command][version]

    assert len(theirs) > 80
    for name in set(theirs) - set(arguments.all_options()):
        if not find_acceptance(name, "other", arguments.accepted_flags):
            with pytest.raises(InputError, match=f"^--{name} is not offered: "):
                as_arguments(arguments, [f"--{name}", "other"])


@pytest.mark.parametrize("arguments", ARGUMENTS.values())
def test_no_flag_is_both_offered_and_declined_and_advice_names_real_flags(arguments):
    patterns = " ".join(arguments.unsupported_flags.values()).split()
    advised = {
        word.rstrip(",;")[2:] for reason in arguments.unsupported_flags for word in reason.split() if word[:2] == "--"
    }

    assert [name for name in arguments.all_options() if any(fnmatchcase(name, each) for each in patterns)] == []
    assert len(patterns) == len(set(patterns))
    assert advised <= {
        "config",
        "to_cached_dataset",
        *(name for each in ARGUMENTS.values() for name in each.all_options()),
    }


def test_older_names_set_our_options():
    flags = (
        "--model_id_or_path m --dataset a --custom_train_dataset_path b --custom_val_dataset_path v "
        "--preprocess_num_proc 3 --check_model_is_latest false --safe_serialization false --only_save_model true "
        "--deepspeed_config_path default-zero2 --template_type AUTO --dtype AUTO"
    )

    args = as_arguments(SftArguments, flags.split())

    assert (args.dataset, args.val_dataset, args.dataset_num_proc) == (("a", "b"), ("v",), 3)
    assert (args.check_model, args.save_safetensors, args.save_only_model) == (False, False, True)
    assert args.deepspeed == "default-zero2"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sample --model m", "The command sample is not offered: GRPO samples in the training process"),
        ("merge-lora --ckpt_dir out", "use ftswift export --merge_lora true"),
        ("export --ckpt_dir out --quant-method gptq", "--quant-method gptq is not offered"),
        ("infer --adapters out --infer_backend vllm", "--infer_backend is not offered"),
    ],
)
def test_what_is_not_offered_gets_one_line(words, message, cli):
    (line,) = cli(*words.split(), code=2).err.splitlines()

    assert message in line


def test_export_says_that_quant_bits_does_not_quantize_the_result(sft, cli):
    sft()

    output = cli("export", "--ckpt_dir", "out", "--merge_lora", "--quant_bits", 8, "--verify", "false").err

    assert "The merged weights are not quantized" in output


HARMLESS = shlex.split(
    "--packing true --padding_free --use_liger_kernel=true --lazy_tokenize true --model_type qwen2 --template qwen "
    "--attn_impl flash_attn --eval_steps 50 --per_device_eval_batch_size 1 --quant_method bnb"
)


def recorded(run="out"):
    return read_json(Path(run, "sft_args.json"))


def test_flags_that_only_tune_the_other_tool_get_one_line_and_change_nothing(sft):
    sft("--max_steps", 2, "--output_dir", "plain")

    said = sft("--max_steps", 2, *HARMLESS).err

    (line,) = [line for line in said.splitlines() if "Accepted without effect" in line]
    assert all(word.partition("=")[0] in line for word in HARMLESS if word.startswith("--"))
    assert "would hold many more" in line and "no validation rows" in line
    plain, given = (load_file(f"{run}/checkpoint-2/adapter_model.safetensors") for run in ("plain", "out"))
    assert all(plain[name].equal(given[name]) for name in plain)
    assert "at step 2 of 3" in sft("--max_steps", 3, *HARMLESS, "--resume_from_checkpoint", "auto").err


def test_launched_ranks_get_those_flags_too_and_the_users_spellings():
    args = as_arguments(SftArguments, ["--model", "m", "--dataset", "d", "--train_type", "lora", *HARMLESS])

    again = as_arguments(SftArguments, to_typed_command_line(args))

    assert (again.to_dict(), again.set_aside, again.spellings) == (args.to_dict(), args.set_aside, args.spellings)


def test_all_refusals_come_in_one_message(cli):
    Path("job.yaml").write_text("model: m\ndataset: d\nuse_ray: true\npacking: true\n")

    (line,) = cli(
        "sft", "job.yaml", "--quant_method", "hqq", "--lora_rnak", 4, "--fp8", "--tuner_type", "boft", code=2
    ).err.splitlines()

    for part in ("--use_ray in job.yaml is not", "--quant_method is not", "mean --lora_rank?", "--fp8 is not"):
        assert part in line
    assert "packing" not in line and "--tuner_type is 'boft'" in line


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("infer --adapters a --adapters b", "--adapters is given twice"),
        ("sft --model m --dataset d --template chatlm", "--template is 'chatlm'; choose from"),
        ("sft --model m --dataset d --target_regex (", "--target_regex is no regular expression"),
        ("sft --model m --dataset d --target_regex a --target_modules b", "--target_modules has no effect"),
        ("sft --model m --dataset d --adapters a --resume_from_checkpoint auto", "drop --resume_from_checkpoint"),
        ("sft --model m --dataset d --resume_from_checkpoint a --overwrite_output_dir", "the run to be resumed"),
        ("sft --repeat_run a --defaults ms-swift", "--defaults has no effect in a repeat"),
        ("sft --model m --dataset d --model_name a b c", "takes one name"),
    ],
)
def test_what_would_give_another_result_is_refused(words, message, cli):
    assert message in cli(*words.split(), code=2).err


@pytest.mark.parametrize("by_variable", [False, True])
def test_their_defaults_are_taken_on_request_and_survive_a_resume(by_variable, cli, model_folder, dataset, monkeypatch):
    words = ["sft", "--model", model_folder, "--dataset", dataset, "--output_dir", "out", "--report_to", "none"]
    words += ["--tuner_type", "lora", "--per_device_train_batch_size", 4, "--warmup_ratio", 0.1]
    (hint,) = [line for line in cli(*words, "--dry_run").err.splitlines() if "--defaults ms-swift" in line]
    if by_variable:
        monkeypatch.setenv("FTSWIFT_DEFAULTS", "MS-Swift")

    said = cli(*words, *["--defaults", "ms-swift"] * (not by_variable)).err

    assert "--gradient_accumulation_steps 4 --num_train_epochs 3 --lora_dropout 0.05" in hint and "warmup" not in hint
    assert "--defaults ms-swift" not in said
    assert Path("out/checkpoint-6").is_dir()  # 3 epochs of 24 rows, 16 to a step
    assert (recorded()["lora_dropout"], recorded()["warmup_ratio"]) == (0.05, 0.1)
    monkeypatch.delenv("FTSWIFT_DEFAULTS", raising=False)
    assert "at step 6 of 8" in cli(*words, "--resume_from_checkpoint", "auto", "--num_train_epochs", 4).err


@pytest.mark.slow
def test_under_their_defaults_all_linear_leaves_experts_out(sft, tmp_path):
    model = tiny.save(tmp_path / "moe", "qwen3_moe")

    said = sft("--model", model, "--defaults", "ms-swift", "--max_steps", 1, "--report_to", "none").err

    assert "LoRA on k_proj, o_proj, q_proj, v_proj." in said


def test_freezing_a_tower_that_a_text_model_lacks_is_harmless_and_training_one_is_not(sft):
    assert (
        "--freeze_vit, --freeze_aligner (the model has no" in sft("--dry_run", "--freeze_vit", "--freeze_aligner").err
    )
    assert "--freeze_vit has no effect" in sft("--dry_run", "--freeze_vit", "false", code=2).err


def test_regular_expressions_choose_what_trains(sft, model_folder):
    sft("--target_regex", r"model\.layers\.1\..*(q|v)_proj", "--max_steps", 1)
    frozen = ["--freeze_parameters_regex", r"layers\.\d|embed", "--trainable_parameters_regex", r"0\.mlp\.up"]
    sft("--sft_type", "full", *frozen, "--max_steps", 1, "--output_dir", "full")

    adapted = {name.partition(".lora_")[0] for name in load_file("out/checkpoint-1/adapter_model.safetensors")}
    assert adapted == {f"base_model.model.model.layers.1.self_attn.{name}_proj" for name in "qv"}
    base, tuned = (load_file(f"{folder}/model.safetensors") for folder in (model_folder, "full/checkpoint-1"))
    changed = {name for name in base if not base[name].equal(tuned[name])} - {"lm_head.weight"}
    assert changed == {"model.layers.0.mlp.up_proj.weight", "model.norm.weight"}
    assert "matches no layer" in sft("--target_regex", "q_proj", "--output_dir", "other", code=2).err


def test_adapters_starts_a_new_run_from_an_adapter(sft):
    sft("--max_steps", 2, "--lora_rank", 2, "--output_dir", "first")

    words = ["--adapters", "first", "--max_steps", 1, "--learning_rate", 0, "--overwrite_output_dir"]
    sft(*words)
    replaced = recorded()["ftswift"]["run_id"]
    sft(*words)

    assert recorded()["ftswift"]["run_id"] != replaced
    assert "which this run reads" in sft(*words, "--output_dir", "first", code=2).err
    before = load_file("first/checkpoint-2/adapter_model.safetensors")
    after = load_file("out/checkpoint-1/adapter_model.safetensors")
    assert before.keys() == after.keys() and all(before[name].equal(after[name]) for name in before)


def test_names_fill_the_placeholders_in_each_rows_language(cli):
    rows = [{"query": "Who?", "response": "{{NAME}} by {{AUTHOR}}", "tag": tag} for tag in ("zh", "en")]
    Path("self.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    tiny.write_rows(Path("other.jsonl"), [tiny.chat("a", "b")])

    shown = cli("data", "self.jsonl", "--model_name", "小黄", "Xiao Huang", "--model_author", "Acme").out

    assert [row["messages"][1]["content"] for row in tiny.read_lines(shown)] == ["小黄 by Acme", "Xiao Huang by Acme"]
    assert "no row has {{NAME}}" in cli("data", "other.jsonl", "--model_name", "x").err


def test_a_bare_id_is_a_data_set_on_the_chosen_hub_and_a_path_stays_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("USE_HF", raising=False)
    Path("data").mkdir()
    paths = ("data/gone", "dta/train.jsonl", "./me/rows", "a/b/c")

    assert SftArguments(model="m", dataset=["me/rows-1.5:zh#50", *paths]).dataset == ("ms:me/rows-1.5:zh#50", *paths)
    assert SftArguments(model="m", dataset="me/rows", use_hf=True).dataset == ("hf:me/rows",)


def test_pt_labels_every_token_without_a_chat_template(cli, model_folder, dataset):
    Path("books.txt").write_text("The sky is blue.\nThe grass is green.\n")

    for run, rows in (("text", "books.txt"), ("chat", dataset)):
        cli(
            "pt",
            "--model",
            model_folder,
            "--dataset",
            rows,
            "--output_dir",
            run,
            "--max_steps",
            1,
            "--report_to",
            "none",
        )

        assert (recorded(run)["train_on"], recorded(run)["template_type"]) == ("all", "default-generation")


def test_their_switches_become_our_flags():
    words = "--model m --dataset d --use_chat_template False --strict false --streaming --max_steps 1"

    args = as_arguments(SftArguments, [*words.split(), "--dataset_num_proc", "8", "--dataloader_num_workers", "4"])

    assert (args.template_type, args.skip_bad_rows, args.dataloader_num_workers) == ("default-generation", True, None)
    assert args.without_effect.keys() == {"dataset_num_proc", "dataloader_num_workers"}


@pytest.mark.slow
def test_versions_get_folders_of_their_own_and_auto_resumes_the_newest(sft):
    for _ in range(2):
        sft("--add_version", "true", "--max_steps", 1, "--report_to", "none")
    sft("--add_version", "true", "--max_steps", 2, "--resume_from_checkpoint", "auto")

    saved = sorted((path.parent.name[:3], path.name) for path in Path("out").glob("*/checkpoint-*"))
    assert saved == [("v0-", "checkpoint-1"), ("v1-", "checkpoint-1"), ("v1-", "checkpoint-2")]


@pytest.mark.slow
def test_last_and_best_link_to_checkpoints_and_go_with_their_run(sft, cli):
    worsening = ["--dataset_test_ratio", 0.2, "--eval_steps", 1, "--learning_rate", 0.01, "--greater_is_better", "true"]
    sft("--create_checkpoint_symlink", "--max_steps", 3, "--warmup_ratio", 0, "--report_to", "none", *worsening)

    said = cli("sft", "--resume_from_checkpoint", "out/last", "--max_steps", 4).out

    assert "Checkpoint: " in said and not Path("output").exists()
    assert (str(Path("out/last").readlink()), str(Path("out/best").readlink())) == ("checkpoint-4", "checkpoint-1")
    assert "out/checkpoint-1" in cli("infer", "--adapters", "out/best", "--prompt", "Hi", "--max_new_tokens", 1).err
    sft("--overwrite_output_dir", "--max_steps", 1)
    assert not [path for path in Path("out").iterdir() if path.is_symlink()]


@pytest.mark.slow
def test_beams_and_stop_words_decode_as_transformers_does(cli, tmp_path):
    model_folder = tiny.save(tmp_path / "model", "llama", tie_word_embeddings=False)  # a tied one repeats itself
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(model_folder), tiny.tokenizer()
    prompt = tokenizer.apply_chat_template(tiny.chat("Why?"), add_generation_prompt=True, return_tensors="pt")

    def ours(*flags):
        return cli("infer", "--model", model_folder, "--prompt", "Why?", "--max_new_tokens", 12, *flags).out[:-1]

    def stock(**settings):
        torch.manual_seed(42)
        ids = model.generate(**prompt, max_new_tokens=12, **settings)[0, prompt["input_ids"].shape[1] :]
        return tokenizer.decode(ids, skip_special_tokens=True).strip()

    greedy = stock()
    word = re.findall("[A-Za-z]", greedy)[2]
    assert ours("--num_beams", 3) == stock(num_beams=3) != greedy
    assert ours("--top_k", 5) == stock(do_sample=True, top_k=5) != greedy
    assert ours("--do_sample", "false", "--temperature", 0.7, "--top_p", 0.5) == greedy
    assert ours("--stop_words", "never", word) == greedy[: greedy.index(word) + 1] != greedy


@pytest.mark.slow
def test_validation_decodes_as_infer_does(sft, cli, tmp_path):
    model = tiny.save(tmp_path / "model", "llama", tie_word_embeddings=False)
    rows = tiny.write_rows(Path("asked.jsonl"), [tiny.chat("Why?", "So.", system=tiny.SYSTEM)])
    decoding = ["--top_k", 20, "--repetition_penalty", 1.3]

    def answer(*flags):
        return json.loads(cli("infer", "--ckpt_dir", "out", "--val_dataset", rows, "--max_new_tokens", 8, *flags).out)

    sft(
        "--model",
        model,
        "--val_dataset",
        rows,
        "--max_steps",
        1,
        "--predict_with_generate",
        "--max_new_tokens",
        8,
        *decoding,
    )

    (validated,) = tiny.read_lines(Path("out/eval_results/chkpt_1/predictions.jsonl").read_text())
    assert validated["response"] == answer(*decoding)["response"] != answer()["response"]
    assert "--num_beams (nothing is generated" in sft("--dry_run", "--num_beams", 2).err


@pytest.mark.slow
def test_bnb_stores_a_model_or_a_merge_as_transformers_would_quantize_it(sft, cli, model_folder):
    pytest.importorskip("bitsandbytes")
    sft("--max_steps", 2, "--learning_rate", 0.01, "--dataset_test_ratio", 0.2, "--report_to", "none")
    merged = cli("export", "--adapters", "out", "--merge_lora", "true").out.strip()
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )

    for origin, flags in ((model_folder, ["--model", model_folder]), (merged, ["--adapters", "out"])):
        cli("export", *flags, "--quant_method", "bnb", "--quant_bits", 4, "--output_dir", "small", "--exist_ok")

        load, ids = transformers.AutoModelForCausalLM.from_pretrained, torch.arange(20, 40)[None]
        expected = load(origin, quantization_config=settings, device_map="cpu")
        torch.testing.assert_close(load("small", device_map="cpu")(ids).logits, expected(ids).logits)
        assert load_file("small/model.safetensors")["model.layers.0.mlp.up_proj.weight"].dtype == torch.uint8
        cli("infer", "--model", "small", "--prompt", "Hi", "--max_new_tokens", 1)
    answered = cli("infer", "--model", merged, "--load_data_args", "true", "--max_new_tokens", 1).out
    assert len(answered.splitlines()) == len(Path("out/val_dataset.jsonl").read_text().splitlines())


def test_exported_rows_are_the_split_that_a_run_would_make(cli, dataset):
    split = ["--split_dataset_ratio", 0.2]
    export = [
        "export",
        "--model",
        "m",
        "--dataset",
        dataset,
        *split,
        "--to_cached_dataset",
        "true",
        "--output_dir",
        "rows",
    ]

    cli(*export)

    assert (
        cli("data", "--cached_dataset", "rows/train", "--cached_val_dataset", "rows/val").out
        == cli("data", dataset, *split).out
    )
    assert len(cli("data", "rows/train", "rows/val").out.splitlines()) == len(tiny.colour_rows())
    assert "already exists" in cli(*export, code=2).err
