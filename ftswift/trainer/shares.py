"""Each rank's share of a step. All ranks draw the same rows, so their number changes neither order nor content."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ftswift.data.templates.encoder import IGNORE_INDEX, Example
from ftswift_backends.ranks import Ranks


@dataclass(frozen=True)
class SharingCollator:
    collate: Callable[[Sequence[Example]], Any]
    rank: int
    ranks: int
    batch_rows: int | None
    """Keeps the user's batches. With None the tuned path cuts anew, and ranks get equal tokens."""

    def __call__(self, examples: Sequence[Example]) -> Any:
        if self.batch_rows is not None:
            share = examples[self.rank * self.batch_rows :][: self.batch_rows]
        else:
            lengths = [len(example["input_ids"]) for example in examples]
            share = [examples[index] for index in balance_by_tokens(lengths, self.ranks)[self.rank]]
        # A rank with no row must still take part in the step.
        ids = [max(examples[0]["labels"])] * 2  # a label is never an image's token
        return self.collate(share or [Example(input_ids=ids, labels=[IGNORE_INDEX] * len(ids))])


@dataclass(frozen=True)
class LeadersOrder:
    """For a sampler that draws from the global generator, which dropout moves on differently on each rank."""

    sampler: Any
    ranks: Ranks

    def __iter__(self) -> Iterator[int]:
        return iter(self.ranks.broadcast(list(self.sampler)))

    def __len__(self) -> int:
        return len(self.sampler)


def balance_by_tokens(lengths: Sequence[int], ranks: int) -> list[list[int]]:
    """Each rank's rows. The longest row left goes to the rank with the fewest tokens."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        tokens, rank = loads[0]
        shares[rank].append(index)
        heapq.heapreplace(loads, (tokens + lengths[index], rank))
    return shares
