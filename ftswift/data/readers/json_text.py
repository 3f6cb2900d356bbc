"""JSON objects, one to a line, pretty-printed one after another, or in an array. The file is never held whole."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ftswift.data.bad_rows import BadRowError
from ftswift.data.formats.values import MAX_NESTING, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LARGE, is_too_deep, json_decoder
from ftswift.utils.errors import InputError

GAP = re.compile(r"[\s,\ufeff]*")
ARRAY_OF_ROWS = re.compile(r"\[\s*(?:[{\]]|\Z)")
LONGEST_CUT_TOKEN = 16
NOT_JSON = {"```": "a Markdown code fence", "//": "a comment", "/*": "a comment", "#": "a comment"}


def json_rows(chunks: Iterator[str], name: str) -> Iterator[tuple[str, Any]]:
    """A row that cannot be parsed comes as its `BadRowError`."""
    text, in_array, items = _Text(chunks), False, 0
    last_line = 0
    while text.skip_gap():
        if text.next_character == "]" if in_array else ARRAY_OF_ROWS.match(text.buffer, text.at):
            text.move_to(text.at + 1)
            in_array, items = not in_array, 0
            continue
        items += 1
        origin = f"{name}, line {text.line}" + (f", item {items}" if in_array and text.line == last_line else "")
        last_line = text.line
        try:
            yield origin, text.value(origin)
        except BadRowError as fault:
            if in_array:  # where the next row starts is then a guess
                raise InputError(f"{origin}: {fault}.") from fault
            yield origin, fault
            text.skip_row()
    if in_array:
        raise InputError(
            f"{name}, line {text.line}: the JSON array never ends, so the file is cut short. Copy it again."
        )


class _Text:
    def __init__(self, chunks: Iterator[str]) -> None:
        self.buffer, self.at, self.line = "", 0, 1
        self._chunks, self._decoder, self._indent = chunks, json_decoder(), 0

    @property
    def next_character(self) -> str:
        return self.buffer[self.at]

    def move_to(self, place: int) -> None:
        self.line += self.buffer.count("\n", self.at, place)
        self.at = place

    def skip_gap(self) -> bool:
        """False at the end of the file."""
        while (end := GAP.match(self.buffer, self.at).end()) == len(self.buffer):  # type: ignore[union-attr]
            self.move_to(max(self.at, end - 1024))  # enough is kept to see the next row's indentation
            if not self._read_more():
                self.move_to(len(self.buffer))
                return False
        if (line_end := self.buffer.rfind("\n", self.at, end)) >= 0:
            self._indent = end - line_end - 1
        self.move_to(end)
        return True

    def value(self, origin: str) -> Any:
        while True:
            try:
                value, end = self._decode()
                break
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos >= len(self.buffer) - LONGEST_CUT_TOKEN
                if is_cut and len(self.buffer) - self.at > MAX_ROW_CHARACTERS:
                    raise InputError(f"{origin}: {TOO_LARGE}.") from error
                if not (is_cut and self._read_more()):
                    raise BadRowError(self._explain(error)) from error
        self.move_to(end)
        return value

    def skip_row(self) -> None:
        """To the next line that is indented no deeper, and does more than close this row."""
        next_row = re.compile(rf"\n[ \t]{{0,{self._indent}}}(?:\}}[ \t,]*(?=\{{)|(?=\ufeff|[^\s}}\]]))")
        while (found := next_row.search(self.buffer, self.at)) is None:
            self.move_to(max(self.at, len(self.buffer) - 1024))
            if not self._read_more():
                self.move_to(len(self.buffer))
                return
        self.move_to(found.end())

    def _decode(self) -> tuple[Any, int]:
        try:
            value, end = self._decoder.raw_decode(self.buffer, self.at)
        except RecursionError as error:
            raise BadRowError(TOO_DEEP) from error
        brackets = self.buffer.count("{", self.at, end) + self.buffer.count("[", self.at, end)
        if brackets > MAX_NESTING and is_too_deep(value):
            raise BadRowError(TOO_DEEP)
        if not isinstance(value, dict):
            raise BadRowError('the row is not a JSON object, such as {"question": "...", "answer": "..."}')
        return value, end

    def _explain(self, error: json.JSONDecodeError) -> str:
        for start, kind in NOT_JSON.items():
            if self.buffer.startswith(start, self.at):
                return f"{kind} is not valid JSON; remove the line"
        if error.pos == len(self.buffer) or self.buffer.startswith("\n{", error.pos - 1):
            return "not valid JSON (it ends before its brackets close); complete the row"
        lines = self.buffer.count("\n", self.at, error.pos)
        place = f"line {self.line + lines}" if lines else f"character {error.pos - self.at + 1} of the row"
        before, after = self.buffer[self.at : error.pos].rstrip(), self.buffer[error.pos : error.pos + 2].lstrip(",")
        if (before.endswith(",") and after[:1] in ("}", "]")) or "trailing comma" in error.msg:
            return f"not valid JSON (a comma after the last item, at {place}); remove it"
        return f"not valid JSON ({error.msg.removesuffix(' at')}, at {place}); check its quotes, commas and brackets"

    def _read_more(self) -> bool:
        """Doubles what is unread, so that a long row is parsed only a few times."""
        pieces, wanted = [], max(len(self.buffer) - self.at, 1)
        while wanted > 0 and (chunk := next(self._chunks, None)) is not None:
            pieces.append(chunk)
            wanted -= len(chunk)
        if pieces:
            self.buffer, self.at = self.buffer[self.at :] + "".join(pieces), 0
        return bool(pieces)
