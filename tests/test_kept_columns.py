"""Columns that a recipe asks to keep reach every example of their row."""

import json
from datetime import datetime
from itertools import islice
from pathlib import Path

import pytest

import tiny
from ftswift import InputError, SftArguments
from ftswift.arguments.model import ModelSourceOptions
from ftswift.models.source import locate_model
from ftswift.run.data_setup import load_data
from ftswift.run.tokenization import prepare_data

KEPT = [{"reward": 0.5, "tests": ["007", 7]}, {"reward": None, "tests": {"A": True}}]
ROWS = [{"messages": tiny.chat("a", "b", "c", "d"), **KEPT[0]}, {"question": "e", "answer": "f", **KEPT[1]}]


@pytest.fixture
def prepare(tmp_path, model_folder):
    def run(rows, keep_columns=("reward", "tests"), **flags):
        if isinstance(rows, list):
            (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        dataset = rows if isinstance(rows, Path) else tmp_path / "rows.jsonl"
        args = SftArguments(model=model_folder, dataset=dataset, **flags)
        splits = load_data(args, streaming=args.streaming, keep_columns=keep_columns)
        return prepare_data(args, splits, locate_model(args.group(ModelSourceOptions)), datetime(2031, 5, 1))

    return run


@pytest.mark.parametrize("flags", [{}, {"streaming": True, "max_steps": 1, "train_sampler_random": False}])
def test_every_example_of_a_row_has_its_values(prepare, flags):
    data = prepare(ROWS, split_turns=True, **flags)

    assert [example["columns"] for example in islice(data.train, 3)] == [KEPT[0], KEPT[0], KEPT[1]]
    assert "not used" not in data.rows.train.descriptions[0]


def test_cells_stay_text_and_may_be_renamed(prepare, tmp_path):
    (table := tmp_path / "rows.csv").write_text("question,answer,Score,Label\na,b,007,false\n")

    data = prepare(table, ["reward", "label"], columns=["Score=reward"])

    assert data.examples[0]["columns"] == {"reward": "007", "label": "false"}


def test_a_row_without_one_is_a_bad_row(prepare):
    with pytest.raises(InputError, match='line 3: the row has no "tests"'):
        prepare([*ROWS, {"question": "g", "answer": "h", "reward": 1}])


def test_the_digest_covers_the_values_only_when_they_are_kept(prepare):
    changed = [ROWS[0], ROWS[1] | {"reward": 1}]

    assert prepare(ROWS).digest != prepare(changed).digest
    assert prepare(ROWS, ()).digest == prepare(changed, ()).digest
    assert set(prepare(ROWS, ()).examples[0]) == {"input_ids", "labels"}


def test_saved_validation_rows_are_read_back_with_their_values(prepare):
    data = prepare(ROWS, dataset_test_ratio=0.01)
    (held_out,) = data.validation["held_out"]

    assert held_out["columns"] in KEPT
    assert list(prepare([json.loads(line) for line in data.held_out_lines()]).examples) == [held_out]
