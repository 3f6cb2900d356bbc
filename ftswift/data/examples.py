"""Stores tokenized examples in a memory-mapped Arrow file in the cache."""

import hashlib
import json
import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import partial
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from ftswift.data import cache
from ftswift.data.bad_rows import BadRow, BadRows
from ftswift.data.constants import IGNORE_INDEX, LABEL_WEIGHTS
from ftswift.data.rows import Rows, parse_cached_row
from ftswift.data.templates.encoder import Example, serialize_for_digest
from ftswift.data.templates.label_masking import BuildResult, ExampleBuilder, count_dropped
from ftswift.data.workers import map_in_order, usable_cores

EXAMPLES_FILE, COUNTS_FILE = "examples.arrow", "counts"
TOKEN_FIELDS, JSON_FIELDS = ("input_ids", "labels"), ("images", "columns", "partner")
FIELDS = (*TOKEN_FIELDS, *JSON_FIELDS)
BATCH_ROWS, BATCH_BYTES = 256, 2**19


class Examples(Sequence[Example]):
    """A data set of tokenized examples, read on demand from a cache entry."""

    def __init__(self, entry: cache.CacheEntry) -> None:
        self._entry = entry
        self._file = pa.ipc.open_file(pa.memory_map(str(entry.folder / EXAMPLES_FILE)))
        self._starts = [0, *accumulate(entry.summary["batches"])]
        self.lengths, self.label_counts, images = np.fromfile(entry.folder / COUNTS_FILE, "<i4").reshape(-1, 3).T
        self.modality_lengths = np.where(images > 0, self.lengths, -self.lengths)
        self.digest: str = entry.summary["digest"]
        self.skipped: list[BadRow] = entry.summary["skipped"]
        self.rows: int = entry.summary["rows"]
        """The number of rows that gave at least one example."""
        self.dropped = count_dropped(entry.summary["adjustments"])
        self.has_weights: bool = entry.summary["has_weights"]
        """Whether any label has a weight other than 1."""
        self._per_dataset: list[int] = entry.summary["per_dataset"]

    @property
    def dataset_ids(self) -> np.ndarray:
        """The number of the data set that each example comes from."""
        return np.repeat(np.arange(len(self._per_dataset)), self._per_dataset)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        index = range(len(self))[index]
        batch_index = bisect_right(self._starts, index) - 1
        batch = self._file.get_batch(batch_index)
        cells = {name: batch.column(name)[index - self._starts[batch_index]].as_py() for name in FIELDS}
        example = {name: cells[name] for name in TOKEN_FIELDS}
        return example | {name: json.loads(cells[name]) for name in JSON_FIELDS if cells[name]}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._entry,)


def tokenize(rows: Rows, builder: ExampleBuilder, name: str, *, skip_bad_rows: bool, processes: int | None) -> Examples:
    """Tokenizes rows into the cache, and logs what was truncated or dropped, on a cache hit too."""
    encoder = builder.encoder
    settings = [getattr(builder, each.name) for each in fields(builder) if each.name != "encoder"]
    key = rows.key, type(builder).__name__, settings, encoder.template.fingerprint, encoder.is_encoder_decoder
    vision_key = encoder.vision and encoder.vision.fingerprint
    entry = cache.get_or_build(
        (key, vision_key, skip_bad_rows),
        partial(_write_examples, rows, builder, skip_bad_rows, processes),
    )
    builder.report(entry.summary["adjustments"], rows=len(rows), examples=sum(entry.summary["batches"]), name=name)
    return Examples(entry)


@dataclass(frozen=True)
class _Batch:
    """One batch of examples, serialized in the worker so that the writing process has little to do."""

    dataset: int
    rows: int
    has_weights: bool
    table: Any
    counts: bytes
    digest_input: bytes
    stats: BuildResult


