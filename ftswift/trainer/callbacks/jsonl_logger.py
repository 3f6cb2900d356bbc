"""Writing each training log to `logging.jsonl`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from transformers.integrations import TensorBoardCallback
from typing_extensions import override

from ftswift.storage.file_names import LOG_FILE
from ftswift.storage.training_log import append_to_log, write_log
from ftswift.utils.durable_writes import is_disk_full

logger = logging.getLogger(__name__)


class JsonlLogger(TrainerCallback):
    """Keeps the file equal to `state.log_history`, which each checkpoint holds whole."""

    def __init__(self) -> None:
        self._is_behind = self._has_warned = False

    @override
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
            backups = (path.with_name(f"{LOG_FILE}.{number}") for number in count(1))
            path.rename(next(backup for backup in backups if not backup.exists()))

    @override
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.logging_strategy != "no" and (state.global_step == 1 or control.should_training_stop):
            control.should_log = True

    @override
    def on_log(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            self._write(Path(args.output_dir) / LOG_FILE, state)

    @contextmanager
    def surviving_full_disk(self, pop_callback: Callable[[type], Any]) -> Iterator[None]:
        """Surrounds the Trainer's `log`. If the disk fills, it turns TensorBoard off, whose writer does not recover."""
        try:
            yield
        except OSError as error:
            if not is_disk_full(error) or pop_callback(TensorBoardCallback) is None:
                raise
            logger.warning("TensorBoard is off for the rest of this run: %s.", error.strerror)
            self._is_behind = True  # the error kept that log from reaching this callback

    def _write(self, path: Path, state: Any) -> None:
        try:
            if self._is_behind:
                write_log(path, state.log_history)
            else:
                append_to_log(path, state.log_history[-1])
            self._is_behind = False
        except OSError as error:
            # The steps matter more than their log, which catches up once it can be written.
            if not self._has_warned:
                logger.warning("%s cannot be written (%s); training goes on.", path, error.strerror)
            self._is_behind = self._has_warned = True
