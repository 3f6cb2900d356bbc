"""Gradient checkpointing of some of a model's layers for one pass, optionally offloading their inputs to the host."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ftswift.fast.layers import Forward, patched_forwards
from ftswift.models import introspection
from ftswift.utils import compat
from ftswift_backends.layers import repeated_layers


@dataclass(frozen=True, order=True)
class Recomputation:
    """How much gradient checkpointing a pass uses. A greater value needs less memory."""

    layers: int = 0
    """How many decoder layers are recomputed, from the first: their backward pass runs when most memory is free."""
    offload: bool = False
    """Whether those layers' inputs are kept in host memory."""


NO_RECOMPUTATION = Recomputation()


@contextmanager
def checkpointed_forwards(
    model: nn.Module, forwards: Mapping[nn.Module, Forward], plan: Recomputation
) -> Iterator[None]:
    """Patches `forwards` in, under gradient checkpointing where `plan` or the layer's own setting asks for it.

    The layers of a vision tower come before the decoder's, and are recomputed whenever any of those is.
    """
    layers = repeated_layers(model) if plan.layers else []
    planned = layers[: max(len(layers) - introspection.num_layers(model), 0) + plan.layers]
    # transformers' own checkpointing may be part of the forward pass that a fused one replaces.
    checkpoints = {
        layer: vars(layer)["_gradient_checkpointing_func"]
        for layer in forwards
        if vars(layer).get("gradient_checkpointing")
    }
    checkpoints |= dict.fromkeys(
        planned, _checkpoint_with_offload if plan.offload else partial(checkpoint, use_reentrant=False)
    )
    wrapped = {
        layer: partial(run_checkpointed, layer, function, forwards.get(layer, layer.forward))
        for layer, function in checkpoints.items()
    }
    with patched_forwards({**forwards, **wrapped}), ExitStack() as stack:
        for layer in checkpoints:
            if vars(layer).get("gradient_checkpointing"):
                stack.enter_context(compat.override_attr(layer, "gradient_checkpointing", False))
        yield


def run_checkpointed(
    layer: nn.Module, checkpoint_function: Callable[..., Any], forward: Forward, *inputs: Any, **kwargs: Any
) -> Any:
    """Runs `forward` under gradient checkpointing in training, and directly otherwise."""
    if not (layer.training and torch.is_grad_enabled()):
        return forward(*inputs, **kwargs)
    return checkpoint_function(partial(forward, **kwargs), *inputs)


def _checkpoint_with_offload(forward: Forward, *inputs: Any) -> Any:
    """Keeps the inputs on the host. Both copies queue behind the device's work, so the host waits for neither."""
    with torch.autograd.graph.saved_tensors_hooks(_to_host, _to_device):
        return checkpoint(forward, *inputs, use_reentrant=False)


def _to_host(tensor: Tensor) -> tuple[Tensor, torch.device]:
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
    return copy.copy_(tensor.detach(), non_blocking=tensor.is_cuda), tensor.device


def _to_device(saved: tuple[Tensor, torch.device]) -> Tensor:
    copy, device = saved
    return copy.to(device, non_blocking=device.type == "cuda")
