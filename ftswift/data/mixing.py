"""A weighted mix of several data sets, drawn afresh for each epoch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ftswift.utils.errors import InputError

MAX_EPOCH_GROWTH = 1000
"""How many times as many items as the data has an epoch may hold."""


def count_draws(sizes: Sequence[int], shares: Sequence[float], stopping_strategy: str) -> list[int]:
    """Returns how many items of each data set an epoch has, if it ends when the first or the last is used up."""
    ends = [size / share for size, share in zip(sizes, shares, strict=True) if share]
    length = min(ends) if stopping_strategy == "first_exhausted" else max(ends)
    if length > MAX_EPOCH_GROWTH * sum(sizes):
        raise InputError(
            f"With this --interleave_prob, an epoch would repeat the data over {MAX_EPOCH_GROWTH:,} times. Raise the "
            "smallest share, or use --stopping_strategy first_exhausted."
        )
    return [max(round(length * share), math.ceil(share)) for share in shares]


class EpochDataset(Sequence[Any]):
    """Orders its own items. Its length is an epoch's, and the indices past it are later epochs', so an index alone
    decides an item, in any process and after any resume.
    """

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))


class MixedExamples(EpochDataset):
    """Has `draws[d]` items of data set d in each epoch."""

    def __init__(self, items: Any, draws: Sequence[int], *, seed: int, shuffles: bool) -> None:
        """`items` have `dataset_ids` and `lengths`. Unless it `shuffles`, each data set is read in its own order."""
        self._items, self._draws, self._seed, self._shuffles = items, draws, seed, shuffles
        self._members = [np.flatnonzero(items.dataset_ids == dataset) for dataset in range(len(draws))]
        self._epoch, self._order = 0, self._draw(0)
        self.lengths = items.lengths[self._order]
        """Those of the first epoch."""

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: Any) -> Any:
        epoch, position = divmod(index, len(self))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self._draw(epoch)
        return self._items[int(self._order[position])]

    def _draw(self, epoch: int) -> np.ndarray:
        rng = np.random.RandomState([self._seed, epoch])  # unlike a Generator's, its numbers never change with NumPy
        datasets = rng.permutation(np.repeat(np.arange(len(self._draws)), self._draws))
        order = np.empty(len(datasets), dtype=np.int64)
        for dataset, (members, count) in enumerate(zip(self._members, self._draws, strict=True)):
            if count and self._shuffles:  # no item comes again before all have come once
                passes = [rng.permutation(members) for _ in range(math.ceil(count / len(members)))]
                order[datasets == dataset] = np.concatenate(passes)[:count]
            elif count:
                order[datasets == dataset] = members[(epoch * count + np.arange(count)) % len(members)]
        return order


@dataclass
class EpochSampler:
    """Yields the indices of one epoch of an `EpochDataset`."""

    length: int
    epoch: int = 0

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch that is read next."""
        self.epoch = epoch

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.epoch * self.length, (self.epoch + 1) * self.length))
