"""Merging an adapter into its base: the checks, the choice between streaming and PEFT, and the files that result."""

import logging
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ftswift.arguments.export import MergeOptions
from ftswift.arguments.model import QuantizationOptions
from ftswift.export import auxiliary_files
from ftswift.export.merge_math import MAX_ROUNDING_ERROR, RoundingStats
from ftswift.export.model_layout import ModelLayout
from ftswift.export.serving_settings import ServingSettings
from ftswift.export.streaming_merge import StreamedMerge, TrainingQuantization
from ftswift.export.verification import MAX_BASE_ERROR, Verification, fits_in_memory
from ftswift.export.weight_edits import NotStreamableError
from ftswift.models.adapter import PREFIX, SavedAdapter
from ftswift.models.loading import DTYPES
from ftswift.models.source import ModelSource
from ftswift.models.weight_files import find_changed_weight
from ftswift.models.weight_writer import write_safetensors
from ftswift.publishing.model_card import CardDetails, ModelCardData, render_card, write_card
from ftswift.storage.adapter_config import init_changes_base
from ftswift.storage.file_names import ADAPTER_CONFIG, RESUME_STATE_FILE
from ftswift.storage.lookup import Checkpoint
from ftswift.utils import disk_space
from ftswift.utils.errors import InputError
from ftswift.utils.json_files import read_json

logger = logging.getLogger(__name__)


