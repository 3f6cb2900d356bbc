"""Decides which jobs share the model, and when. transformers does the generating.

Jobs run in turns, one adapter at a time, and the job that has waited longest begins the next turn. A turn may be cut
short for the sake of those that wait: its jobs keep their tokens, and their cache is computed again later.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Self

from ftswift.generation import continuous_batch
from ftswift.generation.continuous_batch import ContinuousBatchingError, continuous_key, pages_needed
from ftswift.generation.generator import Generator
from ftswift.generation.jobs import Job
from ftswift.generation.padded_batch import run_padded_batch
from ftswift.utils.errors import FtswiftError, one_line

logger = logging.getLogger(__name__)

MAX_PADDED_TOKENS = 16384
"""Of a batch's prompts, or one long prompt would pad every row to its length."""
TURN_PER_PREFILL = 4
"""A turn lasts at least this many times as long as its first step, which bounds the share of repeated work."""
STARTING_TOKENS = 4
"""A job with no more than these counts as beginning together with those that have none."""


class ClosedError(FtswiftError):
    """A job was still unfinished when its scheduler closed."""


class Scheduler:
    """Runs jobs in a thread of its own, from the start of a `with` block to its end."""

    def __init__(self, generator: Generator, max_batch_size: int, *, continuous_batching: bool) -> None:
        self._max_batch_size = max_batch_size
        self._is_continuous = continuous_batching and continuous_batch.takes_continuous_batching(generator.model)
        self._changed = threading.Condition()
        self._waiting: list[Job] = []
        self._running: list[Job] = []
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="ftswift-generation", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()
        self._thread.join()

    def submit(self, jobs: Sequence[Job]) -> None:
        """Queues jobs. They report through their `on_change`."""
        with self._changed:
            self._waiting = [*_unfinished(self._waiting), *jobs]
            if self._is_closed:
                self.close()
            self._changed.notify()

    def close(self) -> None:
        """Ends every job, now and from now on, with a `ClosedError`."""
        with self._changed:
            self._is_closed = True
            for job in _unfinished([*self._running, *self._waiting]):
                job.fail(ClosedError("The scheduler was closed."))
            self._changed.notify()

    def load(self) -> tuple[int, int]:
        """Returns how many jobs are running, and how many are waiting."""
        with self._changed:
            return len(_unfinished(self._running)), len(_unfinished(self._waiting))

    def _run(self) -> None:
        while self._begin_turn():
            try:
                self._take_turn()
            except Exception as error:  # noqa: BLE001 - it goes to the jobs, and the others are still served
                self._retry_alone(error.with_traceback(None))  # its frames hold the batch's memory
            with self._changed:
                self._waiting, self._running = _unfinished([*self._waiting, *self._running]), []

    def _begin_turn(self) -> bool:
        with self._changed:
            while not (waiting := _unfinished(self._waiting)):
                if self._is_closed:
                    return False
                self._waiting = []
                self._changed.wait()
            under_way_first = sorted(waiting[1:], key=lambda job: not job.ids)
            self._running = [waiting[0], *self._joiners(waiting[:1], under_way_first)]
            self._waiting = [job for job in waiting if job not in self._running]
            return True

    def _joiners(self, batch: Sequence[Job], waiting: Sequence[Job]) -> list[Job]:
        """Returns the waiting jobs that fit into one padded batch with these."""
        joined = list(batch)
        for job in (job for job in waiting if job.generator is batch[0].generator):
            if len(joined) >= self._max_batch_size:
                break
            if (len(joined) + 1) * max(each.length for each in (*joined, job)) <= MAX_PADDED_TOKENS:
                joined.append(job)
        return joined[len(batch) :]

    def _take_turn(self) -> None:
        jobs = self._running
        # Padded batches are faster for each token, so they keep the jobs that begin together.
        is_staggered = any(len(job.ids) > STARTING_TOKENS for job in jobs) and not all(job.ids for job in jobs)
        if not (self._is_continuous and is_staggered and self._fit_continuous_batch(jobs)):
            logger.debug("A padded batch of %d.", len(jobs))
            run_padded_batch(jobs, self._pause_rule())
            return
        logger.debug("A continuous batch of %d.", len(jobs))
        try:
            continuous_batch.run_continuous_batch(jobs, self._max_batch_size, self._admission_rule())
        except (ContinuousBatchingError, RuntimeError, TypeError, ValueError) as error:
            logger.warning("Continuous batching is off from now on, since it failed: %s.", one_line(error))
            self._is_continuous = False

    def _fit_continuous_batch(self, jobs: Sequence[Job]) -> bool:
        keys = set(map(continuous_key, jobs))
        has_room = pages_needed(jobs) <= continuous_batch.PAGES_PER_JOB * self._max_batch_size
        return len(keys) == 1 and None not in keys and has_room and len(jobs) <= self._max_batch_size

    def _pause_rule(self) -> Callable[[], bool]:
        """Returns the test of whether the padded batch should make way for a new one."""
        clock = _TurnClock()

        def should_pause() -> bool:
            with self._changed:
                running, waiting = _unfinished(self._running), _unfinished(self._waiting)
            has_had_its_turn = clock.has_run_out()
            if not running or not all(job.can_pause for job in running):
                return False
            joiners = self._joiners(running, waiting)
            # The repeated prefill is then no larger than twice the one that is due anyway.
            if 2 * sum(job.length for job in joiners if not job.ids) >= sum(job.length for job in running):
                return True
            is_mostly_padding = 2 * len(running) <= len(self._running)
            is_another_waiting = any(job.generator is not running[0].generator for job in waiting)
            has_room = len(running) < self._max_batch_size
            return has_had_its_turn and (is_mostly_padding or is_another_waiting or (has_room and bool(waiting)))

        return should_pause

    def _admission_rule(self) -> Callable[[], bool]:
        """Returns the function that adds waiting jobs to the continuous batch, and tells whether it should go on."""
        clock, first = _TurnClock(), self._running[0]
        lengths = {job: job.length for job in self._running}

        def admit() -> bool:
            with self._changed:
                self._waiting = _unfinished(self._waiting)
                while self._waiting and self._fit_continuous_batch([*self._running, self._waiting[0]]):
                    if continuous_key(self._waiting[0]) != continuous_key(first):
                        break
                    self._running.append(self._waiting.pop(0))
                is_other_waiting = any(continuous_key(job) != continuous_key(first) for job in self._waiting)
            has_prefilled = all(job.is_done or job.length > length for job, length in lengths.items())
            return not (has_prefilled and clock.has_run_out() and is_other_waiting)

        return admit

    def _retry_alone(self, error: Exception) -> None:
        """Finds the jobs at fault, or gets by on less memory, by running each job of a failed batch by itself."""
        jobs = _unfinished(self._running)
        logger.warning("A batch of %d failed: %s.", len(jobs), one_line(error))
        for job in jobs:
            if len(jobs) == 1 or (job.ids and not job.can_pause):
                job.fail(error)
                continue
            try:
                run_padded_batch([job], lambda: False)
            except Exception as own_error:  # noqa: BLE001 - as above
                logger.warning("A request failed: %s.", one_line(own_error))
                job.fail(own_error.with_traceback(None))


class _TurnClock:
    """Times a turn against its first step. Ask it first when that step has ended."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._first_step: float | None = None

    def has_run_out(self) -> bool:
        elapsed = time.monotonic() - self._start
        self._first_step = self._first_step or elapsed
        return elapsed > TURN_PER_PREFILL * self._first_step


def _unfinished(jobs: Sequence[Job]) -> list[Job]:
    return [job for job in jobs if not job.is_done]
