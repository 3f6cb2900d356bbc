"""Freezing part of a model for full training."""

from collections.abc import Mapping

from torch import nn

from ftswift.arguments.model import FreezeOptions
from ftswift.utils.errors import InputError
from ftswift_backends.base import full_shape


def apply_freezing(model: nn.Module, options: FreezeOptions) -> None:
    names = dict(model.named_parameters(remove_duplicate=False))
    if options.fraction is None:
        frozen = [each for prefix in options.freeze_parameters for each in _under(names, prefix, "freeze_parameters")]
    else:
        frozen, left = [], options.fraction * sum(full_shape(parameter).numel() for parameter in model.parameters())
        for parameter in model.parameters():
            if left > 0:
                frozen.append(parameter)
            left -= full_shape(parameter).numel()
    for parameter in frozen:
        parameter.requires_grad_(False)
    for prefix in options.additional_trainable_parameters:
        for parameter in _under(names, prefix, "additional_trainable_parameters"):
            parameter.requires_grad_(True)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("--freeze_parameters leaves nothing to train; add --additional_trainable_parameters.")


def _under(names: Mapping[str, nn.Parameter], prefix: str, flag: str) -> list[nn.Parameter]:
    """By whole parts of the name: `model.layers.1` is not `model.layers.10`."""
    found = [parameter for name, parameter in names.items() if f"{name}.".startswith(f"{prefix.rstrip('.')}.")]
    if not found:
        examples = list(names)[:2] + list(names)[-1:]
        raise InputError(f"--{flag}: no parameter's name starts with {prefix!r}. They are like {', '.join(examples)}.")
    return found
