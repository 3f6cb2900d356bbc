"""Reads a `.txt` of documents, one to a line. Spreadsheets save tables under that suffix too."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from ftswift.data.formats.row_parser import RowParser
from ftswift.data.formats.values import normalize_name
from ftswift.data.readers.delimited import SEPARATORS, read_delimited_rows, split_lines
from ftswift.data.readers.tables import HEADER_SEARCH_ROWS


def read_text_lines(chunks: Iterator[str], name: str, parser: RowParser) -> Iterator[tuple[str, Any]]:
    """Yields each line that is not blank as a row of plain text, or the rows of a table."""
    lines = split_lines(chunks, name)
    first_lines = list(islice(lines, HEADER_SEARCH_ROWS))
    lines = chain(first_lines, lines)
    if _is_table([line for line in first_lines if line.strip()], parser):
        yield from read_delimited_rows(lines, name, parser, tabs_first=False)
        return
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield f"{name}, line {number}", {"text": line.rstrip()}


def _is_table(lines: list[str], parser: RowParser) -> bool:
    """Prose may have a known word between commas, so one alone counts only in a first line that looks like CSV."""
    for separator in SEPARATORS:
        rows = [[normalize_name(cell).strip('"') for cell in line.split(separator)] for line in lines]
        begins_with_header = rows and f"{separator} " not in lines[0] and parser.header_score(rows[0])
        if begins_with_header or any(map(parser.has_question_and_answer, rows)):
            return True
    # A header of unknown names, for which the table's reader gives advice.
    return sum("\t" in line.strip() for line in lines) > len(lines) / 2
