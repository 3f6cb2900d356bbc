"""Finds the experts and routers of a mixture of experts, and sets its load-balancing loss."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn

from ftswift.models.introspection import has_router_aux_loss
from ftswift.utils import compat
from ftswift.utils.errors import InputError
from ftswift_backends.base import full_shape

GATE_NAMES = ("gate", "shared_expert_gate")


def stacked_experts(model: nn.Module) -> list[str]:
    """Returns the names of the parameters that hold one matrix for each expert."""
    return [
        f"{name}.{own}"
        for name, module in model.named_modules()
        if _holds_experts(name, module)
        for own, parameter in module.named_parameters(recurse=False)
        if len(full_shape(parameter)) == 3
    ]


def routers(model: nn.Module) -> list[str]:
    """Returns the names of the modules that lie beside some experts, and choose or weigh them."""
    return [
        f"{name}.{child}"
        for name, module in model.named_modules()
        if any(_holds_experts(*each) for each in module.named_children())
        for child, _ in module.named_children()
        if child in GATE_NAMES or "router" in child
    ]


def require_router_aux_loss(config: Any, coefficient: float | None) -> None:
    """Refuses `--router_aux_loss_coef` for a model that has no such loss."""
    if coefficient and not hasattr(config.get_text_config(), "router_aux_loss_coef"):
        raise InputError(
            f"--router_aux_loss_coef has no effect: transformers has no load-balancing loss for {config.model_type} "
            "models. Leave it out."
        )


def set_router_aux_loss(model: Any, coefficient: float | None) -> None:
    """Makes the model add `coefficient` times its routers' load-balancing loss. None leaves that to its config."""
    config = model.config.get_text_config()
    if coefficient is not None and hasattr(config, "router_aux_loss_coef"):
        config.output_router_logits = coefficient > 0
        for holder in (config, *model.modules()):  # most models copy it when they are built
            if hasattr(holder, "router_aux_loss_coef"):
                holder.router_aux_loss_coef = coefficient


def without_router_aux_loss(model: Any) -> AbstractContextManager[None]:
    """Turns that loss off for the block. With it, transformers cannot generate from a cache."""
    if not has_router_aux_loss(model):
        return nullcontext()
    return compat.override_attr(model.config.get_text_config(), "output_router_logits", False)


def _holds_experts(name: str, module: nn.Module) -> bool:
    return name.rpartition(".")[2] == "experts" or type(module).__name__.endswith("Experts")
