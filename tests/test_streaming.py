"""`--streaming` reads as it trains, in one order everywhere, and resumes exactly."""

import json
import os
from itertools import count, islice
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import runs
import tiny
from datafiles import FILE_TYPES
from ftswift import InputError, SftArguments, sft_main
from ftswift.arguments.model import ModelSourceOptions
from ftswift.data import row_stream
from ftswift.data.templates.label_masking import ExampleBuilder
from ftswift.models.source import locate_model
from ftswift.run.data_setup import load_data
from ftswift.run.tokenization import prepare_data
from test_labels import DATE

ROWS = [{"question": f"What colour is {number}?", "answer": "red"} for number in range(30)]
SHARDS = {f"train-{n}.jsonl.gz": FILE_TYPES["rows.jsonl.gz"](ROWS[n * 10 : n * 10 + 10]) for n in range(3)}


@pytest.fixture
def arguments(tmp_path, monkeypatch, model_folder):
    monkeypatch.chdir(tmp_path)
    Path("shards").mkdir()
    for name, content in SHARDS.items():
        Path("shards", name).write_bytes(content)
    usual = {"model": model_folder, "dataset": "shards", "streaming": True, "max_steps": 12, "batch_size": 4}
    return lambda **flags: SftArguments(**usual | flags)


def numbers(args, rows):
    selection = load_data(args, streaming=True)
    stream = prepare_data(args, selection, locate_model(args.group(ModelSourceOptions)), DATE).train
    texts = (tiny.tokenizer().decode(example["input_ids"]) for example in islice(stream, rows))
    return [int(text.partition("is ")[2].partition("?")[0]) for text in texts]


def test_each_pass_has_every_row_once_in_an_order_that_only_the_seed_decides(arguments, monkeypatch):
    shuffled = numbers(arguments(shuffle_buffer_size=4), 60)
    monkeypatch.setenv("RANK", "1")
    torch.manual_seed(5)

    assert sorted(shuffled[:30]) == sorted(shuffled[30:]) == list(range(30))
    assert shuffled[:30] != shuffled[30:]
    assert numbers(arguments(shuffle_buffer_size=4), 60) == shuffled
    assert numbers(arguments(shuffle_buffer_size=4, data_seed=1), 60) != shuffled
    assert numbers(arguments(train_sampler_random=False), 35) == [*range(30), *range(5)]
    assert sorted(numbers(arguments(dataset="shards#12"), 24)) == sorted([*range(12)] * 2)


@pytest.mark.slow
@pytest.mark.parametrize(("step", "flags"), [(3, {}), (9, {"fast_path": False, "gradient_accumulation_steps": 2})])
def test_a_killed_stream_resumes_to_the_same_weights(step, flags, arguments):
    flags = flags | {"save_steps": 3, "lora_dropout": 0.1, "learning_rate": 0.01, "shuffle_buffer_size": 8}
    sft_main(arguments(output_dir="whole", **flags))
    with pytest.raises(runs.Killed):
        sft_main(arguments(output_dir="run", **flags), callbacks=[runs.KillAt(step + 1)])
    again = arguments(output_dir="run", resume_from_checkpoint="auto", **flags)

    sft_main(again, callbacks=[runs.At({step: lambda: pytest.fail("it started over")})])

    whole, resumed = (load_file(f"{run}/checkpoint-12/adapter_model.safetensors") for run in ("whole", "run"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("has_counts", [True, False])
def test_a_resume_tokenizes_no_row_that_it_skips(has_counts, arguments, monkeypatch):
    """Rows give no example, one or two, and one is bad. An earlier release saved no counts."""
    turns = [
        tiny.chat("long " * 99 * (n % 7 == 3) + f"{n}?", "red", *["And?", "blue"] * (n % 3 == 0)) for n in range(300)
    ]
    turns[20][1]["content"] = "<|im_end|>"
    flags = {"dataset": tiny.write_rows(Path("rows.jsonl"), turns), "split_turns": True, "max_length": 64}
    flags |= {"skip_bad_rows": True, "shuffle_buffer_size": 8, "batch_size": 50, "max_steps": 4, "save_steps": 3}
    monkeypatch.setattr(row_stream, "CHECKED_AHEAD", 5)
    sft_main(arguments(output_dir="whole", **flags))
    with pytest.raises(runs.Killed), monkeypatch.context() as patch:
        if not has_counts:
            patch.setattr("ftswift.data.example_stream.ExampleStream.state_dict", lambda _: {})
        sft_main(arguments(output_dir="run", **flags), callbacks=[runs.KillAt(3)])
    built, build = set(), ExampleBuilder.build
    monkeypatch.setattr(
        ExampleBuilder, "build", lambda self, rows: built.update(row.origin for row in rows) or build(self, rows)
    )

    sft_main(arguments(output_dir="run", resume_from_checkpoint="auto", **flags))

    early = {f"rows.jsonl, line {n}" for n in range(22, 70)}
    assert early & built == (set() if has_counts else early)
    whole, resumed = (load_file(f"{run}/checkpoint-4/adapter_model.safetensors") for run in ("whole", "run"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert "line 21" in Path("run/skipped_rows.jsonl").read_text()


@pytest.mark.slow
def test_a_file_that_changed_past_the_checked_rows_refuses_the_resume(arguments, monkeypatch):
    monkeypatch.setattr(row_stream, "CHECKED_AHEAD", 5)
    sft_main(arguments(output_dir="run", max_steps=1))
    Path("shards/train-2.jsonl.gz").write_bytes(SHARDS["train-0.jsonl.gz"])

    with pytest.raises(InputError, match="training rows differ"):
        sft_main(arguments(output_dir="run", resume_from_checkpoint="auto"))


class Endless:
    def __iter__(self):
        return ({"question": f"It is {n}?", "answer": "" if n == 1010 else "red"} for n in count())


@pytest.mark.slow
def test_rows_without_end_train_and_a_late_bad_row_stops_or_is_listed(arguments):
    with pytest.raises(InputError, match="row 1011: the row has an empty answer"):
        sft_main(arguments(dataset=Endless(), output_dir="stopped"))
    result = sft_main(arguments(dataset=Endless(), output_dir="run", skip_bad_rows=True))

    assert result["global_step"] == 12
    assert json.loads(Path("run/skipped_rows.jsonl").read_text())["row"] == "rows from Python, row 1011"
    assert json.loads(Path("run/sft_args.json").read_text())["dataset"] == ["rows from Python"]


@pytest.mark.slow
def test_a_hubs_files_are_fetched_when_they_are_needed_and_not_kept(hub, hubs, arguments, monkeypatch):
    monkeypatch.setattr(row_stream, "CHECKED_AHEAD", 5)
    hub.seed("acme/rows", SHARDS, kind="datasets")
    args = arguments(dataset=f"{hub.name}:acme/rows", train_sampler_random=False)

    load_data(args, streaming=True)
    assert hub.downloaded == {"train-0.jsonl.gz"}
    assert numbers(args, 30) == list(range(30))
    assert not [*hubs.home.rglob("*.gz"), *Path(os.environ["FTSWIFT_CACHE"]).rglob("*.gz")]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"max_steps": None}, "add --max_steps"),
        ({"dataset_test_ratio": 0.1}, "nor split them"),
        ({"num_train_epochs": 2}, "no effect with --streaming"),
        ({"save_strategy": "epoch"}, "has no epochs"),
        ({"streaming": False, "shuffle_buffer_size": 5}, "no effect without --streaming"),
        ({"dataset": iter(ROWS)}, "read only once"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(flags, message, arguments):
    with pytest.raises(InputError, match=message):
        sft_main(arguments(**flags))
