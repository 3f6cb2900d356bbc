"""Packed attention on CUDA in one flex attention call: for fp32, soft-capped scores, and GPUs before Ampere."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import override

from ftswift.fast.kernels.attention import PER_ROW, AttentionKernel, AttentionParams
from ftswift.fast.packing import Layout
from ftswift.fast.transfer import to_device

BLOCK = 128


class FlexAttention(AttentionKernel):
    """Runs compiled flex attention under a block mask, which is built once for all layers."""

    name = "flex"

    @override
    def for_inputs(self, query: Tensor, value: Tensor, params: AttentionParams) -> AttentionKernel:
        return PER_ROW if params.dropout or params.sinks is not None else self

    @override
    def attend(self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, params: AttentionParams) -> Tensor:
        from torch.nn.attention.flex_attention import flex_attention

        if (cache_key := ("block mask", params.window, query.device)) not in layout.cache:
            layout.cache[cache_key] = block_mask(layout, params.window, query.device)
        padding, softcap = (0, 0, 0, 0, 0, _padded_length(layout) - layout.tokens), params.softcap
        attend: Any = _compiled(flex_attention) if query.is_cuda else flex_attention
        output = attend(
            *(nn.functional.pad(tensor, padding).transpose(0, 1).unsqueeze(0) for tensor in (query, key, value)),
            score_mod=None
            if softcap is None
            else lambda score, batch, head, q, k: torch.tanh(score / softcap) * softcap,
            block_mask=layout.cache[cache_key],
            scale=params.scale,
            enable_gqa=True,
        )
        return output[0].transpose(0, 1)[: layout.tokens]


def block_mask(layout: Layout, window: int | None, device: torch.device) -> Any:
    """Builds the mask from each block's range of `visible_until` and positions, with no (tokens, tokens) matrix."""
    from torch.nn.attention.flex_attention import BlockMask

    length = _padded_length(layout)
    # Padding sees only itself.
    visible_until = torch.cat([layout.visible_until, torch.arange(layout.tokens, length) + 1])
    positions = nn.functional.pad(layout.positions, (0, length - layout.tokens))
    min_until, max_until = visible_until.view(-1, BLOCK).aminmax(dim=1)
    min_position, max_position = positions.view(-1, BLOCK).aminmax(dim=1)
    key_block = torch.arange(length // BLOCK)
    query_block = key_block[:, None]
    # No window is treated as one that hides nothing, so that both cases compile to one kernel.
    width = window or length
    full = (
        (key_block < query_block)
        & ((query_block + 1) * BLOCK <= min_until)
        & (max_position[:, None] - min_position < width)
    )
    partial = (
        (key_block <= query_block)
        & (query_block * BLOCK < max_until)
        & (min_position[:, None] - max_position < width)
        & ~full
    )

    def block_lists(blocks: Tensor) -> tuple[Tensor, Tensor]:
        blocks = blocks.int()[None, None]
        counts, indices = blocks.sum(-1), blocks.argsort(dim=-1, descending=True, stable=True)
        return to_device(counts.int(), device), to_device(indices.int(), device)

    visible_until, positions, window_end = (
        to_device(tensor.int(), device) for tensor in (visible_until, positions, positions + width)
    )

    def is_visible(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (k <= q) & (q < visible_until[k]) & (positions[q] < window_end[k])

    return BlockMask.from_kv_blocks(*block_lists(partial), *block_lists(full), BLOCK, is_visible)


def _padded_length(layout: Layout) -> int:
    """Rounds up to full blocks, and to two at least: any other length would compile another kernel."""
    return max(2, -(-layout.tokens // BLOCK)) * BLOCK


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # With `fullgraph`, it raises instead of falling back to the eager form, which holds every score.
    compiled = torch.compile(function, dynamic=True, fullgraph=True)
    # A dynamic soft cap would be read from a tensor inside the kernel, which inductor cannot build.
    return torch._dynamo.config.patch(specialize_float=True)(compiled)


FLEX = FlexAttention()
