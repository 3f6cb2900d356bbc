"""What a token's activations take, how many fit in memory, and what a longer row must recompute."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from ftswift.fast.gradient_checkpointing import Recomputation
from ftswift.fast.layers import runs_fused
from ftswift.models import introspection
from ftswift_backends.base import full_shape

USABLE_MEMORY_FRACTION = 0.6
TRAINING_BYTES_PER_PARAMETER = 12  # an fp32 gradient and Adam's two moments
SMALL_STATE_BYTES_PER_PARAMETER = 6  # with 8-bit moments, or GaLore's or Adafactor's few
MIN_BUDGET = 128
FP32_BYTES = 4


@dataclass(frozen=True, kw_only=True)
class ActivationBytes:
    """For each token."""

    layers: int
    fused_layers: int
    saved_per_layer: int
    """By a layer, for the backward pass."""
    layer_input: int
    """All that a recomputed layer keeps."""
    working: int
    """What the layer that is running needs besides, and the logits if all are made at once."""

    @classmethod
    def estimate(cls, model: nn.Module, device: torch.device, *, fused: bool, all_logits: bool) -> Self:
        """Under the present autocast. Exact for `fused` layers, and an upper estimate for others."""
        base, layers = introspection.unwrap_peft(model), introspection.num_layers(model)
        config, (vocabulary, width) = base.config.get_text_config(), introspection.embedding_shape(model)
        size, stream = introspection.compute_dtype(model, device).itemsize, base.dtype.itemsize
        inner = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
        inner = (inner if isinstance(inner, int) else 4 * width) * (getattr(config, "num_experts_per_tok", None) or 1)
        # In half precision, norms keep fp32 copies, and so do fp32 adapters without autocast.
        unfused = size * (18 * width + 6 * inner) + (size < FP32_BYTES) * (32 * width + 2 * inner)
        fused_layers = [each for each in model.modules() if fused and runs_fused(each, base.dtype, device)]
        total = sum(_kept_when_fused(layer, size, stream) for layer in fused_layers)
        return cls(
            layers=layers,
            fused_layers=len(fused_layers),
            saved_per_layer=(total + (layers - len(fused_layers)) * unfused) // layers,
            layer_input=stream * width,
            working=size * (4 * width + 3 * inner) + all_logits * 4 * FP32_BYTES * vocabulary,
        )

    def per_token(self, plan: Recomputation) -> int:
        kept_layers = max(self.layers - plan.layers, 1)  # a recomputed layer keeps its own while its gradient is taken
        return kept_layers * self.saved_per_layer + (not plan.offload) * plan.layers * self.layer_input + self.working

    def recomputation_to_fit(self, tokens: int, activation_memory: int) -> Recomputation:
        """That fits `tokens` in `activation_memory` bytes; the most there is, if none does."""
        plans = [Recomputation(layers) for layers in range(self.layers + 1)]
        plans.append(Recomputation(self.layers, offload=True))
        return next((plan for plan in plans if tokens * self.per_token(plan) <= activation_memory), plans[-1])


def memory_for_activations(model: nn.Module, free_bytes: int, shards: int = 1, *, small_state: bool = False) -> int:
    """What is left once the gradients and the optimizer's state exist."""
    trainable = sum(full_shape(weight).numel() for weight in model.parameters() if weight.requires_grad) // shards
    return free_bytes - trainable * (SMALL_STATE_BYTES_PER_PARAMETER if small_state else TRAINING_BYTES_PER_PARAMETER)


def choose_token_budget(activation_memory: int, bytes_per_token: int) -> int:
    """A power of two, so that a small change in free memory seldom changes the cut."""
    return 1 << (max(activation_memory // bytes_per_token, MIN_BUDGET).bit_length() - 1)


def _kept_when_fused(layer: Any, size: int, stream: int) -> int:
    """The layer's input and the MLP's; the query, key, value and attention's output; the gate and up."""
    attention = layer.self_attn
    queries, keys = attention.q_proj.out_features, attention.k_proj.out_features
    return 2 * stream * attention.q_proj.in_features + 2 * size * (queries + keys + layer.mlp.up_proj.out_features)
