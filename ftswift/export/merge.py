"""Merging an adapter into its base: the checks, the choice of method, and the files that result."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ftswift.arguments.export import MergeOptions
from ftswift.arguments.model import QuantizationOptions
from ftswift.checkpoint import space
from ftswift.checkpoint.finding import Checkpoint
from ftswift.checkpoint.names import ADAPTER_CONFIG, CONTINUATION_FILE
from ftswift.checkpoint.record import read_json
from ftswift.errors import InputError
from ftswift.export import companions
from ftswift.export.edits import NotStreamableError, moves_the_base
from ftswift.export.layout import Layout
from ftswift.export.serving import Serving
from ftswift.export.shards import write_shards
from ftswift.export.streaming import Dequantizing, StreamedMerge
from ftswift.export.verifying import Verification, fits_in_memory
from ftswift.models.adapter import PREFIX, Adapter
from ftswift.models.loading import DTYPES
from ftswift.models.source import ModelSource
from ftswift.models.stored import first_difference
from ftswift.publishing.card import CardDetails, ModelFacts, render_card, write_card

logger = logging.getLogger(__name__)

NOTABLE_ROUNDING = 0.25


class Merge:
    """Making one refuses all that can be refused before the weights are read."""

    def __init__(
        self, checkpoint: Checkpoint, source: ModelSource, options: MergeOptions, quantization: QuantizationOptions
    ) -> None:
        self._checkpoint, self._source, self._options, self._quantization = checkpoint, source, options, quantization
        self._adapter = Adapter.at(checkpoint.folder)
        if "num_virtual_tokens" in self._adapter.config:
            raise InputError(f"{checkpoint.folder} holds a learnt prompt, which cannot be merged; use it as it is.")
        state_file = checkpoint.folder / CONTINUATION_FILE
        state = read_json(state_file, "delete it") if state_file.is_file() else {}
        self._refuse_stacked_adapters(state)
        source.fetch_weights()
        self._layout = Layout.for_adapter(source, self._adapter)
        self._refuse_another_base(state)
        stored_as = next((name for name, dtype in DTYPES.items() if dtype == self._layout.stored.main_dtype()), "fp32")
        self._trained_in = checkpoint.record.dtype if checkpoint.record else stored_as
        self._dtype = self._trained_in if options.dtype == "auto" else options.dtype
        self._streamed = self._plan()

    def write(self, folder: Path, serving: Serving) -> None:
        checkpoint, source, dtype = self._checkpoint, self._source, DTYPES[self._dtype]
        logger.info("Merging %s into %s, as %s.", checkpoint.folder, source.identity.name, self._dtype)
        if heads := {name.partition(".")[0] for name in self._adapter.added_heads(self._layout.model).values()}:
            logger.info("It keeps %s, which only your own model class loads.", ", ".join(sorted(heads)))
        if self._streamed is None:
            from ftswift.export.through_peft import merge_through_peft

            rounding = self._quantization if self._options.dequantize else None
            merge_through_peft(
                *(source, self._layout.loader, self._adapter, rounding),
                folder=folder,
                dtype=dtype,
                shard_size=self._options.shard_bytes,
            )
        else:
            self._stream(self._streamed, folder)
        companions.write_generation_config(source, folder, serving.end_of_turn_id)
        companions.write_tokenizer(source, checkpoint.folder, serving.tokenizer, folder)
        if (checkpoint.folder / "tokenizer_config.json").is_file():
            companions.carry_end_token(source, checkpoint.folder, serving.tokenizer, folder)
        if serving.vision is not None:
            companions.write_processor(serving.vision, folder)
        if checkpoint.record is not None:
            replace(checkpoint.record, dtype=self._dtype, base_sample={}, flags={}).write(folder)
        facts = ModelFacts.of(folder, checkpoint.folder, None, {})
        write_card(folder, render_card(facts, None, CardDetails(), has_curve=False))
        self._verify(folder, serving)

    def _plan(self) -> StreamedMerge | None:
        dequantizing = Dequantizing(self._quantization, DTYPES[self._trained_in]) if self._options.dequantize else None
        try:
            if self._source.is_quantized:
                raise NotStreamableError("the base is stored quantized")
            return StreamedMerge(self._adapter, self._layout, DTYPES[self._dtype], dequantizing)
        except NotStreamableError as reason:
            logger.warning("This adapter is merged through PEFT, with the whole model in memory, because %s.", reason)
            return None

    def _stream(self, merge: StreamedMerge, folder: Path) -> None:
        space.require_room(folder.parent, sum(tensor.size for tensor in merge.tensors), "The merged model")
        write_shards(merge.tensors, folder, self._options.shard_bytes)
        companions.write_config(self._source, folder, merge.dtype, merge.config_changes)
        if merge.rounding.share > NOTABLE_ROUNDING:
            logger.warning(
                "Rounding to %s makes an error of %.0f%% of the adapter's update. Use --dtype %s to keep more of it.",
                *(self._dtype, 100 * merge.rounding.share, "fp16 or fp32" if self._dtype == "bf16" else "fp32"),
            )

    def _verify(self, folder: Path, serving: Serving) -> None:
        fits = fits_in_memory(sum(weight.numel() for weight in self._layout.model.parameters()))
        if self._options.verify is None and not fits:
            logger.warning("The merge is not verified, since the model does not fit in memory; --verify would try.")
        elif self._options.verify is not False:
            # The scales of a 4-bit base depend on the precision that it was loaded in.
            in_half = self._quantization.quantization_bit and self._trained_in != "fp32"
            Verification(
                source=self._source,
                loader=self._layout.loader,
                adapter=self._adapter,
                quantization=self._quantization,
                dequantized=self._options.dequantize,
                dtype=self._dtype,
                computed_in=self._trained_in if in_half else "fp32" if fits else "bf16",
                ids=[*serving.probe(), *self._adapter.trained_tokens[:32]],
                vision=serving.vision,
            ).run(folder)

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
        if not sample and not moves_the_base(self._adapter):
            frozen = {
                k.removeprefix(PREFIX).replace(".base_layer", ""): v for k, v in state.get("frozen_sample", {}).items()
            }
            sample = {
                self._layout.stored_name[name]: v for name, v in frozen.items() if name in self._layout.stored_name
            }
        if name := first_difference(sample, self._layout.stored):
            raise InputError(
                f"{self._source.identity.name} is not the base that {self._checkpoint.folder} was trained on: {name} "
                "differs. Name that one with --model; if another adapter was merged into it first, export that first."
            )
