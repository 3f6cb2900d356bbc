"""Merging in memory through PEFT, for adapters that cannot be streamed."""

from pathlib import Path
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper

from ftswift.arguments.model import LoadOptions, QuantizationOptions
from ftswift.checkpoint.save.base_files import BaseFiles
from ftswift.export.merge_math import MAX_ROUNDING_ERROR, ROUNDING_SAMPLE, RoundingStats
from ftswift.models.adapter import SavedAdapter, load_adapter
from ftswift.models.loading import load_model
from ftswift.models.source import ModelSource
from ftswift.models.stop_tokens import drop_unused_sampling_settings
from ftswift.utils import compat
from ftswift.utils.errors import InputError, one_line


def merge_through_peft(
    source: ModelSource,
    loader: Any,
    adapter: SavedAdapter,
    quantization: QuantizationOptions | None,
    *,
    folder: Path,
    dtype: torch.dtype,
    may_widen: bool,
    shard_size: int,
) -> tuple[torch.dtype, RoundingStats]:
    """Merges in fp32, so that the sum is rounded once, saves in `folder`, and returns the dtype and rounding error.

    With `quantization`, it merges into the dequantized base. With `may_widen`, it writes fp32 if `dtype` loses too
    much.
    """
    base = load_model(source, LoadOptions(dtype="fp32"), torch.device("cpu"), quantization, loader)
    stored = adapter.tensors | adapter.extra
    heads = {name: stored[key].read() for key, name in adapter.added_heads(base).items()}
    try:
        if getattr(base, "is_quantized", False):
            base = base.dequantize().float()
        before = _samples(base)
        adapted = load_adapter(base, adapter)
        _untie_if_adapted(base)
        model = adapted.merge_and_unload(safe_merge=True)
    except InputError:
        raise
    except (ValueError, NotImplementedError, AttributeError, RuntimeError) as error:
        has_sentence = str(error) and not isinstance(error, AttributeError)
        detail = f" ({one_line(error, 200)})" if has_sentence else ""
        raise InputError(
            f"The adapter in {adapter.folder} cannot be merged: PEFT cannot fold it into this base model{detail}. "
            "Use it as an adapter."
        ) from error
    rounding = RoundingStats()
    for name, merged in _samples(model).items():
        if name in before and before[name].shape == merged.shape and not before[name].equal(merged):
            rounding.add_sample(before[name], merged)
    dtype = torch.float32 if may_widen and rounding.relative_error(dtype) > MAX_ROUNDING_ERROR else dtype
    model = model.to(dtype)
    heads = {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in heads.items()}
    if model.can_generate():
        drop_unused_sampling_settings(model.generation_config)
    with compat.without_progress_bars():
        model.save_pretrained(folder, state_dict=model.state_dict() | heads, max_shard_size=shard_size)
    BaseFiles(source.folder).restore_config(folder, type(model.config))
    return dtype, rounding


def _samples(model: Any) -> dict[str, torch.Tensor]:
    return {name: weight.detach().flatten()[:ROUNDING_SAMPLE].clone() for name, weight in model.named_parameters()}


def _untie_if_adapted(model: Any) -> None:
    """Unties the embedding and the LM head if either is adapted, or its update would be merged into both."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    kinds = BaseTunerLayer | AuxiliaryTrainingWrapper
    if head is None or model.config.is_encoder_decoder or not any(isinstance(it, kinds) for it in (embedding, head)):
        return
    head = getattr(head, "original_module", head)
    head = head.get_base_layer() if isinstance(head, BaseTunerLayer) else head
    head.weight = torch.nn.Parameter(head.weight.detach().clone(), requires_grad=False)
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
