"""Runs a half-precision model in fp32 without an fp32 copy of it: each weight is upcast only while it is used."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ftswift.utils import compat

HALF_DTYPES = (torch.bfloat16, torch.float16)
# These need all their tensors in one dtype. Other functions promote a half-precision weight by themselves.
SINGLE_DTYPE_FUNCTIONS = {"linear", "addmm", "matmul", "bmm", "layer_norm", "rms_norm", "conv1d", "conv2d", "conv3d"}
CAST_FUNCTIONS = {"to", "type", "type_as", "half", "bfloat16"}


class Float32Mode(TorchFunctionMode):
    """A torch function mode that upcasts half-precision weights to fp32 as they are used."""

    has_rounded = False
    """Whether the model itself cast something back to half precision."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in SINGLE_DTYPE_FUNCTIONS:
            args, kwargs = upcast((args, kwargs))
        result = function(*args, **kwargs)
        if name in CAST_FUNCTIONS and getattr(result, "dtype", None) in HALF_DTYPES and args[0].dtype == torch.float32:
            self.has_rounded |= result.numel() > 1
        return upcast(result) if name == "embedding" else result


def upcast(tensors: Any) -> Any:
    """Converts every half-precision tensor in a nested structure to fp32."""
    return tree_map_only(Tensor, lambda tensor: tensor.float() if tensor.dtype in HALF_DTYPES else tensor, tensors)


def uses_tf32(device: torch.device) -> bool:
    """Tells whether fp32 matrix products on this device are rounded to TF32."""
    return device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"


@contextmanager
def in_float32(module: nn.Module, device: torch.device) -> Iterator[Float32Mode]:
    """Makes `module` compute in true fp32 within the block: without autocast, TF32 or half-precision products."""
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if uses_tf32(device):
            stack.enter_context(compat.override_attr(torch.backends.cuda.matmul, "fp32_precision", "ieee"))
        for layer in module.modules():
            if vars(layer).get("compute_dtype") in HALF_DTYPES:  # a 4-bit layer
                stack.enter_context(compat.override_attr(layer, "compute_dtype", torch.float32))
        yield stack.enter_context(Float32Mode())
