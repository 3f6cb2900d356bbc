"""Merging an edit into one tensor: in fp32, a block of rows at a time, and rounded once."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ftswift.export.weight_edits import LoraWeights, WeightEdit
from ftswift.models.weight_files import StoredTensor
from ftswift.utils.errors import FtswiftError

BLOCK_VALUES = 2**18  # fits in a core's cache
ROUNDING_SAMPLE = 2**14
MAX_ROUNDING_ERROR = 0.25
"""The largest acceptable rounding error, as a fraction of the update's norm."""


@dataclass
class RoundingStats:
    """Measures how much of the adapter's update is lost to rounding, over a sample of each adapted tensor."""

    update: float = 0.0
    errors: dict[torch.dtype, float] = field(default_factory=lambda: {torch.bfloat16: 0.0, torch.float16: 0.0})

    def add_sample(self, base: Tensor, merged: Tensor) -> None:
        """Adds a sample of one tensor's squared update, and of its squared rounding error in each half precision."""
        base, merged = (tensor.flatten()[:ROUNDING_SAMPLE].float() for tensor in (base, merged))
        self.update += float((merged - base).square().sum())
        for dtype in self.errors:
            self.errors[dtype] += float((merged.to(dtype).float() - merged).square().sum())

    def relative_error(self, dtype: torch.dtype) -> float:
        """Returns |round(merged) - merged| / |merged - base| for rounding to `dtype`."""
        return (self.errors.get(dtype, 0.0) / self.update) ** 0.5 if self.update else 0.0


def merged_blocks(
    name: str, weight: Tensor, edit: WeightEdit, *, transposed: bool, dtype: torch.dtype, rounding: RoundingStats
) -> Iterator[Tensor]:
    """Yields the rows of `weight + scale * B @ A` in blocks, with the edit's new token rows and DoRA's magnitudes.

    `weight` is (outputs, inputs), or if `transposed` (inputs, outputs), as an embedding's and GPT-2's are.
    """
    factors = _Factors.from_lora(edit.lora, weight, transposed) if edit.lora else None
    return _apply(name, weight, edit, factors, dtype, rounding)


def merged_expert_blocks(
    name: str, weight: Tensor, lora: LoraWeights, *, dtype: torch.dtype, rounding: RoundingStats
) -> Iterator[Tensor]:
    """Yields the merged rows of one expert's matrix, or of each in a stack."""
    part = lora.experts
    assert part is not None
    all_a, all_b = lora.parts["A"].read(), lora.parts["B"].read()  # mapped, so only an expert's own part is read
    for expert, matrix in enumerate(weight) if part.expert is None else [(part.expert, weight)]:
        a, b = part.factors(all_a, all_b, expert)
        a, b = _finite(a, lora.parts["A"]) * lora.scale, _finite(b, lora.parts["B"]).contiguous()
        factors = _Factors(a.T, b.T) if part.is_transposed else _Factors(b, a)
        yield from _apply(name, matrix, WeightEdit(), factors, dtype, rounding)


def _apply(
    name: str, weight: Tensor, edit: WeightEdit, factors: "_Factors | None", dtype: torch.dtype, rounding: RoundingStats
) -> Iterator[Tensor]:
    indices, new_rows = (torch.tensor(edit.rows[0]), _read_finite(edit.rows[1])) if edit.rows else (None, None)
    may_overflow = dtype == torch.float16 and (factors is not None or weight.dtype != dtype)
    for start, rows in _blocks(weight):
        block = rows.to(torch.float32, copy=True) if factors or edit.rows else rows
        if indices is not None and new_rows is not None:
            in_block = (indices >= start) & (indices < start + len(rows))
            block[indices[in_block] - start] = new_rows[in_block]
        if factors:
            factors.apply(block, start)
            if not start:
                rounding.add_sample(rows, block)
        written = block.to(dtype)
        if may_overflow and written.isinf().any() and not block.isinf().any():
            raise FtswiftError(f"{name} has values that fp16 cannot hold; use --dtype bf16.")
        yield written.contiguous()


@dataclass
class _Factors:
    """A LoRA update as `left @ right`. DoRA then scales each output to its learnt norm."""

    left: Tensor
    right: Tensor
    row_norms: Tensor | None = None
    column_factors: Tensor | None = None

    @classmethod
    def from_lora(cls, lora: LoraWeights, weight: Tensor, transposed: bool) -> "_Factors":
        a, b = _read_finite(lora.parts["A"]) * lora.scale, _read_finite(lora.parts["B"])
        plain = cls(a.T, b.T) if transposed else cls(b, a)
        if "magnitude_vector" not in lora.parts:
            return plain
        magnitudes = _read_finite(lora.parts["magnitude_vector"]).flatten()
        if not transposed:
            return cls(plain.left, plain.right, row_norms=magnitudes)
        squares = torch.zeros_like(magnitudes)
        for start, rows in _blocks(weight):
            squares += plain.apply(rows.to(torch.float32, copy=True), start).square().sum(0)
        return cls(plain.left, plain.right, column_factors=magnitudes / squares.sqrt())

    def apply(self, block: Tensor, start: int) -> Tensor:
        rows = slice(start, start + len(block))
        block.addmm_(self.left[rows], self.right)
        if self.row_norms is not None:
            block *= (self.row_norms[rows] / block.norm(dim=1).clamp_min(torch.finfo().tiny))[:, None]
        if self.column_factors is not None:
            block *= self.column_factors
        return block


def _blocks(weight: Tensor) -> Iterator[tuple[int, Tensor]]:
    if weight.ndim < 2 or not weight.numel():
        yield 0, weight
        return
    step = max(BLOCK_VALUES // weight[0].numel(), 1)
    yield from zip(range(0, len(weight), step), weight.split(step), strict=True)


def _read_finite(stored: StoredTensor) -> Tensor:
    return _finite(stored.read(), stored)


def _finite(values: Tensor, stored: StoredTensor) -> Tensor:
    tensor = values.float()
    if not tensor.isfinite().all():
        raise FtswiftError(f"{stored.name} in {stored.file} is not finite. Export an earlier checkpoint.")
    return tensor
