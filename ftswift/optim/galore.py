"""GaLore (Zhao et al., 2024): an ordinary optimizer's update, worked out in a low-rank projection of the gradient."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ftswift.optim.groups import Group
from ftswift.utils.errors import FtswiftError


class GaLore(torch.optim.Optimizer):
    """Lends one weight at a time, with its state, to an optimizer of class `kind`.

    A group with `galore` = (rank, gap, scale, side) is projected. All state is tensors and numbers.
    """

    def __init__(
        self, groups: Sequence[Group], kind: Any, settings: dict[str, Any], *, in_32_bits: Collection[Tensor] = ()
    ) -> None:
        super().__init__(groups, {name: settings[name] for name in ("lr", "betas", "eps") if name in settings})
        stand_in = self.param_groups[0]["params"][0].new_zeros(1)
        self._inner = kind([stand_in], **settings)
        self._inner_32 = kind([stand_in], **settings | {"optim_bits": 32}) if in_32_bits else self._inner
        self._in_32_bits = set(map(id, in_32_bits))
        self._norms: dict[int, Tensor] = {}

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, group)
        return loss

    @contextmanager
    def updating_in_backward(self) -> Iterator[None]:
        """Within the block, a weight is updated as soon as its gradient is whole, and the gradient is freed."""
        self._norms = {}
        with ExitStack() as hooks:
            for group in self.param_groups:
                for weight in group["params"]:
                    hooks.enter_context(weight.register_post_accumulate_grad_hook(partial(self._update_now, group)))
            yield

    def freed_gradient_norm(self) -> float:
        """Of all the gradients of the last such block."""
        return math.hypot(*(float(norm) for norm in self._norms.values()))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch would cast every tensor to its weight's dtype, 8-bit moments too."""
        super().load_state_dict({**state_dict, "state": {}})
        weights = [weight for group in self.param_groups for weight in group["params"]]
        for index, state in state_dict["state"].items():
            self.state[weights[index]] = _copied_to(weights[index].device, state)

    @torch.no_grad()
    def _update_now(self, group: Group, weight: Any) -> None:
        if id(weight) in self._norms:
            raise FtswiftError(
                "A weight got its gradient in two parts, as under reentrant checkpointing or several backward passes. "
                "Turn off GaLore's optim_per_parameter."
            )
        self._norms[id(weight)] = norm = weight.grad.norm()
        if norm.isfinite():  # or else it stays, and the run's guard stops on it
            self._update(weight, group)
            weight.grad = None

    def _update(self, weight: Any, group: Group) -> None:
        state = self.state[weight]
        done = state.get("updates", 0)
        state["updates"] = done + 1
        shrink = 1 - group["lr"] * group["weight_decay"]
        # As in the authors' optimizers: Adam decays after its update, and Adafactor before.
        is_adam = "betas" in group
        if not is_adam and shrink != 1:
            weight.mul_(shrink)
        if "galore" in group:
            rank, gap, scale, side = group["galore"]
            if done % gap == 0:
                state["projectors"] = _projectors(weight.grad, rank, side)
            left, right = state["projectors"].get("left"), state["projectors"].get("right")
            gradient = _between(None if left is None else left.T, weight.grad, None if right is None else right.T)
            change = torch.zeros_like(gradient)
            self._inner_step(weight, change, gradient, group)
            weight.add_(_between(left, change, right), alpha=scale)
        else:
            self._inner_step(weight, weight.detach(), weight.grad, group)
        if is_adam and shrink != 1:
            weight.mul_(shrink)

    def _inner_step(self, weight: Tensor, moved: Tensor, gradient: Tensor, group: Group) -> None:
        inner, state = self._inner_32 if id(weight) in self._in_32_bits else self._inner, self.state[weight]
        lent = inner.param_groups[0]
        lent |= {"params": [moved], "lr": group["lr"], "weight_decay": 0.0}
        if "betas" in group:
            # The authors add epsilon before the bias correction, and torch after.
            correction = math.sqrt(1 - group["betas"][1] ** state["updates"])
            lent |= {"betas": group["betas"], "eps": group["eps"] / correction}
        moved.grad, inner.state[moved] = gradient, state.setdefault("inner", {})
        inner.step()
        moved.grad = None
        del inner.state[moved]


def _projectors(gradient: Tensor, rank: int, side: str) -> dict[str, Tensor]:
    is_tall = gradient.shape[0] >= gradient.shape[1]
    side = {"std": "right" if is_tall else "left", "reverse_std": "left" if is_tall else "right"}.get(side, side)
    u, _, vh = torch.linalg.svd(gradient.float(), full_matrices=False)
    both = {"left": u[:, :rank], "right": vh[:rank]}
    # Copies, or each would keep its whole factor alive.
    return {name: part.to(gradient.dtype, copy=True) for name, part in both.items() if side in (name, "full")}


def _between(left: Tensor | None, matrix: Tensor, right: Tensor | None) -> Tensor:
    matrix = matrix if left is None else left @ matrix
    return matrix if right is None else matrix @ right


def _copied_to(device: torch.device, value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _copied_to(device, item) for name, item in value.items()}
    return value.to(device, copy=True) if isinstance(value, Tensor) else value
