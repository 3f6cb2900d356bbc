"""The forward and backward passes of linear layers that share one input x, with or without LoRA.

y = x W^T + bias + scale * (dropout(x) A^T) B^T, where dropout(x) A^T is called `lora_hidden`.

The products are summed in place. PEFT makes five more tensors of a layer's input or output size, only to scale and add
them, and saves a copy of x for each adapter.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ftswift.fast.kernels.eager import Kernels

# The gradients of a layer's weight, bias, A and B.
LinearGrads = list[Tensor | None]


class Lora(NamedTuple):
    """One layer's LoRA adapter: A is (rank, in features) and B is (out features, rank)."""

    a: Tensor
    b: Tensor
    scale: float
    """It includes dropout's factor 1 / (1 - p)."""
    dropout: float
    seed: Tensor | None


class Linear(NamedTuple):
    """One linear layer, with its tensors cast to the dtype of the matrix products."""

    weight: Tensor
    bias: Tensor | None
    lora: Lora | None
    weight_needs_grad: bool
    bias_needs_grad: bool


def forward(kernels: Kernels, layers: Sequence[Linear], x: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Returns each layer's output, and each adapter stack's `lora_hidden` for the backward pass."""
    outputs: dict[int, Tensor] = {}
    lora_hidden = []
    for stack in _adapter_stacks(layers):
        lora_hidden.append(kernels.matmul(_apply_dropout(kernels, x, stack), _stacked_a(stack).T))
        for (index, lora), adapter_hidden in zip(
            stack.items(), _split_by_adapter(lora_hidden[-1], stack, 1), strict=True
        ):
            outputs[index] = kernels.matmul(adapter_hidden, lora.b.T, alpha=lora.scale)
    # The large product comes last: it hides the cost of reading the partial sum, and the sum is rounded once.
    # Frozen weights are not stacked as the A matrices are. That would save three launches a layer, but views of one
    # tensor would break saving, sharding and 4-bit layers.
    results = [kernels.matmul(x, layer.weight.T, add_to=outputs.get(index)) for index, layer in enumerate(layers)]
    return [
        y if layer.bias is None else y.add_(layer.bias) for y, layer in zip(results, layers, strict=True)
    ], lora_hidden


def lora_hidden_backward(kernels: Kernels, layers: Sequence[Linear], grads: Sequence[Tensor]) -> list[Tensor]:
    """Returns the gradient of each adapter stack's `lora_hidden`."""
    return [
        _concat([kernels.matmul(grads[index], lora.b, alpha=lora.scale) for index, lora in stack.items()], 1)
        for stack in _adapter_stacks(layers)
    ]


def input_backward(
    kernels: Kernels, layers: Sequence[Linear], grads: Sequence[Tensor], grad_lora_hidden: Sequence[Tensor]
) -> Tensor:
    """Returns the gradient of x. It does not need x, so the next kernel can recompute x in the same launch."""
    grad_x = None
    for stack, grad in zip(_adapter_stacks(layers), grad_lora_hidden, strict=True):
        first = next(iter(stack.values()))
        if first.dropout:
            grad_x = kernels.dropout(kernels.matmul(grad, first.a), first.seed, first.dropout, grad_x)
        else:
            grad_x = kernels.matmul(grad, _stacked_a(stack), add_to=grad_x)
    for layer, grad in zip(layers, grads, strict=True):
        grad_x = kernels.matmul(grad, layer.weight, add_to=grad_x)
    assert grad_x is not None
    return grad_x


def weights_backward(
    kernels: Kernels,
    layers: Sequence[Linear],
    x: Tensor,
    lora_hidden: Sequence[Tensor],
    grads: Sequence[Tensor],
    grad_lora_hidden: Sequence[Tensor],
) -> list[LinearGrads]:
    """Returns each layer's gradients for its weight, bias, A and B, with None for what is absent or frozen."""
    results: list[LinearGrads] = [
        [kernels.matmul(grad.T, x) if layer.weight_needs_grad else None, grad.sum(0) if layer.bias_needs_grad else None]
        + [None] * 2
        for layer, grad in zip(layers, grads, strict=True)
    ]
    for stack, stack_hidden, grad in zip(_adapter_stacks(layers), lora_hidden, grad_lora_hidden, strict=True):
        grads_a = _split_by_adapter(kernels.matmul(grad.T, _apply_dropout(kernels, x, stack)), stack, 0)
        for (index, lora), grad_a, adapter_hidden in zip(
            stack.items(), grads_a, _split_by_adapter(stack_hidden, stack, 1), strict=True
        ):
            results[index][2:] = grad_a, kernels.matmul(grads[index].T, adapter_hidden, alpha=lora.scale)
    return results


def _adapter_stacks(layers: Sequence[Linear]) -> list[dict[int, Lora]]:
    """Groups adapters, keyed by layer index, so that x is read once. With dropout, each needs a stack of its own."""
    adapters = {index: layer.lora for index, layer in enumerate(layers) if layer.lora is not None}
    if any(lora.dropout for lora in adapters.values()):
        return [{index: lora} for index, lora in adapters.items()]
    return [adapters] if adapters else []


def _apply_dropout(kernels: Kernels, x: Tensor, stack: dict[int, Lora]) -> Tensor:
    lora = next(iter(stack.values()))
    return kernels.dropout(x, lora.seed, lora.dropout) if lora.dropout else x


def _stacked_a(stack: dict[int, Lora]) -> Tensor:
    return _concat([lora.a for lora in stack.values()], 0)


def _split_by_adapter(stacked: Tensor, stack: dict[int, Lora], dim: int) -> Sequence[Tensor]:
    return stacked.split_with_sizes([len(lora.a) for lora in stack.values()], dim) if len(stack) > 1 else (stacked,)


def _concat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tuple(tensors), dim)
