"""The kernels in plain torch operators, for any device. They define what every other set of kernels must compute.

A backward kernel also returns the forward result, which is recomputed instead of saved, and may overwrite `grad`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

# A shift and a multiplier for each round of the hash behind dropout, in int32 (Chris Wellons' lowbias32).
HASH_ROUNDS = ((16, 0x7FEB352D), (15, 0x846CA68B - 2**32))


class Norm(NamedTuple):
    """The parameters of an RMS norm."""

    weight: Tensor
    eps: float
    trainable: bool


def matmul(a: Tensor, b: Tensor, *, alpha: float = 1.0, add_to: Tensor | None = None) -> Tensor:
    """Returns `add_to + alpha * a @ b`, and may overwrite `add_to`."""
    if add_to is not None:
        return add_to.addmm_(a, b, alpha=alpha)
    if alpha == 1:
        return torch.mm(a, b)
    if torch.compiler.is_compiling():
        return torch.mm(a, b) * alpha
    return torch.addmm(a.new_empty(()), a, b, beta=0, alpha=alpha)


def rms_norm(x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
    """Returns `weight * x / sqrt(mean(x^2) + eps)`, with the mean over the last dimension."""
    return _normalize(x, norm.eps)[0].mul_(norm.weight).to(dtype)


def rms_norm_backward(
    grad: Tensor, x: Tensor, norm: Norm, grad_residual: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the norm's output, the gradient of x plus `grad_residual`, and the weight's gradient if trainable."""
    (normalized, inverse_rms), dtype, grad = _normalize(x, norm.eps), grad.dtype, grad.float()
    grad_weight = (grad * normalized).flatten(0, -2).sum(0) if norm.trainable else None
    projection = torch.linalg.vecdot(grad.mul_(norm.weight), normalized).unsqueeze(-1)
    grad_x = grad.addcmul_(normalized, projection, value=-1 / x.shape[-1]).mul_(inverse_rms)
    if grad_residual is not None:
        grad_x += grad_residual
    return normalized.mul_(norm.weight).to(dtype), grad_x.to(x.dtype), grad_weight


def _normalize(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x = x.float()
    inverse_rms = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square().div_(x.shape[-1]).add_(eps).rsqrt_()
    return x * inverse_rms, inverse_rms


def rotary(x: Tensor, cos: Tensor, sin: Tensor, norm: Norm | None) -> Tensor:
    """Applies rotary embedding to (tokens, heads, head size), after any `norm`. cos and sin are (tokens, head size)."""
    return _rotate(x.float() if norm is None else rms_norm(x, norm, torch.float32), cos, sin, 1).to(x.dtype)


def rotary_backward(
    grad: Tensor, x: Tensor | None, cos: Tensor, sin: Tensor, norm: Norm | None
) -> tuple[Tensor, Tensor | None]:
    """Returns the gradients of x and of the norm's weight. x is needed only with a norm."""
    grad_normed = _rotate(grad.float(), cos, sin, -1)
    if norm is None or x is None:
        return grad_normed.to(grad.dtype), None
    return rms_norm_backward(grad_normed, x, norm)[1:]


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    half, cos, sin = x.shape[-1] // 2, cos.unsqueeze(1), sin.unsqueeze(1)
    result = x * cos
    result[..., :half].addcmul_(x[..., half:], sin[..., :half], value=-direction)
    result[..., half:].addcmul_(x[..., :half], sin[..., half:], value=direction)
    return result


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Returns `silu(gate) * up`."""
    return nn.functional.silu(gate).mul_(up)


def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns SwiGLU's output, and the gradients of `gate` and `up`."""
    activation = nn.functional.silu(gate)
    grad_up = activation * grad
    return activation.mul_(up), torch.ops.aten.silu_backward(grad.mul_(up), gate), grad_up


def dropout(x: Tensor, seed: Tensor, probability: float, add_to: Tensor | None = None) -> Tensor:
    """Zeroes entries of the matrix x without rescaling the rest, and adds the result to `add_to` if that is given.

    The mask is a hash of the int32 `seed` and each entry's index. So the backward pass can draw it again, and every
    device draws the same one.
    """
    rows, columns = (torch.arange(size, dtype=torch.int32, device=x.device) for size in x.shape)
    bits = (rows * x.shape[1] + seed).unsqueeze(1) + columns
    for shift, multiplier in HASH_ROUNDS:
        bits = bits.bitwise_xor_(bits >> shift).mul_(multiplier)
    masked = x * (bits.bitwise_right_shift_(8) >= drop_threshold(probability))
    return masked if add_to is None else add_to.add_(masked)


def drop_threshold(probability: float) -> int:
    """Returns the value below which the hash's top 24 bits, read as a signed number, drop an entry."""
    return round(probability * 2**24) - 2**23


def cross_entropy(
    logits: Tensor, targets: Tensor, smoothing: float, needs_grad: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns each label's loss, whether it is the likeliest token, and the gradient of the summed loss.

    `logits` is (labels, vocab size), and may be overwritten with the gradient, which is `softmax - (1 - smoothing) *
    one_hot - smoothing / vocab size`.
    """
    logprobs, targets = logits.log_softmax(-1, dtype=torch.float32), targets.unsqueeze(1)
    label_logprobs = logprobs.gather(1, targets).squeeze(1)
    is_correct = label_logprobs >= logprobs.amax(-1)
    losses = -torch.lerp(label_logprobs, logprobs.mean(-1), smoothing) if smoothing else -label_logprobs
    if not needs_grad:
        return losses, is_correct, None
    grad_logits = logprobs.exp_()
    if smoothing:
        grad_logits -= smoothing / logits.shape[-1]
    grad_logits.scatter_add_(1, targets, grad_logits.new_full(targets.shape, smoothing - 1))
    return losses, is_correct, grad_logits.to(logits.dtype)


@dataclass(frozen=True, kw_only=True)
class Kernels:
    """A set of kernels. Each field computes the same as this module's function of that name."""

    name: str = "torch"
    matmul: Callable[..., Tensor] = matmul
    rms_norm: Callable[..., Tensor] = rms_norm
    rms_norm_backward: Callable[..., tuple[Tensor, Tensor, Tensor | None]] = rms_norm_backward
    rotary: Callable[..., Tensor] = rotary
    rotary_backward: Callable[..., tuple[Tensor, Tensor | None]] = rotary_backward
    swiglu: Callable[..., Tensor] = swiglu
    swiglu_backward: Callable[..., tuple[Tensor, Tensor, Tensor]] = swiglu_backward
    dropout: Callable[..., Tensor] = dropout
    cross_entropy: Callable[..., tuple[Tensor, Tensor, Tensor | None]] = cross_entropy


EAGER = Kernels()
