"""Flags, config files and help."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

import tiny
from ftswift import ExportArguments, InferArguments, InputError, SftArguments
from ftswift.arguments.commands import DataArguments

REQUIRED = ["--model", "m", "--dataset", "d"]
COMMANDS = {"sft": SftArguments, "infer": InferArguments, "export": ExportArguments, "data": DataArguments}


def test_spellings_of_a_flag():
    args = SftArguments.parse(
        [
            *(
                "--model=m",
                "--dataset",
                "a",
                "b",
                "--dataset",
                "c#5",
                "--train-type",
                "LoRA",
                "--learning_rate",
                "2e-4",
            ),
            *("--group_by_length", "--fast_path", "False", "--torch_dtype", "bfloat16", "--save_total_limit", "-1"),
            *("--system", "--be brief, 100%"),
        ]
    )

    assert (args.model, args.dataset, args.sft_type, args.learning_rate) == ("m", ("a", "b", "c#5"), "lora", 2e-4)
    assert (args.group_by_length, args.fast_path, args.dtype, args.save_total_limit) == (True, False, "bf16", -1)
    assert args.system == "--be brief, 100%"


def test_python_keywords_take_paths_and_aliases():
    args = SftArguments(model=Path("m"), dataset=Path("d.jsonl"), per_device_train_batch_size=4)

    assert (args.model, args.dataset, args.batch_size) == ("m", ("d.jsonl",), 4)
    with pytest.raises(InputError, match="Did you mean --lora_rank"):
        SftArguments(model="m", dataset="d", lora_rnak=4)


@pytest.mark.parametrize(
    "text",
    [
        "learning_rate: 1e-4\nsave_strategy: no\nsystem: 007\nlora-rank: 4\nlr_scheduler_kwargs: {min_lr: 1e-6}\n",
        '{\n\t"learning_rate": 1e-4, "save_strategy": "no", "system": "007", "lora_rank": 4, "run_name": null,\n'
        '\t"lr_scheduler_kwargs": {"min_lr": 1e-6}}',
    ],
    ids=["yaml", "json"],
)
def test_a_config_file_is_typed_by_its_options_and_flags_override_it(text, tmp_path):
    (tmp_path / "run").write_text(text, encoding="utf-8-sig")

    args = SftArguments.parse([*REQUIRED, "--lora_rank", "16", "--config", str(tmp_path / "run")])

    assert (args.learning_rate, args.save_strategy, args.system, args.lora_rank) == (1e-4, "no", "007", 16)
    assert args.lr_scheduler_kwargs == {"min_lr": 1e-6}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora_rank 0", "at least 1"),
        ("--lora_rank 1.5", "a whole number"),
        ("--learning_rate nan", "a number"),
        ("--fast_path maybe", "true or false"),
        ("--sft_type qlora", "choose from lora, full"),
        ("--max_length", "expected one argument"),
        ("--system be brief", "'brief' belongs to no flag"),
        ("--packing true", "not offered"),
        ("--sft_type full --lora_rank 4", "--lora_rank has no effect"),
        ("--early_stopping_patience 2", "no effect without --val_dataset"),
        ("--val_dataset v --dataset_test_ratio 0.1", "give one"),
        ("--bf16 --dtype fp32", "disagree"),
        ("--fast_path false --token_budget 9", "no effect"),
    ],
)
def test_a_flag_that_cannot_take_effect_is_refused(flags, message):
    with pytest.raises(InputError, match=message):
        SftArguments.parse(REQUIRED + flags.split())


def test_the_flags_that_pass_through_exist_in_the_installed_transformers():
    fields = {field.name for field in dataclasses.fields(transformers.Seq2SeqTrainingArguments)}

    assert {option.name for option in SftArguments._options().values() if option.upstream} <= fields


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_every_flag_under_a_heading(command, cli):
    shown = cli(command, "--help").out

    assert all(f"--{name}" in shown for name in COMMANDS[command]._options())
    assert "\nModel:\n  --model TEXT" in shown
    assert cli("help", command).out == shown


@pytest.mark.parametrize(
    ("words", "code"),
    [
        *[("--help", 0), ("sft --help", 0), ("data {}", 0), ("completion bash", 0)],
        *[("sft --modle x", 2), ("sft --model ./none --dataset {}", 2)],
    ],
)
def test_help_reading_and_early_errors_import_no_torch(words, code, dataset):
    script = (
        "import sys; from ftswift_cli.main import main; code = main(sys.argv[1:]); "
        "sys.exit(99 if {'torch', 'transformers'} & set(sys.modules) else code)"
    )
    arguments = [word.format(dataset) for word in words.split()]

    assert subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True).returncode == code


def test_rows_print_as_utf8_under_an_ascii_locale(tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [tiny.chat("你好", "é")])
    environment = os.environ | {"LC_ALL": "C", "PYTHONIOENCODING": "ascii", "PYTHONUTF8": "0"}

    shown = subprocess.check_output([sys.executable, "-m", "ftswift_cli", "data", rows], env=environment)

    assert json.loads(shown.decode()) == {"messages": tiny.chat("你好", "é")}


@pytest.mark.slow
def test_every_file_is_utf8_under_an_ascii_locale(model_folder, tmp_path):
    tiny.write_rows(tmp_path / "rows.jsonl", [tiny.chat(f"é{n}", "好", system="你好") for n in range(4)])
    commands = [
        f"sft --model {model_folder} --dataset rows.jsonl --dataset_test_ratio 0.5 --output_dir out",
        "eval --ckpt_dir out --max_new_tokens 2",
        "export --ckpt_dir out --to_ollama --output_dir merged",
        "report out",
    ]
    script = "import sys; from ftswift_cli.main import main; sys.exit(any(main(c.split()) for c in sys.argv[1:]))"
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}

    subprocess.run([sys.executable, "-c", script, *commands], cwd=tmp_path, env=environment, check=True)

    for name in ("out/README.md", "out/val_dataset.jsonl", "merged/Modelfile"):
        assert "你好" in (tmp_path / name).read_text(encoding="utf-8")
    assert "好" in (tmp_path / "report.html").read_text(encoding="utf-8")
