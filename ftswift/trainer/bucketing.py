"""Padding batches to a few fixed shapes, for a device that compiles each shape anew."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.masking_utils import create_masks_for_generate

from ftswift.data.constants import IGNORE_INDEX
from ftswift.fast.batching import unsupported_batch_reason
from ftswift.models import introspection

SHORTEST_BUCKET = 32


def bucket_for(length: int, limit: int | None) -> int:
    """Returns the next power of two, but not past the model's last position."""
    bucket = max(1 << (length - 1).bit_length(), SHORTEST_BUCKET)
    return min(bucket, limit) if limit and length <= limit else bucket


class BucketPadder:
    """Pads text batches to bucket lengths, and keeps one causal mask for each length on the device."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device = model, device
        self._masks: dict[int, Any] = {}

    def pad(self, batch: Any, rows: int) -> Any:
        """Pads to `rows` rows of a bucket's length. A batch that is not plain text stays as it is."""
        if not self._is_plain_text(batch):
            return batch
        config = introspection.unwrap_peft(self._model).config
        limit = getattr(config.get_text_config(), "max_position_embeddings", None)
        batch = {"attention_mask": torch.ones_like(batch["input_ids"]), **batch}
        padded = {}
        for name, tensor in batch.items():
            more = (0, bucket_for(tensor.shape[1], limit) - tensor.shape[1], 0, max(rows - len(tensor), 0))
            padded[name] = nn.functional.pad(tensor, more, value=IGNORE_INDEX if name == "labels" else 0)
        padded["attention_mask"][:, 0] = 1  # a row with nothing to attend to would give NaN
        return padded

    def with_causal_mask(self, batch: Any) -> Any:
        """Swaps the padding mask, which transformers reads back from the device, for the causal one. That is enough
        with padding on the right."""
        model = self._model
        if (
            not self._is_plain_text(batch)
            or introspection.why_not_packable(model)
            or introspection.has_router_aux_loss(model)
        ):
            return batch
        length = batch["input_ids"].shape[1]
        if length not in self._masks:
            self._masks[length] = self._causal_mask(length)
        positions = torch.arange(length).unsqueeze(0)
        return {**batch, "attention_mask": self._masks[length], "position_ids": positions}

    def _is_plain_text(self, batch: Any) -> bool:
        if not isinstance(batch, Mapping) or introspection.why_not_a_language_model(self._model):
            return False
        return not unsupported_batch_reason(
            batch, is_encoder_decoder=introspection.unwrap_peft(self._model).config.is_encoder_decoder
        )

    def _causal_mask(self, length: int) -> Tensor | dict[str, Tensor]:
        """Builds the model's own mask, with any sliding window; some models have one for each kind of layer."""
        base = introspection.unwrap_peft(self._model)
        config = copy.deepcopy(base.config)
        config._attn_implementation = "eager"  # for SDPA it would leave a plain causal mask out
        masks = create_masks_for_generate(config, torch.zeros(1, length, 1, dtype=base.dtype), None, None)
        if isinstance(masks, dict):
            return {kind: mask.to(self._device) for kind, mask in masks.items()}
        return masks.to(self._device)
