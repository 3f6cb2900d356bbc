"""The kernels in torch's own operators, for any device. They define what every other set of kernels computes.

A backward kernel also returns its forward result, which is not kept, and may write over `grad`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

# A shift and a multiplier for each round of the hash behind dropout, in int32 (Chris Wellons' lowbias32).
HASH_ROUNDS = ((16, 0x7FEB352D), (15, 0x846CA68B - 2**32))


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    trainable: bool


def matmul(a: Tensor, b: Tensor, *, alpha: float = 1.0, onto: Tensor | None = None) -> Tensor:
    """onto + alpha a b, which may be written over `onto`."""
    if onto is not None:
        return onto.addmm_(a, b, alpha=alpha)
    if alpha == 1:
        return torch.mm(a, b)
    if torch.compiler.is_compiling():
        return torch.mm(a, b) * alpha
    return torch.addmm(a.new_empty(()), a, b, beta=0, alpha=alpha)


def rms_norm(x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
    """w x / sqrt(mean(x^2) + eps), over the last dimension."""
    return _normalized(x, norm.eps)[0].mul_(norm.weight).to(dtype)


def rms_norm_backward(
    grad: Tensor, x: Tensor, norm: Norm, grad_residual: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The output, the gradient of x plus `grad_residual`, and the weight's gradient if it trains."""
    (unit, inverse_rms), dtype, grad = _normalized(x, norm.eps), grad.dtype, grad.float()
    grad_weight = (grad * unit).flatten(0, -2).sum(0) if norm.trainable else None
    along = torch.linalg.vecdot(grad.mul_(norm.weight), unit).unsqueeze(-1)
    grad_x = grad.addcmul_(unit, along, value=-1 / x.shape[-1]).mul_(inverse_rms)
    if grad_residual is not None:
        grad_x += grad_residual
    return unit.mul_(norm.weight).to(dtype), grad_x.to(x.dtype), grad_weight


def _normalized(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x = x.float()
    inverse_rms = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square().div_(x.shape[-1]).add_(eps).rsqrt_()
    return x * inverse_rms, inverse_rms


def rotary(x: Tensor, cos: Tensor, sin: Tensor, norm: Norm | None) -> Tensor:
    """Rotary embedding of (tokens, heads, size), after each head's norm if any. The tables are (tokens, size)."""
    return _rotated(x.float() if norm is None else rms_norm(x, norm, torch.float32), cos, sin, 1).to(x.dtype)


def rotary_backward(
    grad: Tensor, x: Tensor | None, cos: Tensor, sin: Tensor, norm: Norm | None
) -> tuple[Tensor, Tensor | None]:
    """The gradients of x and of the norm's weight. Only a norm needs x."""
    grad_normed = _rotated(grad.float(), cos, sin, -1)
    if norm is None or x is None:
        return grad_normed.to(grad.dtype), None
    return rms_norm_backward(grad_normed, x, norm)[1:]


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    half, cos, sin = x.shape[-1] // 2, cos.unsqueeze(1), sin.unsqueeze(1)
    result = x * cos
    result[..., :half].addcmul_(x[..., half:], sin[..., :half], value=-direction)
    result[..., half:].addcmul_(x[..., :half], sin[..., half:], value=direction)
    return result


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) up"""
    return nn.functional.silu(gate).mul_(up)


def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and the gradients of `gate` and `up`."""
    activation = nn.functional.silu(gate)
    grad_up = activation * grad
    return activation.mul_(up), torch.ops.aten.silu_backward(grad.mul_(up), gate), grad_up


def dropout(x: Tensor, seed: Tensor, probability: float, onto: Tensor | None = None) -> Tensor:
    """onto + the matrix x with some entries zeroed, and the rest not scaled. The mask is a hash of the int32 `seed`
    and each entry's index, so the backward pass draws it again, and every device draws the same."""
    rows, columns = (torch.arange(size, dtype=torch.int32, device=x.device) for size in x.shape)
    bits = (rows * x.shape[1] + seed).unsqueeze(1) + columns
    for shift, multiplier in HASH_ROUNDS:
        bits = bits.bitwise_xor_(bits >> shift).mul_(multiplier)
    kept = x * (bits.bitwise_right_shift_(8) >= drop_threshold(probability))
    return kept if onto is None else onto.add_(kept)


def drop_threshold(probability: float) -> int:
    """Among the hash's top 24 bits, as a signed number."""
    return round(probability * 2**24) - 2**23


def cross_entropy(
    logits: Tensor, targets: Tensor, smoothing: float, wants_grad: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """For (labels, vocabulary) logits: each label's loss, whether it is the likeliest token, and the gradient of the
    losses' sum, softmax - (1 - smoothing) one-hot - smoothing / vocabulary, which may be written over the logits."""
    log_probabilities, targets = logits.log_softmax(-1, dtype=torch.float32), targets.unsqueeze(1)
    at_label = log_probabilities.gather(1, targets).squeeze(1)
    hits = at_label >= log_probabilities.amax(-1)
    losses = -torch.lerp(at_label, log_probabilities.mean(-1), smoothing) if smoothing else -at_label
    if not wants_grad:
        return losses, hits, None
    grad_logits = log_probabilities.exp_()
    if smoothing:
        grad_logits -= smoothing / logits.shape[-1]
    grad_logits.scatter_add_(1, targets, grad_logits.new_full(targets.shape, smoothing - 1))
    return losses, hits, grad_logits.to(logits.dtype)


@dataclass(frozen=True, kw_only=True)
class Kernels:
    """Each field computes what this module's function of that name does."""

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
