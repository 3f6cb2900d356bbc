"""Attention over a pack on CUDA, in one call of flex attention: for fp32, capped scores, and cards before Ampere."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ftswift.fast.kernels.attention import PER_ROW, AttentionKernel, AttentionParams
from ftswift.fast.packing import Layout
from ftswift.fast.transfer import to_device

BLOCK = 128


class FlexAttention(AttentionKernel):
    name = "flex"

    def for_inputs(self, query: Tensor, value: Tensor, params: AttentionParams) -> AttentionKernel:
        return PER_ROW if params.dropout else self

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, params: AttentionParams) -> Tensor:
        from torch.nn.attention.flex_attention import flex_attention

        if (entry := ("block mask", params.window, query.device)) not in layout.cache:
            layout.cache[entry] = block_mask(layout, params.window, query.device)
        padding, cap = (0, 0, 0, 0, 0, _padded_length(layout) - layout.tokens), params.softcap
        attend: Any = _compiled(flex_attention) if query.is_cuda else flex_attention
        output = attend(
            *(nn.functional.pad(each, padding).transpose(0, 1).unsqueeze(0) for each in (query, key, value)),
            score_mod=None if cap is None else lambda score, batch, head, q, k: torch.tanh(score / cap) * cap,
            block_mask=layout.cache[entry],
            scale=params.scale,
            enable_gqa=True,
        )
        return output[0].transpose(0, 1)[: layout.tokens]


def block_mask(layout: Layout, window: int | None, device: torch.device) -> Any:
    """From each block's least and greatest reach and position, so that no tokens x tokens matrix is made."""
    from torch.nn.attention.flex_attention import BlockMask

    length = _padded_length(layout)
    until = torch.cat([layout.visible_until, torch.arange(layout.tokens, length) + 1])  # padding sees only itself
    positions = nn.functional.pad(layout.positions, (0, length - layout.tokens))
    least_reach, most_reach = until.view(-1, BLOCK).aminmax(dim=1)
    first, last = positions.view(-1, BLOCK).aminmax(dim=1)
    key = torch.arange(length // BLOCK)
    query = key[:, None]
    # With no window, the same test against one that hides nothing: so both compile to one kernel.
    width = window or length
    full = (key < query) & ((query + 1) * BLOCK <= least_reach) & (last[:, None] - first < width)
    partial = (key <= query) & (query * BLOCK < most_reach) & (first[:, None] - last < width) & ~full

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        blocks = blocks.int()[None, None]
        counts, indices = blocks.sum(-1), blocks.argsort(dim=-1, descending=True, stable=True)
        return to_device(counts.int(), device), to_device(indices.int(), device)

    until, positions, window_end = (to_device(each.int(), device) for each in (until, positions, positions + width))

    def is_visible(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (k <= q) & (q < until[k]) & (positions[q] < window_end[k])

    return BlockMask.from_kv_blocks(*listed(partial), *listed(full), BLOCK, is_visible)


def _padded_length(layout: Layout) -> int:
    """Whole blocks, and two at least: a shorter or ragged length would compile another kernel."""
    return max(2, -(-layout.tokens // BLOCK)) * BLOCK


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # With `fullgraph`, it raises where it would fall back to the form that holds every score.
    compiled = torch.compile(function, dynamic=True, fullgraph=True)
    # A dynamic soft cap would be read from a tensor inside the kernel, which inductor cannot build.
    return torch._dynamo.config.patch(specialize_float=True)(compiled)


FLEX = FlexAttention()
