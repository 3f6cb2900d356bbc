"""What an attention kernel for a pack is, and those that run anywhere.

Queries are (tokens, heads, size), and so is the output. Keys and values may have fewer heads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ftswift.fast.packing import Layout


@dataclass(frozen=True, kw_only=True)
class AttentionParams:
    scale: float
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0

    @property
    def is_plain(self) -> bool:
        return not (self.window or self.softcap or self.dropout)


class AttentionKernel:
    """A subclass defines `attend`, which autograd differentiates."""

    name: str
    gathers_keys = False
    """Each row reads a copy of its prefix's keys and values."""

    def for_inputs(self, query: Tensor, value: Tensor, params: AttentionParams) -> "AttentionKernel":
        """This kernel, or the next best if it cannot take them."""
        return self

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, params: AttentionParams) -> Tensor:
        raise NotImplementedError

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, params: AttentionParams
    ) -> Sequence[Tensor]:
        """For a caller with a backward pass of its own: the output, then whatever else `backward` needs."""
        return (self.attend(query, key, value, layout, params),)

    def backward(
        self, grad: Tensor, inputs: Sequence[Tensor], results: Sequence[Tensor], layout: Layout, params: AttentionParams
    ) -> Sequence[Tensor]:
        """The gradients of the query, key and value that `forward` made `results` from."""
        query, key, value = (each.detach().requires_grad_() for each in inputs)
        with torch.enable_grad():
            output = self.attend(query, key, value, layout, params)
        return torch.autograd.grad(output, (query, key, value), grad)


class FlashKernel(AttentionKernel):
    """A subclass defines `forward` and `backward` instead."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, params: AttentionParams) -> Tensor:
        return _FlashFunction.apply(self, layout, params, query, key, value)


class _FlashFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: FlashKernel, layout: Layout, params: AttentionParams, *inputs: Tensor) -> Tensor:
        query, key, value = inputs
        results = kernel.forward(query, key, value, layout, params)
        ctx.save_for_backward(*inputs, *results)
        ctx.call = kernel, layout, params
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (kernel, layout, params), saved = ctx.call, ctx.saved_tensors
        return None, None, None, *kernel.backward(grad, saved[:3], saved[3:], layout, params)


class PerRowAttention(AttentionKernel):
    """One call of SDPA for each row."""

    name = "per-row"

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, params: AttentionParams) -> Tensor:
        sizes = [segment.stop - segment.start for segment in layout.segments]
        paths = layout.on("paths", query.device).split([len(segment.path) for segment in layout.segments])
        outputs = []
        for path, queries, keys, values in zip(
            paths, *(each.split(sizes) for each in (query, key, value)), strict=True
        ):
            if len(path) == len(queries) and params.is_plain:
                outputs.append(_sdpa(queries, keys, values, params, is_causal=True))
            else:
                # Recomputed, so that neither a copy of the prefix nor a matrix of scores is kept for each row.
                outputs.append(checkpoint(_one_row, queries, key, value, path, params, use_reentrant=False))
        return torch.cat(outputs)


class MaskedAttention(AttentionKernel):
    """The self-check's references: transformers' eager attention or SDPA, under a tokens x tokens mask."""

    def __init__(self, name: str, *, uses_sdpa: bool) -> None:
        self.name, self._uses_sdpa = name, uses_sdpa

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, params: AttentionParams) -> Tensor:
        slots, positions = torch.arange(len(query), device=query.device), layout.on("positions", query.device)
        visible = (slots <= slots[:, None]) & (slots[:, None] < layout.on("visible_until", query.device))
        if params.window:
            visible &= positions[:, None] - positions < params.window
        return (_masked if self._uses_sdpa else _by_scores)(query, key, value, visible, params)


def _one_row(queries: Tensor, key: Tensor, value: Tensor, path: Tensor, params: AttentionParams) -> Tensor:
    keys, values = key.index_select(0, path), value.index_select(0, path)
    positions = torch.arange(len(path), device=key.device)
    distance = positions[-len(queries) :, None] - positions
    visible = (distance >= 0) & (distance < (params.window or len(positions)))
    return _masked(queries, keys, values, visible, params)


def _masked(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, params: AttentionParams) -> Tensor:
    if params.softcap is None:
        return _sdpa(query, key, value, params, attn_mask=visible)
    return _by_scores(query, key, value, visible, params)


def _by_scores(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, params: AttentionParams) -> Tensor:
    query, key, value = _head_major(query, key, value)
    scores = query @ key.mT * params.scale
    if params.softcap:
        scores = torch.tanh(scores / params.softcap) * params.softcap
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype)
    return (nn.functional.dropout(weights, params.dropout) @ value)[0].transpose(0, 1)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, **masking: Any) -> Tensor:
    query, key, value = _head_major(query, key, value)
    output = nn.functional.scaled_dot_product_attention(
        query, key, value, dropout_p=params.dropout, scale=params.scale, **masking
    )
    return output[0].transpose(0, 1)


def _head_major(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """(1, heads, tokens, size), with a key and a value for each head."""
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (key, value))
    return [each.transpose(0, 1).unsqueeze(0) for each in (query, key, value)]


PER_ROW = PerRowAttention()
EAGER_ATTENTION = MaskedAttention("textbook", uses_sdpa=False)
MASKED_SDPA = MaskedAttention("masked SDPA", uses_sdpa=True)
