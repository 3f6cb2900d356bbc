"""Escaping the characters of a path, a prompt or a model's answer that would drive a terminal."""

import re

UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
"""Control characters but tab and newline, and the surrogates that stand for a file name's undecodable bytes."""


def printable(text: str) -> str:
    """Writes each unprintable character as Python would, such as `\\x1b`."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def printable_json(line: str) -> str:
    """Escapes what `json.dumps` leaves raw without `ensure_ascii`. The value stays the same."""
    return UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", line)
