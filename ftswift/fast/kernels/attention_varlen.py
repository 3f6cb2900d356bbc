"""Packed attention on CUDA, in one call of the variable-length FlashAttention that torch ships."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from ftswift.fast.kernels.attention import AttentionKernel, AttentionParams, FlashKernel
from ftswift.fast.kernels.attention_flex import FLEX
from ftswift.fast.packing import Layout

MAX_HEAD_SIZE = 256


class VarlenAttention(FlashKernel):
    """Treats each row as one sequence: its queries are the tokens that it adds, and its keys include its prefix.

    The kernel aligns its causal mask and window at the bottom right, which is what a row after its prefix needs. The
    gathered keys are not saved for the backward pass.

    It calls the operators under `torch.nn.attention.varlen`, which supports no grouped-query attention before torch
    2.12.
    """

    name = "varlen"
    gathers_keys = True

    @override
    def for_inputs(self, query: Tensor, value: Tensor, params: AttentionParams) -> AttentionKernel:
        head_size = query.shape[-1]
        is_supported = (
            query.dtype != torch.float32 and head_size == value.shape[-1] <= MAX_HEAD_SIZE and head_size % 8 == 0
        )
        is_supported &= params.sinks is None
        if is_supported and not (params.softcap or params.dropout) and has_flash_attention(query.device):
            return self
        return FLEX.for_inputs(query, value, params)

    @override
    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, params: AttentionParams
    ) -> Sequence[Tensor]:
        tensors = query.contiguous(), _gather_rows(key, layout), _gather_rows(value, layout)
        results = torch.ops.aten._flash_attention_forward(
            *tensors, *_sequence_args(layout, query.device), 0.0, True, False, **_attention_kwargs(params)
        )
        return results[:4]  # the output, its log-sum-exp, and two tensors of random state

    @override
    def backward(
        self, grad: Tensor, inputs: Sequence[Tensor], results: Sequence[Tensor], layout: Layout, params: AttentionParams
    ) -> Sequence[Tensor]:
        (query, key, value), (output, logsumexp, *random_state) = inputs, results
        tensors = grad.contiguous(), query.contiguous(), _gather_rows(key, layout), _gather_rows(value, layout)
        grad_query, grad_keys, grad_values = torch.ops.aten._flash_attention_backward(
            *tensors,
            output,
            logsumexp,
            *_sequence_args(layout, query.device),
            0.0,
            True,
            *random_state,
            **_attention_kwargs(params),
        )
        return grad_query, _sum_by_slot(grad_keys, layout), _sum_by_slot(grad_values, layout)


@cache
def has_flash_attention(device: torch.device) -> bool:
    """Tells whether the GPU runs FlashAttention, which needs Ampere or later: a T4 does not."""
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device) >= (8, 0)


def _sequence_args(layout: Layout, device: torch.device) -> tuple[Tensor, Tensor, int, int]:
    # At least 2, because the kernel treats a query length of 1 as decoding, and lays its results out differently.
    max_queries = max(2, *(segment.stop - segment.start for segment in layout.segments))
    offsets = layout.on_device("query_offsets", device), layout.on_device("key_offsets", device)
    return *offsets, max_queries, max(2, layout.longest_row)


def _attention_kwargs(params: AttentionParams) -> dict[str, Any]:
    window = {"window_size_left": params.window - 1, "window_size_right": 0} if params.window else {}
    return {"scale": params.scale, **window}


def _gather_rows(tensor: Tensor, layout: Layout) -> Tensor:
    return (
        tensor.index_select(0, layout.on_device("paths", tensor.device))
        if layout.shares_prefixes
        else tensor.contiguous()
    )


def _sum_by_slot(grad: Tensor, layout: Layout) -> Tensor:
    """Sums the gathered copies' gradients in fp32, since a prefix's gradient is a sum over many rows."""
    if not layout.shares_prefixes:
        return grad
    total = grad.new_zeros(layout.tokens, *grad.shape[1:], dtype=torch.float32)
    return total.index_add_(0, layout.on_device("paths", grad.device), grad.float()).to(grad.dtype)


VARLEN = VarlenAttention()
