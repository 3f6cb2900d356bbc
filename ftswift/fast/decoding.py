"""Linear layers for sampling from a model in training, where each product has only one row for each sequence."""

from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from ftswift.fast.kernels.onednn import few_rows_linear
from ftswift.fast.layers import Forward
from ftswift.fast.weights import LinearParts, linear_parts


def decoding_forwards(module: nn.Module) -> dict[nn.Module, Forward]:
    """Maps each plain linear or LoRA layer to a forward pass of three kernels, where PEFT's has up to seven.

    They hold for the adapter's present weights and the present autocast, without gradients or dropout.
    """
    if not isinstance(module, nn.Linear | lora.LoraLayer):
        return {layer: forward for child in module.children() for layer, forward in decoding_forwards(child).items()}
    layer: Any = module
    if "forward" in vars(layer) or (parts := linear_parts(layer)) is None or parts.compute_dtype:
        return {}
    dtype, device = parts.weight.dtype, parts.weight.device.type
    if not (
        torch.get_autocast_dtype(device) == dtype if torch.is_autocast_enabled(device) else parts.computes_in(dtype)
    ):
        return {}
    if parts.a is not None and parts.b is not None:
        parts = parts._replace(a=parts.a.detach().to(dtype).T, b=parts.b.detach().to(dtype).T)
    return {layer: partial(_forward, parts)}


def _forward(parts: LinearParts, inputs: Tensor) -> Tensor:
    x = inputs.reshape(-1, inputs.shape[-1]).to(parts.weight.dtype)
    output = few_rows_linear(x, parts.weight, parts.bias)
    if parts.a is not None and parts.b is not None:
        output.addmm_(x @ parts.a, parts.b, alpha=parts.scale)
    return output.view(*inputs.shape[:-1], output.shape[1])
