"""Reads CSV and TSV files. Every cell is text."""

import csv
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from ftswift.data.bad_rows import BadRowError
from ftswift.data.formats.row_parser import RowParser
from ftswift.data.formats.values import MAX_ROW_CHARACTERS, TOO_LARGE
from ftswift.data.readers.tables import HEADER_SEARCH_ROWS, Cells, find_header, raise_no_header, read_table_rows
from ftswift.utils.errors import InputError

SEPARATORS = (",", "\t", ";", "|")
BAD_QUOTE = "a cell's quotes do not pair up; write a quote inside a quoted cell twice, and close the cell"


def read_delimited_rows(
    chunks: Iterator[str], name: str, parser: RowParser, *, tabs_first: bool
) -> Iterator[tuple[str, Any]]:
    """Yields each row's origin and the row. The separator is the one under which some line names known columns."""
    lines = split_lines(chunks, name)
    first_lines = list(islice(lines, HEADER_SEARCH_ROWS))
    if first_lines and first_lines[0].startswith("```"):
        raise InputError(f"{name} begins with a Markdown code fence; remove the lines of backticks.")
    candidates = []
    for separator in sorted(SEPARATORS, key=lambda separator: tabs_first and separator != "\t"):
        # Line by line, so that a quote in a title cannot swallow the header.
        rows = (
            row
            for number, line in enumerate(first_lines, 1)
            for row in _rows([line], number, separator, name, spaced=True)
        )
        if header := find_header(rows, parser):
            candidates.append((header, separator))
    if not candidates:
        raise_no_header(name, None, parser)
    header, separator = max(candidates, key=lambda pair: (pair[0].score, len(pair[0].cells)))
    if not header.score:
        raise_no_header(name, header, parser)
    header_line = first_lines[header.number - 1]
    spaced = separator != "\t" and 0 < header_line.count(f"{separator} ") == header_line.count(separator)
    body = _rows(chain(first_lines[header.number :], lines), header.number + 1, separator, name, spaced=spaced)
    yield from read_table_rows(body, header, f"{name}, line", parser, check_overflow=True)


def _rows(
    lines: Iterable[str], number: int, separator: str, name: str, *, spaced: bool
) -> Iterator[tuple[int, Cells | BadRowError]]:
    row_lines: list[str] = []

    def recorded() -> Iterator[str]:
        for line in lines:
            row_lines.append(line)
            yield line

    csv_reader = csv.reader(recorded(), delimiter=separator, skipinitialspace=spaced, strict=True)
    while True:
        cells: Cells | BadRowError | None
        previous_limit = csv.field_size_limit(MAX_ROW_CHARACTERS)  # the limit is global
        try:
            cells = next(csv_reader, None)
        except csv.Error as error:
            if len(row_lines) > 1 or "limit" in str(error):  # where the next row starts is then a guess
                raise InputError(
                    f"{name}, line {number}: {TOO_LARGE if 'limit' in str(error) else BAD_QUOTE}."
                ) from error
            # Many programs write tab-separated text with no quoting at all.
            cells = row_lines[0].removesuffix("\n").split("\t") if separator == "\t" else BadRowError(BAD_QUOTE)
        finally:
            csv.field_size_limit(previous_limit)
        if cells is None:
            return
        if (
            separator == "\t"
            and len(row_lines) > 1
            and not isinstance(cells, BadRowError)
            and _joins_rows(row_lines, cells)
        ):
            cells = BadRowError(f"a quoted cell runs on into the next row: {BAD_QUOTE}")
        yield number, cells
        number += len(row_lines)
        row_lines.clear()


def _joins_rows(lines: list[str], cells: Cells) -> bool:
    """Tells whether each line would be a complete row by itself. Code has tabs too, but at the start of its lines."""
    return len(cells) > 1 and all(line.lstrip().count("\t") == len(cells) - 1 for line in lines)


def split_lines(chunks: Iterator[str], name: str) -> Iterator[str]:
    """Splits at newlines only: `splitlines` also breaks at U+2028."""
    unfinished: list[str] = []
    number = 1
    for chunk in chunks:
        *ended, rest = chunk.split("\n")
        for piece in ended:
            yield "".join([*unfinished, piece, "\n"])
            unfinished.clear()
        number += len(ended)
        unfinished.append(rest)
        if sum(map(len, unfinished)) > MAX_ROW_CHARACTERS:
            raise InputError(f"{name}, line {number}: {TOO_LARGE}.")
    if any(unfinished):
        yield "".join(unfinished)
