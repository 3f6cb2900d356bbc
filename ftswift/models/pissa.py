"""Saves a PiSSA or OLoRA adapter so that it fits the original base.

These methods start with B0 A0 taken out of the weight: W - s B0 A0 + s B A. On disk that is one adapter of twice the
rank, [B, -B0] [A; A0], whose first half is what trains.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from ftswift.utils.errors import InputError

ADAPTER = "default"


def store_initial_weights(model: nn.Module) -> None:
    """Keeps each LoRA layer's initial A0 and B0 as buffers, which are not part of its state dict."""
    for name, module in model.named_modules():
        if isinstance(module, LoraLayer):
            layer: Any = module
            if (max_rank := len(layer.lora_A[ADAPTER].weight)) < layer.r[ADAPTER]:
                raise InputError(f"--init_lora_weights can take only rank {max_rank} from {name}; lower --lora_rank.")
            layer.register_buffer("start_a", layer.lora_A[ADAPTER].weight.detach().clone(), persistent=False)
            layer.register_buffer("start_b", layer.lora_B[ADAPTER].weight.detach().clone(), persistent=False)


def has_initial_weights(model: nn.Module) -> bool:
    """Tells whether the model has a PiSSA or OLoRA adapter, whose initial weights were stored."""
    return next(_layers(model), None) is not None


def to_saved_config(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the adapter config for twice the rank, with alpha changed to keep the scaling."""
    alpha = config["lora_alpha"] * (math.sqrt(2) if config["use_rslora"] else 2)
    return config | {"r": 2 * config["r"], "lora_alpha": alpha, "init_lora_weights": True}


def to_saved_state(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Appends the initial weights to a state dict: A becomes [A; A0], and B becomes [B, -B0]."""
    state = dict(state)
    for a, b, layer in _layers(model):
        state[a] = torch.cat([state[a], layer.start_a.cpu()])
        state[b] = torch.cat([state[b], -layer.start_b.cpu()], dim=1)
    return state


@torch.no_grad()
def from_saved_state(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the trained halves of a saved state dict.

    It also shifts the base weights to match the saved A0 and B0, if a randomized SVD or another machine's found
    different ones.
    """
    state = dict(state)
    for a, b, layer in _layers(model):
        (state[a], start_a), (state[b], minus_start_b) = state[a].chunk(2), state[b].chunk(2, dim=1)
        start_a, start_b = start_a.to(layer.start_a), -minus_start_b.to(layer.start_b)
        if not (torch.equal(start_a, layer.start_a) and torch.equal(start_b, layer.start_b)):
            shift = layer.scaling[ADAPTER] * (layer.start_b @ layer.start_a - start_b @ start_a)
            layer.get_base_layer().weight += shift.T if layer.fan_in_fan_out else shift
            layer.start_a, layer.start_b = start_a, start_b
    return state


def _layers(model: nn.Module) -> Iterator[tuple[str, str, Any]]:
    for name, module in model.named_modules():
        if isinstance(module, LoraLayer) and "start_a" in module._buffers:
            yield f"{name}.lora_A.weight", f"{name}.lora_B.weight", module
