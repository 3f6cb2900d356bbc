"""Chooses the reader for a file: by its first bytes, and for text by its suffix or first character."""

import gzip
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import Any

from ftswift.data import cache
from ftswift.data.formats.row_parser import RowParser
from ftswift.data.readers.delimited import read_delimited_rows
from ftswift.data.readers.json_text import read_json_rows, unwrap_rows
from ftswift.data.readers.text_lines import read_text_lines
from ftswift.utils.errors import InputError
from ftswift.utils.text_files import read_text_chunks

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
SUFFIXES = (*JSON_SUFFIXES[:2], ".parquet", ".arrow", ".json", *TABLE_SUFFIXES, ".xlsx")
"""The suffixes of data files in a folder or repo, in order of preference where it has several kinds."""
JSON_START = re.compile(r'\s*(\{\s*"|\[\s*\{)')
COLUMNAR = {b"PAR1": "Parquet", b"ARROW1": "Arrow", b"\xff\xff\xff\xff": "Arrow stream"}
UNSUPPORTED = {
    b"\xd0\xcf\x11\xe0": "is an old or password-protected Excel file; save it as xlsx or CSV",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd; unpack it, or use gzip",
    b"\xfd7zXZ": "is compressed with xz; unpack it, or use gzip",
    b"BZh91AY": "is compressed with bzip2; unpack it, or use gzip",
    b"%PDF": "is a PDF; put its text into JSONL or CSV rows",
    b"version https://git-lfs": "is a Git LFS pointer, not the data; run git lfs pull",
}


def data_suffix(name: str) -> str:
    """Returns a file name's suffix in lower case, ignoring `.gz`."""
    return "." + name.lower().removesuffix(".gz").rpartition(".")[2]


def read_file_rows(
    file: Any, name: str, parser: RowParser, *, encoding: str | None, sheet: str | None
) -> Iterator[tuple[str, Any]]:
    """Yields each row's origin, and the row or its `BadRowError`, from a file of any supported type."""
    if encoding and not file.seekable():  # a pipe, and the check for UTF-8 has to rewind
        with tempfile.TemporaryFile(dir=cache.get_folder()) as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield from read_file_rows(copy, name, parser, encoding=encoding, sheet=sheet)
        return
    if not file.peek(2).startswith(b"\x1f\x8b"):
        yield from _rows(file, name, parser, encoding, sheet)
        return
    try:
        with gzip.GzipFile(fileobj=file) as unpacked:
            yield from _rows(unpacked, name, parser, encoding, sheet)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{name} is a damaged gzip file, perhaps cut short. Copy it again.") from error


def _rows(
    file: Any, name: str, parser: RowParser, encoding: str | None, sheet: str | None
) -> Iterator[tuple[str, Any]]:
    start = file.peek(32)
    if reason := next((reason for magic, reason in UNSUPPORTED.items() if start.startswith(magic)), None):
        raise InputError(f"{name} {reason}.")
    # These two libraries load slowly, so only for a file that needs them.
    if start.startswith(b"PK\x03\x04"):
        from ftswift.data.readers.workbook import read_workbook_rows

        return read_workbook_rows(file, name, sheet, parser)
    if sheet is not None:
        raise InputError(f"{name} is not a workbook, so it has no sheet {sheet!r}; give the file's name alone.")
    if kind := next((kind for magic, kind in COLUMNAR.items() if start.startswith(magic)), None):
        from ftswift.data.readers.columnar import read_columnar_rows

        return read_columnar_rows(file, name, kind)
    chunks = read_text_chunks(file, name, encoding, hint=", or name its own, as in --encoding gbk or --encoding cp1252")
    first, suffix = next(chunks, ""), data_suffix(name)
    chunks = chain([first], chunks)
    if suffix == ".txt" and not JSON_START.match(first):
        return read_text_lines(chunks, name, parser)
    if suffix in JSON_SUFFIXES or (suffix not in TABLE_SUFFIXES and first.lstrip()[:1] in "{["):
        return unwrap_rows(read_json_rows(chunks, name), parser)
    return read_delimited_rows(chunks, name, parser, tabs_first=suffix == ".tsv")
