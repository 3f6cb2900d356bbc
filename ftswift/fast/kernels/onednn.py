"""Matrix products on a CPU, by the library that is faster on this processor."""

import logging
import os
import platform
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from ftswift.fast.kernels import eager

logger = logging.getLogger(__name__)

# oneDNN and torch each keep 1024 compiled products. Every pack has a length of its own, so over a run
# those would take 600 MiB and never be used again. A pass needs about 30.
CACHE_SIZES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}
_onednn_failed = False


def matmul(a: Tensor, b: Tensor, *, alpha: float = 1.0, onto: Tensor | None = None) -> Tensor:
    global _onednn_failed
    if a.dtype != product_dtype(a.dtype):
        return matmul(a.float(), b.float(), alpha=alpha, onto=None if onto is None else onto.float()).to(a.dtype)
    if a.dtype == torch.float32 and a.numel() and prefers_onednn() and not _onednn_failed:
        try:
            product = _product(a.detach(), b.detach())
        except RuntimeError as error:
            if "primitive" not in str(error):
                raise
            _onednn_failed = True  # once it has had no memory for its code, it fails at every new shape
            logger.warning(
                "oneDNN failed (%s), most likely for lack of memory. Going on more slowly without it.", error
            )
        else:
            if onto is not None:
                return onto.add_(product, alpha=alpha)
            return product if alpha == 1 else product.mul_(alpha)
    return eager.matmul(a, b, alpha=alpha, onto=onto)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """oneDNN copies a left factor that is transposed, so the smaller one goes there."""
    if a.stride(1) != 1 and a.numel() > b.numel():
        return torch.ops.mkldnn._linear_pointwise(b.T, a, None, "none", [], "").T
    return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")


@cache
def prefers_onednn() -> bool:
    """torch multiplies fp32 with MKL, which on AMD's AVX-512 processors runs at under half of oneDNN's rate.

    Decided by the processor and not by a timing, so that a resumed run rounds as it did before.
    """
    is_amd = "AuthenticAMD" in _processor()
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()


def product_dtype(dtype: torch.dtype) -> torch.dtype:
    """Without instructions for half precision, torch's products in it take 3 to 40 times as long as in fp32."""
    return dtype if dtype == torch.bfloat16 and "bf16" in _processor() else torch.promote_types(dtype, torch.float32)


@cache
def _processor() -> str:
    description = Path("/proc/cpuinfo")
    return description.read_text().partition("\n\n")[0] if description.exists() else platform.processor()


def limit_caches() -> None:
    """Both read their size on first use. torch's half-precision products go through them too."""
    for name, size in CACHE_SIZES.items():
        os.environ.setdefault(name, size)
