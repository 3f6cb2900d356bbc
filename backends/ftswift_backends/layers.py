"""Finds the layers of a model that are sharded or checkpointed as units."""

from torch import nn


def repeated_layers(model: nn.Module) -> list[nn.Module]:
    """Returns the layers in transformers' `_no_split_modules`, or else the members of the outermost module lists."""
    names = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    return _outermost(model, names) or _outermost(model, set())


def _outermost(module: nn.Module, names: set[str]) -> list[nn.Module]:
    if isinstance(module, nn.ModuleList):
        members = [child for child in module if not isinstance(child, nn.ModuleList | nn.ModuleDict)]
        if not names or any(type(child).__name__ in names for child in members):
            return members
    return [layer for child in module.children() for layer in _outermost(child, names)]
