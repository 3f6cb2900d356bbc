"""`logging.jsonl`: one JSON object for each log."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ftswift.storage.file_names import LOG_FILE
from ftswift.utils.durable_writes import write_text_atomically

logger = logging.getLogger(__name__)


class JsonlLogger(TrainerCallback):
    """The file follows `state.log_history`, which a checkpoint holds whole."""

    def __init__(self) -> None:
        self._is_behind = self._has_warned = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # A checkpoint's state carries the old intervals, which would win over the arguments.
        state.compute_steps(args, state.max_steps)
        if not state.is_world_process_zero:
            return
        path = Path(args.output_dir) / LOG_FILE
        self._is_behind = bool(state.global_step)
        if self._is_behind:
            self._write(path, state)
        elif path.is_file() and b'"loss"' in path.read_bytes():
            spare_names = (path.with_name(f"{LOG_FILE}.{number}") for number in count(1))
            path.rename(next(name for name in spare_names if not name.exists()))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.logging_strategy != "no" and (state.global_step == 1 or control.should_training_stop):
            control.should_log = True

    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            self._write(Path(args.output_dir) / LOG_FILE, state)

    def fall_behind(self) -> None:
        """A log did not reach this callback."""
        self._is_behind = True

    def _write(self, path: Path, state: Any) -> None:
        try:
            if self._is_behind:
                write_log(path, state.log_history)
            else:
                with path.open("a", encoding="utf-8") as file:
                    file.write(_line(state.log_history[-1]))
            self._is_behind = False
        except OSError as error:
            # The steps matter more than their log, which catches up once it can be written.
            if not self._has_warned:
                logger.warning("%s cannot be written (%s); training goes on.", path, error.strerror)
            self._is_behind = self._has_warned = True


def write_log(path: Path, history: Sequence[Mapping[str, Any]]) -> None:
    write_text_atomically(path, "".join(map(_line, history)))


def _line(entry: Mapping[str, Any]) -> str:
    fields = {name: _plain(value) for name, value in entry.items() if name != "step"}
    return json.dumps({"global_step": entry["step"], **fields}, default=str) + "\n"


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value  # JSON has no NaN
