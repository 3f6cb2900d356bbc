"""Freezes part of a model for full fine-tuning."""

import re
from collections.abc import Mapping
from itertools import accumulate

from torch import nn

from ftswift.arguments.model import FreezeOptions
from ftswift.models.vision.parts import ModelParts
from ftswift.models.vision.text_class import has_text_class, text_class_renaming
from ftswift.utils.errors import InputError
from ftswift_backends.base import full_shape


def apply_freezing(model: nn.Module, options: FreezeOptions) -> None:
    """Applies `--freeze_parameters`, by name or as a leading fraction, and then `--additional_trainable_parameters`."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    rename = text_class_renaming(model)
    if options.fraction is None:
        frozen = [
            parameter
            for prefix in options.freeze_parameters
            for parameter in _match_prefix(parameters, rename(prefix), "freeze_parameters")
        ]
    else:
        frozen = _leading_fraction(model, options.fraction)
    for parameter in frozen + _match_regex(parameters, options.freeze_parameters_regex, "freeze_parameters_regex"):
        parameter.requires_grad_(False)
    for prefix in options.additional_trainable_parameters:
        for parameter in _match_prefix(parameters, rename(prefix), "additional_trainable_parameters"):
            parameter.requires_grad_(True)
    for parameter in _match_regex(parameters, options.trainable_parameters_regex, "trainable_parameters_regex"):
        parameter.requires_grad_(True)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("--freeze_parameters leaves nothing to train; add --additional_trainable_parameters.")


def _leading_fraction(model: nn.Module, fraction: float) -> list[nn.Parameter]:
    """For a model that also has a text-only class, it is of the language model, so that both freeze the same."""
    parts = ModelParts.of(model) if has_text_class(model) else ModelParts()
    counted = [parameter for name, parameter in model.named_parameters() if parts.part_of(name) == "language"]
    sizes = [full_shape(parameter).numel() for parameter in counted]
    starts = accumulate(sizes, initial=0)
    return [parameter for parameter, start in zip(counted, starts, strict=False) if start < fraction * sum(sizes)]


def _match_prefix(parameters: Mapping[str, nn.Parameter], prefix: str, flag: str) -> list[nn.Parameter]:
    """Returns the parameters under a prefix of whole name parts: `model.layers.1` does not match `model.layers.10`."""
    found = [parameter for name, parameter in parameters.items() if f"{name}.".startswith(f"{prefix.rstrip('.')}.")]
    if not found:
        raise InputError(f"--{flag}: no parameter's name starts with {prefix!r}. {_examples(parameters)}")
    return found


def _match_regex(parameters: Mapping[str, nn.Parameter], pattern: str | None, flag: str) -> list[nn.Parameter]:
    found = [parameter for name, parameter in parameters.items() if pattern and re.search(pattern, name)]
    if pattern and not found:
        raise InputError(f"--{flag} is found in no parameter's name. {_examples(parameters)}")
    return found


def _examples(parameters: Mapping[str, nn.Parameter]) -> str:
    return f"They are like {', '.join(list(parameters)[:2] + list(parameters)[-1:])}."
