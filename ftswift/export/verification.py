"""Comparing a merged model, loaded again from its files, with the adapter on its base."""

import gc
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ftswift.arguments.model import LoadOptions, QuantizationOptions
from ftswift.data.images.processor import VisionProcessor
from ftswift.export.merge_math import MAX_ROUNDING_ERROR
from ftswift.models.adapter import SavedAdapter, load_adapter
from ftswift.models.loading import load_model
from ftswift.models.source import ModelSource
from ftswift.utils.errors import FtswiftError
from ftswift_backends.base import Backend

logger = logging.getLogger(__name__)

CPU = torch.device("cpu")
BYTES_PER_WEIGHT = 6  # fp32, and the stored copy that it is read from
FP32_TOLERANCE, HALF_TOLERANCE = 1e-3, 0.25
"""Fractions of the logits' spread. A larger error means that the merge is wrong."""
SCORED_PREFIXES = 6
MAX_BASE_ERROR = 0.5
"""The largest error of a QLoRA merge into the original base, as a fraction of the adapter's effect."""


def fits_in_memory(weights: int) -> bool:
    """Says whether a model of this many parameters can be loaded in fp32 for verification."""
    return BYTES_PER_WEIGHT * weights < Backend(CPU).free_memory()


@dataclass(frozen=True)
class Comparison:
    """How far the merged model's logits are from the adapter's."""

    error: float
    """|merged - adapted| / spread, where the spread is the norm of the adapted logits less their mean."""
    effect: float
    """|base - adapted| / spread."""
    summary: str


@dataclass(frozen=True, kw_only=True)
class Verification:
    """The check of one merge, on the logits of one short input."""

    source: ModelSource
    loader: Any
    adapter: SavedAdapter
    quantization: QuantizationOptions
    computed_in: str
    ids: Sequence[int]
    vision: VisionProcessor | None = None

    def compare(self, merged_folder: Path) -> Comparison:
        """Loads the merged model from its files, and compares its logits with the adapter's."""
        trained, untrained = self._reference_logits
        gc.collect()  # a PEFT model is a cycle, and two models may not fit
        merged_source = ModelSource(self.source.identity, merged_folder, self.source.trust_remote_code)
        merged = self._logits(load_model(merged_source, LoadOptions(dtype=self.computed_in), CPU, None, self.loader))
        spread = (trained - trained.mean(-1, keepdim=True)).norm()
        error, effect = (float((other - trained).norm() / spread) for other in (merged, untrained))
        bits = self.quantization.quantization_bit or self.source.bitsandbytes_bits
        agreed = int((merged.argmax(-1) == trained.argmax(-1)).sum())
        summary = (
            f"differ from the adapter's{f' on its {bits}-bit base' if bits else ''} by {error:.1e} of their spread "
            f"(at most {float((merged - trained).abs().max()):.1e}), against {effect:.1e} without the adapter"
        )
        summary += f"; the likeliest token agrees at {agreed} of {len(trained)} places" * (self.source.head is None)
        return Comparison(error, effect, summary)

    def check(self, comparison: Comparison, dtype: str, *, dequantized: bool, rounding: float) -> None:
        """Logs the verdict, or raises if the merge is wrong.

        `dtype` is the merged weights', and `rounding` the fraction of the update that it lost.
        """
        bits = self.quantization.quantization_bit
        is_rounded = bits == 8 or (bits and self._ran_in_half()) or self.source.bitsandbytes_bits
        is_exact = dtype == self.computed_in == "fp32" and not is_rounded
        if bits and not dequantized:
            logger.info("The merged logits %s.", comparison.summary)
            if not comparison.error < comparison.effect * MAX_BASE_ERROR:
                logger.warning("The original base is far from the one that was trained on. Leave --dequantize unset.")
        elif not comparison.error < (FP32_TOLERANCE if is_exact else HALF_TOLERANCE):
            advice = "Check --model, or keep the adapter unmerged" if dtype == "fp32" else "Try --dtype fp32"
            raise FtswiftError(f"The merged logits {comparison.summary}. Nothing was written. {advice}.")
        elif comparison.error < comparison.effect * MAX_ROUNDING_ERROR and rounding <= MAX_ROUNDING_ERROR:
            logger.info("Verified: the merged logits %s.", comparison.summary)
        elif dtype == "fp32":
            logger.warning("The adapter changes too little to verify the merge: its logits %s.", comparison.summary)
        else:
            logger.warning("The merge is not verified: its logits %s.", comparison.summary)

    def _ran_in_half(self) -> bool:
        return self.quantization.bnb_4bit_comp_dtype not in ("auto", "fp32")

    @cached_property
    def _reference_logits(self) -> tuple[Tensor, Tensor]:
        base = load_model(self.source, LoadOptions(dtype=self.computed_in), CPU, self.quantization, self.loader)
        adapted = load_adapter(base, self.adapter)
        trained = self._logits(adapted)
        with adapted.disable_adapter():
            return trained, self._logits(adapted)

    @torch.no_grad()
    def _logits(self, model: Any) -> Tensor:
        ids = torch.tensor([self.ids])
        if self.source.head is not None:  # one score has no spread, so several of the input's beginnings are scored
            model.config.get_text_config().pad_token_id = None
            ends = range(ids.shape[1], 0, -max(ids.shape[1] // SCORED_PREFIXES, 1))
            return torch.cat([model.eval()(input_ids=ids[:, :end]).logits for end in ends], 1).float()
        inputs = {"input_ids": ids, "decoder_input_ids": ids} if model.config.is_encoder_decoder else {"input_ids": ids}
        if self.vision is not None:  # or a change to the projector would not show
            image_ids, images = self.vision.dummy_image
            images = {name: t.to(model.dtype) if t.is_floating_point() else t for name, t in images.items()}
            inputs = self.vision.merge_inputs({"input_ids": torch.tensor([[*image_ids, *self.ids]])}, images)
        return model.eval()(**inputs, use_cache=False).logits[0].float()
