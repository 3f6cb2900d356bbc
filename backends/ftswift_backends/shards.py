"""The part of a tensor that one rank holds, as a range of the flattened tensor.

FSDP2 divides a weight's rows and ZeRO its elements, so under both a rank's part is one such range.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

MIN_ELEMENTS_TO_SPLIT = 4096


@dataclass(frozen=True)
class LocalShard:
    """The elements from `start` on of a tensor whose full shape is `shape`."""

    shape: torch.Size
    start: int
    values: Tensor
    """One-dimensional. It may be empty, and is usually a view of the live tensor."""

    @classmethod
    def whole(cls, tensor: Tensor) -> Self:
        """Returns all of a tensor as one shard."""
        return cls(tensor.shape, 0, tensor.detach().reshape(-1))

    def part(self, replica: int, replicas: int) -> Self:
        """Returns what one of several ranks saves of a shard that each of them holds. The first saves a small one."""
        count = len(self.values)
        size = count if count < MIN_ELEMENTS_TO_SPLIT else -(-count // replicas)
        return replace(self, start=self.start + replica * size, values=self.values[replica * size :][:size])


class ShardReader(ABC):
    """A stored tensor, of which any range can be read."""

    shape: torch.Size
    dtype: torch.dtype

    @abstractmethod
    def read_range(self, start: int, values: Tensor) -> None:
        """Fills the one-dimensional `values` with the elements from `start` on."""

    def read_shard(self, shard: LocalShard) -> None:
        """Fills a shard in place."""
        if shard.shape != self.shape:
            raise ValueError(f"a tensor has the shape {list(self.shape)}, not {list(shard.shape)}")
        self.read_range(shard.start, shard.values)

    def read(self) -> Tensor:
        """Returns the full tensor, on the CPU."""
        full = torch.empty(self.shape, dtype=self.dtype)
        self.read_range(0, full.view(-1))
        return full
