"""The base model built without weights, to learn its names and ties, and which stored tensor each weight is."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
import transformers

from ftswift.data.preprocessor import load_config
from ftswift.export.expert_lora import ExpertPart
from ftswift.models.adapter import PREFIX, SavedAdapter
from ftswift.models.classifier import is_classifier, is_in_head
from ftswift.models.loading import build_meta_model, get_auto_model_class
from ftswift.models.quantized_files import dequantized_weights
from ftswift.models.source import ModelSource
from ftswift.models.vision.parts import is_vision_language_model
from ftswift.models.weight_files import StoredWeights
from ftswift.utils.weight_conversions import WeightConversions


@dataclass(frozen=True)
class ModelLayout:
    """The base model on the meta device, beside the tensors in its files."""

    loader: Any
    model: Any
    """On the meta device."""
    stored: StoredWeights

    @classmethod
    def for_adapter(cls, source: ModelSource, adapter: SavedAdapter) -> Self:
        """Builds the layout that the adapter was trained on.

        A vision-language model loads in two ways, and the adapter's names tell which.
        """
        config, stored = load_config(source), dequantized_weights(source)
        loaders = [get_auto_model_class(source)]
        if source.head is not None:
            return cls(loaders[0], build_meta_model(source, "fp32"), stored)
        if is_vision_language_model(config) and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            loaders.append(transformers.AutoModelForCausalLM)
        with torch.device("meta"):
            layouts = [
                cls(loader, loader.from_config(config, trust_remote_code=source.trust_remote_code), stored)
                for loader in loaders
            ]
        adapted = [name.removeprefix(PREFIX).partition(".lora_")[0] for name in adapter.tensors]
        return max(layouts, key=lambda layout: sum(name in layout.modules for name in adapted))

    @cached_property
    def modules(self) -> dict[str, Any]:
        """Returns every module by name, shared ones under each name."""
        return dict(self.model.named_modules(remove_duplicate=False))

    @cached_property
    def weights(self) -> dict[str, Any]:
        """Returns every weight by name, as a meta tensor."""
        return self.model.state_dict(keep_vars=True)

    @cached_property
    def loaded_name(self) -> Any:
        """Returns a function from a stored name to the loaded one, or to None for a tensor that loading converts."""
        return WeightConversions(self.model).loaded_name

    @cached_property
    def stored_name(self) -> dict[str, str]:
        """Returns the stored name of each loaded weight."""
        return {loaded: name for name in self.stored if (loaded := self.loaded_name(name)) in self.weights}

    def added_heads(self, adapter: SavedAdapter) -> dict[str, str]:
        """Maps the adapter's keys to weight names, for heads that the base's files lack, such as a classifier's."""
        if not is_classifier(self.model):
            return adapter.added_heads(self.model)
        names = {key: key.removeprefix(PREFIX) for key in adapter.tensors if is_in_head(key)}
        return {key: name for key, name in names.items() if name not in self.stored_name}

    def expert_parts(self, name: str) -> dict[str, ExpertPart]:
        """Returns the stored tensors of a weight that stacks experts, each with its place there.

        They are keyed as edits are. The result is empty if loading does more than stack, join or transpose them.
        """
        count, is_transposed = len(self.weights[name]), getattr(self.module_of(name), "is_transposed", False)
        if name in self.stored_name:
            return {name: ExpertPart(count, is_transposed)}
        if self._conversions.is_transposed_to_fit(name):
            [stored] = self._conversions.sources[name]
            return {stored: ExpertPart(count, is_transposed != (self.stored[stored].shape != self.weights[name].shape))}
        parts = {}
        for expert, matrices in enumerate([] if is_transposed else self._conversions.experts_in(name) or []):
            end = 0
            for stored in matrices:
                start, end = end, end + self.stored[stored].shape[0]
                parts[stored] = ExpertPart(count, False, expert, range(start, end))
        return parts

    def tied_with(self, name: str) -> list[str]:
        """Returns the names of the weights that are tied with this one, itself included."""
        return self._ties.get(id(self.weights.get(name)), [name])

    def module_of(self, name: str) -> Any:
        """Returns the module that owns the weight of this name."""
        return self.modules.get(name.rpartition(".")[0])

    def names_of(self, module: Any) -> list[str]:
        """Returns the names of a module's own weights."""
        return [name for name in self.weights if module is not None and self.module_of(name) is module]

    @cached_property
    def _conversions(self) -> WeightConversions:
        return WeightConversions(self.model, self.stored)

    @cached_property
    def _ties(self) -> dict[int, list[str]]:
        ties: dict[int, list[str]] = {}
        for name, weight in self.weights.items():
            ties.setdefault(id(weight), []).append(name)
        return ties
