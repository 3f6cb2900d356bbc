"""Muon for the hidden layers' matrices and AdamW for the rest, as one optimizer (Liu et al., 2025)."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ftswift.optim import parameter_selection
from ftswift.optim.groups import ParamGroup


class MuonWithAdamW(torch.optim.Optimizer):
    """Hands each weight, with its state, to one of torch's two optimizers.

    Muon's update is scaled to the size of AdamW's, so that both take the same learning rate and weight decay.
    """

    def __init__(self, groups: Sequence[ParamGroup], *, matrices: Collection[Tensor], **adamw_kwargs: Any) -> None:
        super().__init__(groups, adamw_kwargs)
        placeholder = [torch.zeros(1, 1)]
        self._muon = torch.optim.Muon(placeholder, adjust_lr_fn="match_rms_adamw")
        self._adamw = torch.optim.AdamW(placeholder, **adamw_kwargs)
        self._matrix_ids = set(map(id, matrices))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every weight that has a gradient."""
        loss = torch.enable_grad()(closure)() if closure else None
        for inner in (self._muon, self._adamw):
            inner.state, inner.param_groups = self.state, [self._part_for(inner, it) for it in self.param_groups]
            inner.step()
        return loss

    def _part_for(self, inner: torch.optim.Optimizer, group: ParamGroup) -> ParamGroup:
        weights = [weight for weight in group["params"] if (id(weight) in self._matrix_ids) == (inner is self._muon)]
        return inner.defaults | {"params": weights, "lr": group["lr"], "weight_decay": group["weight_decay"]}


def muon_class_and_kwargs(model: nn.Module, training_args: Any) -> tuple[type[MuonWithAdamW], dict[str, Any]]:
    """Returns the Trainer's `optimizer_cls_and_kwargs`."""
    return MuonWithAdamW, {
        "matrices": parameter_selection.hidden_matrices(model),
        "lr": training_args.learning_rate,
        "betas": (training_args.adam_beta1, training_args.adam_beta2),
        "eps": training_args.adam_epsilon,
    }
