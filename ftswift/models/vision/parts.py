"""Finds a vision-language model's vision tower and projector, and chooses which of them train."""

import re
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ftswift.models.vision.families import VisionFamily
from ftswift.utils.errors import InputError
from ftswift_backends.layers import repeated_layers

QUERY_TRANSFORMER = "qformer"


def find_module(model: nn.Module, own_name: str) -> nn.Module:
    """Returns the outermost module whose own name, without its parents', is `own_name`."""
    return next(module for name, module in model.named_modules() if name.rpartition(".")[2] == own_name)


def lora_exclude_pattern(model: nn.Module, family: VisionFamily, targets: Sequence[str], *, freeze_vit: bool) -> str:
    """Returns a pattern of the modules that get no LoRA. A vision tower's layers have the same names as a language
    model's.
    """
    parts = [family.projector, QUERY_TRANSFORMER, *[family.tower] * freeze_vit]
    pattern = rf"(.*\.)?({'|'.join(parts)})(\..*)?"
    for target in targets:
        named = [name for name, _ in model.named_modules() if f".{name}".endswith(f".{target}")]
        if named and all(re.fullmatch(pattern, name) for name in named):
            raise InputError(
                f"--lora_target_modules: {target!r} is not in the language model. --freeze_vit false adapts the "
                "vision tower, and --mm_projector_lr trains the projector."
            )
    return pattern


def freeze_tower(model: nn.Module, family: VisionFamily) -> None:
    """Freezes the vision tower, but not a projector inside it."""
    for weight in _tower_weights(model, family):
        weight.requires_grad_(False)


def detach_frozen_tower(model: nn.Module, family: VisionFamily) -> None:
    """Keeps a frozen vision tower out of the autograd graph.

    For gradient checkpointing, transformers makes every embedding's output require a gradient, the patch embedding's
    too.
    """

    def detached(value: Any) -> Any:
        return value.detach() if isinstance(value, Tensor) else value

    def detach_inputs(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return tuple(map(detached, args)), {name: detached(value) for name, value in kwargs.items()}

    if not any(weight.requires_grad for weight in _tower_weights(model, family)):
        first_layer = repeated_layers(find_module(model, family.tower))[0]
        first_layer.register_forward_pre_hook(detach_inputs, with_kwargs=True)


def _tower_weights(model: nn.Module, family: VisionFamily) -> list[nn.Parameter]:
    """Returns the tower's parameters, without those of a projector inside it."""
    weights = find_module(model, family.tower).named_parameters()
    return [weight for name, weight in weights if family.projector not in name.split(".")]
