"""CSV and TSV. Every cell is text."""

import csv
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from ftswift.data.bad_rows import BadRowError
from ftswift.data.formats.row_shapes import RowReader
from ftswift.data.formats.values import MAX_ROW_CHARACTERS, TOO_LARGE
from ftswift.data.readers.tables import HEADER_WITHIN, Cells, find_header, named_rows, refuse_headerless
from ftswift.utils.errors import InputError

SEPARATORS = (",", "\t", ";", "|")
BAD_QUOTE = "a cell's quotes do not pair up; write a quote inside a quoted cell twice, and close the cell"


def delimited_rows(
    chunks: Iterator[str], name: str, reader: RowReader, *, tabs_first: bool
) -> Iterator[tuple[str, Any]]:
    """The separator is the one under which a row names known columns."""
    lines = _lines(chunks, name)
    top = list(islice(lines, HEADER_WITHIN))
    if top and top[0].startswith("```"):
        raise InputError(f"{name} begins with a Markdown code fence; remove the lines of backticks.")
    candidates = []
    for separator in sorted(SEPARATORS, key=lambda separator: tabs_first and separator != "\t"):
        # Line by line, so that a quote in a title cannot swallow the header.
        rows = (row for at, line in enumerate(top, 1) for row in _rows([line], at, separator, name, spaced=True))
        if header := find_header(rows, reader):
            candidates.append((header, separator))
    if not candidates:
        refuse_headerless(name, None)
    header, separator = max(candidates, key=lambda pair: (pair[0].score, len(pair[0].cells)))
    if not header.score:
        refuse_headerless(name, header)
    header_line = top[header.number - 1]
    spaced = separator != "\t" and 0 < header_line.count(f"{separator} ") == header_line.count(separator)
    body = _rows(chain(top[header.number :], lines), header.number + 1, separator, name, spaced=spaced)
    yield from named_rows(body, header, f"{name}, line", reader, spills=True)


def _rows(
    lines: Iterable[str], number: int, separator: str, name: str, *, spaced: bool
) -> Iterator[tuple[int, Cells | BadRowError]]:
    taken: list[str] = []

    def recorded() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    parser = csv.reader(recorded(), delimiter=separator, skipinitialspace=spaced, strict=True)
    while True:
        cells: Cells | BadRowError | None
        usual_limit = csv.field_size_limit(MAX_ROW_CHARACTERS)  # it is the whole process's
        try:
            cells = next(parser, None)
        except csv.Error as error:
            if len(taken) > 1 or "limit" in str(error):  # where the next row starts is then a guess
                raise InputError(
                    f"{name}, line {number}: {TOO_LARGE if 'limit' in str(error) else BAD_QUOTE}."
                ) from error
            # Many programs write tab-separated text with no quoting at all.
            cells = taken[0].removesuffix("\n").split("\t") if separator == "\t" else BadRowError(BAD_QUOTE)
        finally:
            csv.field_size_limit(usual_limit)
        if cells is None:
            return
        if separator == "\t" and len(taken) > 1 and not isinstance(cells, BadRowError) and _joins_rows(taken, cells):
            cells = BadRowError(f"a quoted cell runs on into the next row: {BAD_QUOTE}")
        yield number, cells
        number += len(taken)
        taken.clear()


def _joins_rows(lines: list[str], cells: Cells) -> bool:
    """Each line would be a whole row by itself. Code has tabs too, but at the start of its lines."""
    return len(cells) > 1 and all(line.lstrip().count("\t") == len(cells) - 1 for line in lines)


def _lines(chunks: Iterator[str], name: str) -> Iterator[str]:
    """Not `splitlines`, which also breaks at U+2028."""
    begun: list[str] = []
    number = 1
    for chunk in chunks:
        *ended, rest = chunk.split("\n")
        for piece in ended:
            yield "".join([*begun, piece, "\n"])
            begun.clear()
        number += len(ended)
        begun.append(rest)
        if sum(map(len, begun)) > MAX_ROW_CHARACTERS:
            raise InputError(f"{name}, line {number}: {TOO_LARGE}.")
    if any(begun):
        yield "".join(begun)
