"""Runs rows through a model in batches: deals them among the ranks, shows progress, and continues from a journal."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from time import monotonic

from tqdm import tqdm

from ftswift.evaluation.journal import Journal, Outcome, outcome_of, with_outcome
from ftswift.evaluation.predictions import Prediction
from ftswift_backends.ranks import Ranks

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_LOGS = 15


@dataclass(frozen=True, kw_only=True)
class BatchRunner:
    """Answers rows in rounds, in each of which every rank takes one batch."""

    predict: Callable[[Sequence[Prediction]], list[Prediction]]
    batch_size: int
    ranks: Ranks = Ranks()  # noqa: RUF009 - it is frozen
    needs_lockstep: bool = False
    """Whether all ranks must call `predict` equally often, as they must when weights are sharded."""
    journal: Journal | None = None
    """Only the main process has one."""
    shows_progress: bool = False

    def run(self, pending: Sequence[Prediction]) -> Iterator[Prediction]:
        """Yields each row with its answer, in order, on every rank. A row is in the journal before it is yielded."""
        done = self.ranks.on_main_process(lambda: self.journal.read() if self.journal else [])
        if done:
            logger.info("Continuing: %d of %d rows were answered before.", len(done), len(pending))
        yield from map(with_outcome, pending, done)
        round_size = self.batch_size * self.ranks.size
        progress = _Progress(len(done), len(pending), is_shown=self.shows_progress and self.ranks.is_main_process)
        with progress.bar:
            for start in range(len(done), len(pending), round_size):
                rows = pending[start : start + round_size]
                outcomes = self._run_round(rows)
                if self.journal:
                    self.journal.append(outcomes)
                progress.advance(len(rows))
                yield from (with_outcome(row, outcome) for row, outcome in zip(rows, outcomes, strict=True))

    def _run_round(self, rows: Sequence[Prediction]) -> list[Outcome]:
        own = rows[self.ranks.rank * self.batch_size :][: self.batch_size]
        if not own and self.needs_lockstep:
            self.predict(rows[:1])
        outcomes = list(map(outcome_of, self.predict(own))) if own else []
        return [outcome for of_rank in self.ranks.all_gather(outcomes) for outcome in of_rank]


class _Progress:
    """A bar on a terminal. Anywhere else, a line in the log after the first round and then every few seconds."""

    def __init__(self, done: int, total: int, *, is_shown: bool) -> None:
        self.bar = tqdm(total=total, initial=done, unit="row", disable=None if is_shown else True)
        self._logs = is_shown and self.bar.disable
        self._first, self._done, self._total = done, done, total
        self._started = self._next_log = monotonic()

    def advance(self, rows: int) -> None:
        self.bar.update(rows)
        self._done += rows
        if self._logs and self._done < self._total and (now := monotonic()) >= self._next_log:
            left = (now - self._started) / (self._done - self._first) * (self._total - self._done)
            logger.info("Answered %d of %d rows; about %s left.", self._done, self._total, tqdm.format_interval(left))
            self._next_log = now + SECONDS_BETWEEN_LOGS
