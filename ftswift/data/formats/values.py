"""Parses the values inside a row, so that text stays text and JSON stays JSON, within size limits.

A `what` parameter names the value in an error message.
"""

import ast
import json
import math
from collections.abc import Mapping
from datetime import date, datetime, time, timedelta
from numbers import Number
from typing import Any

from ftswift.data.bad_rows import BadRowError

MAX_ROW_CHARACTERS = 32_000_000
MAX_CONVERSATION_BYTES = 4_000_000
"""About a million tokens. A conversation is tokenized whole, which takes some 200 bytes of memory for each of these."""
MAX_NESTING = 64
TOO_LARGE = f"the row is larger than the limit of {MAX_ROW_CHARACTERS:,} characters; split it"
TOO_DEEP = f"the row is nested too deeply, past the limit of {MAX_NESTING} levels; flatten it"


class NumberLiteral(str):
    """A JSON number is kept as the file spells it, so that an answer of 2.50 is the text "2.50"."""


def json_decoder() -> json.JSONDecoder:
    """Returns a decoder that keeps numbers as written, reads NaN as null and rejects duplicate keys."""
    return json.JSONDecoder(
        object_pairs_hook=_dict_without_duplicates,
        parse_int=NumberLiteral,
        parse_float=NumberLiteral,
        parse_constant=lambda name: None if name == "NaN" else name,
    )


def normalize_name(name: object) -> str:
    """Normalizes a key or column name: lower case, with no byte-order mark or outer spaces."""
    return str(name).replace("\ufeff", "").strip().lower()


def normalize_keys(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    """Returns the mapping with normalized keys, and raises if two become the same."""
    return _dict_without_duplicates([(normalize_name(key), value) for key, value in mapping.items()])


def is_blank(value: Any) -> bool:
    """Tells whether a value is missing or empty, in any of the ways that files spell that."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "null")
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or value is False or (isinstance(value, list | tuple | dict) and not value)


def to_text(value: Any, what: str) -> str:
    """Converts a scalar value to text. A missing value gives the empty string."""
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise BadRowError(f"{what} holds half of a surrogate pair (a cut emoji?); remove it") from error
        return str(value)
    if isinstance(value, BadRowError):  # a cell that matters only if it is used
        raise value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    if isinstance(value, Number | date | time | timedelta):
        return str(value)
    raise BadRowError(f"{what} is not text; write it as a string")


def to_structure(value: Any, what: str) -> Any:
    """Returns a list or an object, which a table's cell may hold as JSON or as Python prints it."""
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    try:
        return json_decoder().decode(value)
    except RecursionError as error:
        raise BadRowError(TOO_DEEP) from error
    except json.JSONDecodeError as error:
        try:
            return ast.literal_eval(value.strip())
        except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
            raise BadRowError(f"{what} is not valid JSON ({error.msg}, at character {error.pos + 1})") from error


def to_json_value(value: Any, what: str, depth: int = 0) -> Any:
    """Converts a value to plain JSON types with real numbers. Keys are kept: their case and order reach the model."""
    if depth > MAX_NESTING:
        raise BadRowError(TOO_DEEP)
    if isinstance(value, Mapping):
        return {to_text(key, what): to_json_value(item, what, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item, what, depth + 1) for item in value]
    if isinstance(value, NumberLiteral):
        try:
            return json.loads(value)
        except ValueError as error:
            raise BadRowError(f"{what} holds a number of {len(value)} digits; write it as a string") from error
    if hasattr(value, "tolist"):
        return to_json_value(value.tolist(), what, depth + 1)
    return value if value is None or isinstance(value, int | float) else to_text(value, what)


def is_too_deep(value: Any) -> bool:
    """Tells whether a JSON value is nested deeper than `MAX_NESTING`."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        ]
        if not containers:
            return False
        level = [item for container in containers for item in container]
    return True


def without_nulls(value: Any) -> Any:
    """Removes null fields. Arrow gives all rows one schema, so each tool has every other's parameters as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def quoted(value: object) -> str:
    """Quotes a value for a message, shortened to 40 characters."""
    text = repr(str(value) if isinstance(value, str) else value)
    return text if len(text) <= 40 else f"{text[:37]}..."


def _dict_without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise BadRowError(f"the key {quoted(key)} is given twice; keep one")
            seen.add(key)
    return mapping
