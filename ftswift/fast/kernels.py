"""Three ways to attend within a pack. Each takes (1, heads, tokens, size) tensors, with fewer key
and value heads allowed, and returns (1, heads, tokens, size)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ftswift.fast.packing import Layout, Segment, Strip


@dataclass(frozen=True, kw_only=True)
class Scoring:
    scale: float
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0


def by_strip(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    """For CPUs: no mask, and no copy of a prefix."""
    if scoring != Scoring(scale=scoring.scale) or value.shape[-1] != query.shape[-1]:
        return by_row(query, key, value, layout, scoring)
    return _StripAttention.apply(query, key, value, layout.strips, scoring.scale)


class _StripAttention(torch.autograd.Function):
    """Strips are joined by their log-sum-exp. Given the joined output and log-sum-exp, the flash kernel's
    backward pass on one strip is that strip's exact share of each gradient. The public SDPA function
    does not return the log-sum-exp, so this calls the operators beneath it."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, strips: list[Strip], scale: float) -> Tensor:
        _, heads, tokens, size = query.shape
        precision = torch.promote_types(query.dtype, torch.float32)
        # Token-major, so that the model's transpose of the result needs no copy.
        output = query.new_zeros(1, tokens, heads, size, dtype=precision).transpose(1, 2)
        logsumexp = query.new_full((1, tokens, heads), -torch.inf, dtype=precision).transpose(1, 2)
        for strip in strips:
            rows, columns = strip.queries, strip.keys
            part, part_logsumexp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                query[:, :, rows], key[:, :, columns], value[:, :, columns], 0.0, True, scale=scale
            )
            so_far = logsumexp[:, :, rows]
            output[:, :, rows].lerp_(part.to(precision), (part_logsumexp - so_far).sigmoid_().unsqueeze(-1))
            torch.logaddexp(so_far, part_logsumexp, out=so_far)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, logsumexp)
        ctx.strips, ctx.scale = strips, scale
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, logsumexp = ctx.saved_tensors
        of_query = torch.zeros_like(query, dtype=logsumexp.dtype)
        of_key, of_value = torch.empty_like(key), torch.empty_like(value)  # each key is in one strip
        for strip in ctx.strips:
            rows, columns = strip.queries, strip.keys
            of_rows, of_key[:, :, columns], of_value[:, :, columns] = (
                torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                    gradient[:, :, rows],
                    query[:, :, rows],
                    key[:, :, columns],
                    value[:, :, columns],
                    output[:, :, rows],
                    logsumexp[:, :, rows],
                    0.0,
                    True,
                    scale=ctx.scale,
                )
            )
            of_query[:, :, rows].add_(of_rows)
        return of_query.to(query.dtype), of_key, of_value, None, None


def by_row(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    """For any device and any scoring: one call for each row."""
    sizes = [segment.stop - segment.start for segment in layout.segments]
    outputs = []
    for segment, queries, keys, values in zip(
        layout.segments, query.split(sizes, 2), key.split(sizes, 2), value.split(sizes, 2), strict=True
    ):
        if len(segment.path) == queries.shape[2] and scoring == Scoring(scale=scoring.scale):
            outputs.append(_sdpa(queries, keys, values, scoring, is_causal=True))
        else:
            # Recomputed, so that neither a copy of the prefix nor a matrix of scores is kept for each row.
            outputs.append(checkpoint(_one_row, queries, key, value, segment, scoring, use_reentrant=False))
    return torch.cat(outputs, dim=2)


def _one_row(queries: Tensor, key: Tensor, value: Tensor, segment: Segment, scoring: Scoring) -> Tensor:
    keys, values = (tensor.index_select(2, segment.path.to(key.device)) for tensor in (key, value))
    positions = torch.arange(len(segment.path), device=key.device)
    distance = positions[-queries.shape[2] :, None] - positions
    visible = (distance >= 0) & (distance < (scoring.window or len(positions)))
    if scoring.softcap is None:
        return _sdpa(queries, keys, values, scoring, attn_mask=visible)
    keys, values = (tensor.repeat_interleave(queries.shape[1] // key.shape[1], dim=1) for tensor in (keys, values))
    scores = torch.tanh(queries @ keys.mT * (scoring.scale / scoring.softcap)) * scoring.softcap
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1, dtype=torch.float32).to(values.dtype)
    return torch.nn.functional.dropout(weights, scoring.dropout) @ values


def _sdpa(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring, **masking: Any) -> Tensor:
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, dropout_p=scoring.dropout, scale=scoring.scale, **masking
    )


def flex(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    """For CUDA: the whole pack in one call of torch's flex attention."""
    if scoring.dropout or scoring.window:
        return by_row(query, key, value, layout, scoring)
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    if query.device not in layout.masks:
        until, tokens = layout.visible_until.to(query.device), query.shape[2]
        layout.masks[query.device] = create_block_mask(
            lambda batch, head, q, k: (k <= q) & (q < until[k]),
            None,
            None,
            tokens,
            tokens,
            device=query.device,
        )
    cap = scoring.softcap
    attend: Any = _compiled(flex_attention) if query.is_cuda else flex_attention
    return attend(
        query,
        key,
        value,
        score_mod=None if cap is None else lambda score, batch, head, q, k: torch.tanh(score / cap) * cap,
        block_mask=layout.masks[query.device],
        scale=scoring.scale,
        enable_gqa=True,
    )


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)


Kernel = Callable[[Tensor, Tensor, Tensor, Layout, Scoring], Tensor]


def kernels_for(device: torch.device) -> tuple[Kernel, ...]:
    """Fastest first."""
    fastest: dict[str, tuple[Kernel, ...]] = {"cpu": (by_strip,), "cuda": (flex,)}
    return (*fastest.get(device.type, ()), by_row)
