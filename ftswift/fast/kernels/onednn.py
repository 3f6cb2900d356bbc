"""Matrix products on a CPU, through oneDNN or torch's default library, whichever is faster on this processor."""

import logging
import os
import platform
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from ftswift.fast.kernels import eager

logger = logging.getLogger(__name__)

# oneDNN and torch each cache 1024 compiled products. Every micro-batch has its own length, so over a run
# those would take 600 MiB and never be used again. A pass needs about 30.
CACHE_SIZES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}
FEW_ROWS, FEW_ROWS_FOR_MKL = 32, 8
_onednn_failed = False


def matmul(a: Tensor, b: Tensor, *, alpha: float = 1.0, add_to: Tensor | None = None) -> Tensor:
    """Computes `eager.matmul` in the dtype and with the library that are fastest on this processor."""
    global _onednn_failed
    if a.dtype != cpu_matmul_dtype(a.dtype):
        return matmul(a.float(), b.float(), alpha=alpha, add_to=None if add_to is None else add_to.float()).to(a.dtype)
    if a.dtype == torch.float32 and a.numel() and prefers_onednn() and not _onednn_failed:
        try:
            product = _onednn_matmul(a.detach(), b.detach())
        except RuntimeError as error:
            if "primitive" not in str(error):
                raise
            _onednn_failed = True  # after one failed allocation for its code, it fails at every new shape
            logger.debug("oneDNN could not create a kernel.", exc_info=True)
            logger.warning("oneDNN failed, most likely for lack of memory. Training continues more slowly without it.")
        else:
            if add_to is not None:
                return add_to.add_(product, alpha=alpha)
            return product if alpha == 1 else product.mul_(alpha)
    return eager.matmul(a, b, alpha=alpha, add_to=add_to)


def few_rows_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Computes a linear layer on any device.

    For a few rows, copying the weight into a library's own layout takes much of the time. With the weight as the left
    factor, both oneDNN and MKL are faster.
    """
    is_few = x.dtype == torch.float32 and x.is_cpu and 1 < len(x) <= FEW_ROWS
    if is_few and _has_onednn_on_amd():
        product = torch.ops.mkldnn._linear_pointwise(weight.detach(), x, None, "none", [], "").T.contiguous()
    elif is_few and len(x) >= FEW_ROWS_FOR_MKL and torch.backends.mkl.is_available():
        product = (weight.detach() @ x.T).T.contiguous()
    else:
        return torch.nn.functional.linear(x, weight, bias)
    return product if bias is None else product.add_(bias)


def _onednn_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Puts the smaller factor on the left if that one is transposed, since oneDNN then copies it.

    Frozen weights are not prepacked: both passes would need a packed copy, which doubles their memory to gain at most
    4%.
    """
    if a.stride(1) != 1 and a.numel() > b.numel():
        return torch.ops.mkldnn._linear_pointwise(b.T, a, None, "none", [], "").T
    return torch.ops.mkldnn._linear_pointwise(a, b.T, None, "none", [], "")


@cache
def prefers_onednn() -> bool:
    """Tells whether this is an AMD processor with AVX-512, where torch's MKL runs at under half of oneDNN's speed.

    The processor decides, not a timing, so that a resumed run rounds as it did before.
    """
    return _has_onednn_on_amd() and torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def _has_onednn_on_amd() -> bool:
    return "AuthenticAMD" in _processor() and torch.backends.mkldnn.is_available()


def cpu_matmul_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype to multiply in. Without hardware support, half precision is 3 to 40 times slower than fp32."""
    return dtype if dtype == torch.bfloat16 and "bf16" in _processor() else torch.promote_types(dtype, torch.float32)


@cache
def _processor() -> str:
    description = Path("/proc/cpuinfo")
    return description.read_text().partition("\n\n")[0] if description.exists() else platform.processor()


def limit_caches() -> None:
    """Shrinks both kernel caches, which read their size on first use and also serve half-precision products."""
    for name, size in CACHE_SIZES.items():
        os.environ.setdefault(name, size)
