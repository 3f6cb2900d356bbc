"""When to save besides the Trainer's intervals, and what a failed save or a signal means for the run."""

import logging
import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ftswift.checkpoint.save.saver import SaveFailedError
from ftswift.checkpoint.save.stop_signals import StopSignals
from ftswift.storage.checkpoint_list import list_checkpoints
from ftswift.utils import disk_space
from ftswift.utils.errors import FtswiftError, TrainingInterrupted

logger = logging.getLogger(__name__)


class SaveSchedule(TrainerCallback):
    def __init__(
        self,
        trainer: Any,
        run: Path,
        size: disk_space.CheckpointSize,
        signals: StopSignals,
        *,
        minutes: float | None,
        last_step: bool,
    ) -> None:
        self._trainer, self._run, self._size, self._signals = trainer, run, size, signals
        self._minutes, self._saves_last_step = minutes, last_step
        self._ranks = trainer._backend.ranks
        self._tried_at = 0.0
        self._tried_step: int | None = None
        self._saved_step: int | None = None
        self._epoch_has_ended = self._postponed = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._tried_at = time.monotonic()
        self._saved_step = self._tried_step = state.global_step or None
        if self._ranks.is_main_process:
            disk_space.warn_if_low_space(self._run, self._size, more=self._most_new_checkpoints(args, state))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._epoch_has_ended = False

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._epoch_has_ended = True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saved_step, self._postponed = state.global_step, False
        self._note_try()

    def postpone_if_early(self) -> None:
        if self._waits_for_epoch_end() and self._trainer.control.should_save:
            self._trainer.control.should_save, self._postponed = False, True

    def owes_a_save(self) -> bool:
        state = self._trainer.state
        if self._waits_for_epoch_end() or self._saved_step == state.global_step:
            return False
        if self._is_last_chance():
            return True
        overdue = self._minutes and self._ranks.broadcast(time.monotonic() - self._tried_at >= 60 * self._minutes)
        is_best = state.best_global_step == state.global_step
        return self._tried_step != state.global_step and (self._postponed or overdue or is_best)

    @contextmanager
    def surviving_a_failed_save(self) -> Iterator[None]:
        try:
            yield
        except SaveFailedError as failure:
            if self._is_last_chance():
                raise FtswiftError(f"{failure} Mend that, then resume.") from failure
            logger.warning("%s Training goes on, and the next save tries again.", failure)
            self._trainer.control.should_save = self._postponed = False
            self._note_try()

    def stop_if_asked(self) -> None:
        state, received = self._trainer.state, self._signal()
        if received is not None and self._saved_step == state.global_step:
            self._signals.pass_on()
            checkpoint = state.last_model_checkpoint
            message = f"Stopped by {received.name} after step {state.global_step}, which is saved in {checkpoint}."
            raise TrainingInterrupted(
                f'{message}\nTo go on: train(resume_from_checkpoint="auto")', received, checkpoint
            )

    def _signal(self) -> signal.Signals | None:
        """One that any rank has had."""
        received = next(filter(None, self._ranks.all_gather(self._signals.received)), None)
        self._signals.received = self._signals.received or received
        return received

    def _is_last_chance(self) -> bool:
        return self._signal() is not None or (self._trainer.control.should_training_stop and self._saves_last_step)

    def _waits_for_epoch_end(self) -> bool:
        """A run resumed from an epoch's last step never sees that epoch's end, so its validation must come first."""
        args, state = self._trainer.args, self._trainer.state
        is_ending = float(state.epoch).is_integer() or self._trainer.control.should_training_stop
        has_work = "epoch" in (args.eval_strategy, args.logging_strategy, args.save_strategy)
        return is_ending and has_work and not self._epoch_has_ended

    def _note_try(self) -> None:
        self._tried_step, self._tried_at = self._trainer.state.global_step, time.monotonic()

    def _most_new_checkpoints(self, args: Any, state: Any) -> int:
        steps_left = state.max_steps - state.global_step
        planned = int(self._saves_last_step)
        if args.save_strategy == "steps" and state.save_steps:
            planned = math.ceil(steps_left / state.save_steps)
        elif args.save_strategy == "epoch":
            planned = min(state.num_train_epochs - int(state.epoch or 0), steps_left)
        if (args.save_total_limit or 0) <= 0:
            return planned
        kept = max(args.save_total_limit, 2 if args.metric_for_best_model else 1)
        return min(
            planned, max(kept + 1 - len(list_checkpoints(self._run)), 1)
        )  # a new one comes before an old one goes
