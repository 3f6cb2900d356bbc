"""The metrics in a training log: token accuracy, speed, memory, and the means of recorded values."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import TrainerCallback
from typing_extensions import override

from ftswift.models.introspection import extra_losses
from ftswift.trainer.labels import TokenStats
from ftswift.utils import compat
from ftswift.utils.errors import InputError
from ftswift.utils.trainer_protocol import PublicTrainer
from ftswift_backends.base import Backend
from ftswift_backends.ranks import Ranks

GIB = 2**30
RESERVED_NAMES = (
    *("loss", "acc", "grad_norm", "learning_rate", "epoch", "step", "global_step"),
    *("memory(GiB)", "train_speed(iter/s)", "tokens/s"),
)


@dataclass
class RunningMeans:
    """Accumulates named values over a logging interval. Its field names are keys in `ftswift_state.json`."""

    sums: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    """A total and a count for each name. They stay on the device until they are read."""
    last: dict[str, float] = field(default_factory=dict)
    """The means of the previous interval."""

    def add(self, name: str, total: Any, count: Any) -> None:
        """Adds `count` values whose sum is `total`."""
        before = self.sums.get(name, (0.0, 0))
        self.sums[name] = before[0] + total, before[1] + count

    def record(self, values: Mapping[str, Any]) -> None:
        """Adds one number under each name, for `trainer.record`."""
        for name, value in values.items():
            if name in RESERVED_NAMES:
                raise InputError(f"record({name}=...): the log has a {name} already. Choose another name.")
            if isinstance(value, Tensor) and value.numel() == 1:
                self.add(name, value.detach().float().reshape(()), 1)
            elif value is not None:
                self.add(name, _to_number(name, value), 1)

    def record_elements(self, values: Mapping[str, Tensor]) -> None:
        """Adds every element of each tensor, for an objective's metrics."""
        for name, value in values.items():
            if name in RESERVED_NAMES:
                raise InputError(f"The objective reports {name!r}, which the log has already. Choose another name.")
            elements = torch.as_tensor(value).detach().float()
            self.add(name, elements.sum(), elements.numel())

    @contextmanager
    def recording_extra_losses(self, model: nn.Module) -> Iterator[None]:
        """Records the extra losses in the model's outputs. A loss of exactly 0 is one that the batch did not have."""
        found: list[tuple[str, Any]] = []
        with model.register_forward_hook(lambda _, __, output: found.extend(extra_losses(output).items())):
            yield
        for name, value in found:
            self.add(name, value, (value != 0) * 1)

    def all_reduce(self, ranks: Ranks) -> Self:
        """Returns the sums over all ranks, which need not have the same names."""
        total = type(self)(last=self.last)
        for sums in ranks.all_gather({name: (float(it), int(count)) for name, (it, count) in self.sums.items()}):
            for name, pair in sums.items():
                total.add(name, *pair)
        return total

    def take_means(self) -> dict[str, float]:
        """Ends the interval and returns its means. A name that was absent from it keeps its last value."""
        self.last = self.last | {name: float(it) / int(count) for name, (it, count) in self.sums.items() if count}
        self.sums = {}
        return self.last


class TrainingMetrics(TrainerCallback):
    """Collects what each training log reports. Speeds cover this process's steps since training began."""

    def __init__(self, trainer: PublicTrainer, backend: Backend) -> None:
        self._trainer, self._backend = trainer, backend
        self.token_stats, self.means = TokenStats(), RunningMeans()
        self._started = self._seconds = 0.0
        self._steps = 0
        self._tokens: Any = 0
        self._other_ranks_tokens = self._peak_over_ranks = 0

    @override
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._started, self._seconds, self._steps, self._tokens = time.perf_counter(), 0.0, 0, 0
        self.token_stats, self.means, self._other_ranks_tokens = TokenStats(), RunningMeans(), 0

    @override
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._steps += 1
        self._seconds = time.perf_counter() - self._started

    def count_tokens(self, batch: Any) -> None:
        """Counts a batch's tokens without padding. A shared prefix counts once for each row, as in other tools."""
        if isinstance(batch, Mapping) and isinstance(ids := batch.get("input_ids"), Tensor):
            mask = batch.get("attention_mask")
            has_mask = isinstance(mask, Tensor) and mask.shape == ids.shape
            self._tokens = self._tokens + (torch.count_nonzero(batch["attention_mask"]) if has_mask else ids.numel())

    @contextmanager
    def separate_means(self) -> Iterator[RunningMeans]:
        """Keeps what is recorded inside the block out of the training log."""
        training, self.means = self.means, RunningMeans()
        try:
            yield self.means
        finally:
            self.means = training

    def snapshot(self) -> tuple[TokenStats, dict[str, Any]]:
        """Returns what `restore` needs to forget a failed step."""
        return copy(self.token_stats), dict(self.means.sums)

    def restore(self, snapshot: tuple[TokenStats, dict[str, Any]]) -> None:
        """Forgets what was collected since `snapshot`."""
        self.token_stats, self.means.sums = copy(snapshot[0]), dict(snapshot[1])

    def reduce_over_ranks(self) -> None:
        """Adds the other ranks' values, for the log that follows. Memory is the highest of any rank."""
        ranks = self._backend.ranks
        if self._backend.is_async:  # the device has only now finished the step
            self._seconds = time.perf_counter() - self._started
        if ranks.size > 1:
            self.token_stats, self.means = self.token_stats.all_reduce(ranks), self.means.all_reduce(ranks)
            tokens, peaks = zip(*ranks.all_gather((int(self._tokens), self._backend.peak_memory())), strict=True)
            self._other_ranks_tokens, self._peak_over_ranks = sum(tokens) - int(self._tokens), max(peaks)

    def rates(self) -> dict[str, float]:
        """Returns the peak memory and the speeds, under their names in `trainer.perf`."""
        seconds = self._seconds or float("inf")
        return {
            "peak_memory_gib": max(self._backend.peak_memory(), self._peak_over_ranks) / GIB,
            "steps_per_second": self._steps / seconds,
            "tokens_per_second": (float(self._tokens) + self._other_ranks_tokens) / seconds,
        }

    def take_log_entries(self) -> dict[str, float]:
        """Ends the logging interval, and returns its metrics under their names in the log."""
        accuracy, self.token_stats = self.token_stats.means(), TokenStats()
        rates = self.rates()
        return {
            **accuracy,
            **self.means.take_means(),
            "memory(GiB)": round(rates["peak_memory_gib"], 3),
            "train_speed(iter/s)": rates["steps_per_second"],
            "tokens/s": rates["tokens_per_second"],
        }

    def state_dict(self) -> dict[str, Any]:
        """Returns what has been collected since the last log, so that a resumed run logs the same values."""
        ranks = self._backend.ranks
        loss, last_logged = compat.unlogged_loss(self._trainer)
        loss, stats = fmean(ranks.all_gather(loss)), self.token_stats.all_reduce(ranks)
        return {
            "unlogged": {"loss": loss, "after_step": last_logged, "correct": stats.correct, "of": stats.labels},
            "figures": vars(self.means.all_reduce(ranks)),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores that state. The sums go to the main process alone, since they are over all ranks."""
        if unlogged := state.get("unlogged"):
            compat.restore_unlogged_loss(self._trainer, unlogged["loss"], unlogged["after_step"])
            if self._backend.ranks.is_main_process:
                self.token_stats = TokenStats(correct=unlogged["correct"], labels=unlogged["of"])
                self.means = RunningMeans(**state.get("figures", {}))


def _to_number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"record({name}=...) takes one number, and got a {type(value).__name__}.") from error