class Merge:
    """The merge of one adapter. The constructor makes every check that needs no weights."""

    def __init__(
        self, checkpoint: Checkpoint, source: ModelSource, options: MergeOptions, quantization: QuantizationOptions
    ) -> None:
        self._checkpoint, self._source, self._options, self._quantization = checkpoint, source, options, quantization
        self._adapter = SavedAdapter.from_folder(checkpoint.folder)
        if "num_virtual_tokens" in self._adapter.config:
            raise InputError(f"{checkpoint.folder} holds a learnt prompt, which cannot be merged; use it as it is.")
        state_file = checkpoint.folder / RESUME_STATE_FILE
        state = read_json(state_file, "delete it") if state_file.is_file() else {}
        self._refuse_stacked_adapters(state)
        source.fetch_weights()
        self._layout = ModelLayout.for_adapter(source, self._adapter)
        self._refuse_another_base(state)
        stored_as = next(
            (name for name, dtype in DTYPES.items() if dtype == self._layout.stored.dominant_dtype()), "fp32"
        )
        self._trained_in = checkpoint.record.dtype if checkpoint.record else stored_as
        self._dtype = self._trained_in if options.dtype == "auto" else options.dtype
        self._fits = fits_in_memory(sum(weight.numel() for weight in self._layout.model.parameters()))
        self._verifies = self._fits if options.verify is None else options.verify
        self._chooses_base = options.dequantize is None and bool(quantization.quantization_bit)
        # Only a comparison can show that the original base will do.
        # For a classifier it cannot: beside the new head's effect, any error of the base looks small.
        can_compare = self._verifies and source.head is None
        self._dequantizes = bool(options.dequantize) or (self._chooses_base and not can_compare)
        self._is_streamed = self._can_stream()

    def write(self, folder: Path, serving: ServingSettings) -> RoundingStats:
        """Writes and verifies the merged model, and returns its rounding error.

        Unless the flags decide, a result that is too far from the adapter is merged again: in fp32, or into the
        dequantized base.
        """
        if heads := {name.partition(".")[0] for name in self._adapter.added_heads(self._layout.model).values()}:
            logger.info("The merged model keeps %s, which only your own model class loads.", ", ".join(sorted(heads)))
        verification, dtype, dequantizes = self._verification(serving), self._dtype, self._dequantizes
        while True:
            written_in, rounding = self._write_weights(folder, dtype, dequantizes)
            lost = rounding.relative_error(DTYPES[written_in])
            self._write_auxiliary_files(folder, serving, written_in)
            comparison = verification.compare(folder) if verification else None
            on_original = bool(self._quantization.quantization_bit) and not dequantizes
            # A comparison in half precision has rounding of its own, which wider weights would not remove.
            is_reliable = verification is not None and verification.computed_in == "fp32" and not on_original
            is_too_far = (
                is_reliable
                and not self._source.bitsandbytes_bits
                and comparison is not None
                and comparison.error > comparison.effect * MAX_ROUNDING_ERROR > 0
            )
            if (
                comparison
                and on_original
                and self._chooses_base
                and not comparison.error < comparison.effect * MAX_BASE_ERROR
            ):
                logger.info("The original base is too far from the quantized one that was trained on.")
                dequantizes = True
            elif self._options.dtype == "auto" and written_in != "fp32" and (lost > MAX_ROUNDING_ERROR or is_too_far):
                logger.info("Rounding to %s loses too much of the adapter's update.", written_in)
                dtype = "fp32"
            else:
                break
            shutil.rmtree(folder)
            folder.mkdir()
        if lost > MAX_ROUNDING_ERROR:
            logger.warning(
                "Rounding to %s makes an error of %.0f%% of the adapter's update. Use --dtype auto to keep it.",
                *(written_in, 100 * lost),
            )
        if verification and comparison:
            verification.check(comparison, written_in, dequantized=dequantizes, rounding=lost)
        elif self._options.verify is None:
            logger.warning("The merge is not verified, since the model does not fit in memory; --verify would try.")
        return rounding

    def _can_stream(self) -> bool:
        try:
            self._plan(self._dtype, self._dequantizes)
        except NotStreamableError as reason:
            logger.warning("This adapter is merged through PEFT, with the whole model in memory, because %s.", reason)
            return False
        return True

    def _plan(self, dtype: str, dequantizes: bool) -> StreamedMerge:
        training_quantization = (
            TrainingQuantization(self._quantization, DTYPES[self._trained_in]) if dequantizes else None
        )
        return StreamedMerge(self._adapter, self._layout, DTYPES[dtype], training_quantization)

    def _write_weights(self, folder: Path, dtype: str, dequantizes: bool) -> tuple[str, RoundingStats]:
        """Writes the merged weights, and returns their dtype and rounding error."""
        source, may_widen = self._source, self._options.dtype == "auto" and dtype != "fp32"
        base = f"{source.identity.name}{' as it was quantized' * dequantizes}"
        logger.info("Merging %s into %s, as %s.", self._checkpoint.folder, base, dtype)
        if not self._is_streamed:
            from ftswift.export.peft_merge import merge_through_peft

            written, rounding = merge_through_peft(
                *(source, self._layout.loader, self._adapter, self._quantization if dequantizes else None),
                folder=folder,
                dtype=DTYPES[dtype],
                may_widen=may_widen,
                shard_size=self._options.shard_bytes,
            )
            return dtype if written == DTYPES[dtype] else _widen_to_fp32(
                dtype, rounding.relative_error(DTYPES[dtype])
            ), rounding
        merge = self._plan(dtype, dequantizes)
        if may_widen and (lost := merge.estimate_rounding()) > MAX_ROUNDING_ERROR:
            dtype = _widen_to_fp32(dtype, lost)
            merge = self._plan(dtype, dequantizes)
        disk_space.require_free_space(folder.parent, sum(tensor.size for tensor in merge.tensors), "The merged model")
        write_safetensors(merge.tensors, folder, self._options.shard_bytes, "Merging")
        auxiliary_files.write_config(source, folder, merge.dtype, merge.config_changes)
        return dtype, merge.rounding

    def _write_auxiliary_files(self, folder: Path, serving: ServingSettings, dtype: str) -> None:
        checkpoint, source = self._checkpoint, self._source
        if source.head is None:
            auxiliary_files.write_generation_config(source, folder, serving.end_of_turn_id)
        else:
            auxiliary_files.write_classifier_config(self._layout.model, serving.tokenizer.pad_token_id, folder)
        auxiliary_files.write_tokenizer(source, checkpoint.folder, serving.tokenizer, folder)
        if (checkpoint.folder / "tokenizer_config.json").is_file():
            auxiliary_files.copy_eos_token(source, checkpoint.folder, serving.tokenizer, folder)
        if serving.vision is not None:
            auxiliary_files.write_processor(serving.vision, folder)
        if checkpoint.record is not None:
            replace(checkpoint.record, dtype=dtype, base_sample={}, flags={}).write(folder)
        card_data = ModelCardData.from_folders(folder, checkpoint.folder, None, {})
        write_card(folder, render_card(card_data, None, CardDetails(), has_curve=False))

    def _verification(self, serving: ServingSettings) -> Verification | None:
        if not self._verifies:
            return None
        # The scales of a 4-bit base depend on the precision that it was loaded in.
        in_half = self._quantization.quantization_bit and self._trained_in != "fp32"
        return Verification(
            source=self._source,
            loader=self._layout.loader,
            adapter=self._adapter,
            quantization=self._quantization,
            computed_in=self._trained_in if in_half else "fp32" if self._fits else "bf16",
            ids=[*serving.probe_ids(), *self._adapter.trained_tokens[:32]],
            vision=serving.vision,
        )

    def _refuse_stacked_adapters(self, state: Mapping[str, list[str]]) -> None:
        folder = self._checkpoint.folder
        if len(active := state.get("active_adapters", [])) > 1:
            raise InputError(
                f"{folder} was trained with the adapters {' and '.join(active)} together, and export merges one. "
                "Combine them with PEFT's add_weighted_adapter."
            )
        inside = (path.parent.name for path in folder.glob(f"*/{ADAPTER_CONFIG}"))
        if others := sorted(name for name in inside if "checkpoint" not in name):
            logger.warning("The adapters in the subfolders of %s are not merged: %s.", folder, ", ".join(others))

    def _refuse_another_base(self, state: Mapping[str, Mapping[str, list[float]]]) -> None:
        record = self._checkpoint.record
        sample = record.base_sample if record else {}
        if not sample and not init_changes_base(self._adapter.config):
            frozen = {
                k.removeprefix(PREFIX).replace(".base_layer", ""): v for k, v in state.get("frozen_sample", {}).items()
            }
            sample = {
                self._layout.stored_name[name]: v for name, v in frozen.items() if name in self._layout.stored_name
            }
        if name := find_changed_weight(sample, self._layout.stored):
            raise InputError(
                f"{self._source.identity.name} is not the base that {self._checkpoint.folder} was trained on: {name} "
                "differs. Name that one with --model; if another adapter was merged into it first, export that first."
            )


def _widen_to_fp32(dtype: str, lost: float) -> str:
    """Announces fp32. fp16 is no choice, since a model that was made for bf16 may overflow in it."""
    logger.info("Rounding to %s would lose %.0f%% of the adapter's update, so the weights are fp32.", dtype, 100 * lost)
    return "fp32"
