"""Attention over a pack on CUDA, in one call of the FlashAttention that torch ships."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ftswift.fast.kernels.attention import AttentionKernel, AttentionParams, FlashKernel
from ftswift.fast.kernels.attention_flex import FLEX
from ftswift.fast.packing import Layout

MAX_HEAD_SIZE = 256


class VarlenAttention(FlashKernel):
    """Each row is one sequence: the queries that it adds, and the keys of its whole path. The kernel aligns its causal
    mask and its window at the bottom right, which is what a row after its prefix needs. The gathered keys are not kept.

    It calls the operators beneath `torch.nn.attention.varlen`, which before torch 2.12 takes no grouped heads."""

    name = "varlen"
    gathers_keys = True

    def for_inputs(self, query: Tensor, value: Tensor, params: AttentionParams) -> AttentionKernel:
        size = query.shape[-1]
        fits = query.dtype != torch.float32 and size == value.shape[-1] <= MAX_HEAD_SIZE and size % 8 == 0
        if fits and not (params.softcap or params.dropout) and has_flash_attention(query.device):
            return self
        return FLEX.for_inputs(query, value, params)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, params: AttentionParams
    ) -> Sequence[Tensor]:
        tensors = query.contiguous(), _gathered(key, layout), _gathered(value, layout)
        results = torch.ops.aten._flash_attention_forward(
            *tensors, *_sequences(layout, query.device), 0.0, True, False, **_keywords(params)
        )
        return results[:4]  # the output, its log-sum-exp, and two tensors of random state

    def backward(
        self, grad: Tensor, inputs: Sequence[Tensor], results: Sequence[Tensor], layout: Layout, params: AttentionParams
    ) -> Sequence[Tensor]:
        (query, key, value), (output, logsumexp, *random_state) = inputs, results
        tensors = grad.contiguous(), query.contiguous(), _gathered(key, layout), _gathered(value, layout)
        grad_query, grad_keys, grad_values = torch.ops.aten._flash_attention_backward(
            *tensors,
            output,
            logsumexp,
            *_sequences(layout, query.device),
            0.0,
            True,
            *random_state,
            **_keywords(params),
        )
        return grad_query, _summed_by_slot(grad_keys, layout), _summed_by_slot(grad_values, layout)


@cache
def has_flash_attention(device: torch.device) -> bool:
    """From Ampere on: a T4 has none."""
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device) >= (8, 0)


def _sequences(layout: Layout, device: torch.device) -> tuple[Tensor, Tensor, int, int]:
    # At least 2, because the kernel takes a longest query of 1 for decoding, and lays its results out otherwise.
    longest_queries = max(2, *(segment.stop - segment.start for segment in layout.segments))
    offsets = layout.on("query_offsets", device), layout.on("key_offsets", device)
    return *offsets, longest_queries, max(2, layout.longest_row)


def _keywords(params: AttentionParams) -> dict[str, Any]:
    window = {"window_size_left": params.window - 1, "window_size_right": 0} if params.window else {}
    return {"scale": params.scale, **window}


def _gathered(tensor: Tensor, layout: Layout) -> Tensor:
    return tensor.index_select(0, layout.on("paths", tensor.device)) if layout.shares_prefixes else tensor.contiguous()


def _summed_by_slot(grad: Tensor, layout: Layout) -> Tensor:
    """In fp32, since a prefix's gradient is a sum over many rows."""
    if not layout.shares_prefixes:
        return grad
    total = grad.new_zeros(layout.tokens, *grad.shape[1:], dtype=torch.float32)
    return total.index_add_(0, layout.on("paths", grad.device), grad.float()).to(grad.dtype)


VARLEN = VarlenAttention()
