"""Metrics are computed on rows that the model has not trained on, with the prompt that it was trained with."""

import json
from itertools import islice
from pathlib import Path

import pytest
import torch
import transformers

import chat_templates as templates
import tiny
from datafiles import read
from ftswift import SftArguments
from ftswift.arguments.model import ModelSourceOptions
from ftswift.data import row_stream
from ftswift.models.source import locate_model
from ftswift.run.data_setup import load_data
from ftswift.run.tokenization import prepare_data
from test_label_masking import TOOLS, calls
from test_labels import DATE

BRIEFLY = ["--max_new_tokens", 1]


def numbered(numbers, name, system=None):
    return tiny.write_rows(Path(name), [tiny.chat(f"{number}?", "red", system=system) for number in numbers])


def asked(rows):
    return {int(turn["content"][:-1]) for row in rows for turn in row["messages"] if turn["role"] == "user"}


def scored(cli, *words):
    metrics = json.loads(cli("eval", *words, *BRIEFLY).out)
    return metrics, tiny.read_lines(Path(metrics["results_dir"], "predictions.jsonl").read_text())


def test_a_row_keeps_its_side_when_the_file_grows_or_is_reordered(cli):
    def trained_on(numbers, **flags):
        return asked(read(numbered(numbers, "rows.jsonl"), dataset_test_ratio=0.2, **flags))

    before, grown = trained_on(range(200)), trained_on(range(999, -1, -1))

    assert grown & set(range(200)) == before == trained_on(range(200), system="Hush.")
    assert 750 < len(grown) < 850
    assert trained_on(range(200), dataset_seed=1) != before


@pytest.mark.slow
def test_validation_rows_that_were_trained_on_are_left_out_and_counted(sft, cli):
    train, mixed = numbered(range(8), "train.jsonl"), numbered(range(5, 10), "mixed.jsonl")

    said = sft("--val_dataset", mixed, data=train).err

    assert "3 of the 5 validation rows in mixed are also training rows" in said
    assert asked(tiny.read_lines(Path("out/val_dataset.jsonl").read_text())) == {8, 9}
    metrics, answers = scored(cli, "--ckpt_dir", "out", "--val_dataset", mixed)
    unseen, _ = scored(cli, "--ckpt_dir", "out", "--val_dataset", numbered((8, 9), "unseen.jsonl"))
    logged = json.loads(Path("out/checkpoint-1/trainer_state.json").read_text())["best_metric"]
    assert asked(answers) == {8, 9}
    assert metrics["loss"] == unseen["loss"] == pytest.approx(logged)

    warm = ["--resume_from_checkpoint", "out", "--resume_only_model", "--output_dir", "next", "--val_dataset", mixed]
    sft(*warm, data=numbered((9, 20), "more.jsonl"))
    assert asked(tiny.read_lines(Path("next/val_dataset.jsonl").read_text())) == {8}


@pytest.mark.slow
def test_a_file_of_training_rows_is_refused_unless_it_is_meant(sft, cli):
    train = numbered(range(4), "train.jsonl")

    assert "--allow_val_overlap" in sft("--val_dataset", train, data=train, code=2).err
    assert not Path("out").exists()
    assert "eval_loss" in sft("--val_dataset", train, "--allow_val_overlap", data=train).err
    assert "--allow_val_overlap" in cli("eval", "--ckpt_dir", "out", "--val_dataset", train, code=2).err
    assert len(scored(cli, "--ckpt_dir", "out", "--val_dataset", train, "--allow_val_overlap")[1]) == 4


def test_a_stream_does_not_train_on_a_validation_row_that_it_meets_late(cli, model_folder, monkeypatch):
    monkeypatch.setattr(row_stream, "CHECKED_AHEAD", 2)
    files = {"dataset": numbered(range(6), "train.jsonl"), "val_dataset": numbered((4, 9), "val.jsonl")}
    args = SftArguments(model=model_folder, streaming=True, max_steps=1, train_sampler_random=False, **files)

    data = prepare_data(args, load_data(args, streaming=True), locate_model(args.group(ModelSourceOptions)), DATE)

    texts = [tiny.tokenizer().decode(example["input_ids"]) for example in islice(data.train, 6)]
    assert [int(text.partition("?")[0][-1]) for text in texts] == [0, 1, 2, 3, 5, 0]


