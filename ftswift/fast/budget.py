"""How many tokens' activations fit in memory."""

from torch import nn

from ftswift.fast import anatomy
from ftswift_backends.base import whole_shape

USABLE_SHARE = 0.6
TRAINING_BYTES_PER_PARAMETER = 12  # an fp32 gradient and Adam's two moments
MIN_BUDGET = 128


def choose_token_budget(
    model: nn.Module, free_bytes: int, *, recomputes: bool, all_logits: bool, shards: int = 1
) -> int:
    """A power of two, so that a small change in free memory seldom changes the cut."""
    trainable = sum(whole_shape(weight).numel() for weight in model.parameters() if weight.requires_grad) // shards
    room = USABLE_SHARE * (free_bytes - TRAINING_BYTES_PER_PARAMETER * trainable)
    tokens = int(room / _bytes_per_token(model, recomputes, all_logits))
    return 1 << (max(tokens, MIN_BUDGET).bit_length() - 1)


def _bytes_per_token(model: nn.Module, recomputes: bool, all_logits: bool) -> int:
    """An upper estimate of what the backward pass keeps. It counts fp32 throughout, because norms and
    fp32 adapters keep fp32 copies under half precision too."""
    base = anatomy.base_of(model)
    config = base.config.get_text_config()
    vocabulary, width = anatomy.table_shape(model)
    inner = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
    inner = (inner if isinstance(inner, int) else 4 * width) * (getattr(config, "num_experts_per_tok", None) or 1)
    layers, layer = getattr(config, "num_hidden_layers", None) or 32, 14 * width + 5 * inner
    kept = layers * width + 2 * layer if recomputes else layers * layer
    return 4 * (kept + (4 * vocabulary if all_logits else 0))
