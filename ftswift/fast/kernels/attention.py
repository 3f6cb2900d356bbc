"""The interface of an attention kernel for packed rows, and the kernels that run on any device.

Queries and outputs are (tokens, heads, head size). Keys and values may have fewer heads.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from typing_extensions import override

from ftswift.fast.packing import Layout


@dataclass(frozen=True, kw_only=True)
class AttentionParams:
    """One layer's attention settings: score scale, sliding window, soft cap, dropout and sinks."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0
    sinks: Tensor | None = None
    """For each head, a score that takes part in the softmax and has no value, as in gpt-oss."""

    @property
    def is_plain(self) -> bool:
        """Whether this is causal attention with no window, soft cap, dropout or sinks."""
        return not (self.window or self.softcap or self.dropout) and self.sinks is None


class AttentionKernel:
    """Computes attention over a packed `Layout`. A subclass defines `attend`, which autograd differentiates."""

    name: str
    gathers_keys = False
    """Whether each row reads its own copy of its prefix's keys and values."""

    def for_inputs(self, query: Tensor, value: Tensor, params: AttentionParams) -> "AttentionKernel":
        """Returns this kernel, or the next best one if it does not support these inputs."""
        return self

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, params: AttentionParams) -> Tensor:
        """Returns the attention output, with a gradient."""
        raise NotImplementedError

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, params: AttentionParams
    ) -> Sequence[Tensor]:
        """Returns the output, followed by whatever else `backward` needs, for a caller with its own backward pass."""
        return (self.attend(query, key, value, layout, params),)

    def backward(
        self, grad: Tensor, inputs: Sequence[Tensor], results: Sequence[Tensor], layout: Layout, params: AttentionParams
    ) -> Sequence[Tensor]:
        """Returns the gradients of the query, key and value in `inputs`, given what `forward` returned for them."""
        query, key, value = (tensor.detach().requires_grad_() for tensor in inputs)
        with torch.enable_grad():
            output = self.attend(query, key, value, layout, params)
        return torch.autograd.grad(output, (query, key, value), grad)


class FlashKernel(AttentionKernel):
    """A kernel with an explicit backward pass. A subclass defines `forward` and `backward` instead of `attend`."""

    @override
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
    """Calls SDPA once for each row."""

    name = "per-row"

    @override
    def attend(self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, params: AttentionParams) -> Tensor:
        sizes = [segment.stop - segment.start for segment in layout.segments]
        paths = layout.on_device("paths", query.device).split([len(segment.path) for segment in layout.segments])
        outputs = []
        for path, queries, keys, values in zip(
            paths, *(tensor.split(sizes) for tensor in (query, key, value)), strict=True
        ):
            if len(path) == len(queries) and params.is_plain:
                outputs.append(_sdpa(queries, keys, values, params, is_causal=True))
            else:
                # Recomputed, so that neither a copy of the prefix nor a matrix of scores is kept for each row.
                outputs.append(checkpoint(_attend_one_row, queries, key, value, path, params, use_reentrant=False))
        return torch.cat(outputs)


class MaskedAttention(AttentionKernel):
    """The self-check's reference: eager attention or SDPA as in transformers, with a (tokens, tokens) mask."""

    def __init__(self, name: str, *, uses_sdpa: bool) -> None:
        self.name, self._uses_sdpa = name, uses_sdpa

    @override
    def attend(self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, params: AttentionParams) -> Tensor:
        slots, positions = torch.arange(len(query), device=query.device), layout.on_device("positions", query.device)
        visible = (slots <= slots[:, None]) & (slots[:, None] < layout.on_device("visible_until", query.device))
        if params.window:
            visible &= positions[:, None] - positions < params.window
        return (_masked_attention if self._uses_sdpa else _eager_attention)(query, key, value, visible, params)


def _attend_one_row(queries: Tensor, key: Tensor, value: Tensor, path: Tensor, params: AttentionParams) -> Tensor:
    keys, values = key.index_select(0, path), value.index_select(0, path)
    positions = torch.arange(len(path), device=key.device)
    distance = positions[-len(queries) :, None] - positions
    visible = (distance >= 0) & (distance < (params.window or len(positions)))
    return _masked_attention(queries, keys, values, visible, params)


def _masked_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, params: AttentionParams) -> Tensor:
    if params.softcap is None and params.sinks is None:
        return _sdpa(query, key, value, params, attn_mask=visible)
    return _eager_attention(query, key, value, visible, params)


def _eager_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, params: AttentionParams) -> Tensor:
    query, key, value = _head_major(query, key, value)
    scores = query @ key.mT * params.scale
    if params.softcap:
        scores = torch.tanh(scores / params.softcap) * params.softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    if params.sinks is not None:
        scores = torch.cat([scores, params.sinks.view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    weights = scores.softmax(-1, dtype=torch.float32)[..., : key.shape[-2]].to(value.dtype)
    return (nn.functional.dropout(weights, params.dropout) @ value)[0].transpose(0, 1)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, **masking: Any) -> Tensor:
    query, key, value = _head_major(query, key, value)
    output = nn.functional.scaled_dot_product_attention(
        query, key, value, dropout_p=params.dropout, scale=params.scale, **masking
    )
    return output[0].transpose(0, 1)


def _head_major(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Returns each as (1, heads, tokens, head size), with keys and values repeated for every query head."""
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    return [tensor.transpose(0, 1).unsqueeze(0) for tensor in (query, key, value)]


PER_ROW = PerRowAttention()
EAGER_ATTENTION = MaskedAttention("eager", uses_sdpa=False)
MASKED_SDPA = MaskedAttention("masked SDPA", uses_sdpa=True)
