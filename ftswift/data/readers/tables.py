"""What text tables and spreadsheets share: finding the header, and naming the cells by it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from ftswift.data.bad_rows import BadRowError
from ftswift.data.formats.row_shapes import MAP_THEM, RowReader
from ftswift.data.formats.values import fold, quoted
from ftswift.utils.errors import InputError

HEADER_WITHIN = 50
"""Rows of titles and notes that may stand above the header."""
Cells = Sequence[Any]


@dataclass(frozen=True)
class Header:
    score: int
    number: int
    cells: Cells


def find_header(rows: Iterable[tuple[int, Cells | BadRowError]], reader: RowReader) -> Header | None:
    """The first row that names the most. Without any known name it has a score of 0, and is the first of the widest."""
    headers = [
        Header(reader.header_score(map(fold, cells)), number, cells)
        for number, cells in rows
        if not isinstance(cells, BadRowError) and _filled(cells)
    ]
    best = max(headers, key=lambda header: (header.score, 0 if header.score else _filled(header.cells)), default=None)
    if best is None or reader.names_a_pair(map(fold, best.cells)):
        return best
    # One known word below a full row of the same width is a value, not a column's name.
    full = (header for header in headers if 1 < len(best.cells) == _filled(header.cells))
    return next((header for header in full if header.number < best.number), best)


def refuse_headerless(name: str, header: Header | None) -> NoReturn:
    if header is None:
        raise InputError(f"{name} is empty: it has no rows. It needs a header, such as question,answer, and rows.")
    names = ", ".join(quoted(cell) for cell in header.cells[:8] if fold(cell))
    raise InputError(
        f"{name}: the columns ({names}) do not say which is the question and the answer. If that is the header, "
        f"{MAP_THEM}; if there is none, add one."
    )


def named_rows(
    rows: Iterable[tuple[int, Cells | BadRowError]], header: Header, place: str, reader: RowReader, *, spills: bool
) -> Iterator[tuple[str, Any]]:
    """In a table that `spills`, a cell past the header's last is the rest of one that lacks its quotes."""
    names = [fold(cell) for cell in header.cells]
    for name in filter(reader.knows, names):
        if names.count(name) > 1:
            raise InputError(f"{place} {header.number}: the column {name!r} is given twice; keep one.")
    named = max(index for index, name in enumerate(names) if name) + 1
    for number, cells in rows:
        if number <= header.number:
            continue
        origin = f"{place} {number}"
        if isinstance(cells, BadRowError):
            yield origin, cells
        elif spills and _filled(cells[named:]) and (len(cells) > len(names) or _was_one_sentence(cells)):
            advice = "put quotes around a cell that holds the separator"
            yield origin, BadRowError(f"the row has {len(cells)} cells, and the header {named}; {advice}")
        elif _filled(cells) and not (fold(cells[0]) == names[0] and list(map(fold, cells)) == names):  # joined files
            yield origin, {name: cells[index] if index < len(cells) else "" for index, name in enumerate(names) if name}


def _was_one_sentence(cells: Cells) -> bool:
    """Under an unnamed column, a cell may be a note. But a space after a comma is how sentences are typed."""
    return any(cell.startswith(" ") for cell in cells[1:])


def _filled(cells: Cells) -> int:
    return sum(not isinstance(cell, str) or bool(cell.strip()) for cell in cells)
