"""Products with frozen weights, by the library that is faster on this processor."""

import platform
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x W' + b for a matrix x, with no graph. `weight` may be a transposed view."""
    if x.is_cpu and x.dtype == weight.dtype == torch.float32 and len(x) and prefers_onednn():
        return torch.ops.mkldnn._linear_pointwise(x.detach(), weight, bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


@cache
def prefers_onednn() -> bool:
    """torch multiplies fp32 with MKL, which on AMD's AVX-512 processors runs at under half of oneDNN's rate.

    Decided by the processor and not by a timing, so that a resumed run rounds as it did before.
    """
    description = Path("/proc/cpuinfo")
    processor = description.read_text() if description.exists() else platform.processor()
    is_amd = "AuthenticAMD" in processor
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()


class FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, of_y: Tensor) -> tuple[Tensor | None, ...]:
        return linear(of_y, ctx.saved_tensors[0].T), None, None
