"""Which container a file is: by its first bytes, and for text by its name or first character."""

import gzip
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import Any

from ftswift.data import cache
from ftswift.data.formats.row_shapes import RowReader
from ftswift.data.readers.delimited import delimited_rows
from ftswift.data.readers.json_text import json_rows
from ftswift.utils.errors import InputError, one_line
from ftswift.utils.text_files import read_text_chunks

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
SUFFIXES = (*JSON_SUFFIXES[:2], ".parquet", ".arrow", ".json", *TABLE_SUFFIXES, ".xlsx")
"""Of the files in a folder or repo that are data, in the order of choice where it has several kinds."""
COLUMNAR = {b"PAR1": "Parquet", b"ARROW1": "Arrow", b"\xff\xff\xff\xff": "Arrow stream"}
UNREAD = {
    b"\xd0\xcf\x11\xe0": "is an old or password-protected Excel file; save it as xlsx or CSV",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd; unpack it, or use gzip",
    b"\xfd7zXZ": "is compressed with xz; unpack it, or use gzip",
    b"BZh91AY": "is compressed with bzip2; unpack it, or use gzip",
    b"%PDF": "is a PDF; put its text into JSONL or CSV rows",
    b"version https://git-lfs": "is a Git LFS pointer, not the data; run git lfs pull",
}


def suffix_of(name: str) -> str:
    return "." + name.lower().removesuffix(".gz").rpartition(".")[2]


def file_rows(
    file: Any, name: str, reader: RowReader, *, encoding: str | None, sheet: str | None
) -> Iterator[tuple[str, Any]]:
    """Each row's origin, and the row or its `BadRowError`."""
    if encoding and not file.seekable():  # a pipe, and the check for UTF-8 has to rewind
        with tempfile.TemporaryFile(dir=cache.folder()) as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield from file_rows(copy, name, reader, encoding=encoding, sheet=sheet)
        return
    if not file.peek(2).startswith(b"\x1f\x8b"):
        yield from _rows(file, name, reader, encoding, sheet)
        return
    try:
        with gzip.GzipFile(fileobj=file) as unpacked:
            yield from _rows(unpacked, name, reader, encoding, sheet)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{name} is a damaged gzip file ({one_line(error)}). Copy it again.") from error


def _rows(
    file: Any, name: str, reader: RowReader, encoding: str | None, sheet: str | None
) -> Iterator[tuple[str, Any]]:
    start = file.peek(32)
    if reason := next((reason for magic, reason in UNREAD.items() if start.startswith(magic)), None):
        raise InputError(f"{name} {reason}.")
    # These two libraries load slowly, so only for a file that needs them.
    if start.startswith(b"PK\x03\x04"):
        from ftswift.data.readers.workbook import workbook_rows

        return workbook_rows(file, name, sheet, reader)
    if sheet is not None:
        raise InputError(f"{name} is not a workbook, so it has no sheet {sheet!r}; give the file's name alone.")
    if kind := next((kind for magic, kind in COLUMNAR.items() if start.startswith(magic)), None):
        from ftswift.data.readers.columnar import columnar_rows

        return columnar_rows(file, name, kind)
    chunks = read_text_chunks(file, name, encoding, hint=", or name its own, as in --encoding gbk or --encoding cp1252")
    first, suffix = next(chunks, ""), suffix_of(name)
    chunks = chain([first], chunks)
    if suffix in JSON_SUFFIXES or (suffix not in TABLE_SUFFIXES and first.lstrip()[:1] in "{["):
        return json_rows(chunks, name)
    return delimited_rows(chunks, name, reader, tabs_first=suffix == ".tsv")
