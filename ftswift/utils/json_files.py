"""Reading and writing files that hold one JSON object."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ftswift.utils.errors import InputError


def read_json(path: Path, advice: str = "use another checkpoint") -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read ({error}); {advice}.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a JSON object; {advice}.")
    return content


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
