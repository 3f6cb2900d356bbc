"""Which rows train and which validate."""

import logging
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ftswift.arguments.base import Arguments
from ftswift.arguments.data import ReadingOptions
from ftswift.checkpoint.names import SKIPPED_FILE
from ftswift.data import cache
from ftswift.data.bad_rows import BadRow, skipped_rows_text, warn_of_skipped
from ftswift.data.image_check import with_sound_images
from ftswift.data.reading import Reading
from ftswift.data.row_stream import RowStream
from ftswift.data.rows import Rows, read_rows
from ftswift.data.sources import locate, parse_spec
from ftswift.errors import InputError

logger = logging.getLogger(__name__)

HELD_OUT = "held_out"


@dataclass(frozen=True)
class Selection:
    train: Rows
    """Of a stream, only its first rows."""
    validation: dict[str, Rows]
    """By a name fit for a metric: one entry for each validation file."""
    stream: RowStream | None = None

    @property
    def whole(self) -> Rows:
        return Rows.joined([self.train, *self.validation.values()])

    @property
    def skipped(self) -> list[BadRow]:
        return list(dict.fromkeys(map(tuple, self.whole.skipped)))


def select_rows(args: Arguments, *, streaming: bool = False) -> Selection:
    reading, seed = Reading(args._group(ReadingOptions), args.system), args.dataset_seed
    stream = RowStream.of(args.dataset, reading) if streaming else None
    train = stream.first_rows() if stream else read_datasets(args.dataset, reading, seed=seed)
    validation = read_named(args.val_dataset, reading, seed=seed)
    if args.dataset_test_ratio:
        train, validation[HELD_OUT] = _split(train, args.dataset_test_ratio, seed)
    selection = Selection(train, validation, stream)
    reading.refuse_unused_columns(selection.whole.renamed)
    return selection


def read_named(specs: Sequence[str], reading: Reading, *, seed: int) -> dict[str, Rows]:
    """Validation files, each under a name fit for a metric."""
    named: dict[str, Rows] = {}
    for spec in specs:
        name = re.sub(r"\W+", "_", parse_spec(spec)[0].stem)
        while name in named:
            name += "_2"
        named[name] = read_datasets([spec], reading, seed=seed, for_training=False)
    return named


def read_datasets(specs: Sequence[str], reading: Reading, *, seed: int, for_training: bool = True) -> Rows:
    several = []
    for spec in specs:
        path, count = parse_spec(spec)
        rows = read_rows(locate(spec, for_training=for_training), reading)
        rows = with_sound_images(rows, skip_bad_rows=reading.options.skip_bad_rows)
        if count is not None and count > len(rows):
            logger.warning("%s has %d rows; they are repeated to make %d.", path, len(rows), count)
        several.append(rows if count is None else _sample(rows, count, seed))
    return Rows.joined(several)


def list_skipped(rows: Sequence[BadRow]) -> None:
    """For a command that has no folder of its own to list them in."""

    def write(folder: Path) -> dict[str, Any]:
        (folder / SKIPPED_FILE).write_text(skipped_rows_text(rows), encoding="utf-8")
        return {}

    if rows:
        warn_of_skipped(rows, cache.entry(None, write).folder / SKIPPED_FILE)


def _sample(rows: Rows, count: int, seed: int) -> Rows:
    copies, rest = divmod(count, len(rows))
    drawn = np.array(sorted(random.Random(seed).sample(range(len(rows)), rest)), dtype=int)
    return rows.at(np.concatenate([np.tile(np.arange(len(rows)), copies), drawn]))


def _split(rows: Rows, ratio: float, seed: int) -> tuple[Rows, Rows]:
    # By content, so that a repeated row is never on both sides.
    contents = rows.fact("content")
    distinct = np.sort(np.unique(contents, return_index=True)[1])
    count = max(1, round(len(distinct) * ratio))
    if count >= len(distinct):
        raise InputError(
            f"--dataset_test_ratio {ratio} leaves none of the {len(distinct)} distinct rows to train on; "
            "lower it or add rows."
        )
    held_out = np.zeros(len(rows), dtype=bool)
    held_out[distinct[random.Random(seed).sample(range(len(distinct)), count)]] = True
    return rows.where(~np.isin(contents, contents[held_out])), rows.where(held_out)
