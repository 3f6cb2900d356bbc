"""Which rows train and which validate."""

import json
import logging
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ftswift.arguments.data import DatasetOptions, ValidationOptions
from ftswift.data.conversation import Conversation
from ftswift.data.reading import read_conversations
from ftswift.data.remote import fetch_data_files
from ftswift.errors import InputError
from ftswift.hubs import names_a_repo

logger = logging.getLogger(__name__)

HELD_OUT = "held_out"


@dataclass(frozen=True)
class Selection:
    train: list[Conversation]
    validation: dict[str, list[Conversation]]
    """By a name fit for a metric: one entry for each validation file."""


def select_rows(data: DatasetOptions, validation: ValidationOptions, system: str | None) -> Selection:
    train = read_datasets(data.dataset, seed=data.dataset_seed, system=system)
    if validation.dataset_test_ratio:
        train, held_out = _split(train, validation.dataset_test_ratio, data.dataset_seed)
        return Selection(train, {HELD_OUT: held_out})
    named: dict[str, list[Conversation]] = {}
    for spec in validation.val_dataset:
        name = re.sub(r"\W+", "_", parse_spec(spec)[0].stem)
        while name in named:
            name += "_2"
        named[name] = read_datasets([spec], seed=data.dataset_seed, system=system, for_training=False)
    return Selection(train, named)


def read_datasets(
    specs: Sequence[str], *, seed: int, system: str | None, need_answers: bool = True, for_training: bool = True
) -> list[Conversation]:
    rows = []
    for spec in specs:
        path, count = parse_spec(spec)
        files = fetch_data_files(path.as_posix(), for_training=for_training) if names_a_repo(spec) else [path]
        in_file = [row for file in files for row in read_conversations(file, need_answers=need_answers)]
        if count is not None and count > len(in_file):
            logger.warning("%s has %d rows; they are repeated to make %d.", path, len(in_file), count)
        rows += in_file if count is None else _sample(in_file, count, seed)
    return [row.with_default_system(system) for row in rows]


def parse_spec(spec: str) -> tuple[Path, int | None]:
    """`file#500` gives the file and 500, unless a file has that very name."""
    whole = Path(spec).expanduser()
    name, mark, count = spec.rpartition("#")
    if not mark or whole.exists():
        return whole, None
    path = Path(name).expanduser()
    if count.isdecimal() and int(count) > 0:
        return path, int(count)
    if path.is_file():
        raise InputError(f"{spec}: after # comes the number of rows to take, 1 or more, as in {name}#500.")
    return whole, None


def _sample(rows: list[Conversation], count: int, seed: int) -> list[Conversation]:
    copies, rest = divmod(count, len(rows))
    return rows * copies + [rows[index] for index in sorted(random.Random(seed).sample(range(len(rows)), rest))]


def _split(rows: list[Conversation], ratio: float, seed: int) -> tuple[list[Conversation], list[Conversation]]:
    # By content, so that a repeated row is never on both sides.
    keys = [json.dumps(row.messages) for row in rows]
    distinct = dict(zip(keys, rows, strict=True))
    count = max(1, round(len(distinct) * ratio))
    if count >= len(distinct):
        raise InputError(
            f"--dataset_test_ratio {ratio} leaves none of the {len(distinct)} distinct rows to train on; "
            "lower it or add rows."
        )
    held_out = set(random.Random(seed).sample(list(distinct), count))
    train = [row for key, row in zip(keys, rows, strict=True) if key not in held_out]
    return train, [row for key, row in distinct.items() if key in held_out]
