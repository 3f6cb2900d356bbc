"""Reads JSON objects (one to a line, pretty-printed, or in an array) without loading the whole file."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ftswift.data.bad_rows import BadRowError
from ftswift.data.formats.keys import WRAPPER_KEYS
from ftswift.data.formats.row_parser import RowParser
from ftswift.data.formats.values import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    is_too_deep,
    json_decoder,
    normalize_name,
)
from ftswift.utils.errors import InputError

SEPARATORS = re.compile(r"[\s,\ufeff]*")
ARRAY_OF_ROWS = re.compile(r"\[\s*(?:[{\]]|\Z)")
MAX_PARTIAL_TOKEN = 16
NOT_JSON = {"```": "a Markdown code fence", "//": "a comment", "/*": "a comment", "#": "a comment"}


def read_json_rows(chunks: Iterator[str], name: str) -> Iterator[tuple[str, Any]]:
    """Yields each row's origin and the row, or its `BadRowError` if it cannot be parsed."""
    scanner, in_array, items = _JsonScanner(chunks), False, 0
    last_line = 0
    while scanner.skip_separators():
        if scanner.next_character == "]" if in_array else ARRAY_OF_ROWS.match(scanner.buffer, scanner.position):
            scanner.move_to(scanner.position + 1)
            in_array, items = not in_array, 0
            continue
        items += 1
        origin = f"{name}, line {scanner.line}" + (f", item {items}" if in_array and scanner.line == last_line else "")
        last_line = scanner.line
        try:
            yield origin, scanner.value(origin)
        except BadRowError as error:
            if in_array:  # where the next row starts is then a guess
                raise InputError(f"{origin}: {error}.") from error
            yield origin, error
            scanner.skip_row()
    if in_array:
        raise InputError(
            f"{name}, line {scanner.line}: the JSON array never ends, so the file is cut short. Copy it again."
        )


def unwrap_rows(rows: Iterator[tuple[str, Any]], parser: RowParser) -> Iterator[tuple[str, Any]]:
    """Replaces an object such as `{"data": [...]}`, which has no key of a row, with the rows in its list."""
    for origin, row in rows:
        if not isinstance(row, dict) or any(parser.is_known_column(normalize_name(key)) for key in row):
            yield origin, row
            continue
        lists = [key for key, value in row.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
        if len(lists) == 1 and normalize_name(lists[0]) in WRAPPER_KEYS:
            for number, item in enumerate(row[lists[0]], 1):
                yield f'{origin}, item {number} of "{lists[0]}"', item
        else:
            yield origin, row


class _JsonScanner:
    """A cursor over a stream of JSON text, which counts lines."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self.buffer, self.position, self.line = "", 0, 1
        self._chunks, self._decoder, self._indent = chunks, json_decoder(), 0

    @property
    def next_character(self) -> str:
        return self.buffer[self.position]

    def move_to(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def skip_separators(self) -> bool:
        """Skips white space and commas, and returns False at the end of the file."""
        while (end := SEPARATORS.match(self.buffer, self.position).end()) == len(self.buffer):  # type: ignore[union-attr]
            self.move_to(max(self.position, end - 1024))  # enough is kept to see the next row's indentation
            if not self._read_more():
                self.move_to(len(self.buffer))
                return False
        if (line_end := self.buffer.rfind("\n", self.position, end)) >= 0:
            self._indent = end - line_end - 1
        self.move_to(end)
        return True

    def value(self, origin: str) -> Any:
        while True:
            try:
                value, end = self._decode()
                break
            except json.JSONDecodeError as error:
                is_incomplete = (
                    error.msg.startswith("Unterminated") or error.pos >= len(self.buffer) - MAX_PARTIAL_TOKEN
                )
                if is_incomplete and len(self.buffer) - self.position > MAX_ROW_CHARACTERS:
                    raise InputError(f"{origin}: {TOO_LARGE}.") from error
                if not (is_incomplete and self._read_more()):
                    raise BadRowError(self._explain(error)) from error
        self.move_to(end)
        return value

    def skip_row(self) -> None:
        """Skips to the next line that is indented no deeper, and does more than close this row."""
        next_row = re.compile(rf"\n[ \t]{{0,{self._indent}}}(?:\}}[ \t,]*(?=\{{)|(?=\ufeff|[^\s}}\]]))")
        while (found := next_row.search(self.buffer, self.position)) is None:
            self.move_to(max(self.position, len(self.buffer) - 1024))
            if not self._read_more():
                self.move_to(len(self.buffer))
                return
        self.move_to(found.end())

    def _decode(self) -> tuple[Any, int]:
        try:
            value, end = self._decoder.raw_decode(self.buffer, self.position)
        except RecursionError as error:
            raise BadRowError(TOO_DEEP) from error
        brackets = self.buffer.count("{", self.position, end) + self.buffer.count("[", self.position, end)
        if brackets > MAX_NESTING and is_too_deep(value):
            raise BadRowError(TOO_DEEP)
        if not isinstance(value, dict):
            raise BadRowError('the row is not a JSON object, such as {"question": "...", "answer": "..."}')
        return value, end

    def _explain(self, error: json.JSONDecodeError) -> str:
        for start, kind in NOT_JSON.items():
            if self.buffer.startswith(start, self.position):
                return f"{kind} is not valid JSON; remove the line"
        if error.pos == len(self.buffer) or self.buffer.startswith("\n{", error.pos - 1):
            return "not valid JSON (it ends before its brackets close); complete the row"
        lines = self.buffer.count("\n", self.position, error.pos)
        place = f"line {self.line + lines}" if lines else f"character {error.pos - self.position + 1} of the row"
        before, after = (
            self.buffer[self.position : error.pos].rstrip(),
            self.buffer[error.pos : error.pos + 2].lstrip(","),
        )
        if (before.endswith(",") and after[:1] in ("}", "]")) or "trailing comma" in error.msg:
            return f"not valid JSON (a comma after the last item, at {place}); remove it"
        return (
            f"not valid JSON ({error.msg.removesuffix(' position')}, at {place}); check its quotes, commas and brackets"
        )

    def _read_more(self) -> bool:
        """Doubles the unread part of the buffer, so that a long row is parsed only a few times."""
        pieces, wanted = [], max(len(self.buffer) - self.position, 1)
        while wanted > 0 and (chunk := next(self._chunks, None)) is not None:
            pieces.append(chunk)
            wanted -= len(chunk)
        if pieces:
            self.buffer, self.position = self.buffer[self.position :] + "".join(pieces), 0
        return bool(pieces)
