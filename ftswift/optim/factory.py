"""Builds an optimizer from parameter groups, and keeps the groups' learning rate ratios under a scheduler."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ftswift.optim import parameter_selection
from ftswift.optim.galore import GaLore
from ftswift.optim.groups import ParamGroup
from ftswift.utils.errors import InputError

GALORE_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "adamw_8bit", "adamw_bnb_8bit", "adafactor")
OWN_GROUPS_KEYS = {"params", "model", "optimizer_dict"}


def accepts_param_groups(optimizer_cls: Any, kwargs: dict[str, Any]) -> bool:
    """Tells whether we can give this optimizer our groups. Some of transformers' optimizers build their own."""
    return (
        isinstance(optimizer_cls, type)
        and issubclass(optimizer_cls, torch.optim.Optimizer)
        and not OWN_GROUPS_KEYS & kwargs.keys()
    )


def check_galore_optimizer(training_args: Any) -> None:
    """Refuses an `optim` that GaLore cannot wrap."""
    if training_args.optim not in GALORE_OPTIMIZERS:
        raise InputError("GaLore runs over --optim adamw_torch, adamw_8bit or adafactor; choose one of those.")


def build_optimizer(model: nn.Module, groups: Sequence[ParamGroup], optimizer_cls: Any, kwargs: dict[str, Any]) -> Any:
    """Builds the optimizer, inside GaLore if a group asks for it. An 8-bit one keeps fp32 state for embeddings."""
    fp32_state_weights = parameter_selection.embeddings(model) if kwargs.get("optim_bits") == 8 else []
    if any("galore" in group for group in groups):
        return GaLore(groups, optimizer_cls, kwargs, fp32_state_weights=fp32_state_weights)
    return (_with_fp32_state_for(fp32_state_weights, optimizer_cls) if fp32_state_weights else optimizer_cls)(
        groups, **kwargs
    )


def preserve_lr_ratios(scheduler: Any, groups: Sequence[ParamGroup], learning_rate: float) -> None:
    """Scales a metric-driven scheduler's absolute limits per group, or the groups' learning rates would meet there."""
    if not learning_rate or len({group["lr"] for group in groups}) == 1 or not hasattr(scheduler, "min_lrs"):
        return
    scheduler.eps = 0.0
    for group in groups:
        group.setdefault("initial_lr", group["lr"])  # as other schedulers do; a resume compares it
    for name in ("min_lrs", "max_lrs"):
        if hasattr(scheduler, name):
            limits = zip(getattr(scheduler, name), groups, strict=True)
            setattr(scheduler, name, [limit * group["lr"] / learning_rate for limit, group in limits])


def _with_fp32_state_for(weights: Collection[Tensor], optimizer_cls: Any) -> Any:
    """Subclasses the optimizer, since bitsandbytes' own override registry would affect every later optimizer too."""
    fp32_ids = set(map(id, weights))

    class MixedBits(optimizer_cls):
        def get_config(self, gindex: int, pindex: int, group: ParamGroup) -> dict[str, Any]:
            config = super().get_config(gindex, pindex, group)
            return config | {"optim_bits": 32} if id(group["params"][pindex]) in fp32_ids else config

    return MixedBits
