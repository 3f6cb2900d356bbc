"""torch.compile on the fused layers' forward and backward functions: once, for all layers and lengths."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ftswift.fast.kernels.eager import EAGER

logger = logging.getLogger(__name__)

# A replayed CUDA graph writes over its last outputs, which the layer before still needs.
WITHOUT_CUDA_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
# Wider layers keep a GPU busy for longer than Python takes to launch their kernels.
LAUNCH_BOUND_WIDTH = 2048
# Compiling takes about a minute, and saves the host some tens of milliseconds a step.
BREAK_EVEN_STEPS = 5000


@dataclass(frozen=True)
class Compiler:
    backend: str = "inductor"
    mode: str | None = None
    _compiled: dict[Any, Callable[..., Any]] = field(default_factory=dict, compare=False, repr=False)

    def run(self, function: Callable[..., Any], weights: Any, *activations: Any) -> Any:
        """`function(kernels, weights, *activations)`, where each activation has a row for each token.
        Autograd is not traced, so a fused layer keeps for backward the same compiled or not."""
        weights = tree_map_only(Tensor, Tensor.detach, weights)
        return self._compile(function, None)(EAGER, weights, *tree_map_only(Tensor, _any_length, activations))

    def forward_of(self, module: nn.Module) -> Callable[..., Tensor]:
        """A module's own forward pass, with autograd. All modules of its class and shape share the graph."""
        return partial(self._compile(type(module).forward, True), module)

    def _compile(self, function: Callable[..., Any], dynamic: bool | None) -> Callable[..., Any]:
        if function not in self._compiled:
            self._compiled[function] = torch.compile(function, backend=self.backend, mode=self.mode, dynamic=dynamic)
        return self._compiled[function]


def choose_compiler(training_arguments: Any, device: torch.device, width: int, steps: int) -> Compiler | None:
    """The one that `torch_compile` asks for, or else the default one if it would pay within `steps`."""
    if not training_arguments.torch_compile:
        pays = device.type == "cuda" and width <= LAUNCH_BOUND_WIDTH and steps >= BREAK_EVEN_STEPS
        return Compiler() if pays and not training_arguments.full_determinism else None
    mode = training_arguments.torch_compile_mode
    if mode in WITHOUT_CUDA_GRAPHS:
        logger.warning("The tuned path replays no CUDA graphs, so it compiles in mode %s.", WITHOUT_CUDA_GRAPHS[mode])
    return Compiler(training_arguments.torch_compile_backend or "inductor", WITHOUT_CUDA_GRAPHS.get(mode, mode))


def _any_length(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().contiguous()
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor
