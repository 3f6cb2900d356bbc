"""Estimates activation memory: bytes per token, the token budget, and how many layers a longer row must recompute."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from ftswift.fast.gradient_checkpointing import Recomputation
from ftswift.fast.layers import runs_fused
from ftswift.models import introspection
from ftswift_backends.base import Backend, full_shape
from ftswift_backends.state_sharding import ADAM_BYTES, FP32_BYTES, StateSharding

USABLE_MEMORY_FRACTION = 0.6
SMALL_OPTIMIZER_BYTES = 2  # for each parameter, with 8-bit moments, GaLore or Adafactor
MIN_TOKEN_BUDGET = 128


@dataclass(frozen=True, kw_only=True)
class ActivationBytes:
    """The activation memory of a forward and backward pass, in bytes per token."""

    layers: int
    fused_layers: int
    saved_per_layer: int
    """What one layer saves for the backward pass."""
    layer_input: int
    """All that a layer saves under gradient checkpointing."""
    workspace: int
    """The temporaries of the layer that is running, and the logits if all are computed at once."""

    @classmethod
    def estimate(cls, model: nn.Module, device: torch.device, *, fused: bool, all_logits: bool) -> Self:
        """Estimates the sizes under the current autocast: exactly for fused layers, and from above for others."""
        base, layers = introspection.unwrap_peft(model), introspection.num_layers(model)
        config, (vocab_size, hidden_size) = base.config.get_text_config(), introspection.embedding_shape(model)
        compute_bytes, residual_bytes = introspection.compute_dtype(model, device).itemsize, base.dtype.itemsize
        intermediate_size = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
        intermediate_size = (intermediate_size if isinstance(intermediate_size, int) else 4 * hidden_size) * (
            getattr(config, "num_experts_per_tok", None) or 1
        )
        # In half precision, norms keep fp32 copies, and so do fp32 adapters without autocast.
        unfused = compute_bytes * (18 * hidden_size + 6 * intermediate_size) + (compute_bytes < FP32_BYTES) * (
            32 * hidden_size + 2 * intermediate_size
        )
        fused_layers = [module for module in model.modules() if fused and runs_fused(module, base.dtype, device)]
        total = sum(_saved_by_fused_layer(layer, compute_bytes, residual_bytes) for layer in fused_layers)
        return cls(
            layers=layers,
            fused_layers=len(fused_layers),
            saved_per_layer=(total + (layers - len(fused_layers)) * unfused) // layers,
            layer_input=residual_bytes * hidden_size,
            workspace=compute_bytes * (4 * hidden_size + 3 * intermediate_size)
            + all_logits * 4 * FP32_BYTES * vocab_size,
        )

    def per_token(self, plan: Recomputation) -> int:
        """Returns the peak bytes per token when the layers in `plan` are recomputed."""
        # A recomputed layer holds its activations too, while its gradient is computed.
        saving_layers = max(self.layers - plan.layers, 1)
        return (
            saving_layers * self.saved_per_layer + (not plan.offload) * plan.layers * self.layer_input + self.workspace
        )

    def recomputation_to_fit(self, tokens: int, activation_memory: int) -> Recomputation:
        """Returns the least recomputation that fits `tokens` in `activation_memory` bytes, or the most if none does."""
        plans = [Recomputation(layers) for layers in range(self.layers + 1)]
        plans.append(Recomputation(self.layers, offload=True))
        return next((plan for plan in plans if tokens * self.per_token(plan) <= activation_memory), plans[-1])


def free_memory_by_device(model: nn.Module, backend: Backend) -> dict[torch.device, int]:
    """Returns the free bytes on each device that the model runs on. Every rank must call it, and gets the least."""
    devices = {weight.device for weight in model.parameters() if weight.device.type == backend.device.type}
    if len(devices) > 1:  # by `device_map`, in one process
        return {device: backend.free_memory_on(device) for device in devices}
    return {backend.device: min(backend.ranks.all_gather(backend.free_memory()))}


def memory_for_activations(
    model: nn.Module, free: Mapping[torch.device, int], sharding: StateSharding, *, small_state: bool = False
) -> int:
    """Returns the bytes left on the fullest device once it holds its share of the gradients and optimizer state."""
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer_bytes = SMALL_OPTIMIZER_BYTES if small_state else ADAM_BYTES

    def state_bytes(device: torch.device) -> int:
        count = sum(full_shape(weight).numel() for weight in trainable if len(free) == 1 or weight.device == device)
        return int(count * sharding.bytes_per_parameter(device.type, optimizer_bytes))

    return min(free_bytes - state_bytes(device) for device, free_bytes in free.items())


def choose_token_budget(activation_memory: int, bytes_per_token: int) -> int:
    """Returns how many tokens fit, rounded down to a power of two so that free memory seldom changes the split."""
    return 1 << (max(activation_memory // bytes_per_token, MIN_TOKEN_BUDGET).bit_length() - 1)


def _saved_by_fused_layer(layer: Any, compute_bytes: int, residual_bytes: int) -> int:
    """Counts the inputs of the layer and the MLP; the query, key, value and attention output; and the gate and up."""
    attention = layer.self_attn
    query_size, key_size = attention.q_proj.out_features, attention.k_proj.out_features
    return 2 * residual_bytes * attention.q_proj.in_features + 2 * compute_bytes * (
        query_size + key_size + layer.mlp.up_proj.out_features
    )
