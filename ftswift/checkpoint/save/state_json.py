"""Writing `trainer_state.json` in a time that does not grow with the log."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from textwrap import indent
from typing import Any


class TrainerStateWriter:
    """Writes what `TrainerState.save_to_json` would, which copies and encodes the whole log in Python each time."""

    def __init__(self) -> None:
        self._entries: list[dict[str, Any]] = []
        self._encoded: list[str] = []

    def write(self, state: Any, path: str | Path) -> None:
        """Writes the state, and encodes only the log entries that are new."""
        history = state.log_history
        if history[: len(self._entries)] != self._entries:
            self._entries, self._encoded = [], []
        for entry in history[len(self._entries) :]:
            self._encoded.append(indent(_encode(entry), " " * 4))
            self._entries.append(dict(entry))
        content: dict[str, Any] = {field.name: getattr(state, field.name) for field in fields(state)} | {
            "log_history": []
        }
        before, empty, after = _encode(content).partition('\n  "log_history": []')
        log = '\n  "log_history": [\n' + ",\n".join(self._encoded) + "\n  ]" if history else empty
        Path(path).write_text(f"{before}{log}{after}\n", encoding="utf-8")

    @contextmanager
    def used_by(self, state: Any) -> Iterator[None]:
        """Makes the Trainer's own save use `write`, during the block."""
        state.save_to_json = partial(self.write, state)
        try:
            yield
        finally:
            del state.save_to_json


def _encode(value: Any) -> str:
    return json.dumps(value, indent=2, sort_keys=True, default=asdict)
