"""Packs rows end to end into one sequence, in which each shared prefix appears once.

A "slot" is a position in that sequence. Sorted rows are the leaves of their prefix tree in depth-first order, so a row
adds only the tokens after the prefix that it shares with the row before it. The tokens that may attend to slot i are
then one unbroken range, from i up to `visible_until[i]`, so one number per token describes the whole mask.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import torch

from ftswift.data.templates.chat_template import common_prefix_length
from ftswift.fast.transfer import to_device

# A shorter prefix saves less than the extra attention call for it costs.
MIN_SHARED_TOKENS = 4
# torch's CPU kernel scores up to 512 keys at once and masks afterwards, so wide blocks do twice the work.
BLOCK_KEYS = 112


@dataclass(frozen=True, order=True)
class Row:
    """One row of a batch with its labels. Rows sort by their token ids."""

    ids: tuple[int, ...]
    """The tokens up to the last one that predicts a label: later ones cannot affect the loss."""
    label_positions: tuple[int, ...]
    targets: tuple[int, ...]
    index: int
    shares_prefix: bool = True
    """False where a layer carries state from token to token, so that each row must have all its own tokens."""


@dataclass(frozen=True)
class Segment:
    """The range of slots that one row adds to the packed sequence."""

    start: int
    stop: int
    path: torch.Tensor
    """The slot of each of the row's tokens, the shared ones first."""


@dataclass(frozen=True)
class KVBlock:
    """A range of keys and the queries that attend to it. Both start at one slot, so a causal mask is enough."""

    queries: slice
    keys: slice


@dataclass(frozen=True)
class Layout:
    """The prefix tree of a packed sequence. It is kept on the host, so reading it never waits for the device."""

    segments: tuple[Segment, ...]
    visible_until: torch.Tensor
    cache: dict[Any, Any] = field(default_factory=dict)
    """What a kernel builds for one layer and reuses in the others."""

    def on_device(self, name: str, device: torch.device) -> torch.Tensor:
        """Returns the tensor attribute `name`, copied to the device once for all layers."""
        if (name, device) not in self.cache:
            self.cache[name, device] = to_device(getattr(self, name), device)
        return self.cache[name, device]

    @property
    def tokens(self) -> int:
        """The length of the packed sequence."""
        return self.segments[-1].stop

    @cached_property
    def longest_row(self) -> int:
        """The length of the longest row, with its shared prefix."""
        return max(len(segment.path) for segment in self.segments)

    @cached_property
    def shares_prefixes(self) -> bool:
        """Whether any slot belongs to more than one row."""
        return len(self.paths) > self.tokens

    @cached_property
    def paths(self) -> torch.Tensor:
        """The slots of every row, concatenated."""
        return torch.cat([segment.path for segment in self.segments])

    @property
    def key_offsets(self) -> torch.Tensor:
        """The offset of each row in `paths`, followed by the end of the last."""
        return torch.tensor([0, *accumulate(len(segment.path) for segment in self.segments)], dtype=torch.int32)

    @property
    def query_offsets(self) -> torch.Tensor:
        """The first slot of each segment, followed by the end of the last."""
        return torch.tensor([0, *(segment.stop for segment in self.segments)], dtype=torch.int32)

    @property
    def positions(self) -> torch.Tensor:
        """The position of each slot within its row."""
        return torch.cat([torch.arange(len(segment.path))[segment.start - segment.stop :] for segment in self.segments])

    @cached_property
    def kv_blocks(self) -> list[KVBlock]:
        """The keys in blocks of about `BLOCK_KEYS`, each with the queries that attend to it."""
        blocks, start = [], 0
        limits, counts = self.visible_until.unique_consecutive(return_counts=True)
        for limit, count in zip(limits.tolist(), counts.tolist(), strict=True):
            pieces = max(1, round(count / BLOCK_KEYS))
            edges = [start + count * piece // pieces for piece in range(pieces + 1)]
            blocks += [KVBlock(slice(first, limit), slice(first, last)) for first, last in pairwise(edges)]
            start += count
        return blocks


@dataclass(frozen=True)
class Pack:
    """A packed sequence: `input_ids` and `position_ids` are (1, tokens), and `label_slots` is (labels,)."""

    input_ids: torch.Tensor
    position_ids: torch.Tensor
    label_slots: torch.Tensor
    layout: Layout


def shared_length(previous: Row, row: Row) -> int:
    """Returns the length of two rows' common prefix, or 0 if it is too short to be worth sharing."""
    length = common_prefix_length(previous.ids, row.ids) if row.shares_prefix else 0
    return length if length >= MIN_SHARED_TOKENS else 0


def pack(rows: Sequence[Row]) -> Pack:
    """Packs sorted rows into one sequence."""
    ids: list[int] = []
    positions: list[int] = []
    label_slots: list[int] = []
    path: list[int] = []
    segments = []
    for index, row in enumerate(rows):
        shared, start = shared_length(rows[index - 1], row) if index else 0, len(ids)
        ids += row.ids[shared:]
        positions += range(shared, len(row.ids))
        path = [*path[:shared], *range(start, len(ids))]
        label_slots += [path[position] for position in row.label_positions]
        if len(ids) > start:
            segments.append(Segment(start, len(ids), torch.tensor(path)))
    visible_until = torch.empty(len(ids), dtype=torch.long)
    for segment in segments:
        visible_until[segment.path] = segment.stop
    return Pack(
        torch.tensor([ids]),
        torch.tensor([positions]),
        torch.tensor(label_slots),
        Layout(tuple(segments), visible_until),
    )
