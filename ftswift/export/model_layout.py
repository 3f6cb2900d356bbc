"""A model without its weights, and which stored tensor each of them is."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
import transformers

from ftswift.data.preprocessor import load_config
from ftswift.models.adapter import PREFIX, SavedAdapter
from ftswift.models.loading import get_auto_model_class
from ftswift.models.source import ModelSource
from ftswift.models.weight_files import StoredWeights
from ftswift.utils import compat
from ftswift.utils.errors import InputError


@dataclass(frozen=True)
class Layout:
    loader: Any
    model: Any
    """On the meta device."""
    stored: StoredWeights

    @classmethod
    def for_adapter(cls, source: ModelSource, adapter: SavedAdapter) -> Self:
        """A vision-language model loads in two ways, and the adapter's names tell which it was trained in."""
        config, stored = load_config(source), StoredWeights.from_model_folder(source.folder)
        sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        loaders = [transformers.AutoModelForImageTextToText] if sees else []
        try:
            loaders.append(get_auto_model_class(source))
        except InputError:
            if not loaders:
                raise
        with torch.device("meta"):
            layouts = [
                cls(loader, loader.from_config(config, trust_remote_code=source.trust_remote_code), stored)
                for loader in loaders
            ]
        adapted = [name.removeprefix(PREFIX).partition(".lora_")[0] for name in adapter.tensors]
        return max(layouts, key=lambda layout: sum(name in layout.modules for name in adapted))

    @cached_property
    def modules(self) -> dict[str, Any]:
        return dict(self.model.named_modules(remove_duplicate=False))

    @cached_property
    def weights(self) -> dict[str, Any]:
        return self.model.state_dict(keep_vars=True)

    @cached_property
    def loaded_name(self) -> Any:
        """From a stored name; None for a tensor that is converted as it loads."""
        return compat.name_after_loading(self.model)

    @cached_property
    def stored_name(self) -> dict[str, str]:
        return {loaded: name for name in self.stored if (loaded := self.loaded_name(name)) in self.weights}

    def tied_with(self, name: str) -> list[str]:
        """Itself included."""
        return self._ties.get(id(self.weights.get(name)), [name])

    def module_of(self, name: str) -> Any:
        return self.modules.get(name.rpartition(".")[0])

    def names_of(self, module: Any) -> list[str]:
        return [name for name in self.weights if module is not None and self.module_of(name) is module]

    @cached_property
    def _ties(self) -> dict[int, list[str]]:
        ties: dict[int, list[str]] = {}
        for name, weight in self.weights.items():
            ties.setdefault(id(weight), []).append(name)
        return ties
