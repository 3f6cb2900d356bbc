"""Start one tool, and report as its first step begins. data_start.py runs this in the tool's environment."""

import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

from transformers import TrainerCallback

from gate import peak_gib
from settings import OURS
from worker import TRAINERS, Job


class FirstStep(TrainerCallback):
    """Writes the report and exits the process as the first step begins."""

    def __init__(self, report: Path) -> None:
        self._report, self._data_seconds = report, 0.0

    def timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function so that its time counts as data preparation."""

        def run(*args: Any, **keywords: Any) -> Any:
            started = time.perf_counter()
            result = function(*args, **keywords)
            self._data_seconds += time.perf_counter() - started
            return result

        return run

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """Writes the report and exits."""
        self._report.write_text(json.dumps({"at": time.time(), "data": self._data_seconds, "peak_gib": peak_gib()}))
        os._exit(0)


def main() -> None:
    """Runs the job that the command line describes."""
    job, first_step = Job(**json.loads(sys.argv[1])), FirstStep(Path(sys.argv[2]))
    del sys.argv[1:]  # the tools read the command line too
    with ExitStack() as stack:
        if job.tool == OURS:
            from ftswift.data import dataset_splits, pipeline

            for module, name in ((dataset_splits, "read_rows"), (pipeline, "tokenize")):
                stack.enter_context(mock.patch.object(module, name, first_step.timed(getattr(module, name))))
        TRAINERS[job.tool](job, first_step)


if __name__ == "__main__":
    main()
