"""Packed attention on a CPU, with no mask and no copy of a shared prefix."""

from collections.abc import Sequence

import torch
from torch import Tensor
from typing_extensions import override

from ftswift.fast.kernels.attention import PER_ROW, AttentionKernel, AttentionParams, FlashKernel
from ftswift.fast.kernels.onednn import cpu_matmul_dtype
from ftswift.fast.packing import Layout


class BlockwiseAttention(FlashKernel):
    """Runs torch's flash kernel on each block of keys, and merges the results by their log-sum-exp.

    Given the merged output and log-sum-exp, the backward pass on one block yields exactly that block's share of each
    gradient. The public SDPA function does not return the log-sum-exp, so this calls the operators under it.
    """

    name = "blockwise"

    @override
    def for_inputs(self, query: Tensor, value: Tensor, params: AttentionParams) -> AttentionKernel:
        return self if params.is_plain and value.shape[-1] == query.shape[-1] else PER_ROW

    @override
    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, params: AttentionParams
    ) -> Sequence[Tensor]:
        sum_dtype = torch.promote_types(query.dtype, torch.float32)
        output = query.new_zeros(query.shape, dtype=sum_dtype)
        logsumexp = query.new_full(query.shape[:2], -torch.inf, dtype=sum_dtype)
        q, k, v, merged, merged_logsumexp = _head_major(*_to_matmul_dtype(query, key, value), output, logsumexp)
        for block in layout.kv_blocks:
            rows, columns = block.queries, block.keys
            block_output, block_logsumexp = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                q[:, :, rows], k[:, :, columns], v[:, :, columns], 0.0, True, scale=params.scale
            )
            running_logsumexp = merged_logsumexp[:, :, rows]
            merged[:, :, rows].lerp_(
                block_output.to(sum_dtype), (block_logsumexp - running_logsumexp).sigmoid_().unsqueeze(-1)
            )
            torch.logaddexp(running_logsumexp, block_logsumexp, out=running_logsumexp)
        return output.to(query.dtype), logsumexp

    @override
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
            *_to_matmul_dtype(grad, *inputs, results[0]), results[1], *grads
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


def _to_matmul_dtype(*tensors: Tensor) -> list[Tensor]:
    return [tensor.to(cpu_matmul_dtype(tensor.dtype)) for tensor in tensors]


def _head_major(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(0, 1).unsqueeze(0) for tensor in tensors]


BLOCKWISE = BlockwiseAttention()
