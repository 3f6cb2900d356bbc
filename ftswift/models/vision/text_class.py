"""Reads what was trained on a vision-language model's text-only class, where the language model has another name."""

from collections.abc import Callable
from typing import Any

import transformers

from ftswift.models.vision.parts import ModelParts

PEFT_PREFIX = "base_model.model."


def text_class_renaming(model: Any) -> Callable[[str], str]:
    """Returns a function from a name such as `model.layers.0` to `model.language_model.layers.0`.

    Any other name, and every name for another kind of model, stays as it is.
    """
    if ModelParts.of(model) == ModelParts():
        return str
    paths = {module: name for name, module in model.named_modules()}
    decoder, inner = paths.get(model.get_decoder(), ""), model.base_model_prefix
    moved = dict(model.get_decoder().named_children()).keys() - dict(model.base_model.named_children()).keys()
    holds_text_class = hasattr(model.get_decoder(), "lm_head")  # as Llama 4 does

    def rename(name: str) -> str:
        prefix = PEFT_PREFIX * name.startswith(PEFT_PREFIX)
        first, _, rest = name.removeprefix(prefix).partition(".")
        if holds_text_class and first in moved and rest:
            return f"{prefix}{decoder}.{name.removeprefix(prefix)}"
        return f"{prefix}{decoder}.{rest}" if first == inner and rest.partition(".")[0] in moved else name

    return rename


def has_text_class(model: Any) -> bool:
    """Tells whether `AutoModelForCausalLM` loads this vision-language model as another class, without its towers."""
    text_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None)
    return ModelParts.of(model) != ModelParts() and text_class is not None and not isinstance(model, text_class)


def rename_in_config(value: Any, rename: Callable[[str], str]) -> Any:
    """Returns an adapter's config with every module name in it renamed."""
    if isinstance(value, dict):
        return {rename(key): rename_in_config(item, rename) for key, item in value.items()}
    if isinstance(value, list):
        return [rename_in_config(item, rename) for item in value]
    return rename(value) if isinstance(value, str) else value
