"""The cheap steps of a decoder layer, with backward passes that allocate and keep little.

A stage returns its value and its pullback, which may write over the gradient that it is given."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Pullback = Callable[[Tensor], tuple[Tensor, ...]]
Stage = Callable[..., tuple[Tensor, Pullback]]


def unchanged(x: Tensor) -> tuple[Tensor, Pullback]:
    return x, lambda gradient: (gradient,)


def rms_normed(norm: Any, x: Tensor) -> tuple[Tensor, Pullback]:
    """w x / sqrt(mean(x^2) + eps), for a frozen w."""
    width = x.shape[-1]
    scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(width).add_(norm.variance_epsilon).rsqrt_()
    unit = x * scale

    def pullback(gradient: Tensor) -> tuple[Tensor]:
        along = torch.linalg.vecdot(gradient.mul_(norm.weight), unit).unsqueeze(-1)
        return (gradient.addcmul_(unit, along, value=-1 / width).mul_(scale),)

    return unit * norm.weight, pullback


def gated(gate: Tensor, up: Tensor) -> tuple[Tensor, Pullback]:
    """SwiGLU: silu(gate) up"""
    opened = nn.functional.silu(gate)

    def pullback(gradient: Tensor) -> tuple[Tensor, Tensor]:
        of_up = opened.mul_(gradient)
        return torch.ops.aten.silu_backward.grad_input(gradient.mul_(up), gate, grad_input=gradient), of_up

    return opened * up, pullback


class Rotary(torch.autograd.Function):
    """Turns each pair (x[i], x[i + half]) by its angle. The gradient turns back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turned(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _turned(gradient, cos, sin, -1), None, None


def _turned(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    half, result = x.shape[-1] // 2, x * cos
    result[..., :half].addcmul_(x[..., half:], sin[..., :half], value=-direction)
    result[..., half:].addcmul_(x[..., :half], sin[..., half:], value=direction)
    return result
