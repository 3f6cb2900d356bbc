"""The autograd functions of the fused layers. Every device runs the same ones, over its own kernels.

A fused layer has three levels: these functions, the pure functions in `blocks.py` and `linear.py` that they run or
compile, and the kernels in `kernels/`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ftswift.fast import blocks, linear
from ftswift.fast.attention import PackedCall
from ftswift.fast.blocks import WeightGrads
from ftswift.fast.kernels.attention import AttentionParams
from ftswift.fast.kernels.compiled import Compiler
from ftswift.fast.kernels.eager import EAGER, Kernels
from ftswift.fast.weights import Block


@dataclass(frozen=True)
class Executor:
    """Runs the pure functions of `blocks.py` and `linear.py`, either compiled or over `kernels`."""

    kernels: Kernels = EAGER
    compiler: Compiler | None = None

    def run(self, function: Callable[..., Any], weights: Any, *activations: Any, like: Tensor) -> Any:
        """Calls `function` without autocast. `like` gives the device and the number of tokens."""
        with torch.autocast(like.device.type, enabled=False):
            # torch.compile would build a separate graph for 0 tokens, and another for 1.
            if self.compiler is not None and len(like) > 1:
                return self.compiler.run(function, weights, *activations)
            return function(self.kernels, weights, *activations)


def fused_linear(executor: Executor, block: Block, x: Tensor) -> Tensor:
    """Runs one linear layer on x (tokens, features), and saves x for the backward pass."""
    return _Linear.apply(executor, block, x.to(block.dtype), *block.trainable())


def fused_attention(
    executor: Executor, block: Block, call: PackedCall, params: AttentionParams, x: Tensor, cos: Tensor, sin: Tensor
) -> Tensor:
    """Runs a layer from its input x to its attention output, (tokens, heads * head size).

    It saves those two, and the query, key and value.
    """
    return _Attention.apply(executor, block, (call, params, cos, sin), x, *block.trainable())


def fused_mlp(executor: Executor, block: Block, x: Tensor, attention_output: Tensor) -> Tensor:
    """Runs the rest of the layer, from x and the attention output. It saves the MLP's input, gate and up."""
    return _Mlp.apply(executor, block, x, attention_output, *block.trainable())


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, executor: Executor, block: Block, x: Tensor, *_: Tensor | None) -> Tensor:
        (output,), lora_hidden = executor.run(linear.forward, block.weights().linears, x, like=x)
        ctx.save_for_backward(x, *lora_hidden)
        ctx.call = executor, block
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (executor, block), (x, *lora_hidden) = ctx.call, ctx.saved_tensors
        grad_x, grads = executor.run(blocks.linear_backward, block.weights().linears, grad, x, lora_hidden, like=x)
        return _needed_grads(ctx, [None, None, grad_x], (grads, []))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, executor: Executor, block: Block, attention: Any, x: Tensor, *_: Tensor | None) -> Tensor:
        call, params, cos, sin = attention
        query, key, projected, lora_hidden = executor.run(blocks.qkv_forward, block.weights(), x, cos, sin, like=x)
        value = projected[2]
        kernel = call.kernel.for_inputs(query, value, params)
        results = kernel.forward(query, key, value, call.layout, params)
        output = results[0].contiguous()
        # Query and key norms need their inputs, from which the rotated query and key are cheap to recompute.
        saved = projected if block.norms[1:] else (query, key, value)
        _save_groups(ctx, [x], saved, [output, *results[1:]], lora_hidden)
        ctx.call = executor, block, kernel, attention
        return output.flatten(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        executor, block, kernel, (call, params, cos, sin) = ctx.call
        ((x,), (query, key, value), results, lora_hidden), weights = _load_groups(ctx), block.weights()
        projected: Sequence[Tensor | None] = None, None
        if head_norms := weights.norms[1:]:
            projected = query, key
            query, key = executor.run(blocks.rotate, head_norms, query, key, cos, sin, like=x)
        grads = kernel.backward(grad.reshape(query.shape), (query, key, value), results, call.layout, params)
        del query, key
        grad_x, weight_grads = executor.run(
            blocks.qkv_backward, weights, list(grads), x, projected, cos, sin, lora_hidden, like=x
        )
        return _needed_grads(ctx, [None, None, None, grad_x], weight_grads)


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, executor: Executor, block: Block, x: Tensor, attention_output: Tensor, *_: Tensor | None
    ) -> Tensor:
        output, saved, lora_hidden = executor.run(blocks.mlp_forward, block.weights(), x, attention_output, like=x)
        _save_groups(ctx, [attention_output], saved, *lora_hidden)
        ctx.call = executor, block
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (executor, block), ((attention_output,), saved, *lora_hidden) = ctx.call, _load_groups(ctx)
        grad_x, grad_attended, weight_grads = executor.run(
            blocks.mlp_backward, block.weights(), grad, attention_output, saved, lora_hidden, like=grad
        )
        return _needed_grads(ctx, [None, None, grad_x, grad_attended], weight_grads)


def _save_groups(ctx: Any, *groups: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*(tensor for group in groups for tensor in group))
    ctx.group_sizes = [len(group) for group in groups]


def _load_groups(ctx: Any) -> list[list[Tensor]]:
    tensors = iter(ctx.saved_tensors)
    return [[next(tensors) for _ in range(size)] for size in ctx.group_sizes]


def _needed_grads(
    ctx: Any, grad_inputs: Sequence[Tensor | None], weight_grads: WeightGrads
) -> tuple[Tensor | None, ...]:
    """Flattens the gradients, with None for each that is not needed. Autograd casts them to their inputs' dtypes."""
    linears, norms = weight_grads
    grads = [*grad_inputs, *(grad for layer in linears for grad in layer), *norms]
    return tuple(grad if is_needed else None for grad, is_needed in zip(grads, ctx.needs_input_grad, strict=True))