def _write_examples(
    rows: Rows, builder: ExampleBuilder, skip: bool, processes: int | None, folder: Path
) -> dict[str, Any]:
    digest, bad, sizes, any_good, rows_used = hashlib.sha256(), BadRows(skip=skip), [], False, 0
    adjustments: Counter[str] = Counter()
    per_dataset, has_weights = [0] * len(rows.parts), False
    processes = min(processes or usable_cores(), math.ceil(len(rows) / BATCH_ROWS))
    schema = pa.schema([(name, pa.list_(pa.int32()) if name in TOKEN_FIELDS else pa.binary()) for name in FIELDS])
    with (
        (folder / EXAMPLES_FILE).open("wb") as file,
        pa.ipc.new_file(file, schema) as writer,
        (folder / COUNTS_FILE).open("wb") as counts,
        tqdm(total=len(rows), desc="Tokenizing", unit="row", delay=2, leave=False, disable=None) as bar,
    ):
        for batch in map_in_order(partial(_tokenize_batch, builder), _batches(rows), processes):
            writer.write_batch(batch.table)
            sizes.append(len(batch.table))
            per_dataset[batch.dataset] += len(batch.table)
            has_weights |= batch.has_weights
            counts.write(batch.counts)
            digest.update(batch.digest_input)
            adjustments.update(batch.stats.adjustments)
            for origin, cause in batch.stats.bad_rows:
                bad.add(origin, cause)
            any_good |= len(batch.stats.bad_rows) < batch.rows
            rows_used += batch.stats.rows
            bar.update(batch.rows)
    bad.raise_unless_skipped(any_good=any_good)
    return {
        "description": f"tokens of {sum(sizes):,} examples, from {rows.descriptions[0]}"
        + ", ..." * (len(rows.parts) > 1),
        "batches": sizes,
        "per_dataset": per_dataset,
        "has_weights": has_weights,
        "digest": digest.hexdigest(),
        "rows": rows_used,
        "adjustments": adjustments,
        "skipped": bad.listed,
    }


def _batches(rows: Rows) -> Iterator[tuple[int, list[bytes]]]:
    """Yields batches of rows, each with the number of the one data set that it is from."""
    for dataset, part in enumerate(rows.parts):
        lines = Rows((part,)).lines()
        while batch := _next_batch(lines):
            yield dataset, batch


def _next_batch(lines: Iterator[bytes]) -> list[bytes]:
    batch, size = [], 0
    for line in islice(lines, BATCH_ROWS):
        batch.append(line)
        if (size := size + len(line)) > BATCH_BYTES:
            break
    return batch


def _tokenize_batch(builder: ExampleBuilder, numbered: tuple[int, list[bytes]]) -> _Batch:
    dataset, lines = numbered
    result = builder.build([parse_cached_row(line) for line in lines])
    ids, labels = [row["input_ids"] for row in result.examples], [row["labels"] for row in result.examples]
    images = [row.get("images", []) for row in result.examples]
    partners = [row.get("partner") for row in result.examples]
    counts = [
        (max(len(tokens), len(partner["input_ids"]) if partner else 0), len(row) - row.count(IGNORE_INDEX), len(media))
        for tokens, row, media, partner in zip(ids, labels, images, partners, strict=True)
    ]
    columns = [row.get("columns") for row in result.examples]
    arrays = [_token_array(ids), _token_array(labels), _json_array(images), _json_array(columns), _json_array(partners)]
    return _Batch(
        dataset=dataset,
        rows=len(lines),
        has_weights=any(LABEL_WEIGHTS in names for names in columns if names),
        table=pa.RecordBatch.from_arrays(arrays, names=FIELDS),
        counts=np.array(counts, "<i4").tobytes(),
        digest_input=b"".join(map(serialize_for_digest, result.examples)),
        stats=BuildResult([], result.adjustments, result.bad_rows, result.counts),
    )


def _json_array(values: Sequence[Any]) -> Any:
    cells = [json.dumps(value).encode() if value else b"" for value in values]
    offsets = np.fromiter(accumulate(map(len, cells), initial=0), np.int32)
    return pa.Array.from_buffers(pa.binary(), len(cells), [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(cells))])


def _token_array(lists: list[list[int]]) -> Any:
    """Builds the array from buffers, because `pa.array` imports pandas if it is installed."""
    offsets = np.fromiter(accumulate(map(len, lists), initial=0), np.int32)
    tokens = np.fromiter(chain.from_iterable(lists), np.int32, offsets[-1])
    values = pa.Array.from_buffers(pa.int32(), len(tokens), [None, pa.py_buffer(tokens)])
    return pa.Array.from_buffers(pa.list_(pa.int32()), len(lists), [None, pa.py_buffer(offsets)], children=[values])
