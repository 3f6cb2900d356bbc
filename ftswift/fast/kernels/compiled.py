"""Applies torch.compile to the fused layers' forward and backward functions, once for all layers and lengths."""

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

# A replayed CUDA graph overwrites its last outputs, which the previous layer still needs.
WITHOUT_CUDA_GRAPHS = {"reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}
# Wider layers keep a GPU busy for longer than Python takes to launch their kernels.
LAUNCH_BOUND_HIDDEN_SIZE = 2048
# Compiling takes about a minute, and saves the host some tens of milliseconds a step.
BREAK_EVEN_STEPS = 5000


@dataclass(frozen=True)
class Compiler:
    """Compiles functions with one torch.compile backend and mode, and caches them."""

    backend: str = "inductor"
    mode: str | None = None
    _compiled: dict[Any, Callable[..., Any]] = field(default_factory=dict, compare=False, repr=False)

    def run(self, function: Callable[..., Any], weights: Any, *activations: Any) -> Any:
        """Runs `function(kernels, weights, *activations)` compiled. Each activation has one row per token.

        Autograd is not traced: forward and backward are two pure functions. So a fused layer saves the same tensors
        whether it is compiled or not, and one token budget holds for both.
        """
        weights = tree_map_only(Tensor, Tensor.detach, weights)
        return self._compile(function, None)(EAGER, weights, *tree_map_only(Tensor, _mark_length_dynamic, activations))

    def compiled_forward(self, module: nn.Module) -> Callable[..., Tensor]:
        """Compiles a module's own forward pass, with autograd. Modules of one class and shape share the graph."""
        return partial(self._compile(type(module).forward, True), module)

    def _compile(self, function: Callable[..., Any], dynamic: bool | None) -> Callable[..., Any]:
        if function not in self._compiled:
            self._compiled[function] = torch.compile(function, backend=self.backend, mode=self.mode, dynamic=dynamic)
        return self._compiled[function]


def choose_compiler(training_args: Any, device: torch.device, hidden_size: int, steps: int) -> Compiler | None:
    """Returns the compiler that `torch_compile` asks for, or else the default one if it pays off within `steps`."""
    if not training_args.torch_compile:
        pays_off = device.type == "cuda" and hidden_size <= LAUNCH_BOUND_HIDDEN_SIZE and steps >= BREAK_EVEN_STEPS
        return Compiler() if pays_off and not training_args.full_determinism else None
    mode = training_args.torch_compile_mode
    if mode in WITHOUT_CUDA_GRAPHS:
        logger.warning("The tuned path replays no CUDA graphs, so it compiles in mode %s.", WITHOUT_CUDA_GRAPHS[mode])
    return Compiler(training_args.torch_compile_backend or "inductor", WITHOUT_CUDA_GRAPHS.get(mode, mode))


def _mark_length_dynamic(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().contiguous()
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor
