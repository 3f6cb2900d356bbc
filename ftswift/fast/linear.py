"""Linear layers that read one input, with or without LoRA, forward and backward: y = x W' + b + s (dropout(x) A') B'.

The products are summed in place. PEFT's own passes make five more tensors of a layer's input or output size, only to
scale and add them, and keep a copy of x for each adapter."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ftswift.fast.kernels.eager import Kernels

# The gradients of a layer's weight, bias, A and B.
LinearGrads = list[Tensor | None]


class Lora(NamedTuple):
    a: Tensor
    b: Tensor
    scale: float
    """With dropout's 1 / (1 - p)."""
    dropout: float
    seed: Tensor | None


class Linear(NamedTuple):
    """Its tensors have the dtype of the products."""

    weight: Tensor
    bias: Tensor | None
    lora: Lora | None
    trains_weight: bool
    trains_bias: bool


def forward(kernels: Kernels, layers: Sequence[Linear], x: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Each layer's output, and x A' for each stack of adapters, which the backward pass needs."""
    outputs: dict[int, Tensor] = {}
    reduced = []
    for stack in _stacks(layers):
        reduced.append(kernels.matmul(_dropped(kernels, x, stack), _stacked_a(stack).T))
        for (index, lora), part in zip(stack.items(), _by_adapter(reduced[-1], stack, 1), strict=True):
            outputs[index] = kernels.matmul(part, lora.b.T, alpha=lora.scale)
    # The large product comes last: it hides the read of the sum so far, and the sum is rounded once.
    results = [kernels.matmul(x, layer.weight.T, onto=outputs.get(index)) for index, layer in enumerate(layers)]
    return [y if layer.bias is None else y.add_(layer.bias) for y, layer in zip(results, layers, strict=True)], reduced


def reduced_backward(kernels: Kernels, layers: Sequence[Linear], grads: Sequence[Tensor]) -> list[Tensor]:
    """The gradient of x A', for each stack."""
    return [
        _joined([kernels.matmul(grads[index], lora.b, alpha=lora.scale) for index, lora in stack.items()], 1)
        for stack in _stacks(layers)
    ]


def input_backward(
    kernels: Kernels, layers: Sequence[Linear], grads: Sequence[Tensor], grad_reduced: Sequence[Tensor]
) -> Tensor:
    """The gradient of x. It does not need x, so a kernel after it can make x again in the same launch."""
    total = None
    for stack, grad in zip(_stacks(layers), grad_reduced, strict=True):
        first = next(iter(stack.values()))
        if first.dropout:
            total = kernels.dropout(kernels.matmul(grad, first.a), first.seed, first.dropout, total)
        else:
            total = kernels.matmul(grad, _stacked_a(stack), onto=total)
    for layer, grad in zip(layers, grads, strict=True):
        total = kernels.matmul(grad, layer.weight, onto=total)
    assert total is not None
    return total


def weights_backward(
    kernels: Kernels,
    layers: Sequence[Linear],
    x: Tensor,
    reduced: Sequence[Tensor],
    grads: Sequence[Tensor],
    grad_reduced: Sequence[Tensor],
) -> list[LinearGrads]:
    results: list[LinearGrads] = [
        [kernels.matmul(grad.T, x) if layer.trains_weight else None, grad.sum(0) if layer.trains_bias else None]
        + [None] * 2
        for layer, grad in zip(layers, grads, strict=True)
    ]
    for stack, value, grad in zip(_stacks(layers), reduced, grad_reduced, strict=True):
        grads_a = _by_adapter(kernels.matmul(grad.T, _dropped(kernels, x, stack)), stack, 0)
        for (index, lora), grad_a, part in zip(stack.items(), grads_a, _by_adapter(value, stack, 1), strict=True):
            results[index][2:] = grad_a, kernels.matmul(grads[index].T, part, alpha=lora.scale)
    return results


def _stacks(layers: Sequence[Linear]) -> list[dict[int, Lora]]:
    """Adapters by their layer's index. Their A matrices are stacked, to read x once, unless each has its own mask."""
    adapters = {index: layer.lora for index, layer in enumerate(layers) if layer.lora is not None}
    if any(lora.dropout for lora in adapters.values()):
        return [{index: lora} for index, lora in adapters.items()]
    return [adapters] if adapters else []


def _dropped(kernels: Kernels, x: Tensor, stack: dict[int, Lora]) -> Tensor:
    lora = next(iter(stack.values()))
    return kernels.dropout(x, lora.seed, lora.dropout) if lora.dropout else x


def _stacked_a(stack: dict[int, Lora]) -> Tensor:
    return _joined([lora.a for lora in stack.values()], 0)


def _by_adapter(stacked: Tensor, stack: dict[int, Lora], dim: int) -> Sequence[Tensor]:
    return stacked.split_with_sizes([len(lora.a) for lora in stack.values()], dim) if len(stack) > 1 else (stacked,)


def _joined(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tuple(tensors), dim)