@pytest.mark.slow
def test_each_run_in_a_folder_is_scored_on_its_own_validation_rows(sft, cli):
    train, warm = numbered(range(4), "train.jsonl"), ["--resume_from_checkpoint", "out", "--resume_only_model"]
    sft("--val_dataset", numbered((10, 11), "first.jsonl"), data=train)

    sft(*warm, "--max_steps", 2, data=train)

    assert "saved no validation rows" in cli("eval", "--ckpt_dir", "out", code=2).err
    assert asked(scored(cli, "--ckpt_dir", "out/checkpoint-1")[1]) == {10, 11}
    sft(*warm, "--max_steps", 3, "--val_dataset", numbered((12,), "second.jsonl"), data=train)
    assert asked(scored(cli, "--ckpt_dir", "out")[1]) == {12}


@pytest.mark.slow
def test_each_metric_comes_with_its_number_of_rows(sft, cli):
    rows = [tiny.chat("sky " * count, "blue") for count in (1, 60, 61, 62)]
    sft("--max_length", 50, "--max_steps", 1)

    metrics, _ = scored(cli, "--ckpt_dir", "out", "--val_dataset", tiny.write_rows(Path("long.jsonl"), rows))

    assert metrics["rows"] == {"loss": 1, "acc": 1, "exact_match": 4}
    assert json.loads(Path(metrics["results_dir"], "metrics.json").read_text())["rows"] == metrics["rows"]


@pytest.mark.slow
def test_a_model_that_has_learnt_its_tool_calls_scores_one(sft, cli):
    rows = [{"messages": [*tiny.chat(f"{port}?"), calls(port)], "tools": TOOLS} for port in ("sky", "sun")]
    Path("calls.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("wrong.jsonl").write_text(Path("calls.jsonl").read_text().replace('\\"sun', '\\"coal'))
    model = tiny.save(Path("model"), "llama", templates.CHATML_TOOLS)
    sft("--model", model, "--sft_type", "full", "--max_steps", 80, "--learning_rate", 0.01, data="calls.jsonl")
    asking = ["--ckpt_dir", "out", "--max_new_tokens", 40, "--val_dataset"]

    assert "Exact match: 2 of 2" in cli("infer", *asking, "calls.jsonl").err
    metrics = json.loads(cli("eval", *asking, "calls.jsonl", "wrong.jsonl", "--allow_val_overlap").out)
    assert (metrics["calls_exact_match"], metrics["wrong_exact_match"]) == (1, 0.5)


@pytest.mark.slow
def test_a_question_gets_the_commonest_system_prompt_and_says_so(sft, cli, monkeypatch):
    systems = ["Rare.", "Usual.", "Usual.", "Usual."]
    rows = [tiny.chat(f"{number}?", "red", system=system) for number, system in enumerate(systems)]
    sft("--val_dataset", numbered((9,), "bare.jsonl"), data=tiny.write_rows(Path("two.jsonl"), rows))
    prompts, generate = [], transformers.LlamaForCausalLM.generate

    def recording(self, **inputs):
        prompts.append(tiny.tokenizer().decode(inputs["input_ids"][0]))
        return generate(self, **inputs)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "generate", recording)

    said = cli("infer", "--ckpt_dir", "out", "--prompt", "sky?", *BRIEFLY).err
    cli("eval", "--ckpt_dir", "out", *BRIEFLY)

    assert prompts[0].startswith("<|im_start|>system\nUsual.<|im_end|>")
    assert "the commonest system prompt" in said and "75%" in said
    assert "system" not in prompts[1]  # a validation row is asked as the run scored it


@pytest.mark.slow
def test_a_row_trained_without_a_system_prompt_is_no_new_row_with_the_commonest(sft, cli):
    rows = [tiny.chat(f"{number}?", "red", system="Usual." if number else None) for number in range(4)]
    sft(data=tiny.write_rows(Path("train.jsonl"), rows))

    assert asked(scored(cli, "--ckpt_dir", "out", "--val_dataset", numbered((0, 1, 7), "bare.jsonl"))[1]) == {7}


@pytest.mark.slow
def test_a_long_right_answer_is_not_cut_off(sft, cli, monkeypatch):
    answer = " ".join(["sky"] * 600)
    model = tiny.save(Path("model"), "llama", max_position_embeddings=2048)
    rows = ["--model", model, "--val_dataset", tiny.write_rows(Path("long.jsonl"), [tiny.chat("1?", answer)])]

    def knowing(self, input_ids, max_new_tokens, **_):
        said = tiny.tokenizer().encode(answer + "<|im_end|>", add_special_tokens=False)[:max_new_tokens]
        return torch.cat([input_ids, torch.tensor([said])], dim=1)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "generate", knowing)

    assert json.loads(cli("eval", *rows).out)["exact_match"] == 1
    assert json.loads(cli("eval", *rows, "--max_new_tokens", 512).out)["exact_match"] == 0
    assert "Exact match: 1 of 1" in cli("infer", *rows).err
    assert "eval_exact_match 1.0" in sft(*rows, "--predict_with_generate", "--max_steps", 1).err
