"""Applying an edit to one tensor: in fp32, a block of rows at a time, and rounded once."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ftswift.export.weight_edits import Edit, Lora
from ftswift.models.weight_files import StoredTensor
from ftswift.utils.errors import FtswiftError

BLOCK_VALUES = 2**18  # fits in a core's cache
ROUNDING_SAMPLE = 2**14
MOST_ROUNDING = 0.25
"""Of the update's size."""


@dataclass
class Rounding:
    """Squared sizes, over a sample of each adapted tensor."""

    update: float = 0.0
    errors: dict[torch.dtype, float] = field(default_factory=lambda: {torch.bfloat16: 0.0, torch.float16: 0.0})

    def note(self, base: Tensor, merged: Tensor) -> None:
        base, merged = (tensor.flatten()[:ROUNDING_SAMPLE].float() for tensor in (base, merged))
        self.update += float((merged - base).square().sum())
        for dtype in self.errors:
            self.errors[dtype] += float((merged.to(dtype).float() - merged).square().sum())

    def share(self, dtype: torch.dtype) -> float:
        """The error that rounding to `dtype` makes, as a share of the update."""
        return (self.errors.get(dtype, 0.0) / self.update) ** 0.5 if self.update else 0.0


def merged_blocks(
    name: str, weight: Tensor, edit: Edit, *, transposed: bool, dtype: torch.dtype, rounding: Rounding
) -> Iterator[Tensor]:
    """`transposed` says that the weight is (inputs, outputs), as an embedding's and GPT-2's are."""
    factors = _Factors.of(edit.lora, weight, transposed) if edit.lora else None
    indices, new_rows = (torch.tensor(edit.rows[0]), _finite(edit.rows[1])) if edit.rows else (None, None)
    may_overflow = dtype == torch.float16 and (factors is not None or weight.dtype != dtype)
    for start, rows in _blocks(weight):
        block = rows.to(torch.float32, copy=True) if factors or edit.rows else rows
        if indices is not None and new_rows is not None:
            here = (indices >= start) & (indices < start + len(rows))
            block[indices[here] - start] = new_rows[here]
        if factors:
            factors.apply(block, start)
            if not start:
                rounding.note(rows, block)
        written = block.to(dtype)
        if may_overflow and written.isinf().any() and not block.isinf().any():
            raise FtswiftError(f"{name} has values that fp16 cannot hold; use --dtype bf16.")
        yield written.contiguous()


@dataclass
class _Factors:
    """The update is `left @ right`. DoRA then scales each output to its learnt length."""

    left: Tensor
    right: Tensor
    row_lengths: Tensor | None = None
    column_factors: Tensor | None = None

    @classmethod
    def of(cls, lora: Lora, weight: Tensor, transposed: bool) -> "_Factors":
        a, b = _finite(lora.parts["A"]) * lora.scale, _finite(lora.parts["B"])
        plain = cls(a.T, b.T) if transposed else cls(b, a)
        if "magnitude_vector" not in lora.parts:
            return plain
        lengths = _finite(lora.parts["magnitude_vector"]).flatten()
        if not transposed:
            return cls(plain.left, plain.right, row_lengths=lengths)
        squares = torch.zeros_like(lengths)
        for start, rows in _blocks(weight):
            squares += plain.apply(rows.to(torch.float32, copy=True), start).square().sum(0)
        return cls(plain.left, plain.right, column_factors=lengths / squares.sqrt())

    def apply(self, block: Tensor, start: int) -> Tensor:
        rows = slice(start, start + len(block))
        block.addmm_(self.left[rows], self.right)
        if self.row_lengths is not None:
            block *= (self.row_lengths[rows] / block.norm(dim=1).clamp_min(torch.finfo().tiny))[:, None]
        if self.column_factors is not None:
            block *= self.column_factors
        return block


def _blocks(weight: Tensor) -> Iterator[tuple[int, Tensor]]:
    if weight.ndim < 2 or not weight.numel():
        yield 0, weight
        return
    step = max(BLOCK_VALUES // weight[0].numel(), 1)
    yield from zip(range(0, len(weight), step), weight.split(step), strict=True)


def _finite(stored: StoredTensor) -> Tensor:
    tensor = stored.read().float()
    if not tensor.isfinite().all():
        raise FtswiftError(f"{stored.name} in {stored.file} is not finite. Export an earlier checkpoint.")
    return tensor
