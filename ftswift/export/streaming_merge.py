"""Planning a merge that reads, changes and writes one tensor at a time."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ftswift.arguments.model import QuantizationOptions
from ftswift.export.merge_math import RoundingStats, merged_blocks, merged_expert_blocks
from ftswift.export.model_layout import ModelLayout
from ftswift.export.weight_edits import NotStreamableError, WeightEdit, read_edits
from ftswift.models.adapter import SavedAdapter
from ftswift.models.classifier import is_classifier, score_head
from ftswift.models.quantization import quantize_dequantize
from ftswift.models.weight_files import StoredTensor
from ftswift.models.weight_writer import PlannedTensor

ESTIMATED_TENSORS = 24


@dataclass(frozen=True)
class TrainingQuantization:
    """How the base was loaded in QLoRA training, to merge into the same quantized values."""

    options: QuantizationOptions
    loaded_in: torch.dtype


@dataclass
class StreamedMerge:
    """The plan of every output tensor. The constructor checks each name and shape, and reads no weights."""

    adapter: SavedAdapter
    layout: ModelLayout
    dtype: torch.dtype
    training_quantization: TrainingQuantization | None
    tensors: list[PlannedTensor] = field(default_factory=list)
    config_changes: dict[str, Any] = field(default_factory=dict)
    rounding: RoundingStats = field(default_factory=RoundingStats)

    def __post_init__(self) -> None:
        layout, model = self.layout, self.layout.model
        if not layout.stored:
            raise NotStreamableError("the base is not in safetensors files")
        if is_classifier(model) and score_head(model) is None:
            raise NotStreamableError("an encoder's classifier keeps only a part of its base")
        self._edits = read_edits(self.adapter, layout)
        self._main_dtype = layout.stored.dominant_dtype()
        self._rows = max(self.adapter.required_vocab_size(model), len(model.get_input_embeddings().weight))
        self._resized_tables: set[str] = set()
        self._adapted: list[Callable[[], Iterator[Tensor]]] = []
        if self._rows > len(model.get_input_embeddings().weight):
            self.config_changes["vocab_size"] = self._rows
            tables = (model.get_input_embeddings(), model.get_output_embeddings())
            self._resized_tables = {
                tied for t in tables for name in layout.names_of(t) for tied in layout.tied_with(name)
            }
        loaded_names = {stored: loaded for loaded, stored in layout.stored_name.items()}
        for stored in layout.stored.values():
            name = loaded_names.get(stored.name, stored.name)
            if is_classifier(model) and "lm_head" in name.split("."):
                continue
            self.tensors.append(self._plan(stored.name, name, stored))
            self._untie_if_edited_apart(name, stored)
        for key, name in layout.added_heads(self.adapter).items():
            self.tensors.append(self._plan_head(name, (self.adapter.tensors | self.adapter.extra)[key]))

    def estimate_rounding(self) -> float:
        """Estimates the fraction of the update that this dtype would lose, from a sample of the adapted tensors."""
        for blocks in self._adapted[:: len(self._adapted) // ESTIMATED_TENSORS + 1]:
            next(blocks(), None)
        share, self.rounding = self.rounding.relative_error(self.dtype), RoundingStats()
        return share

    def _plan_head(self, name: str, stored: StoredTensor) -> PlannedTensor:
        dtype = self.dtype if stored.dtype.is_floating_point else stored.dtype
        return PlannedTensor(name, stored.shape, dtype, lambda: [stored.read().to(dtype)])

    def _untie_if_edited_apart(self, name: str, stored: StoredTensor) -> None:
        tied = self.layout.tied_with(name)
        if all(self._edits.get(other, WeightEdit()) == self._edits.get(name, WeightEdit()) for other in tied):
            return
        planned = {tensor.name for tensor in self.tensors}
        unwritten = [other for other in tied if other not in self.layout.stored_name and other not in planned]
        self.tensors += [self._plan(other, other, stored) for other in unwritten]
        # T5 also scales its output by that setting. transformers leaves stored weights that differ apart anyway.
        if not self.layout.model.config.is_encoder_decoder:
            self.config_changes["tie_word_embeddings"] = False

    def _plan(self, written_name: str, name: str, stored: StoredTensor) -> PlannedTensor:
        edit = self._edits.get(name, WeightEdit())
        shape = (self._rows, *stored.shape[1:]) if name in self._resized_tables else stored.shape
        transposed = isinstance(self.layout.module_of(name), Conv1D) or bool(edit.lora and edit.lora.on_embedding)
        if stored.dequantize and isinstance(self.layout.module_of(name), Conv1D):
            raise NotStreamableError(f"quantizing has transposed {name}")
        self._check_shapes(name, stored, shape, edit, transposed)
        if not stored.dtype.is_floating_point:
            return PlannedTensor(written_name, shape, stored.dtype, lambda: [(edit.replacement or stored).read()])
        # What a half-precision model stores in fp32, such as a router's bias, needs it.
        dtype = stored.dtype if stored.dtype == torch.float32 != self._main_dtype else self.dtype
        blocks = partial(self._blocks, name, stored, edit, shape, transposed, dtype)
        if edit.lora:
            self._adapted.append(blocks)
        return PlannedTensor(written_name, shape, dtype, blocks)

    def _blocks(
        self,
        name: str,
        stored: StoredTensor,
        edit: WeightEdit,
        shape: tuple[int, ...],
        transposed: bool,
        dtype: torch.dtype,
    ) -> Iterator[Tensor]:
        weight = (edit.replacement or stored).read()
        if weight.shape != shape:
            mean = weight.mean(0, dtype=torch.float32).to(weight.dtype)
            weight = torch.cat([weight, mean.expand(shape[0] - len(weight), *shape[1:])])
        if self.training_quantization and edit.replacement is None and self._is_quantized(name):
            weight = weight.to(self.training_quantization.loaded_in)
            rounded = quantize_dequantize(weight.T if transposed else weight, self.training_quantization.options)
            weight = rounded.T if transposed else rounded
        if edit.lora and edit.lora.experts:
            return merged_expert_blocks(name, weight, edit.lora, dtype=dtype, rounding=self.rounding)
        return merged_blocks(name, weight, edit, transposed=transposed, dtype=dtype, rounding=self.rounding)

    def _is_quantized(self, name: str) -> bool:
        """Follows transformers, which quantizes every linear layer but the LM head and those that the model keeps in
        fp32.
        """
        module, model = self.layout.module_of(name), self.layout.model
        is_kept = any(
            re.search(rf"(^|\.){kept}\.", name) for kept in getattr(model, "_keep_in_fp32_modules", None) or ()
        )
        is_linear = type(module) is nn.Linear or isinstance(module, Conv1D)
        return is_linear and name.endswith(".weight") and module is not model.get_output_embeddings() and not is_kept

    def _check_shapes(
        self, name: str, stored: StoredTensor, shape: tuple[int, ...], edit: WeightEdit, transposed: bool
    ) -> None:
        mismatch_error = self.adapter.mismatch_error
        if edit.replacement and edit.replacement.shape != shape:
            raise mismatch_error(f"its {name} is {edit.replacement.shape}, and the base's {shape}")
        if edit.rows and edit.rows[1].shape != (len(edit.rows[0]), *shape[1:]):
            raise mismatch_error(f"its new rows of {name} are {edit.rows[1].shape}")
        if shape != stored.shape and len(shape) > 1 and not edit.replacement:
            given = set(edit.rows[0]) if edit.rows else set()
            if not given.issuperset(range(stored.shape[0], shape[0])):
                raise mismatch_error(
                    f"its vocabulary has {shape[0]} tokens, and it did not save the new rows of {name}"
                )
        if edit.lora and not edit.lora.experts:
            a, b = edit.lora.parts["A"].shape, edit.lora.parts["B"].shape
            if len(shape) != 2 or len(a) != 2:
                raise NotStreamableError(f"{name} is not a matrix")
            if a[0] != b[1] or ((a[1], b[0]) if transposed else (b[0], a[1])) != shape:
                raise mismatch_error(f"its matrices for {name} are {b} and {a}, and that weight is {shape}")
