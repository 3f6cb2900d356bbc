"""Finds a table's header and names its cells, for both CSV files and spreadsheets."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from ftswift.data.bad_rows import BadRowError
from ftswift.data.formats.row_parser import RowParser
from ftswift.data.formats.values import normalize_name, quoted
from ftswift.utils.errors import InputError

HEADER_SEARCH_ROWS = 50
"""How many rows are searched for the header. Titles and notes may stand above it."""
Cells = Sequence[Any]


@dataclass(frozen=True)
class Header:
    """A candidate header row, with its score from `RowParser.header_score` and its row number."""

    score: int
    number: int
    cells: Cells


def find_header(rows: Iterable[tuple[int, Cells | BadRowError]], parser: RowParser) -> Header | None:
    """Returns the first row with the best score. If no row has a known name, it is the first of the widest."""
    headers = [
        Header(parser.header_score(map(normalize_name, cells)), number, cells)
        for number, cells in rows
        if not isinstance(cells, BadRowError) and _count_filled(cells)
    ]
    best = max(
        headers, key=lambda header: (header.score, 0 if header.score else _count_filled(header.cells)), default=None
    )
    if best is None or parser.has_question_and_answer(map(normalize_name, best.cells)):
        return best
    # One known word below a full row of the same width is a value, not a column's name.
    full = (header for header in headers if 1 < len(best.cells) == _count_filled(header.cells))
    return next((header for header in full if header.number < best.number), best)


def raise_no_header(name: str, header: Header | None, parser: RowParser) -> NoReturn:
    """Raises the error for a table in which no row names known columns."""
    if header is None:
        raise InputError(f"{name} is empty: it has no rows. It needs a header, such as question,answer, and rows.")
    names = ", ".join(quoted(cell) for cell in header.cells[:8] if normalize_name(cell))
    raise InputError(
        f"{name}: the columns ({names}) do not say which is the question and the answer. If that is the header, "
        f"{parser.columns_advice}; if there is none, add one."
    )


def read_table_rows(
    rows: Iterable[tuple[int, Cells | BadRowError]],
    header: Header,
    place: str,
    parser: RowParser,
    *,
    check_overflow: bool,
) -> Iterator[tuple[str, Any]]:
    """Yields the origin of each row below the header, and its cells by column name.

    With `check_overflow`, a cell past the header's last is taken for the rest of a cell that lacks its quotes.
    """
    names = [normalize_name(cell) for cell in header.cells]
    for name in filter(parser.is_known_column, names):
        if names.count(name) > 1:
            raise InputError(f"{place} {header.number}: the column {name!r} is given twice; keep one.")
    width = max(index for index, name in enumerate(names) if name) + 1
    for number, cells in rows:
        if number <= header.number:
            continue
        origin = f"{place} {number}"
        if isinstance(cells, BadRowError):
            yield origin, cells
        elif check_overflow and _count_filled(cells[width:]) and (len(cells) > len(names) or _is_split_sentence(cells)):
            advice = "put quotes around a cell that holds the separator"
            yield origin, BadRowError(f"the row has {len(cells)} cells, and the header {width}; {advice}")
        elif _count_filled(cells) and not (
            normalize_name(cells[0]) == names[0] and list(map(normalize_name, cells)) == names
        ):
            # A row that repeats the header comes from concatenating files, and is skipped.
            yield origin, {name: cells[index] if index < len(cells) else "" for index, name in enumerate(names) if name}


def _is_split_sentence(cells: Cells) -> bool:
    """Tells a split sentence from a note in an unnamed column, by the space that follows a typed comma."""
    return any(cell.startswith(" ") for cell in cells[1:])


def _count_filled(cells: Cells) -> int:
    return sum(not isinstance(cell, str) or bool(cell.strip()) for cell in cells)
