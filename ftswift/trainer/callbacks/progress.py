"""Showing a run's progress on stderr."""

import logging
import sys
import time
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback
from typing_extensions import override

from ftswift.utils.log_keys import is_headline_metric

logger = logging.getLogger(__name__)

FORMATS = {
    "loss": "loss {:.4f}",
    "rewards/accuracies": "pair accuracy {:.3f}",
    "reward": "reward {:.3f}",
    "completions/mean_length": "{:.0f} tokens an answer",
    "acc": "acc {:.3f}",
    "tokens/s": "{:.0f} tokens/s",
    "memory(GiB)": "{:.1f} GiB",
}


class ProgressLogger(TrainerCallback):
    """Draws a bar on a terminal, and elsewhere writes a line for each log."""

    def __init__(self) -> None:
        self._bar: tqdm[Any] | None = None
        self._started, self._first_step = 0.0, 0

    @override
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._started, self._first_step = time.perf_counter(), state.global_step
        if state.is_world_process_zero and not args.disable_tqdm and sys.stderr.isatty():
            self._bar = tqdm(total=state.max_steps, initial=state.global_step, unit="step", dynamic_ncols=True)

    @override
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._bar is not None:
            self._bar.update()

    @override
    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        step = f"step {state.global_step}/{state.max_steps}"
        if "loss" in logs:
            values = [form.format(logs[name]) for name, form in FORMATS.items() if name in logs]
            if self._bar is not None:
                self._bar.set_postfix_str(", ".join(values[:2]))
            else:
                logger.info("%s: %s, %s left", step, ", ".join(values), self._time_left(state))
        elif scores := [f"{name} {value:.4f}" for name, value in logs.items() if is_headline_metric(name)]:
            logger.info("%s: %s", step, ", ".join(scores))

    def close(self) -> None:
        """Removes the bar."""
        if self._bar is not None:
            self._bar.close()

    def _time_left(self, state: Any) -> str:
        pace = (time.perf_counter() - self._started) / max(state.global_step - self._first_step, 1)
        return tqdm.format_interval(pace * (state.max_steps - state.global_step))
