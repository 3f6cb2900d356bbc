"""transformers' rules for how a model's stored tensors become its weights and back. They are private to it."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any

from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping


class WeightConversions:
    """Which weight each stored tensor goes into, and how."""

    def __init__(self, model: Any, stored_names: Iterable[str] = ()) -> None:
        self._model, self._rules = model, get_model_conversion_mapping(model)
        # FSDP2 gives a model another class, for which transformers finds no rules. Those that loaded it still hold.
        known = [rule.source_patterns for rule in self._rules]
        loaded_with = getattr(model, "_weight_conversions", None) or ()
        self._rules += [rule for rule in loaded_with if rule.source_patterns not in known]
        self._renamings = [rule for rule in self._rules if isinstance(rule, loading.WeightRenaming)]
        self._converters = [rule for rule in self._rules if isinstance(rule, loading.WeightConverter)]
        self._weights = model.state_dict()
        self.sources: dict[str, dict[str, str | None]] = {}
        """For a weight's name, its stored tensors, each with its converter's pattern, or None if it is only renamed."""
        for stored in sorted(stored_names, key=loading.dot_natural_key):
            name, pattern = self._resolve(stored)
            self.sources.setdefault(name, {})[stored] = pattern

    def loaded_name(self, stored: str) -> str | None:
        """Returns a stored tensor's name after loading, or None if loading would convert it."""
        name, pattern = self._resolve(stored)
        return None if pattern else name

    def convert(self, name: str, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Reads one of `sources`, and returns that weight and any others that are split from the same tensors."""
        first, pattern = next(iter(self.sources[name].items()))
        if pattern is None:
            return {name: read(first)}
        converter = deepcopy(self._converter_of(name))
        for stored, pattern in self.sources[name].items():
            converter.add_tensor(name, stored, pattern, read(stored))
        converted = converter.convert(name, model=self._model, config=self._model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in converted.items()}

    def experts_in(self, name: str) -> list[tuple[str, ...]] | None:
        """Lists for each expert of a stacked weight the stored matrices that loading joins by rows.

        Returns None if the weight is made in any other way.
        """
        converter = self._converter_of(name)
        steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations] if converter else []
        if converter is None or steps not in (
            [(loading.MergeModulelist, 0)],
            [(loading.MergeModulelist, 0), (loading.Concatenate, 1)],
        ):
            return None
        sources = self.sources[name].items()
        return list(
            zip(*([s for s, own in sources if own == pattern] for pattern in converter.source_patterns), strict=True)
        )

    def is_transposed_to_fit(self, name: str) -> bool:
        """Tells whether loading only swaps the last two dimensions of a stacked weight, if it does not fit as it is."""
        steps = converter.operations if (converter := self._converter_of(name)) else []
        return len(steps) == 1 and isinstance(steps[0], loading.Transpose) and getattr(steps[0], "check_dims", False)

    def record_on(self, model: Any) -> None:
        """Makes `save_pretrained` undo these conversions, as it does those of `from_pretrained`."""
        model._weight_conversions = [rule for rule in self._rules if rule.was_used()]  # noqa: SLF001

    def _converter_of(self, name: str) -> Any:
        pattern = next(iter(self.sources.get(name, {}).values()), None)
        return next((rule for rule in self._converters if pattern in rule.source_patterns), None)

    def _resolve(self, stored: str) -> tuple[str, str | None]:
        prefix, weights = self._model.base_model_prefix, self._weights
        name, pattern = loading.rename_source_key(stored, self._renamings, self._converters, prefix, weights)
        return (stored, None) if name not in weights and stored in weights else (name, pattern)


def to_stored_format(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns some of a model's weights as `save_pretrained` would store them. A renamed one stays the same object."""
    return loading.revert_weight_conversion(model, dict(state))
