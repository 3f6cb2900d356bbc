"""The kernels of `eager.py`, each as one launch of a Triton kernel. Importing this module needs Triton."""

from typing import Any

import torch
from torch import Tensor

from ftswift.fast.kernels import triton_kernels as jit
from ftswift.fast.kernels.eager import Kernels, Norm, drop_threshold

ELEMENTWISE_BLOCK = 1024
LOGITS_BLOCK = 8192
# Rows whose parts of a norm's weight gradient one program adds up.
WEIGHT_GRAD_ROWS = 16


def rms_norm(x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
    out = x.new_empty(x.shape, dtype=dtype)
    _launch(jit.rms_norm, (len(x),), x.contiguous(), norm.weight, out, norm.eps, **_whole_row(x))
    return out


def rms_norm_backward(
    grad: Tensor, x: Tensor, norm: Norm, grad_residual: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    rows = WEIGHT_GRAD_ROWS if norm.trainable else 1
    programs = -(-len(x) // rows)
    out, grad_x = grad.new_empty(x.shape), x.new_empty(x.shape)
    partial_sums = x.new_empty(programs, x.shape[1], dtype=torch.float32) if norm.trainable else None
    inputs = grad.contiguous(), x.contiguous(), norm.weight, _contiguous(grad_residual)
    outputs = out, grad_x, partial_sums
    _launch(jit.rms_norm_backward, (programs,), *inputs, *outputs, len(x), norm.eps, ROWS=rows, **_whole_row(x))
    return out, grad_x, None if partial_sums is None else partial_sums.sum(0)


def rotary(x: Tensor, cos: Tensor, sin: Tensor, norm: Norm | None) -> Tensor:
    out, (weight, eps, _) = x.new_empty(x.shape), norm or (None, 0.0, False)
    _launch(jit.rotary, (len(x),), x.contiguous(), cos.contiguous(), sin.contiguous(), weight, out, eps, **_heads(x))
    return out


def rotary_backward(
    grad: Tensor, x: Tensor | None, cos: Tensor, sin: Tensor, norm: Norm | None
) -> tuple[Tensor, Tensor | None]:
    grad_x, (weight, eps, trainable) = grad.new_empty(grad.shape), norm or (None, 0.0, False)
    partial_sums = grad.new_empty(cos.shape, dtype=torch.float32) if trainable else None
    inputs = grad.contiguous(), _contiguous(x), cos.contiguous(), sin.contiguous(), weight
    _launch(jit.rotary_backward, (len(grad),), *inputs, grad_x, partial_sums, eps, **_heads(grad))
    return grad_x, None if partial_sums is None else partial_sums.sum(0)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    out = gate.new_empty(gate.shape)
    _launch_elementwise(jit.swiglu, gate.contiguous(), up.contiguous(), out)
    return out


def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    grad, out, grad_up = grad.contiguous(), gate.new_empty(gate.shape), up.new_empty(up.shape)
    _launch_elementwise(jit.swiglu_backward, grad, gate.contiguous(), up.contiguous(), out, grad_up)
    return out, grad, grad_up


def dropout(x: Tensor, seed: Tensor, probability: float, onto: Tensor | None = None) -> Tensor:
    out = x.new_empty(x.shape) if onto is None else onto.contiguous()
    _launch_elementwise(jit.dropout, x.contiguous(), seed, out, drop_threshold(probability), ADDS=onto is not None)
    return out


def cross_entropy(
    logits: Tensor, targets: Tensor, smoothing: float, wants_grad: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    logits, (rows, width) = logits.contiguous(), logits.shape
    losses, hits = logits.new_empty(rows, dtype=torch.float32), logits.new_empty(rows, dtype=torch.bool)
    block = min(_power_of_two(width), LOGITS_BLOCK)
    settings = {"SMOOTHING": float(smoothing), "WANTS_GRAD": wants_grad, "WIDTH": width, "BLOCK": block}
    _launch(jit.cross_entropy, (rows,), logits, targets, losses, hits, **settings, num_warps=_warps(block))
    return losses, hits, logits if wants_grad else None


def _launch(kernel: Any, grid: tuple[int, ...], first: Tensor, /, *arguments: Any, **settings: Any) -> None:
    if grid[0]:
        with torch.cuda.device_of(first):  # Triton launches on the current device
            kernel[grid](first, *arguments, **settings)


def _launch_elementwise(kernel: Any, first: Tensor, *arguments: Any, **settings: Any) -> None:
    rows, width = first.shape
    grid = rows, -(-width // ELEMENTWISE_BLOCK)
    _launch(kernel, grid, first, *arguments, WIDTH=width, BLOCK=ELEMENTWISE_BLOCK, **settings)


def _whole_row(x: Tensor) -> dict[str, int]:
    block = _power_of_two(x.shape[1])
    return {"WIDTH": x.shape[1], "BLOCK": block, "num_warps": _warps(block)}


def _heads(x: Tensor) -> dict[str, int]:
    heads, half = x.shape[1], x.shape[2] // 2
    rows, block = _power_of_two(heads), _power_of_two(half)
    return {"HEADS": heads, "HALF": half, "HEADS_BLOCK": rows, "BLOCK": block, "num_warps": _warps(2 * rows * block)}


def _warps(elements: int) -> int:
    """16 elements for each of a warp's 32 threads."""
    return min(max(elements // 512, 1), 16)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


TRITON = Kernels(
    name="Triton",
    rms_norm=rms_norm,
    rms_norm_backward=rms_norm_backward,
    rotary=rotary,
    rotary_backward=rotary_backward,
    swiglu=swiglu,
    swiglu_backward=swiglu_backward,
    dropout=dropout,
    cross_entropy=cross_entropy,
)
