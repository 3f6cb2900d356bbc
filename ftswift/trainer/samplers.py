"""The order of training rows, and each rank's share of a step."""

import heapq
from collections.abc import Callable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import torch
from transformers.trainer_pt_utils import LengthGroupedSampler, get_length_grouped_indices

from ftswift.data.collation import Item, as_group
from ftswift.data.constants import IGNORE_INDEX
from ftswift.data.mixing import EpochDataset, EpochSampler
from ftswift.data.templates.encoder import Example
from ftswift.utils.errors import InputError
from ftswift_backends.ranks import Ranks


def choose_sampler(dataset: Any, args: Any, global_batch_size: int, *, by_modality: bool) -> Any:
    """Returns a mix's sampler, one over the data set's `modality_lengths` or `lengths`, or None for the Trainer's."""
    if isinstance(dataset, EpochDataset):
        return EpochSampler(len(dataset))
    if by_modality:
        if (lengths := _lengths(dataset, "modality_lengths")) is None:
            raise InputError(
                "group_by_modality_length needs a data set with modality_lengths: each row's length, negative "
                "for a row without images."
            )
        seed = args.seed if args.data_seed is None else args.data_seed
        return ModalitySampler(lengths, global_batch_size * args.gradient_accumulation_steps, seed)
    if args.train_sampling_strategy == "group_by_length" and (lengths := _lengths(dataset, "lengths")):
        return LengthGroupedSampler(args.train_batch_size * args.gradient_accumulation_steps, lengths=lengths)
    return None


def same_on_all_ranks(sampler: Any, args: Any, ranks: Ranks) -> Any:
    """Makes every rank draw the same order, as `ShardingCollator` needs."""
    uses_global_rng = sampler is not None and args.train_sampling_strategy == "group_by_length"
    return BroadcastSampler(sampler, ranks) if uses_global_rng and ranks.size > 1 else sampler


class ModalitySampler(torch.utils.data.Sampler[int]):
    """Makes steps of rows with images and steps of rows without, each of similar lengths.

    Only the rows left over at an epoch's end mix. The order depends on the seed and the epoch alone.
    """

    def __init__(self, lengths: Sequence[int], step_rows: int, seed: int) -> None:
        self._lengths, self._step_rows, self._seed, self._epoch = lengths, step_rows, seed, 0

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch whose order is drawn next."""
        self._epoch = epoch

    def __len__(self) -> int:
        return len(self._lengths)

    def __iter__(self) -> Iterator[int]:
        generator, size = torch.Generator().manual_seed(self._seed + self._epoch), self._step_rows
        steps, left_over = [], []
        for has_images in (True, False):
            if rows := [row for row, length in enumerate(self._lengths) if (length > 0) == has_images]:
                lengths = [abs(self._lengths[row]) for row in rows]
                rows = [rows[index] for index in get_length_grouped_indices(lengths, size, generator=generator)]
                in_full_steps = len(rows) // size * size
                steps += [rows[start : start + size] for start in range(0, in_full_steps, size)]
                left_over += rows[in_full_steps:]
        for step in torch.randperm(len(steps), generator=generator).tolist():
            yield from steps[step]
        yield from left_over


@dataclass(frozen=True)
class BroadcastSampler:
    """Gives all ranks the main process's order, for a sampler that draws from the global generator.

    Dropout advances that generator differently on each rank.
    """

    sampler: Any
    ranks: Ranks

    def __iter__(self) -> Iterator[int]:
        return iter(self.ranks.broadcast(list(self.sampler)))

    def __len__(self) -> int:
        return len(self.sampler)


@dataclass(frozen=True)
class ShardingCollator:
    """Collates this rank's share of a step's items, each of which is a row or a whole group.

    All ranks draw the same items, so their number changes neither the order nor the content of the steps.
    """

    collate: Callable[[Sequence[Item]], Any]
    rank: int
    world_size: int
    batch_size: int | None
    """Keeps the user's batches. With None the tuned path splits the step anew, and the ranks get equal tokens."""
    keeps_order: bool = False
    """Gives each rank consecutive items instead, so that a prompt's completions share its tokens."""

    def __call__(self, items: Sequence[Item]) -> Any:
        """Collates this rank's items."""
        if self.batch_size is not None:
            shard = items[self.rank * self.batch_size :][: self.batch_size]
        elif self.keeps_order:
            shard = items[len(items) * self.rank // self.world_size : len(items) * (self.rank + 1) // self.world_size]
        else:
            lengths = [sum(len(example["input_ids"]) for example in as_group(item)) for item in items]
            shard = [items[index] for index in balance_by_tokens(lengths, self.world_size)[self.rank]]
        # A rank with no item must still take part in the step.
        return self.collate(shard or [[_without_labels(example) for example in as_group(items[0])]])


def balance_by_tokens(lengths: Sequence[int], world_size: int) -> list[list[int]]:
    """Returns each rank's indices. The longest item left goes to the rank with the fewest tokens."""
    shards: list[list[int]] = [[] for _ in range(world_size)]
    loads = [(0, rank) for rank in range(world_size)]
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        tokens, rank = loads[0]
        shards[rank].append(index)
        heapq.heapreplace(loads, (tokens + lengths[index], rank))
    return shards


def _without_labels(example: Example) -> Example:
    """Returns a two-token stand-in for the example, with its extra columns."""
    ids = [max(0, *example["labels"])] * 2  # a label is never an image token
    return Example(input_ids=ids, labels=[IGNORE_INDEX] * len(ids), columns=example.get("columns", {}))


def _lengths(dataset: Any, name: str) -> list[int] | None:
    lengths = getattr(dataset, name, None)
    fits = isinstance(dataset, Sized) and isinstance(lengths, Sized) and len(lengths) == len(dataset)
    return [int(length) for length in getattr(dataset, name)] if fits else None
