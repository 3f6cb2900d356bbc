"""Finding the inputs that a model's forward pass really takes, behind wrappers and replacements."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn

from ftswift.models.introspection import unwrap_peft

SPAN_LABELS = ("start_positions", "end_positions")


def input_names(model: nn.Module) -> list[str]:
    """Lists the parameters of each `forward`, from the outermost in, until one has a label or takes no `**kwargs`."""
    names: dict[str, None] = {}
    for forward in _forwards(unwrap_peft(model)):
        parameters = inspect.signature(forward).parameters.values()
        open_ended = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)
        names |= {p.name: None for p in parameters if p.kind not in open_ended and p.name != "self"}
        if _labels_among(list(names)) or not any(p.kind is inspect.Parameter.VAR_KEYWORD for p in parameters):
            break
    return list(names)


def label_names(model: nn.Module) -> list[str]:
    """Lists those of the model's inputs that are labels."""
    return _labels_among(input_names(model))


def _labels_among(names: list[str]) -> list[str]:
    return [name for name in names if "label" in name or name in SPAN_LABELS]


def _forwards(module: nn.Module) -> Iterator[Any]:
    yield module.forward
    for owner in type(module).__mro__:
        if owner is not nn.Module and "forward" in vars(owner):
            yield vars(owner)["forward"]
    # A wrapper hands its keywords to the module that holds most of the weights.
    if children := list(module.children()):
        yield from _forwards(unwrap_peft(max(children, key=lambda child: sum(p.numel() for p in child.parameters()))))
