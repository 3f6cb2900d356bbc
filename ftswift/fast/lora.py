"""A LoRA layer's products, summed in place. PEFT's own forward and backward passes make five more
tensors of the layer's input or output size, only to scale and add them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from ftswift.fast.products import FrozenLinear, linear


@contextmanager
def fused_lora(model: nn.Module) -> Iterator[None]:
    """Gives each plain LoRA layer of this one model a forward pass of its own, for the length of the block."""
    layers = [module for module in model.modules() if _is_plain(module)]
    for layer in layers:
        layer.forward = partial(_forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def through_head(head: nn.Module, rows: Tensor) -> Tensor:
    """The output head has no adapter as a rule, and is then one frozen product."""
    is_plain = type(head) is nn.Linear and not _is_hooked(head) and not any(p.requires_grad for p in head.parameters())
    if is_plain and not torch.is_autocast_enabled(rows.device.type):
        return FrozenLinear.apply(rows, head.weight, head.bias)
    return head(rows)


def _is_plain(layer: Any) -> bool:
    """One adapter with no variant or dropout, on a frozen `nn.Linear` of its dtype that nobody has hooked."""
    if type(layer) is not lora.Linear or layer.merged or layer.disable_adapters or layer.lora_variant:
        return False
    if len(layer.active_adapters) != 1 or (name := layer.active_adapters[0]) not in layer.lora_A:
        return False
    base, down, up = layer.base_layer, layer.lora_A[name], layer.lora_B[name]
    return (
        all(type(part) is nn.Linear and not _is_hooked(part) for part in (base, down, up))
        and "forward" not in vars(layer)
        and isinstance(layer.lora_dropout[name], nn.Identity)
        and up.bias is None
        and base.weight.dtype == down.weight.dtype
        and not any(parameter.requires_grad for parameter in base.parameters())
    )


def _is_hooked(module: nn.Module) -> bool:
    return bool(
        "forward" in vars(module) or module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
    )


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    if torch.is_autocast_enabled(inputs.device.type):
        return type(layer).forward(layer, inputs)
    name, base = layer.active_adapters[0], layer.base_layer
    adapter = layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]
    return _Projection.apply(inputs.flatten(0, -2), base.weight, base.bias, *adapter).unflatten(0, inputs.shape[:-1])


class _Projection(torch.autograd.Function):
    """y = x W' + b + s (x A') B'"""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float) -> Tensor:
        reduced = (x @ a.T).mul_(scale)
        ctx.save_for_backward(x, weight, a, b, reduced)
        ctx.scale = scale
        return linear(x, weight, bias).addmm_(reduced, b.T)

    @staticmethod
    def backward(ctx: Any, of_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, a, b, reduced = ctx.saved_tensors
        of_reduced = (of_y @ b).mul_(ctx.scale)
        of_x = linear(of_y, weight.T).addmm_(of_reduced, a) if ctx.needs_input_grad[0] else None
        return of_x, None, None, of_reduced.T @ x, (reduced.T @ of_y).T, None
