"""Which savings and kernels a model can take on this device: each is tried on a few short rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from ftswift.data.images.processor import VisionProcessor
from ftswift.fast.autograd_functions import Executor
from ftswift.fast.kernels.attention import EAGER_ATTENTION
from ftswift.fast.kernels.choice import attention_kernels_for, fastest_kernels_for
from ftswift.fast.kernels.compiled import Compiler
from ftswift.fast.kernels.eager import EAGER
from ftswift.fast.layers import Fusion, fused_forwards
from ftswift.fast.path_comparison import PathComparison
from ftswift.fast.tuned_model import Optimizations
from ftswift.models import introspection
from ftswift.utils.errors import one_line
from ftswift_backends.base import Backend

# Each saving, and what runs without it.
SMALLER_SAVINGS = {
    "label_logits": "logits for every token",
    "label_mlp": "the last MLP for every token",
    "fused_lora": "PEFT's own LoRA layers",
    "fused_layers": "the model's own decoder layers",
}


@dataclass(frozen=True)
class SelfCheckResult:
    optimizations: Optimizations | None
    """None when not even re-cut padded batches give the model's own loss."""
    notes: tuple[str, ...] = ()
    """Each saving that is off, and why."""


def run_self_check(
    model: nn.Module,
    backend: Backend,
    rows: Sequence[Sequence[int]],
    *,
    vision: VisionProcessor | None = None,
    smoothing: float = 0.0,
    compiler: Compiler | None = None,
) -> SelfCheckResult:
    """Of sharded weights the whole model's gradient is not checked: it would reach the engine's own buffers."""
    wanted, notes = _wanted_parts(model, backend, compiler)
    with eval_mode_and_forked_rng(model), torch.set_grad_enabled(not backend.shards_weights):
        comparison = PathComparison(
            model, rows, vision, smoothing, sharded_over=backend.ranks if backend.shards_weights else None
        )
        if comparison.fault:
            return SelfCheckResult(None, (comparison.fault,))
        if comparison.find_mismatch(wanted) is None:
            return SelfCheckResult(wanted, tuple(notes))
        optimizations = Optimizations(single_head_call=backend.single_head_call)
        if fault := comparison.find_mismatch(optimizations):
            return SelfCheckResult(None, (f"the model cannot take re-cut batches ({fault})",))
        if wanted.attention:
            optimizations = _with_attention(optimizations, comparison, introspection.unwrap_peft(model).device, notes)
        return SelfCheckResult(_with_what_is_right(optimizations, wanted, comparison, notes), tuple(notes))


def _wanted_parts(model: nn.Module, backend: Backend, compiler: Compiler | None) -> tuple[Optimizations, list[str]]:
    """All that cannot be ruled out without running the model, and notes on the rest."""
    device, obstacle, fuses = (
        introspection.unwrap_peft(model).device,
        introspection.why_not_packable(model),
        not backend.single_head_call,
    )
    notes = [f"no packing or shared prefixes: {obstacle}"] if obstacle else []
    if not fuses:
        instead = SMALLER_SAVINGS["fused_lora"]
        notes.append(f"all labels' logits at once, and {instead}: {backend.name} gathers weights at each call")
    try:
        kernels = fastest_kernels_for(device)
    except ImportError as error:
        kernels = EAGER
        notes.append(f"torch's own operators: {one_line(error, 100)}")
    fusion = Fusion(executor=Executor(kernels, compiler), whole_layers=not obstacle)
    if compiler and not (fuses and fused_forwards(model, fusion)):
        compiler = None
        notes.append("no torch.compile: no layer of this model can be compiled alone")
    optimizations = Optimizations(
        attention=None if obstacle else attention_kernels_for(device)[0],
        label_logits=True,
        label_mlp=True,
        fused_lora=fuses,
        fused_layers=fuses and not obstacle,
        executor=Executor(kernels, compiler),
        single_head_call=backend.single_head_call,
    )
    return optimizations, notes


def _with_attention(
    optimizations: Optimizations, comparison: PathComparison, device: torch.device, notes: list[str]
) -> Optimizations:
    if fault := comparison.find_mismatch(replace(optimizations, attention=EAGER_ATTENTION)):
        notes.append(f"no packing or shared prefixes: {fault}")
        return optimizations
    for kernel in attention_kernels_for(device):
        if (fault := comparison.find_mismatch(replace(optimizations, attention=kernel))) is None:
            return replace(optimizations, attention=kernel)
        notes.append(f"no {kernel.name} attention: {fault}")
    notes.append("no packing or shared prefixes")
    return optimizations


def _with_what_is_right(
    optimizations: Optimizations, wanted: Optimizations, comparison: PathComparison, notes: list[str]
) -> Optimizations:
    """One change at a time."""

    def attempt(instead: str, **change: Any) -> None:
        nonlocal optimizations
        if fault := comparison.find_mismatch(replace(optimizations, **change)):
            notes.append(f"{instead}: {fault}")
        else:
            optimizations = replace(optimizations, **change)

    for saving, instead in SMALLER_SAVINGS.items():
        if getattr(wanted, saving) and (
            saving != "fused_layers" or (optimizations.attention and optimizations.fused_lora)
        ):
            attempt(instead, **{saving: True})
    kernels, compiler = wanted.executor.kernels, wanted.executor.compiler
    if kernels is not EAGER:
        attempt(f"no {kernels.name} kernels", executor=Executor(kernels))
    if compiler and optimizations.fused_lora:
        attempt("no torch.compile", executor=replace(optimizations.executor, compiler=compiler))
    elif compiler:
        notes.append("no torch.compile")
    return optimizations


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Turns dropout off for a block, and afterwards puts each module back in its own mode."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def eval_mode_and_forked_rng(model: nn.Module) -> Iterator[None]:
    """Does that, and also leaves torch's random state as it was."""
    gpus = list({parameter.device for parameter in model.parameters() if parameter.is_cuda})
    with eval_mode(model), torch.random.fork_rng(devices=gpus):
        yield
