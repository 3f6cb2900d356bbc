"""The callback that lets the driver run a tool's training loop one step at a time."""

import json
import re
import sys
import time
from pathlib import Path
from typing import Any, TextIO

from transformers import TrainerCallback


class StepGate(TrainerCallback):
    """Reports each step, then waits for a line on stdin. Needs `logging_steps=1`.

    A step is timed from one logged loss to the next, a whole turn of the loop. The span from
    `on_step_begin` to `on_step_end` would leave out fetching and collating the rows, and logging.
    """

    def __init__(self, reports: TextIO, versions: dict[str, str]) -> None:
        self._reports = reports
        self._versions = versions
        self._started = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        """Reports the versions and the number of trainable parameters."""
        trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        self._report_and_wait({"versions": self._versions, "trainable": trainable})

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **kwargs: Any) -> None:
        """Reports the step's time, loss and peak memory, or a validation's scores."""
        seconds = time.perf_counter() - self._started
        if "loss" in logs:
            report = {"seconds": seconds, "loss": float(logs["loss"]), "peak_gib": peak_gib()}
            self._report_and_wait(report | {"completion_length": logs.get("completions/mean_length")})
        elif logs.keys() & {"eval_loss", "eval_reward"}:
            self._report_and_wait({"validation": {name: float(value) for name, value in logs.items()}})

    def _report_and_wait(self, report: dict[str, Any]) -> None:
        print(json.dumps(report), file=self._reports, flush=True)
        if not sys.stdin.readline():
            raise SystemExit("The driver has gone.")
        self._started = time.perf_counter()


def peak_gib() -> float:
    """Returns this process's peak resident memory."""
    # Not getrusage: its peak survives exec, so it would start at the driver's size.
    return int(re.findall(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) / 2**20
