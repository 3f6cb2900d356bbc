"""`logging.jsonl`: one JSON object for each log."""

import json
import math
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ftswift.checkpoint.run_folder import LOG_FILE


class RunLog(TrainerCallback):
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # A checkpoint's state carries the old intervals, which would win over the arguments.
        state.compute_steps(args, state.max_steps)
        path = Path(args.output_dir) / LOG_FILE
        if state.global_step and state.is_world_process_zero and path.is_file():
            kept = [entry for entry in read_log(path) if entry.get("global_step", 0) <= state.global_step]
            draft = path.with_suffix(".draft")
            draft.write_text("".join(json.dumps(entry) + "\n" for entry in kept), encoding="utf-8")
            draft.replace(path)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.logging_strategy != "no" and (state.global_step == 1 or control.should_training_stop):
            control.should_log = True

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if state.is_world_process_zero:
            entry = {name: _plain(value) for name, value in {"global_step": state.global_step, **logs}.items()}
            with (Path(args.output_dir) / LOG_FILE).open("a", encoding="utf-8") as file:
                file.write(json.dumps(entry, default=str) + "\n")


def read_log(path: Path) -> list[dict[str, Any]]:
    """A last line that a kill cut short has no newline, and is left out."""
    return [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n")[:-1] if line]


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value  # JSON has no NaN
