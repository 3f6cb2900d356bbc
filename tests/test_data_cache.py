"""Reading and tokenizing happen once, and never give a stale or broken result."""

import hashlib
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from datetime import datetime
from pathlib import Path

import psutil
import pytest

import chat_templates as templates
import runs
import tiny
from ftswift.arguments.commands import DataArguments
from ftswift.arguments.model import ModelSourceOptions
from ftswift.data import cache
from ftswift.data.formats.row_parser import RowParser
from ftswift.data.templates.label_masking import ExampleBuilder
from ftswift.data.workers import map_in_order
from ftswift.models.source import locate_model
from ftswift.run.data_setup import load_data
from ftswift.run.tokenization import prepare_data

ROWS = [tiny.chat(f"What colour is {number}?", "blue " * (number % 7) + "red") for number in range(600)]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch, model_folder):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FTSWIFT_CACHE", "cache")
    tiny.write_rows(Path("rows.jsonl"), ROWS[:5])
    shutil.copytree(model_folder, "model")


def prepared(day=1, new_tokens=(), **flags):
    args = DataArguments(**{"dataset": "rows.jsonl", "model": "model"} | flags)
    source = locate_model(args.group(ModelSourceOptions))
    return prepare_data(args, load_data(args), source, datetime(2031, 5, day), new_tokens)


def forbid_work(monkeypatch):
    monkeypatch.setattr(RowParser, "parse", lambda *_: pytest.fail("read again"))
    monkeypatch.setattr(ExampleBuilder, "build", lambda *_: pytest.fail("tokenized again"))


def test_a_second_start_does_no_work_and_still_says_what_was_lost(monkeypatch, caplog):
    limit = len(tiny.tokenizer().apply_chat_template(ROWS[2])["input_ids"])
    first = list(prepared(max_length=limit).examples)
    caplog.clear()
    forbid_work(monkeypatch)

    again = prepared(day=2, max_length=limit)

    assert list(again.examples) == first == list(pickle.loads(pickle.dumps(again.examples)))
    assert again.longest_row == limit
    assert "2 dropped as too long" in caplog.text


def test_any_change_of_data_tokenizer_template_or_options_is_noticed():
    digests = [prepared().digest]
    before = Path("rows.jsonl").stat()
    Path("rows.jsonl").write_text(Path("rows.jsonl").read_text().replace("red", "tan"))
    os.utime("rows.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    options = [
        {},
        {"system": "Hi"},
        {"train_on": "all"},
        {"dataset": "rows.jsonl#3"},
        {"new_tokens": ["<|im_start|>user"]},
    ]
    options += [{"max_length": 12, "truncation_strategy": "left"}, {"template_type": "default"}]
    digests += [prepared(**flags).digest for flags in options]
    Path("model/chat_template.jinja").write_text(templates.LLAMA3)
    digests += [prepared(day=day).digest for day in (1, 2)]

    assert len(set(digests)) == len(digests)


@pytest.mark.parametrize("name", ["data/images/processor.py", "utils/text_files.py", "models/vision/parts.py"])
def test_a_change_to_code_that_shapes_examples_invalidates_the_cache(name, monkeypatch):
    monkeypatch.setattr(cache, "_code_version", cache._code_version.__wrapped__)
    before, read_bytes = cache.get_or_build("key", lambda _: {}), Path.read_bytes

    monkeypatch.setattr(Path, "read_bytes", lambda path: read_bytes(path) + b"#" * path.match(f"ftswift/{name}"))

    assert cache.get_or_build("key", lambda _: {}).folder != before.folder


@pytest.mark.parametrize("how", ["removed", "truncated", "flipped"])
def test_a_damaged_entry_is_made_again(how):
    whole = list(prepared().examples)

    for name in ("examples.arrow", "rows", "summary.json", "checksum"):
        for path in Path("cache").rglob(name):
            runs.damage(path, how)
        assert list(prepared().examples) == whole


def test_a_cache_that_cannot_be_written_costs_only_a_warning(monkeypatch, cli):
    monkeypatch.setenv("FTSWIFT_CACHE", "rows.jsonl/cache")

    output = cli("data", "rows.jsonl")

    assert [row["messages"] for row in tiny.read_lines(output.out)] == ROWS[:5]
    assert "Set FTSWIFT_CACHE" in output.err


@pytest.mark.slow
def test_several_processes_give_the_ids_of_transformers_and_the_stored_runs_digest():
    tiny.write_rows(Path("rows.jsonl"), ROWS)

    data = prepared(dataset_num_proc=2, val_dataset=["rows.jsonl#3", "rows.jsonl#4"], allow_val_overlap=True)

    def digest(examples):
        return hashlib.sha256("".join(json.dumps([e["input_ids"], e["labels"]]) for e in examples).encode()).hexdigest()

    assert [row["input_ids"] for row in data.examples] == tiny.tokenizer().apply_chat_template(ROWS)["input_ids"]
    assert data.digest == digest(data.examples)
    assert data.validation_digest == digest(row for rows in data.validation.values() for row in rows)


def build_after_go(folder):
    """Stands for the tokenizer: it uses workers, which inherit the entry's lock."""

    def wait(_):
        Path(f"worker-{os.getpid()}").touch()
        wait_for(Path("go").exists)

    with Path("builds").open("a") as log:
        log.write("x")
    (folder / "half").touch()
    list(map_in_order(wait, [1, 2], 2))
    return {"whole": True}


def use_entry():
    Path(f"started-{os.getpid()}").touch()
    assert cache.get_or_build("key", build_after_go).summary == {"whole": True}


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def count(pattern):
    return len(list(Path().glob(pattern)))


@pytest.mark.slow
def test_of_several_processes_one_builds_and_a_killed_one_leaves_nothing_in_the_way():
    killed = runs.start(use_entry)
    wait_for(lambda: count("worker-*") == 2)
    workers = psutil.Process(killed.pid).children()
    others = [runs.start(use_entry) for _ in range(3)]
    wait_for(lambda: count("started-*") == 4)

    os.kill(killed.pid, signal.SIGKILL)
    wait_for(lambda: count("worker-*") == 4)
    Path("go").touch()

    assert [runs.finish(process) for process in (killed, *others)] == [-signal.SIGKILL, 0, 0, 0]
    assert Path("builds").read_text() == "xx"
    assert not count("cache/data/*draft*")
    assert all(not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE for worker in workers)


@pytest.mark.slow
def test_training_from_a_file_needs_no_datasets_package():
    script = "import sys; sys.modules['datasets'] = None; from ftswift_cli.main import main; sys.exit(main())"
    flags = ["--model", "model", "--dataset", "rows.jsonl", "--output_dir", "out", "--group_by_length"]

    subprocess.run([sys.executable, "-c", script, "sft", *flags], check=True, capture_output=True)

    assert runs.steps("out") == [1]
