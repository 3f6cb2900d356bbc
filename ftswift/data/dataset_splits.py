"""Which rows train and which validate."""

import logging
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ftswift.arguments.data import DatasetOptions
from ftswift.data import cache
from ftswift.data.bad_rows import BadRow, skipped_rows_text, warn_of_skipped
from ftswift.data.conversation_reader import ConversationReader
from ftswift.data.images.validation import with_sound_images
from ftswift.data.readers.sources import find_sources, parse_spec
from ftswift.data.row_stream import RowStream
from ftswift.data.rows import Rows, read_rows
from ftswift.data.validation_split import split, without_trained
from ftswift.storage.file_names import SKIPPED_FILE

logger = logging.getLogger(__name__)

HELD_OUT = "held_out"


@dataclass(frozen=True)
class DatasetSplits:
    train: Rows
    """Of a stream, only its first rows."""
    validation: dict[str, Rows]
    """By a name fit for a metric: one entry for each validation file."""
    stream: RowStream | None
    files_digest: str
    trained: np.ndarray = field(default_factory=lambda: np.empty(0, "<u8"))
    """The `content` of the rows that the model trains on, in this run or before it."""

    @property
    def all_rows(self) -> Rows:
        return Rows.joined([self.train, *self.validation.values()])

    @property
    def skipped(self) -> list[BadRow]:
        return list(dict.fromkeys(map(tuple, self.all_rows.skipped)))


def read_splits(
    options: DatasetOptions, val_dataset: Sequence[str], reading: ConversationReader, *, streaming: bool = False
) -> DatasetSplits:
    """Reads the training and validation files, with no row held out or removed yet."""
    seed = options.dataset_seed
    stream = RowStream.of(options.dataset, reading) if streaming else None
    train = stream.first_rows() if stream else read_datasets(options.dataset, reading, seed=seed)
    validation = read_named(val_dataset, reading, seed=seed)
    reading.refuse_unused_columns(Rows.joined([train, *validation.values()]).renamed)
    files = [
        stream.sketch() if stream and stream.reads_only_files else train.files,
        [rows.files for rows in validation.values()],
        [parse_spec(spec)[1] for spec in (*options.dataset, *val_dataset)],
    ]
    return DatasetSplits(train, validation, stream, cache.hash_of(repr(files)))


def separate_validation(
    read: DatasetSplits,
    *,
    test_ratio: float,
    seed: int,
    allow_overlap: bool,
    held_out: np.ndarray | None = None,
    trained_before: np.ndarray | None = None,
) -> DatasetSplits:
    """With no validation row that the model trains on. The arrays are an earlier run's, of rows' `content`."""
    train, validation = read.train, dict(read.validation)
    if test_ratio:
        train, validation[HELD_OUT] = split(train, test_ratio, seed, held_out)
    trained = np.union1d(train.metadata("content"), read.trained if trained_before is None else trained_before)
    if not allow_overlap:
        validation = without_trained(validation, trained)
    return replace(read, train=train, validation=validation, trained=trained)


def read_named(specs: Sequence[str], reading: ConversationReader, *, seed: int) -> dict[str, Rows]:
    """Validation files, each under a name fit for a metric."""
    named: dict[str, Rows] = {}
    for spec in specs:
        name = re.sub(r"\W+", "_", parse_spec(spec)[0].stem)
        while name in named:
            name += "_2"
        named[name] = read_datasets([spec], reading, seed=seed, for_training=False)
    return named


def read_datasets(specs: Sequence[str], reading: ConversationReader, *, seed: int, for_training: bool = True) -> Rows:
    several = []
    for spec in specs:
        path, count = parse_spec(spec)
        rows = read_rows(find_sources(spec, for_training=for_training), reading)
        rows = with_sound_images(rows, skip_bad_rows=reading.options.skip_bad_rows)
        if count is not None and count > len(rows):
            logger.warning("%s has %d rows; they are repeated to make %d.", path, len(rows), count)
        several.append(rows if count is None else _sample(rows, count, seed))
    return Rows.joined(several)


def report_skipped_rows(rows: Sequence[BadRow]) -> None:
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
