"""`logging.jsonl`: one JSON object for each entry of the Trainer's `log_history`."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ftswift.utils.durable_writes import write_text_atomically


def write_log(path: Path, history: Sequence[Mapping[str, Any]]) -> None:
    """Replaces the file with the whole history."""
    write_text_atomically(path, "".join(map(_line, history)))


def append_to_log(path: Path, entry: Mapping[str, Any]) -> None:
    """Adds one entry to the file."""
    with path.open("a", encoding="utf-8") as file:
        file.write(_line(entry))


def complete_log(path: Path, history: Sequence[Mapping[str, Any]]) -> None:
    """Rewrites the file if it is missing, or if a kill left it shorter than a checkpoint's history."""
    if not path.is_file() or path.read_bytes().count(b"\n") < len(history):
        write_log(path, history)


def _line(entry: Mapping[str, Any]) -> str:
    fields = {name: _to_json_value(value) for name, value in entry.items() if name != "step"}
    return json.dumps({"global_step": entry["step"], **fields}, default=str) + "\n"


def _to_json_value(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value  # JSON has no NaN
