"""Reads Parquet and Arrow files."""

from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from ftswift.data.formats.values import MAX_ROW_CHARACTERS, TOO_LARGE, without_nulls
from ftswift.utils.errors import InputError, one_line

BATCH_ROWS = 512


def read_columnar_rows(file: IO[bytes], name: str, kind: str) -> Iterator[tuple[str, Any]]:
    """Yields each row's origin and the row, from a file whose `kind` is Parquet, Arrow or Arrow stream."""
    number = 0
    try:
        for batch in _batches(file, name, kind):
            if len(set(names := batch.schema.names)) < len(names):
                raise ValueError(f"the column {max(names, key=names.count)!r} is given twice")
            for start in range(0, len(batch), BATCH_ROWS):
                for row in _with_short_floats(batch.slice(start, BATCH_ROWS)).to_pylist():
                    number += 1
                    yield f"{name}, row {number}", {key: without_nulls(value) for key, value in row.items()}
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError, MemoryError) as error:
        cause = "a size in it is too large" if isinstance(error, OverflowError | MemoryError) else one_line(error, 120)
        raise InputError(f"{name} is not a valid {kind} file ({cause}). Write it again.") from error


def _batches(file: IO[bytes], name: str, kind: str) -> Iterator[Any]:
    if kind == "Parquet":
        _refuse_huge_rows((parquet := pq.ParquetFile(file)).metadata, name)
        batches = parquet.iter_batches(BATCH_ROWS, use_threads=False)
    elif kind == "Arrow stream":
        batches = pa.ipc.open_stream(file)
    else:
        reader = pa.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    for batch in batches:
        batch.validate(full=True)  # damaged offsets would crash the process
        yield batch


def _refuse_huge_rows(metadata: Any, name: str) -> None:
    """Raises, before anything is unpacked, if a row group's size proves that one of its rows is past the limit."""
    first = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        if group.total_byte_size > 4 * MAX_ROW_CHARACTERS * max(group.num_rows, 1):  # up to 4 bytes a character
            raise InputError(f"{name}, one of rows {first} to {first + group.num_rows - 1}: {TOO_LARGE}.")
        first += group.num_rows


def _with_short_floats(batch: Any) -> Any:
    """Widens float32 by its shortest decimal form, or Python would show 0.1 as 0.10000000149011612."""
    columns = [c.cast(pa.string()).cast(pa.float64()) if c.type == pa.float32() else c for c in batch.columns]
    return pa.RecordBatch.from_arrays(columns, names=batch.schema.names)
