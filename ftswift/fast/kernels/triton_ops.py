"""The kernels of `eager.py`, each as one launch of a Triton kernel. Importing this module needs Triton."""

from typing import Any

import torch
from torch import Tensor

from ftswift.fast.kernels import triton_kernels as jit
from ftswift.fast.kernels.eager import Kernels, Norm, drop_threshold

ELEMENTWISE_BLOCK = 1024
LOGITS_BLOCK = 8192
# How many rows one program sums a norm's weight gradient over.
WEIGHT_GRAD_ROWS = 16


def rms_norm(x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
    """Computes `eager.rms_norm` for x (tokens, hidden size)."""
    out = x.new_empty(x.shape, dtype=dtype)
    _launch(jit.rms_norm, (len(x),), x.contiguous(), norm.weight, out, norm.eps, **_row_settings(x))
    return out


def rms_norm_backward(
    grad: Tensor, x: Tensor, norm: Norm, grad_residual: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Computes `eager.rms_norm_backward`, summing the programs' partial weight gradients afterwards."""
    rows = WEIGHT_GRAD_ROWS if norm.trainable else 1
    programs = -(-len(x) // rows)
    out, grad_x = grad.new_empty(x.shape), x.new_empty(x.shape)
    partial_sums = x.new_empty(programs, x.shape[1], dtype=torch.float32) if norm.trainable else None
    inputs = grad.contiguous(), x.contiguous(), norm.weight, _contiguous(grad_residual)
    outputs = out, grad_x, partial_sums
    _launch(jit.rms_norm_backward, (programs,), *inputs, *outputs, len(x), norm.eps, ROWS=rows, **_row_settings(x))
    return out, grad_x, None if partial_sums is None else partial_sums.sum(0)


def rotary(x: Tensor, cos: Tensor, sin: Tensor, norm: Norm | None) -> Tensor:
    """Computes `eager.rotary` for x (tokens, heads, head size)."""
    out, (weight, eps, _) = x.new_empty(x.shape), norm or (None, 0.0, False)
    _launch(
        jit.rotary, (len(x),), x.contiguous(), cos.contiguous(), sin.contiguous(), weight, out, eps, **_head_settings(x)
    )
    return out


def rotary_backward(
    grad: Tensor, x: Tensor | None, cos: Tensor, sin: Tensor, norm: Norm | None
) -> tuple[Tensor, Tensor | None]:
    """Computes `eager.rotary_backward`, summing the tokens' partial weight gradients afterwards."""
    grad_x, (weight, eps, trainable) = grad.new_empty(grad.shape), norm or (None, 0.0, False)
    partial_sums = grad.new_empty(cos.shape, dtype=torch.float32) if trainable else None
    inputs = grad.contiguous(), _contiguous(x), cos.contiguous(), sin.contiguous(), weight
    _launch(jit.rotary_backward, (len(grad),), *inputs, grad_x, partial_sums, eps, **_head_settings(grad))
    return grad_x, None if partial_sums is None else partial_sums.sum(0)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Computes `eager.swiglu` for (tokens, intermediate size) inputs."""
    out = gate.new_empty(gate.shape)
    _launch_elementwise(jit.swiglu, gate.contiguous(), up.contiguous(), out)
    return out


def swiglu_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Computes `eager.swiglu_backward`, and overwrites `grad` with the gate's gradient."""
    grad, out, grad_up = grad.contiguous(), gate.new_empty(gate.shape), up.new_empty(up.shape)
    _launch_elementwise(jit.swiglu_backward, grad, gate.contiguous(), up.contiguous(), out, grad_up)
    return out, grad, grad_up


def dropout(x: Tensor, seed: Tensor, probability: float, add_to: Tensor | None = None) -> Tensor:
    """Computes `eager.dropout`, with the same mask."""
    out = x.new_empty(x.shape) if add_to is None else add_to.contiguous()
    _launch_elementwise(jit.dropout, x.contiguous(), seed, out, drop_threshold(probability), ADDS=add_to is not None)
    return out


def cross_entropy(
    logits: Tensor, targets: Tensor, smoothing: float, needs_grad: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Computes `eager.cross_entropy`, and overwrites the logits with their gradient if that is wanted."""
    logits, (rows, width) = logits.contiguous(), logits.shape
    losses, is_correct = logits.new_empty(rows, dtype=torch.float32), logits.new_empty(rows, dtype=torch.bool)
    block = min(_next_power_of_two(width), LOGITS_BLOCK)
    settings = {"SMOOTHING": float(smoothing), "NEEDS_GRAD": needs_grad, "WIDTH": width, "BLOCK": block}
    _launch(jit.cross_entropy, (rows,), logits, targets, losses, is_correct, **settings, num_warps=_num_warps(block))
    return losses, is_correct, logits if needs_grad else None


def _launch(kernel: Any, grid: tuple[int, ...], first: Tensor, /, *arguments: Any, **settings: Any) -> None:
    if grid[0]:
        with torch.cuda.device_of(first):  # Triton launches on the current device
            kernel[grid](first, *arguments, **settings)


def _launch_elementwise(kernel: Any, first: Tensor, *arguments: Any, **settings: Any) -> None:
    rows, width = first.shape
    grid = rows, -(-width // ELEMENTWISE_BLOCK)
    _launch(kernel, grid, first, *arguments, WIDTH=width, BLOCK=ELEMENTWISE_BLOCK, **settings)


def _row_settings(x: Tensor) -> dict[str, int]:
    block = _next_power_of_two(x.shape[1])
    return {"WIDTH": x.shape[1], "BLOCK": block, "num_warps": _num_warps(block)}


def _head_settings(x: Tensor) -> dict[str, int]:
    heads, half = x.shape[1], x.shape[2] // 2
    rows, block = _next_power_of_two(heads), _next_power_of_two(half)
    return {
        "HEADS": heads,
        "HALF": half,
        "HEADS_BLOCK": rows,
        "BLOCK": block,
        "num_warps": _num_warps(2 * rows * block),
    }


def _num_warps(elements: int) -> int:
    """Gives each of a warp's 32 threads about 16 elements."""
    return min(max(elements // 512, 1), 16)


def _next_power_of_two(size: int) -> int:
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
