"""Lists each device's kernels, fastest first. The self-check takes the first that passes."""

from importlib.util import find_spec

import torch

from ftswift.fast.kernels import onednn
from ftswift.fast.kernels.attention import PER_ROW, AttentionKernel
from ftswift.fast.kernels.attention_cpu import BLOCKWISE
from ftswift.fast.kernels.attention_flex import FLEX
from ftswift.fast.kernels.attention_varlen import VARLEN, has_flash_attention
from ftswift.fast.kernels.eager import EAGER, Kernels

CPU = Kernels(name="CPU", matmul=onednn.matmul)


def attention_kernels_for(device: torch.device) -> tuple[AttentionKernel, ...]:
    """Returns the attention kernels to try on this device, fastest first."""
    if device.type == "cuda":
        return (VARLEN, FLEX, PER_ROW) if has_flash_attention(device) else (FLEX, PER_ROW)
    return (BLOCKWISE, PER_ROW) if device.type == "cpu" else (PER_ROW,)


def fastest_kernels_for(device: torch.device) -> Kernels:
    """Returns the device's fastest kernels, whose fallback is `EAGER`. Raises ImportError on CUDA without Triton."""
    if device.type == "cuda":
        if find_spec("triton") is None:
            raise ModuleNotFoundError("Triton is not installed", name="triton")
        from ftswift.fast.kernels.triton_ops import TRITON

        return TRITON
    if device.type == "cpu":
        onednn.limit_caches()
        return CPU
    return EAGER
