"""A run goes on when a release corrects how its rows are labelled.

`format_1/thinking` was killed at step 2 of 6, in a release that trained only the last turn's reasoning, took turn
marks as text, held rows out by position and recorded no digest of its files. It is never made again."""

import json
import os
import shutil
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest
import torch

import runs
import tiny
from ftswift import SftArguments
from ftswift.data import cache
from ftswift.data.templates.label_masking import ExampleBuilder
from ftswift.storage.run_record import RunRecord

FIXTURE = Path(__file__).parent / "format_1"
RESUME = ["sft", "--model", "base", "--output_dir", "thinking", "--resume_from_checkpoint", "auto"]
CORRECTED = "goes on with the corrected rows"


def modified(path, *, days_after_the_start):
    moment = (RunRecord.read(Path("thinking")).date + timedelta(days=days_after_the_start)).timestamp()
    os.utime(path, (moment, moment))


@pytest.fixture
def stored(cli, tmp_path):
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    shutil.copy("thinking/checkpoint-2/chat_template.jinja", "base")
    modified("thoughts.jsonl", days_after_the_start=-1)


@pytest.mark.parametrize("keeps_its_rows", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_it_resumes_with_its_optimizer_limits_and_validation_rows_and_the_corrected_labels(cli, stored, keeps_its_rows):
    if not keeps_its_rows:  # as when only a checkpoint was kept
        Path("thinking/val_dataset.jsonl").unlink()

    said = cli(*RESUME).err

    # Of 10 training rows, one is too long, one has a turn mark, and three give two examples each.
    assert CORRECTED in said and "at step 2 of 8" in said
    assert "(--max_length 100)" in said and "1 dropped as too long" in said and "3 split by turn" in said
    assert "line 13" in Path("thinking/skipped_rows.jsonl").read_text()
    assert Path("thinking/val_dataset.jsonl").read_bytes() == (FIXTURE / "thinking/val_dataset.jsonl").read_bytes()
    state = torch.load("thinking/checkpoint-8/optimizer.pt")["state"]
    assert {int(moments["step"]) for moments in state.values()} == {8}
    assert runs.logged("thinking")[:2] == runs.logged(FIXTURE / "thinking")

    modified("thoughts.jsonl", days_after_the_start=1)  # by now its content is on record
    further = cli(*RESUME, "--max_steps", 9).err
    assert "at step 8 of 9" in further and CORRECTED not in further


def test_the_oldest_record_is_read_with_every_flag_of_today():
    """A new flag needs an entry in `storage/migrations.py`, or old runs would follow its default as that changes."""
    flags = RunRecord.read(FIXTURE / "run").flags

    assert flags.keys() == SftArguments(model="m", dataset="d").to_dict().keys()
    assert (flags["lora_rank"], flags["use_dora"], flags["train_on"]) == (2, False, "assistant")


def test_only_another_recipe_than_sft_is_named_in_the_record(tmp_path):
    record = RunRecord.read(FIXTURE / "run")
    replace(record, recipe="dpo").write(tmp_path)

    assert "recipe" not in json.loads(record.to_json())["ftswift"]
    assert (record.recipe, RunRecord.read(tmp_path).recipe) == ("sft", "dpo")


def test_a_file_that_was_modified_since_it_began_is_refused(cli, stored):
    modified("thoughts.jsonl", days_after_the_start=1)
    before = runs.contents("thinking")

    assert "counts as changed" in cli(*RESUME, "--skip_bad_rows", code=2).err
    assert runs.contents("thinking") == before


def test_another_template_is_no_correction(cli, stored):
    template = Path("base/chat_template.jinja")
    template.write_text("Hello. " + template.read_text())

    assert "training rows differ" in cli(*RESUME, code=2).err


def test_the_limit_of_2048_tokens_stays_the_runs_own(cli, stored):
    shutil.copy(FIXTURE / "base/chat_template.jinja", "base")

    cli("sft", "--model", "base", "--output_dir", "run", "--resume_from_checkpoint", "auto")

    assert json.loads(Path("run/checkpoint-6/sft_args.json").read_text())["max_length"] == 2048


@pytest.mark.slow
@pytest.mark.parametrize("tuner", ["lora", "full"])  # a full checkpoint's template has the system prompt written in
def test_a_later_correction_is_told_from_a_changed_file_by_content_and_not_by_time(tuner, sft, monkeypatch, tmp_path):
    data = tiny.write_rows(Path("rows.jsonl"), tiny.colour_rows())
    sft("--max_steps", 1, "--sft_type", tuner, data=data)
    fit = ExampleBuilder._fit

    def without_the_last_token(self, example, *rest):
        return fit(self, {name: values[:-1] for name, values in example.items()}, *rest)

    monkeypatch.setattr(ExampleBuilder, "_fit", without_the_last_token)
    monkeypatch.setenv(cache.FOLDER_VARIABLE, str(tmp_path / "a later release's cache"))
    again = ["--resume_from_checkpoint", "auto", "--max_steps", 2]

    tiny.write_rows(data, tiny.colour_rows()[::-1])
    os.utime(data, (0, 0))
    assert "training rows differ" in sft(*again, data=data, code=2).err
    tiny.write_rows(data, tiny.colour_rows())
    assert CORRECTED in sft(*again, data=data).err
