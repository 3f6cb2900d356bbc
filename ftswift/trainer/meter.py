"""Speed, memory and accuracy of a training run."""

import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from ftswift.trainer.figures import Figures
from ftswift.trainer.labels import TokenStats
from ftswift_backends.base import Backend

GIB = 2**30


class Meter(TrainerCallback):
    """Rates cover this process's steps, from the start of training to the end of the latest."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.since_log, self.figures = TokenStats(), Figures()
        self._started = self._seconds = 0.0
        self._steps = 0
        self._tokens: Any = 0
        self._others_tokens = self._others_peak = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._started, self._seconds, self._steps, self._tokens = time.perf_counter(), 0.0, 0, 0
        self.since_log, self.figures, self._others_tokens = TokenStats(), Figures(), 0

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._steps += 1
        self._seconds = time.perf_counter() - self._started

    def count_tokens(self, batch: Any) -> None:
        """Without padding; a shared prefix counts once for each row, as other tools count it."""
        if isinstance(batch, Mapping) and isinstance(ids := batch.get("input_ids"), Tensor):
            mask = batch.get("attention_mask")
            masked = isinstance(mask, Tensor) and mask.shape == ids.shape
            self._tokens = self._tokens + (torch.count_nonzero(batch["attention_mask"]) if masked else ids.numel())

    def pool(self) -> None:
        """Takes in the other ranks' figures, for the log that follows. Memory is that of the fullest."""
        ranks = self._backend.ranks
        if self._backend.is_async:  # the device has only now finished the step
            self._seconds = time.perf_counter() - self._started
        if ranks.size > 1:
            self.since_log, self.figures = self.since_log.pooled(ranks), self.figures.pooled(ranks)
            tokens, peaks = zip(*ranks.all_gather((int(self._tokens), self._backend.peak_memory())), strict=True)
            self._others_tokens, self._others_peak = sum(tokens) - int(self._tokens), max(peaks)

    def rates(self) -> dict[str, float]:
        seconds = self._seconds or float("inf")
        return {
            "peak_memory_gib": max(self._backend.peak_memory(), self._others_peak) / GIB,
            "steps_per_second": self._steps / seconds,
            "tokens_per_second": (float(self._tokens) + self._others_tokens) / seconds,
        }

    def take_log_entries(self) -> dict[str, float]:
        accuracy, self.since_log = self.since_log.means(), TokenStats()
        rates = self.rates()
        return {
            **accuracy,
            **self.figures.take_means(),
            "memory(GiB)": round(rates["peak_memory_gib"], 3),
            "train_speed(iter/s)": rates["steps_per_second"],
            "tokens/s": rates["tokens_per_second"],
        }
