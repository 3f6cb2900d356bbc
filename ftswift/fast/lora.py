"""Frozen and LoRA layers' products, summed in place. PEFT's own forward and backward passes make five more
tensors of a layer's input or output size, only to scale and add them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor, nn

from ftswift.fast.products import linear
from ftswift.fast.stages import Stage, unchanged


def is_plain_lora(layer: Any) -> bool:
    """One adapter with no variant or dropout, on a frozen `nn.Linear` of its dtype that nobody has hooked."""
    if type(layer) is not lora.Linear or layer.merged or layer.disable_adapters or layer.lora_variant:
        return False
    if len(layer.active_adapters) != 1 or (name := layer.active_adapters[0]) not in layer.lora_A:
        return False
    base, down, up, dropout = layer.base_layer, layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
    return (
        is_frozen_linear(base)
        and all(type(part) is nn.Linear for part in (down, up))
        and not any(map(is_hooked, (down, up, dropout)))
        and "forward" not in vars(layer)
        and isinstance(dropout, nn.Identity)
        and up.bias is None
        and base.weight.dtype == down.weight.dtype
    )


def is_frozen_linear(layer: nn.Module) -> bool:
    if type(layer) is not nn.Linear or is_hooked(layer):
        return False
    return not (layer.weight.requires_grad or (layer.bias is not None and layer.bias.requires_grad))


def is_hooked(module: nn.Module) -> bool:
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return "forward" in vars(module) or any(hooks)


def through_head(head: nn.Module, rows: Tensor) -> Tensor:
    """The output head has no adapter as a rule, and is then one frozen product."""
    if is_frozen_linear(head) and not torch.is_autocast_enabled(rows.device.type):
        return project([head], unchanged, rows)[0]
    return head(rows)


def lora_forward(layer: Any, inputs: Tensor) -> Tensor:
    """Stands in for the forward pass of one plain LoRA layer."""
    if torch.is_autocast_enabled(inputs.device.type):
        return type(layer).forward(layer, inputs)
    return project([layer], unchanged, inputs.flatten(0, -2))[0].unflatten(0, inputs.shape[:-1])


def project(layers: Sequence[Any], stage: Stage, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Each frozen or plain LoRA layer's output for the one matrix `stage(*inputs)`, which is not kept."""
    frozen, downs, ups = [], [], []
    for layer in layers:
        if type(layer) is nn.Linear:
            frozen.append(_Frozen(layer.weight, layer.bias, None))
            continue
        name, base = layer.active_adapters[0], layer.base_layer
        frozen.append(_Frozen(base.weight, base.bias, layer.scaling[name]))
        downs.append(layer.lora_A[name].weight)
        ups.append(layer.lora_B[name].weight)
    return _Projections.apply(frozen, stage, len(inputs), *inputs, *downs, *ups)


class _Frozen(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    scale: float | None
    """Of its adapter, if it has one."""


class _Projections(torch.autograd.Function):
    """y = x W' + b + s (x A') B' for each layer. The A matrices are stacked, so that x is read once for them all."""

    @staticmethod
    def forward(ctx: Any, frozen: list[_Frozen], stage: Stage, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs, downs, ups = _apart(tensors, count)
        x, _ = stage(*inputs)
        outputs = [linear(x, layer.weight, layer.bias) for layer in frozen]
        reduced = linear(x, _joined(downs, 0)) if downs else x.new_empty(0)
        for (y, scale), part, up in zip(_adapted(outputs, frozen), _by_layer(reduced, downs), ups, strict=True):
            y.addmm_(part, up.T, alpha=scale)
        ctx.save_for_backward(reduced, *tensors)
        ctx.frozen, ctx.stage, ctx.count = frozen, stage, count
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *of_outputs: Tensor) -> tuple[Tensor | None, ...]:
        reduced, *tensors = ctx.saved_tensors
        inputs, downs, ups = _apart(tensors, ctx.count)
        x, pullback = ctx.stage(*inputs)
        of_downs: Sequence[Tensor] = ()
        of_ups, of_parts = [], []
        for (of_y, scale), part, up in zip(
            _adapted(of_outputs, ctx.frozen), _by_layer(reduced, downs), ups, strict=True
        ):
            of_ups.append(linear(part.T, of_y.T).mul_(scale).T)
            of_parts.append(linear(of_y, up.T).mul_(scale))
        if downs:
            of_reduced = _joined(of_parts, 1)
            of_downs = linear(of_reduced.T, x.T).split([len(down) for down in downs])
        of_inputs: Sequence[Tensor | None] = [None] * ctx.count
        if any(ctx.needs_input_grad[3 : 3 + ctx.count]):
            of_x = linear(of_outputs[0], ctx.frozen[0].weight.T)
            for of_y, layer in zip(of_outputs[1:], ctx.frozen[1:], strict=True):
                of_x += linear(of_y, layer.weight.T)
            of_inputs = pullback(of_x.addmm_(of_reduced, _joined(downs, 0)) if downs else of_x)
        return None, None, None, *of_inputs, *of_downs, *of_ups


def _apart(tensors: Sequence[Tensor], count: int) -> tuple[Sequence[Tensor], ...]:
    """The stage's inputs, the A matrices and the B matrices."""
    middle = (count + len(tensors)) // 2
    return tensors[:count], tensors[count:middle], tensors[middle:]


def _adapted(tensors: Sequence[Tensor], frozen: Sequence[_Frozen]) -> list[tuple[Tensor, float]]:
    return [(tensor, layer.scale) for tensor, layer in zip(tensors, frozen, strict=True) if layer.scale is not None]


def _by_layer(reduced: Tensor, downs: Sequence[Tensor]) -> Sequence[Tensor]:
    return reduced.split([len(down) for down in downs], 1) if downs else ()


def _joined(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tuple(tensors), dim)
