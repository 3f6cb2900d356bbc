"""Freezes part of a model for full fine-tuning."""

from collections.abc import Mapping

from torch import nn

from ftswift.arguments.model import FreezeOptions
from ftswift.utils.errors import InputError
from ftswift_backends.base import full_shape


def apply_freezing(model: nn.Module, options: FreezeOptions) -> None:
    """Applies `--freeze_parameters`, by name or as a leading fraction, and then `--additional_trainable_parameters`."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    if options.fraction is None:
        frozen = [
            parameter
            for prefix in options.freeze_parameters
            for parameter in _match_prefix(parameters, prefix, "freeze_parameters")
        ]
    else:
        frozen, remaining = (
            [],
            options.fraction * sum(full_shape(parameter).numel() for parameter in model.parameters()),
        )
        for parameter in model.parameters():
            if remaining > 0:
                frozen.append(parameter)
            remaining -= full_shape(parameter).numel()
    for parameter in frozen:
        parameter.requires_grad_(False)
    for prefix in options.additional_trainable_parameters:
        for parameter in _match_prefix(parameters, prefix, "additional_trainable_parameters"):
            parameter.requires_grad_(True)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("--freeze_parameters leaves nothing to train; add --additional_trainable_parameters.")


def _match_prefix(parameters: Mapping[str, nn.Parameter], prefix: str, flag: str) -> list[nn.Parameter]:
    """Returns the parameters under a prefix of whole name parts: `model.layers.1` does not match `model.layers.10`."""
    found = [parameter for name, parameter in parameters.items() if f"{name}.".startswith(f"{prefix.rstrip('.')}.")]
    if not found:
        examples = list(parameters)[:2] + list(parameters)[-1:]
        raise InputError(f"--{flag}: no parameter's name starts with {prefix!r}. They are like {', '.join(examples)}.")
    return found
