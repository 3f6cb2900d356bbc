"""Saving a PiSSA or OLoRA adapter so that it fits the original base.

Those start with B0 A0 taken out of the weight: W - s B0 A0 + s B A. On disk that is one adapter of twice the rank,
[B, -B0] [A; A0], whose first half is what trains.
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
    for name, module in model.named_modules():
        if isinstance(module, LoraLayer):
            layer: Any = module
            if (most := len(layer.lora_A[ADAPTER].weight)) < layer.r[ADAPTER]:
                raise InputError(f"--init_lora_weights can take only rank {most} from {name}; lower --lora_rank.")
            layer.register_buffer("start_a", layer.lora_A[ADAPTER].weight.detach().clone(), persistent=False)
            layer.register_buffer("start_b", layer.lora_B[ADAPTER].weight.detach().clone(), persistent=False)


def has_initial_weights(model: nn.Module) -> bool:
    return next(_layers(model), None) is not None


def to_saved_config(config: dict[str, Any]) -> dict[str, Any]:
    alpha = config["lora_alpha"] * (math.sqrt(2) if config["use_rslora"] else 2)
    return config | {"r": 2 * config["r"], "lora_alpha": alpha, "init_lora_weights": True}


def to_saved_state(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    state = dict(state)
    for a, b, layer in _layers(model):
        state[a] = torch.cat([state[a], layer.start_a.cpu()])
        state[b] = torch.cat([state[b], -layer.start_b.cpu()], dim=1)
    return state


@torch.no_grad()
def from_saved_state(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Also moves the base to the saved start, where a random or another machine's SVD has found a different one."""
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
