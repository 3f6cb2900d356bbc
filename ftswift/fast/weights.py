"""From a model's linear layers and norms to the tensors that the fused functions compute with."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor, nn

from ftswift.fast.blocks import Weights
from ftswift.fast.kernels.eager import Norm
from ftswift.fast.linear import Linear, Lora


class LinearParts(NamedTuple):
    """A linear layer's own parameters. They may be of any precision, and the weight may be packed in 4 bits."""

    weight: Tensor
    bias: Tensor | None
    a: Tensor | None = None
    b: Tensor | None = None
    scale: float = 1.0
    dropout: float = 0.0
    compute_dtype: torch.dtype | None = None
    """A 4-bit layer's."""

    def computes_in(self, dtype: torch.dtype) -> bool:
        """Whether all the layer's products have that dtype, without autocast."""
        return (self.compute_dtype or self.weight.dtype) == dtype and (self.a is None or self.a.dtype == dtype)


def linear_parts(layer: Any) -> LinearParts | None:
    """Of an `nn.Linear` or a 4-bit layer, with one plain LoRA adapter or none. None if more would run in it."""
    is_adapted = isinstance(layer, lora.LoraLayer)
    base = layer._modules["base_layer"] if is_adapted else layer
    is_4bit = _is_named(base, "bitsandbytes.nn.modules", "Linear4bit")
    if not (type(base) is nn.Linear or is_4bit) or is_hooked(base):
        return None
    weight, bias = base._parameters.get("weight"), base._parameters.get("bias")
    if weight is None or (is_4bit and (weight.quant_state is None or base.compute_dtype is None)):
        return None
    compute_dtype = base.compute_dtype if is_4bit else None
    if not is_adapted:
        return LinearParts(weight, bias, compute_dtype=compute_dtype)
    is_stock = type(layer) is lora.Linear or _is_named(layer, "peft.tuners.lora.bnb", "Linear4bit")
    if not is_stock or layer.merged or layer.disable_adapters or layer.lora_variant:
        return None
    names, tables = layer.active_adapters, layer._modules
    if len(names) != 1 or (name := names[0]) not in tables["lora_A"]:
        return None
    down, up, dropout = tables["lora_A"][name], tables["lora_B"][name], tables["lora_dropout"][name]
    if not (type(down) is type(up) is nn.Linear and type(dropout) in (nn.Identity, nn.Dropout)) or up.bias is not None:
        return None
    probability = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0
    if probability == 1 or is_hooked(down) or is_hooked(up) or is_hooked(dropout):
        return None
    return LinearParts(weight, bias, down.weight, up.weight, layer.scaling[name], probability, compute_dtype)


def is_hooked(module: nn.Module) -> bool:
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return "forward" in vars(module) or any(hooks)


def _is_named(module: nn.Module, package: str, name: str) -> bool:
    """For a class of a package that need not be installed."""
    return type(module).__name__ == name and type(module).__module__ == package


class Block(NamedTuple):
    """What one autograd function reads of the model."""

    linears: Sequence[LinearParts]
    norms: Sequence[Norm]
    dtype: torch.dtype
    """Of the products."""
    seeds: Sequence[Tensor | None]
    """For each linear layer's dropout."""

    def trainable(self) -> list[Tensor | None]:
        """In the order of `WeightGrads`, with None for what is absent or frozen."""
        tensors = [tensor for parts in self.linears for tensor in parts[:4]] + [norm.weight for norm in self.norms]
        return [tensor if isinstance(tensor, Tensor) and tensor.requires_grad else None for tensor in tensors]

    def weights(self) -> Weights:
        """Cast and dequantized. Each pass makes them again, so the allocator gives every layer the same memory."""
        adapters = iter(
            _cast_together([each for parts in self.linears for each in parts[2:4] if each is not None], self.dtype)
        )
        linears = []
        for parts, seed in zip(self.linears, self.seeds, strict=True):
            weight, bias, adapter = parts.weight, parts.bias, None
            if parts.a is not None:
                adapter = Lora(next(adapters), next(adapters), parts.scale / (1 - parts.dropout), parts.dropout, seed)
            trains = weight.requires_grad, bias is not None and bias.requires_grad
            weight = (_dequantized(weight) if parts.compute_dtype else weight).to(self.dtype)
            linears.append(Linear(weight, None if bias is None else bias.to(self.dtype), adapter, *trains))
        return Weights(tuple(linears), tuple(self.norms))


def _cast_together(tensors: list[Any], dtype: torch.dtype) -> list[Tensor]:
    """In one launch."""
    if all(tensor.dtype == dtype for tensor in tensors):
        return tensors
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    torch._foreach_copy_(copies, tensors)
    return copies


def _dequantized(weight: Any) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight.data.view(-1, 1), weight.quant_state)
