"""What a token's activations take, and how many fit in memory."""

from typing import Any

from torch import nn

from ftswift.fast import anatomy
from ftswift.fast.layers import is_fusable
from ftswift_backends.base import whole_shape

USABLE_SHARE = 0.6
TRAINING_BYTES_PER_PARAMETER = 12  # an fp32 gradient and Adam's two moments
MIN_BUDGET = 128


def choose_token_budget(
    model: nn.Module, free_bytes: int, *, recomputes: bool, all_logits: bool, fused: bool = False, shards: int = 1
) -> int:
    """A power of two, so that a small change in free memory seldom changes the cut."""
    trainable = sum(whole_shape(weight).numel() for weight in model.parameters() if weight.requires_grad) // shards
    room = USABLE_SHARE * (free_bytes - TRAINING_BYTES_PER_PARAMETER * trainable)
    tokens = int(room / bytes_per_token(model, recomputes=recomputes, all_logits=all_logits, fused=fused))
    return 1 << (max(tokens, MIN_BUDGET).bit_length() - 1)


def bytes_per_token(model: nn.Module, *, recomputes: bool, all_logits: bool, fused: bool) -> int:
    """What the backward pass keeps; for layers that are not `fused`, an upper estimate. It counts fp32 throughout,
    because norms and fp32 adapters keep fp32 copies under half precision too."""
    config = anatomy.base_of(model).config.get_text_config()
    vocabulary, width = anatomy.table_shape(model)
    inner = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
    inner = (inner if isinstance(inner, int) else 4 * width) * (getattr(config, "num_experts_per_tok", None) or 1)
    layers, layer = getattr(config, "num_hidden_layers", None) or 32, 14 * width + 5 * inner
    fusable = [_kept_when_fused(module) for module in model.modules() if fused and is_fusable(module)]
    kept = layers * width + 2 * layer if recomputes else sum(fusable) + (layers - len(fusable)) * layer
    return 4 * (kept + (4 * vocabulary if all_logits else 0))


def _kept_when_fused(layer: Any) -> int:
    attention = layer.self_attn
    queries, keys = attention.q_proj.out_features, attention.k_proj.out_features
    head_norms = 2 * (queries + keys) * hasattr(attention, "q_norm")
    return 2 * (attention.q_proj.in_features + queries + keys + layer.mlp.up_proj.out_features) + head_norms
