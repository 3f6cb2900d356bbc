"""Reading and writing files that hold one JSON object."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ftswift.utils.errors import InputError
from ftswift.utils.permissions import reading


def read_json(path: Path, advice: str = "use another checkpoint") -> dict[str, Any]:
    """Reads a file that holds one JSON object. An `InputError` says what is wrong with it, and ends with `advice`."""
    try:
        with reading(path):
            text = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); {advice}.") from error
    try:
        content = json.loads(text)
    except ValueError as error:
        where = f" at line {error.lineno}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
        raise InputError(f"{path} cannot be read (it is not valid JSON{where}); {advice}.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a JSON object; {advice}.")
    return content


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Writes a JSON object as indented UTF-8."""
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
