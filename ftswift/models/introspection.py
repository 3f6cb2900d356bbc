"""Finds a model's parts and properties from its modules and config. The self-check tests what this cannot tell."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from ftswift.models.vision.parts import is_vision_language_model
from ftswift_backends.base import full_shape

ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention"}
LINEAR_ATTENTION = "linear_attention"
ROUTER_LOSSES = {"aux_loss", "z_loss", "encoder_aux_loss", "encoder_z_loss", "decoder_aux_loss", "decoder_z_loss"}


def unwrap_peft(model: nn.Module) -> Any:
    """Returns the transformers model inside a `PeftModel`, or else the model itself."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def embedding_shape(model: nn.Module) -> tuple[int, int]:
    """Returns (vocabulary size, hidden size).

    It reads the inner embedding, because an adapter may compute its `weight`, which fails on sharded weights.
    """
    embedding = unwrap_peft(model).get_input_embeddings()
    inner = next((module for module in embedding.modules() if isinstance(module, nn.Embedding)), embedding)
    rows, width = full_shape(inner.weight)
    return rows, width


def num_layers(model: nn.Module) -> int:
    """Returns the number of decoder layers, or 32 if the config does not say."""
    return getattr(unwrap_peft(model).config.get_text_config(), "num_hidden_layers", None) or 32


def compute_dtype(model: nn.Module, device: torch.device) -> torch.dtype:
    """Returns the dtype of the model's matrix products under the current autocast."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else unwrap_peft(model).dtype


def why_not_a_language_model(model: nn.Module) -> str | None:
    """Returns why the model cannot be treated as a plain language model over tokens, or None if it can."""
    base = unwrap_peft(model)
    if not (isinstance(base, PreTrainedModel) and base.can_generate() and base.get_output_embeddings() is not None):
        return "the model is not one of transformers' generating language models"
    if base.main_input_name != "input_ids" and not is_vision_language_model(base.config):
        return "the model does not read tokens"
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
            return "the adapter depends on where each row begins"
    return None


def why_batch_dependent(model: nn.Module, longest_row: int) -> str | None:
    """Returns why the result depends on which rows share a forward pass, or None if it does not."""
    if has_router_aux_loss(model):
        return "the router's balance loss depends on which rows share a batch"
    if any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in model.modules()):
        return "batch normalisation depends on which rows share a batch"
    if getattr(unwrap_peft(model), "is_loaded_in_8bit", False):
        return "8-bit layers choose their outlier columns from the whole batch"
    return why_length_dependent(model, longest_row)


def why_length_dependent(model: nn.Module, longest_row: int) -> str | None:
    """Returns why the result depends on a batch's longest row, as with dynamic RoPE scaling, or None."""
    config = _text_config(model)
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        kind = settings.get("rope_type", "default")
        if kind == "longrope" or "dynamic" in kind:
            threshold = config.max_position_embeddings
            if kind == "longrope":
                threshold = settings.get("original_max_position_embeddings", threshold)
            if longest_row >= threshold:
                return f"{kind} position scaling depends on a batch's longest row from {threshold} tokens on"
    return None


def has_router_aux_loss(model: nn.Module) -> bool:
    """Tells whether a mixture-of-experts model adds its router's load-balancing loss."""
    return bool(getattr(_text_config(model), "output_router_logits", False))


def extra_losses(output: Any) -> dict[str, Any]:
    """Returns the scalar fields of a model's output that have "loss" in their name, except the loss itself."""
    return {
        name: value.detach().float().reshape(()) if isinstance(value, Tensor) else value
        for name, value in _loss_fields(output).items()
        if (value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float))
    }


def may_have_own_loss(output: Any) -> bool:
    """Tells whether an output has a loss field of the model's own, besides a router's, which the config tells of.

    An empty field counts, since other batches may fill it.
    """
    return bool(_loss_fields(output).keys() - ROUTER_LOSSES)


def _loss_fields(output: Any) -> dict[str, Any]:
    fields = getattr(output, "__dict__", {}) | (dict(output) if isinstance(output, Mapping) else {})
    return {name: value for name, value in fields.items() if "loss" in str(name) and name != "loss"}


def why_not_packable(model: nn.Module) -> str | None:
    """Returns why several rows cannot be packed into one sequence for this model, or None if they can."""
    config = _text_config(model)
    if unwrap_peft(model).config.is_encoder_decoder:
        return "the model is an encoder-decoder"
    if others := set(getattr(config, "layer_types", None) or ()) - ATTENTION_LAYER_TYPES - {LINEAR_ATTENTION}:
        return f"its {', '.join(sorted(others))} layers would mix rows"
    decoder = unwrap_peft(model).get_decoder()  # an audio tower has convolutions too
    if not has_linear_attention(model) and any(isinstance(it, nn.Conv1d | nn.RNNBase) for it in decoder.modules()):
        return "its convolutions or recurrent layers would mix rows"
    if getattr(config, "attn_temperature_tuning", False):
        return "its attention's temperature depends on the place in the batch"
    # Hybrids do not declare it because of their other layers. The self-check tries them.
    if not (has_linear_attention(model) or type(unwrap_peft(model)).is_backend_compatible()):
        return "its attention cannot be replaced"
    return None


def has_linear_attention(model: nn.Module) -> bool:
    """Tells whether some layers carry a state from token to token, as Qwen3.5's and Qwen3-Next's do."""
    return LINEAR_ATTENTION in (getattr(_text_config(model), "layer_types", None) or ())


def has_bidirectional_images(model: nn.Module) -> bool:
    """Tells whether an image's tokens attend to one another both ways. Gemma 3 finds them by `token_type_ids`."""
    by_config = getattr(_text_config(model), "use_bidirectional_attention", None) == "vision"
    return by_config or "token_type_ids" in inspect.signature(type(unwrap_peft(model)).forward).parameters


def last_mlp(model: nn.Module) -> nn.Module | None:
    """Returns the last decoder layer's MLP, if found.

    No later layer reads its output, so only labelled tokens need it.
    """
    if unwrap_peft(model).config.is_encoder_decoder:
        return None
    depth = getattr(_text_config(model), "num_hidden_layers", None)
    for module in unwrap_peft(model).get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            return getattr(module[-1], "mlp", None)
    return None


def make_decoder_input_ids(model: nn.Module, labels: Tensor) -> Tensor:
    """Shifts labels (batch, length) right into an encoder-decoder's `decoder_input_ids`."""
    base = unwrap_peft(model)
    if hasattr(base, "prepare_decoder_input_ids_from_labels"):
        return base.prepare_decoder_input_ids_from_labels(labels)
    shifted = nn.functional.pad(labels[:, :-1], (1, 0), value=base.config.decoder_start_token_id)
    return shifted.masked_fill(shifted < 0, base.config.pad_token_id)


def postprocess_logits(logits: Tensor, config: Any) -> Tensor:
    """Applies the scaling and soft-capping that Cohere, Granite and Gemma models put after the LM head."""
    if (factor := getattr(config, "logit_scale", None)) is not None:
        logits = logits * factor
    if (divisor := getattr(config, "logits_scaling", None)) is not None:
        logits = logits / divisor
    if (cap := getattr(config, "final_logit_softcapping", None)) is not None:
        logits = torch.tanh(logits / cap) * cap
    return logits


def _text_config(model: nn.Module) -> Any:
    base = unwrap_peft(model)
    if not isinstance(base, PreTrainedModel):
        return None
    return base.config if base.config.is_encoder_decoder else base.config.get_text_config()
