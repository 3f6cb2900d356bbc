"""When to save besides the Trainer's intervals, and what a failed save or a stop signal means for the run."""

import logging
import math
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from typing_extensions import override

from ftswift.checkpoint.save.saver import AtomicSaver, SaveFailedError
from ftswift.checkpoint.save.stop_signals import StopSignals
from ftswift.storage.checkpoint_list import list_checkpoints
from ftswift.utils import disk_space
from ftswift.utils.errors import FtswiftError, TrainingInterrupted
from ftswift.utils.trainer_protocol import PublicTrainer
from ftswift_backends.ranks import Ranks

logger = logging.getLogger(__name__)


class SaveSchedule(TrainerCallback):
    """Asks for a save on a stop signal, at the last step, at a new best metric, and every `minutes`."""

    def __init__(
        self,
        trainer: PublicTrainer,
        ranks: Ranks,
        run_dir: Path,
        size: disk_space.CheckpointSize,
        signals: StopSignals,
        saver: AtomicSaver,
        *,
        minutes: float | None,
        last_step: bool,
    ) -> None:
        self._trainer, self._ranks, self._run_dir, self._size, self._signals = trainer, ranks, run_dir, size, signals
        self._saver, self._minutes, self._saves_last_step = saver, minutes, last_step
        self._attempted_at = 0.0
        self._attempted_step: int | None = None
        self._saved_step: int | None = None
        self._epoch_has_ended = self._is_postponed = False

    @override
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._attempted_at = time.monotonic()
        self._saved_step = self._attempted_step = state.global_step or None
        if self._ranks.is_main_process:
            disk_space.warn_if_low_space(self._run_dir, self._size, more=self._max_new_checkpoints(args, state))

    @override
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._epoch_has_ended = False

    @override
    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._epoch_has_ended = True

    @override
    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._saved_step, self._is_postponed = state.global_step, False
        self._note_attempt()

    def postpone_until_epoch_end(self) -> None:
        """Holds back a save at an epoch's last step until that epoch's log and validation are done."""
        if self._waits_for_epoch_end() and self._trainer.control.should_save:
            self._trainer.control.should_save, self._is_postponed = False, True

    def needs_extra_save(self) -> bool:
        """Tells whether this step must be saved, although the Trainer has not saved it. Every rank must call it."""
        state = self._trainer.state
        if self._waits_for_epoch_end() or self._saved_step == state.global_step:
            return False
        if self.is_last_chance():
            return True
        is_overdue = self._minutes and self._ranks.broadcast(
            time.monotonic() - self._attempted_at >= 60 * self._minutes
        )
        is_best = state.best_global_step == state.global_step
        return self._attempted_step != state.global_step and (self._is_postponed or is_overdue or is_best)

    @contextmanager
    def surviving_a_failed_save(self) -> Iterator[None]:
        """Turns a failed save into a warning, unless it was the run's last chance to save."""
        try:
            yield
        except SaveFailedError as failure:
            self._report(failure, self._trainer.state.global_step)
            self._trainer.control.should_save = self._is_postponed = False
            self._note_attempt()

    def collect_background_save(self, *, wait: bool) -> None:
        """Takes the outcome of a background save if it has one, or with `wait`, and reports a failure likewise."""
        step = self._saver.step_in_flight
        try:
            self._saver.collect(wait=wait)
        except SaveFailedError as failure:
            self._saved_step = None
            self._report(failure, step)

    def is_last_chance(self) -> bool:
        """Tells whether the run ends after this step, by a signal or with a save. Every rank must call it."""
        has_signal = self._signal_on_any_rank() is not None
        return has_signal or (self._trainer.control.should_training_stop and self._saves_last_step)

    def stop_if_signalled(self) -> None:
        """Raises `TrainingInterrupted` once any rank has had a stop signal and the step is saved."""
        state, received = self._trainer.state, self._signal_on_any_rank()
        if received is not None and self._saved_step == state.global_step:
            self.collect_background_save(wait=True)
            self._signals.call_previous_handler()
            checkpoint = state.last_model_checkpoint
            message = f"Stopped by {received.name} after step {state.global_step}, which is saved in {checkpoint}."
            raise TrainingInterrupted(
                f'{message}\nTo go on: train(resume_from_checkpoint="auto")', received, checkpoint
            )

    def _signal_on_any_rank(self) -> signal.Signals | None:
        received = self._ranks.first_of(self._signals.received)
        self._signals.received = self._signals.received or received
        return received

    def _report(self, failure: SaveFailedError, step: int | None) -> None:
        if step == self._trainer.state.global_step and self.is_last_chance():
            raise FtswiftError(f"{failure} Fix that, then resume.") from failure
        logger.warning("%s Training goes on, and the next save tries again.", failure)

    def _waits_for_epoch_end(self) -> bool:
        """A run resumed from an epoch's last step never sees that epoch's end, so its validation must come first."""
        args, state = self._trainer.args, self._trainer.state
        is_ending = float(state.epoch).is_integer() or self._trainer.control.should_training_stop
        has_work = "epoch" in (args.eval_strategy, args.logging_strategy, args.save_strategy)
        return is_ending and has_work and not self._epoch_has_ended

    def _note_attempt(self) -> None:
        self._attempted_step, self._attempted_at = self._trainer.state.global_step, time.monotonic()

    def _max_new_checkpoints(self, args: Any, state: Any) -> int:
        steps_left = state.max_steps - state.global_step
        planned = int(self._saves_last_step)
        if args.save_strategy == "steps" and state.save_steps:
            planned = math.ceil(steps_left / state.save_steps)
        elif args.save_strategy == "epoch":
            planned = min(state.num_train_epochs - int(state.epoch or 0), steps_left)
        if (args.save_total_limit or 0) <= 0:
            return planned
        # A new checkpoint is written before an old one is deleted.
        at_once = max(args.save_total_limit, 2 if args.metric_for_best_model else 1) + 1
        return min(planned, max(at_once - len(list_checkpoints(self._run_dir)), 1))
