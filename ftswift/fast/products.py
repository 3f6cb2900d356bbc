"""Matrix products, by the library that is faster on this processor."""

import logging
import os
import platform
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn

logger = logging.getLogger(__name__)

# oneDNN and torch each keep 1024 compiled products. Every pack has a length of its own, so over a run
# those would take 600 MiB and never be used again. A pass needs about 30.
CACHE_SIZES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}
_onednn_failed = False


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x W' + b for a matrix x, with no graph. `weight` may be a transposed view."""
    global _onednn_failed
    if x.is_cpu and x.dtype == weight.dtype == torch.float32 and x.numel() and prefers_onednn() and not _onednn_failed:
        _limit_caches()
        try:
            return torch.ops.mkldnn._linear_pointwise(x.detach(), weight, bias, "none", [], "")
        except RuntimeError as error:
            if "primitive" not in str(error):
                raise
            _onednn_failed = True  # once it has had no memory for its code, it fails at every new shape
            logger.warning(
                "oneDNN failed (%s), most likely for lack of memory. Going on more slowly without it.", error
            )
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


@cache
def _limit_caches() -> None:
    """Both read their size on first use."""
    for name, size in CACHE_SIZES.items():
        os.environ.setdefault(name, size)
