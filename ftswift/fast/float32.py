"""Running a half-precision model in fp32, with no fp32 copy of it: a weight is widened only for its own product."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ftswift.utils import compat

HALF_DTYPES = (torch.bfloat16, torch.float16)
# The functions that want one dtype for all their tensors. The others promote a half weight by themselves.
UNPROMOTED = {"linear", "addmm", "matmul", "bmm", "layer_norm", "rms_norm", "conv1d", "conv2d", "conv3d"}
CASTS = {"to", "type", "type_as", "half", "bfloat16"}


class Float32Mode(TorchFunctionMode):
    has_rounded = False
    """Whether the model itself cast something back to half precision."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in UNPROMOTED:
            args, kwargs = widened((args, kwargs))
        result = function(*args, **kwargs)
        if name in CASTS and getattr(result, "dtype", None) in HALF_DTYPES and args[0].dtype == torch.float32:
            self.has_rounded |= result.numel() > 1
        return widened(result) if name == "embedding" else result


def widened(tensors: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.float() if tensor.dtype in HALF_DTYPES else tensor, tensors)


def uses_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"


@contextmanager
def in_float32(module: nn.Module, device: torch.device) -> Iterator[Float32Mode]:
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, enabled=False))
        if uses_tf32(device):
            stack.enter_context(compat.override_attr(torch.backends.cuda.matmul, "fp32_precision", "ieee"))
        for layer in module.modules():
            if vars(layer).get("compute_dtype") in HALF_DTYPES:  # a 4-bit layer's
                stack.enter_context(compat.override_attr(layer, "compute_dtype", torch.float32))
        yield stack.enter_context(Float32Mode())
