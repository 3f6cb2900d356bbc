"""Reads a model's linear layers and norms into the tensors that the fused functions compute with."""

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
    """Set only for a 4-bit layer, as is `quant_state`."""
    quant_state: Any = None

    def computes_in(self, dtype: torch.dtype) -> bool:
        """Tells whether all of the layer's matrix products have this dtype, without autocast."""
        return (self.compute_dtype or self.weight.dtype) == dtype and (self.a is None or self.a.dtype == dtype)


def linear_parts(layer: Any) -> LinearParts | None:
    """Returns the parameters of an `nn.Linear` or 4-bit layer that has one plain LoRA adapter or none.

    Returns None for any other layer, and for one in which more would run, such as a hook or DoRA.
    """
    is_adapted = isinstance(layer, lora.LoraLayer)
    base = layer._modules["base_layer"] if is_adapted else layer
    is_4bit = _is_named(base, "bitsandbytes.nn.modules", "Linear4bit")
    if not (type(base) is nn.Linear or is_4bit) or is_hooked(base):
        return None
    weight, bias = base._parameters.get("weight"), base._parameters.get("bias")
    # FSDP2 replaces the parameter, and then only the layer has its scales.
    quant_state = (getattr(weight, "quant_state", None) or base.quant_state) if is_4bit else None
    if weight is None or (is_4bit and (quant_state is None or base.compute_dtype is None)):
        return None
    compute_dtype = base.compute_dtype if is_4bit else None
    if not is_adapted:
        return LinearParts(weight, bias, compute_dtype=compute_dtype, quant_state=quant_state)
    is_stock = type(layer) is lora.Linear or _is_named(layer, "peft.tuners.lora.bnb", "Linear4bit")
    if not is_stock or layer.merged or layer.disable_adapters or layer.lora_variant:
        return None
    names, submodules = layer.active_adapters, layer._modules
    if len(names) != 1 or (name := names[0]) not in submodules["lora_A"]:
        return None
    lora_a, lora_b, dropout = submodules["lora_A"][name], submodules["lora_B"][name], submodules["lora_dropout"][name]
    if (
        not (type(lora_a) is type(lora_b) is nn.Linear and type(dropout) in (nn.Identity, nn.Dropout))
        or lora_b.bias is not None
    ):
        return None
    probability = dropout.p if type(dropout) is nn.Dropout and dropout.training else 0.0
    if probability == 1 or is_hooked(lora_a) or is_hooked(lora_b) or is_hooked(dropout):
        return None
    return LinearParts(
        weight, bias, lora_a.weight, lora_b.weight, layer.scaling[name], probability, compute_dtype, quant_state
    )


def is_hooked(module: nn.Module) -> bool:
    """Tells whether a module has a hook, or a replaced forward method."""
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return "forward" in vars(module) or any(hooks)


def _is_named(module: nn.Module, module_name: str, name: str) -> bool:
    """Checks a class by name, since its package need not be installed."""
    return type(module).__name__ == name and type(module).__module__ == module_name


class Block(NamedTuple):
    """The parameters that one autograd function reads."""

    linears: Sequence[LinearParts]
    norms: Sequence[Norm]
    dtype: torch.dtype
    """The dtype of the matrix products."""
    seeds: Sequence[Tensor | None]
    """The dropout seed of each linear layer."""

    def trainable(self) -> list[Tensor | None]:
        """Returns the parameters in the order of `WeightGrads`, with None for any that is absent or frozen."""
        tensors = [tensor for parts in self.linears for tensor in parts[:4]] + [norm.weight for norm in self.norms]
        return [tensor if isinstance(tensor, Tensor) and tensor.requires_grad else None for tensor in tensors]

    def weights(self) -> Weights:
        """Casts and dequantizes the weights. Each pass does so again, so that all layers reuse the same memory."""
        adapters = iter(
            _cast_together(
                [matrix for parts in self.linears for matrix in parts[2:4] if matrix is not None], self.dtype
            )
        )
        linears = []
        for parts, seed in zip(self.linears, self.seeds, strict=True):
            weight, bias, adapter = parts.weight, parts.bias, None
            if parts.a is not None:
                adapter = Lora(next(adapters), next(adapters), parts.scale / (1 - parts.dropout), parts.dropout, seed)
            requires_grad = weight.requires_grad, bias is not None and bias.requires_grad
            weight = (_dequantize(weight, parts.quant_state) if parts.compute_dtype else weight).to(self.dtype)
            linears.append(Linear(weight, None if bias is None else bias.to(self.dtype), adapter, *requires_grad))
        return Weights(tuple(linears), tuple(self.norms))


def _cast_together(tensors: list[Any], dtype: torch.dtype) -> list[Tensor]:
    """Casts all the tensors in one kernel launch."""
    if all(tensor.dtype == dtype for tensor in tensors):
        return tensors
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    torch._foreach_copy_(copies, tensors)
    return copies


def _dequantize(weight: Tensor, quant_state: Any) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(weight.data.view(-1, 1), quant_state)
