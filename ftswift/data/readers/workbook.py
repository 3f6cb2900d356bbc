"""Reads xlsx files. A cell's value is the text that the sheet shows."""

import re
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import islice
from typing import IO, Any
from xml.etree.ElementTree import iterparse

import openpyxl
from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries

from ftswift.data.bad_rows import BadRowError
from ftswift.data.formats.row_parser import RowParser
from ftswift.data.formats.values import TOO_LARGE, to_text
from ftswift.data.readers.tables import HEADER_SEARCH_ROWS, Cells, find_header, raise_no_header, read_table_rows
from ftswift.data.readers.workbook_limits import HUGE_TEXT_MARK, without_huge_texts
from ftswift.utils.errors import InputError

ESCAPED_SPACE = re.compile("_x(000[9AD])_")
PLAIN_FORMAT = re.compile(r"(?P<grouped>#,##)?(?P<digits>0+)(?:\.(?P<decimals>0+))?(?P<percent>%?)")


def read_workbook_rows(
    file: IO[bytes], name: str, sheet_name: str | None, parser: RowParser
) -> Iterator[tuple[str, Any]]:
    """Yields each row's origin and the row, from the named sheet or else the one visible sheet with a header."""
    with _as_input_error(name), warnings.catch_warnings(action="ignore", category=UserWarning):  # about styles
        book = openpyxl.load_workbook(without_huge_texts(file, name), read_only=True, data_only=True)
    with closing(book):
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        if sheet_name is not None:
            sheets = [sheet for sheet in book.worksheets if sheet.title.strip().lower() == sheet_name.strip().lower()]
            if not sheets:
                raise InputError(f"{name} has no sheet {sheet_name!r}; it has {', '.join(book.sheetnames)}.")
        found = [(find_header(islice(_rows(sheet, name), HEADER_SEARCH_ROWS), parser), sheet) for sheet in sheets]
        with_header = [(header, sheet) for header, sheet in found if header is not None]
        best = max((header.score for header, _ in with_header), default=0)
        if not best:
            raise_no_header(
                name, max((header for header, _ in with_header), key=lambda h: len(h.cells), default=None), parser
            )
        (header, sheet), *others = [(header, sheet) for header, sheet in with_header if header.score == best]
        if others:
            raise InputError(
                f"{name} has rows on the sheets {sheet.title!r} and {others[0][1].title!r}. Name each one to read, "
                f"as in '{name}:{sheet.title}'."
            )
        parser.unused.update(f"the sheet {other.title}" for _, other in with_header if other is not sheet)
        rows = _fill_merged_cells(_rows(sheet, name), sheet, name)
        yield from read_table_rows(rows, header, f"{name}, sheet {sheet.title}, row", parser, check_overflow=False)


def _rows(sheet: Any, name: str) -> Iterator[tuple[int, Cells]]:
    sheet.reset_dimensions()  # some programs store wrong ones, which would hide rows
    with _as_input_error(name):
        for number, cells in enumerate(sheet.iter_rows(), start=1):
            yield number, [_cell_text(cell) for cell in cells]


def _fill_merged_cells(rows: Iterator[tuple[int, Cells]], sheet: Any, name: str) -> Iterator[tuple[int, Cells]]:
    """Repeats a vertically merged cell in each of its rows, and marks a formula without a result as an error."""
    with _as_input_error(name):
        merged, uncomputed = _find_merges_and_formulas(sheet)
    open_merges: dict[int, tuple[int, Any]] = {}
    for number, values in rows:
        cells = dict(enumerate(values, start=1))
        for column in uncomputed.get(number, ()):
            cells[column] = BadRowError("a formula has no saved result; open the file in a spreadsheet, and save it")
        open_merges |= {column: (last, cells.get(column, "")) for column, last in merged.get(number, {}).items()}
        cells |= {column: value for column, (last, value) in open_merges.items() if number <= last}
        yield number, [cells.get(column, "") for column in range(1, max(cells, default=0) + 1)]


def _find_merges_and_formulas(sheet: Any) -> tuple[dict[int, dict[int, int]], dict[int, list[int]]]:
    """Reads from the sheet's XML what openpyxl's read-only mode hides.

    Returns, by row: the last row of each merge that begins in it, by column; and the columns of formulas with no
    result.
    """
    merged: dict[int, dict[int, int]] = {}
    uncomputed: dict[int, list[int]] = {}
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            tag = element.tag.rpartition("}")[2]
            if tag == "mergeCell":
                column, first, _, last = range_boundaries(element.attrib["ref"])
                merged.setdefault(first, {})[column] = last
            elif tag == "c" and element.find("{*}f") is not None and "r" in element.attrib:
                if not element.findtext("{*}v") and element.get("t") != "str":
                    row, column = coordinate_to_tuple(element.attrib["r"])
                    uncomputed.setdefault(row, []).append(column)
            elif tag == "row":
                element.clear()
    return merged, uncomputed


def _cell_text(cell: Any) -> str | BadRowError:
    value = cell.value
    if cell.data_type == "e":
        return BadRowError(f"cell {cell.coordinate} shows the error {value}; fix its formula")
    if isinstance(value, str) and HUGE_TEXT_MARK in value:
        return BadRowError(TOO_LARGE)
    if isinstance(value, str):
        return ESCAPED_SPACE.sub(lambda escape: chr(int(escape[1], 16)), value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _format_number(value, cell.number_format or "")
    return to_text(value, "the cell")


def _format_number(value: float, number_format: str) -> str:
    # A spreadsheet shows 15 digits, and the rest is rounding noise.
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    if (form := PLAIN_FORMAT.fullmatch(number_format)) is None:
        return f"{number:f}"
    decimals = len(form["decimals"] or "")
    width = (number < 0) + len(form["digits"]) + (decimals and decimals + 1)
    with localcontext(rounding=ROUND_HALF_UP):
        return format(number, f"0{width}{',' if form['grouped'] else ''}.{decimals}{form['percent'] or 'f'}")


@contextmanager
def _as_input_error(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the zip and XML readers under openpyxl raise a dozen kinds
        raise InputError(f"{name} is a damaged workbook, or another zip file. Save it as xlsx or CSV.") from error
