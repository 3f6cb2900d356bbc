"""Reads a run's data sets, samples them, and splits them into training and validation rows."""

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
from ftswift.data.bad_rows import BadRow, format_skipped_rows, warn_about_skipped
from ftswift.data.conversation_reader import ConversationReader
from ftswift.data.images.validation import check_images
from ftswift.data.readers.sources import find_sources, parse_spec
from ftswift.data.row_stream import RowStream
from ftswift.data.rows import Rows, read_rows
from ftswift.data.validation_split import remove_trained_rows, split_by_ratio
from ftswift.storage.file_names import SKIPPED_FILE

logger = logging.getLogger(__name__)

HELD_OUT_NAME = "held_out"


@dataclass(frozen=True)
class DatasetSplits:
    """A run's training and validation rows, before tokenization."""

    train: Rows
    """The training rows. For a stream, only its first rows."""
    validation: dict[str, Rows]
    """The rows of each validation file, by a name that can be part of a metric's."""
    stream: RowStream | None
    files_digest: str
    trained: np.ndarray = field(default_factory=lambda: np.empty(0, "<u8"))
    """The hashes of the rows that the model trains on, in this run or an earlier one."""

    @property
    def all_rows(self) -> Rows:
        """The training and validation rows together."""
        return Rows.concat([self.train, *self.validation.values()])

    @property
    def skipped(self) -> list[BadRow]:
        """The bad rows that were skipped in reading, each once."""
        return list(dict.fromkeys(map(tuple, self.all_rows.skipped)))


def read_splits(
    options: DatasetOptions, val_dataset: Sequence[str], reader: ConversationReader, *, streaming: bool = False
) -> DatasetSplits:
    """Reads the training and validation files, with no row held out or removed yet."""
    seed = options.dataset_seed
    stream = RowStream.from_specs(options.dataset, reader) if streaming else None
    sampling = seed if options.dataset_shuffle else None
    train = (
        stream.first_rows()
        if stream
        else read_datasets(options.dataset, reader, seed=sampling, limit=options.max_samples)
    )
    validation = read_validation_sets(val_dataset, reader, seed=seed)
    reader.check_columns_found(Rows.concat([train, *validation.values()]).renamed)
    files = [
        stream.fingerprint() if stream and stream.reads_only_files else train.files,
        [rows.files for rows in validation.values()],
        [parse_spec(spec)[1] for spec in (*options.dataset, *val_dataset)],
    ]
    return DatasetSplits(train, validation, stream, cache.hash_content(repr(files)))


def separate_validation(
    splits: DatasetSplits,
    *,
    test_ratio: float,
    seed: int,
    allow_overlap: bool,
    held_out: np.ndarray | None = None,
    trained_before: np.ndarray | None = None,
) -> DatasetSplits:
    """Holds out `test_ratio` of the rows, and removes the validation rows that the model trains on.

    `held_out` and `trained_before` are the row hashes of an earlier run.
    """
    train, validation = splits.train, dict(splits.validation)
    if test_ratio:
        train, validation[HELD_OUT_NAME] = split_by_ratio(train, test_ratio, seed, held_out)
    trained = np.union1d(train.metadata("hash"), splits.trained if trained_before is None else trained_before)
    if not allow_overlap:
        validation = remove_trained_rows(validation, trained)
    validation = {name: replace(rows, shows_spare_columns=True) for name, rows in validation.items()}
    return replace(splits, train=train, validation=validation, trained=trained)


def read_validation_sets(specs: Sequence[str], reader: ConversationReader, *, seed: int) -> dict[str, Rows]:
    """Reads validation files, each under a name that can be part of a metric's."""
    named: dict[str, Rows] = {}
    for spec in specs:
        name = re.sub(r"\W+", "_", parse_spec(spec)[0].stem)
        while name in named:
            name += "_2"
        named[name] = read_datasets([spec], reader, seed=seed, for_training=False)
    return named


def read_datasets(
    specs: Sequence[str],
    reader: ConversationReader,
    *,
    seed: int | None,
    for_training: bool = True,
    limit: int | None = None,
) -> Rows:
    """Reads and concatenates data sets, after checking their images and sampling those named as `FILE#N`.

    Each gives at most its first `limit` rows. Without a `seed`, a sample is a file's first rows.
    """
    datasets = []
    for spec in specs:
        path, count = parse_spec(spec)
        rows = read_rows(find_sources(spec, for_training=for_training), reader)
        rows = check_images(rows, skip_bad_rows=reader.options.skip_bad_rows)
        if count is not None and count > len(rows):
            logger.warning("%s has %d rows; they are repeated to make %d.", path, len(rows), count)
        rows = rows if count is None else _sample(rows, count, seed)
        datasets.append(rows if limit is None else rows.where(np.arange(len(rows)) < limit))
    return Rows.concat(datasets)


def report_skipped_rows(rows: Sequence[BadRow]) -> None:
    """Lists skipped rows in the cache and logs where, for a command that has no output folder."""

    def write(folder: Path) -> dict[str, Any]:
        (folder / SKIPPED_FILE).write_text(format_skipped_rows(rows), encoding="utf-8")
        return {"description": f"a list of {len(rows):,} skipped rows"}

    if rows:
        warn_about_skipped(rows, cache.get_or_build(None, write).folder / SKIPPED_FILE)


def _sample(rows: Rows, count: int, seed: int | None) -> Rows:
    copies, rest = divmod(count, len(rows))
    sampled = np.array(range(rest) if seed is None else sorted(random.Random(seed).sample(range(len(rows)), rest)), int)
    return rows.take(np.concatenate([np.tile(np.arange(len(rows)), copies), sampled]))
