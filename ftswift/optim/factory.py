"""From groups and an optimizer's class to the optimizer, and keeping the groups' ratios under its schedule."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ftswift.optim import parameter_selection
from ftswift.optim.galore import GaLore
from ftswift.optim.groups import Group
from ftswift.utils.errors import InputError

GALORE_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "adamw_8bit", "adamw_bnb_8bit", "adafactor")
OWN_GROUPS = {"params", "model", "optimizer_dict"}


def accepts_param_groups(kind: Any, settings: dict[str, Any]) -> bool:
    """Some of transformers' optimizers sort the parameters by themselves."""
    return isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and not OWN_GROUPS & settings.keys()


def check_galore_optimizer(training_arguments: Any) -> None:
    if training_arguments.optim not in GALORE_OPTIMIZERS:
        raise InputError("GaLore runs over --optim adamw_torch, adamw_8bit or adafactor; choose one of those.")


def build_optimizer(model: nn.Module, groups: Sequence[Group], kind: Any, settings: dict[str, Any]) -> Any:
    in_32_bits = parameter_selection.embeddings(model) if settings.get("optim_bits") == 8 else []
    if any("galore" in group for group in groups):
        return GaLore(groups, kind, settings, in_32_bits=in_32_bits)
    return (_with_32_bits_for(in_32_bits, kind) if in_32_bits else kind)(groups, **settings)


def preserve_lr_ratios(schedule: Any, groups: Sequence[Group], learning_rate: float) -> None:
    """Schedules that follow a metric have absolute limits, at which the groups' rates would meet."""
    if not learning_rate or len({group["lr"] for group in groups}) == 1 or not hasattr(schedule, "min_lrs"):
        return
    schedule.eps = 0.0
    for group in groups:
        group.setdefault("initial_lr", group["lr"])  # as other schedules do; a resume compares it
    for name in ("min_lrs", "max_lrs"):
        if hasattr(schedule, name):
            limits = zip(getattr(schedule, name), groups, strict=True)
            setattr(schedule, name, [limit * group["lr"] / learning_rate for limit, group in limits])


def _with_32_bits_for(weights: Collection[Tensor], kind: Any) -> Any:
    """bitsandbytes' own way is a registry by position, which every later optimizer in the process would obey."""
    exempt = set(map(id, weights))

    class MixedBits(kind):
        def get_config(self, gindex: int, pindex: int, group: Group) -> dict[str, Any]:
            config = super().get_config(gindex, pindex, group)
            return config | {"optim_bits": 32} if id(group["params"][pindex]) in exempt else config

    return MixedBits
