"""GaLore (Zhao et al., 2024): an ordinary optimizer's update, computed in a low-rank projection of the gradient."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ftswift.optim.groups import ParamGroup
from ftswift.utils.errors import FtswiftError


class GaLore(torch.optim.Optimizer):
    """Updates one weight at a time, by passing it and its state to a stock optimizer of class `optimizer_cls`.

    So AdamW, 8-bit AdamW and Adafactor need no code of ours, and a layer-wise update is the same call from a hook. A
    group with `galore` = (rank, update_proj_gap, scale, proj_type) is projected. All state is tensors and numbers.
    """

    def __init__(
        self,
        groups: Sequence[ParamGroup],
        optimizer_cls: Any,
        kwargs: dict[str, Any],
        *,
        fp32_state_weights: Collection[Tensor] = (),
    ) -> None:
        super().__init__(groups, {name: kwargs[name] for name in ("lr", "betas", "eps") if name in kwargs})
        placeholder = self.param_groups[0]["params"][0].new_zeros(1)
        self._inner = optimizer_cls([placeholder], **kwargs)
        self._inner_fp32 = (
            optimizer_cls([placeholder], **kwargs | {"optim_bits": 32}) if fp32_state_weights else self._inner
        )
        self._fp32_state_ids = set(map(id, fp32_state_weights))
        self._grad_norms: dict[int, Tensor] = {}

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every weight that has a gradient."""
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, group)
        return loss

    @contextmanager
    def updating_in_backward(self) -> Iterator[None]:
        """Updates each weight as soon as its gradient is complete, and frees the gradient, within the block."""
        self._grad_norms = {}
        with ExitStack() as hooks:
            for group in self.param_groups:
                for weight in group["params"]:
                    hooks.enter_context(
                        weight.register_post_accumulate_grad_hook(partial(self._update_in_backward, group))
                    )
            yield

    def freed_gradient_norm(self) -> float:
        """Returns the total norm of the gradients of the last `updating_in_backward` block."""
        return math.hypot(*(float(norm) for norm in self._grad_norms.values()))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads the state in its own dtypes. torch would cast every tensor to its weight's, 8-bit moments too."""
        super().load_state_dict({**state_dict, "state": {}})
        weights = [weight for group in self.param_groups for weight in group["params"]]
        for index, state in state_dict["state"].items():
            self.state[weights[index]] = _copy_to(weights[index].device, state)

    @torch.no_grad()
    def _update_in_backward(self, group: ParamGroup, weight: Any) -> None:
        if id(weight) in self._grad_norms:
            raise FtswiftError(
                "A weight got its gradient in two parts, as under reentrant checkpointing or several backward passes. "
                "Turn off GaLore's optim_per_parameter."
            )
        self._grad_norms[id(weight)] = norm = weight.grad.norm()
        if norm.isfinite():  # otherwise the gradient stays, and the divergence check stops the run
            self._update(weight, group)
            weight.grad = None

    def _update(self, weight: Any, group: ParamGroup) -> None:
        state = self.state[weight]
        updates = state.get("updates", 0)
        state["updates"] = updates + 1
        decay_factor = 1 - group["lr"] * group["weight_decay"]
        # As in the authors' optimizers: Adam decays after its update, and Adafactor before.
        is_adam = "betas" in group
        if not is_adam and decay_factor != 1:
            weight.mul_(decay_factor)
        if "galore" in group:
            rank, update_proj_gap, scale, proj_type = group["galore"]
            if updates % update_proj_gap == 0:
                state["projectors"] = _compute_projectors(weight.grad, rank, proj_type)
            left, right = state["projectors"].get("left"), state["projectors"].get("right")
            gradient = _project(None if left is None else left.T, weight.grad, None if right is None else right.T)
            low_rank_update = torch.zeros_like(gradient)
            self._inner_step(weight, low_rank_update, gradient, group)
            weight.add_(_project(left, low_rank_update, right), alpha=scale)
        else:
            self._inner_step(weight, weight.detach(), weight.grad, group)
        if is_adam and decay_factor != 1:
            weight.mul_(decay_factor)

    def _inner_step(self, weight: Tensor, target: Tensor, gradient: Tensor, group: ParamGroup) -> None:
        inner, state = self._inner_fp32 if id(weight) in self._fp32_state_ids else self._inner, self.state[weight]
        inner_group = inner.param_groups[0]
        inner_group |= {"params": [target], "lr": group["lr"], "weight_decay": 0.0}
        if "betas" in group:
            # The authors add epsilon before the bias correction, and torch after.
            correction = math.sqrt(1 - group["betas"][1] ** state["updates"])
            inner_group |= {"betas": group["betas"], "eps": group["eps"] / correction}
        target.grad, inner.state[target] = gradient, state.setdefault("inner", {})
        inner.step()
        target.grad = None
        del inner.state[target]


def _compute_projectors(gradient: Tensor, rank: int, proj_type: str) -> dict[str, Tensor]:
    is_tall = gradient.shape[0] >= gradient.shape[1]
    proj_type = {"std": "right" if is_tall else "left", "reverse_std": "left" if is_tall else "right"}.get(
        proj_type, proj_type
    )
    u, _, vh = torch.linalg.svd(gradient.float(), full_matrices=False)
    projectors = {"left": u[:, :rank], "right": vh[:rank]}
    # Copied, because a slice would keep the full SVD factor in memory.
    return {
        name: projector.to(gradient.dtype, copy=True)
        for name, projector in projectors.items()
        if proj_type in (name, "full")
    }


def _project(left: Tensor | None, matrix: Tensor, right: Tensor | None) -> Tensor:
    """Returns `left @ matrix @ right`, skipping a factor that is None."""
    matrix = matrix if left is None else left @ matrix
    return matrix if right is None else matrix @ right


def _copy_to(device: torch.device, value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _copy_to(device, item) for name, item in value.items()}
    return value.to(device, copy=True) if isinstance(value, Tensor) else value
