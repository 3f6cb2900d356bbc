"""Attention over a pack on a CPU, with no mask and no copy of a prefix."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ftswift.fast.kernels.attention import PER_ROW, AttentionKernel, AttentionParams, FlashKernel
from ftswift.fast.kernels.onednn import product_dtype
from ftswift.fast.packing import Layout


class BlockwiseAttention(FlashKernel):
    """torch's flash kernel on each block of keys, joined by log-sum-exp. Given the joined output and log-sum-exp, its
    backward pass on one block is that block's exact share of each gradient. The public SDPA function does not return
    the log-sum-exp, so this calls the operators beneath it."""

    name = "blockwise"

    def for_inputs(self, query: Tensor, value: Tensor, params: AttentionParams) -> AttentionKernel:
        return self if params.is_plain and value.shape[-1] == query.shape[-1] else PER_ROW

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, params: AttentionParams
    ) -> Sequence[Tensor]:
        precision = torch.promote_types(query.dtype, torch.float32)
        output = query.new_zeros(query.shape, dtype=precision)
        logsumexp = query.new_full(query.shape[:2], -torch.inf, dtype=precision)
        q, k, v, joined, joined_logsumexp = _head_major(*_for_products(query, key, value), output, logsumexp)
        for block in layout.kv_blocks:
            rows, columns = block.queries, block.keys
            part, part_logsumexp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                q[:, :, rows], k[:, :, columns], v[:, :, columns], 0.0, True, scale=params.scale
            )
            so_far = joined_logsumexp[:, :, rows]
            joined[:, :, rows].lerp_(part.to(precision), (part_logsumexp - so_far).sigmoid_().unsqueeze(-1))
            torch.logaddexp(so_far, part_logsumexp, out=so_far)
        return output.to(query.dtype), logsumexp

    def backward(
        self, grad: Tensor, inputs: Sequence[Tensor], results: Sequence[Tensor], layout: Layout, params: AttentionParams
    ) -> Sequence[Tensor]:
        query, key, value = inputs
        # Each key is in one block, and a query in many.
        grads = (
            query.new_zeros(query.shape, dtype=results[1].dtype),
            key.new_empty(key.shape),
            value.new_empty(key.shape),
        )
        grad, q, k, v, output, logsumexp, grad_q, grad_k, grad_v = _head_major(
            *_for_products(grad, *inputs, results[0]), results[1], *grads
        )
        for block in layout.kv_blocks:
            rows, columns = block.queries, block.keys
            grad_rows, grad_k[:, :, columns], grad_v[:, :, columns] = (
                torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                    grad[:, :, rows],
                    q[:, :, rows],
                    k[:, :, columns],
                    v[:, :, columns],
                    output[:, :, rows],
                    logsumexp[:, :, rows],
                    0.0,
                    True,
                    scale=params.scale,
                )
            )
            grad_q[:, :, rows].add_(grad_rows)
        return grads[0].to(query.dtype), *grads[1:]


def _for_products(*tensors: Tensor) -> list[Tensor]:
    return [tensor.to(product_dtype(tensor.dtype)) for tensor in tensors]


def _head_major(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(0, 1).unsqueeze(0) for tensor in tensors]


BLOCKWISE = BlockwiseAttention()
