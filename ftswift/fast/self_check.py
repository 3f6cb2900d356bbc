"""The self-check: finds the optimizations and kernels that are correct for a model on this device."""

import logging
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
from ftswift.fast.score_comparison import ScoreComparison
from ftswift.fast.tuned_model import Optimizations
from ftswift.fast.verdict import Verdict, chosen_in, describe_verdict
from ftswift.models import introspection
from ftswift.models.classifier import score_head
from ftswift_backends.base import Backend

logger = logging.getLogger(__name__)

# The optimizations that are tried one by one, each with the words that tell the user it is off.
FALLBACKS = {
    "label_logits": "Logits are computed for every token",
    "label_mlp": "The last MLP runs on every token",
    "fused_lora": "Fused LoRA layers are off",
    "fused_layers": "Fused decoder layers are off",
}


@dataclass(frozen=True)
class SelfCheckResult:
    """The optimizations that passed the self-check, and notes on those that did not."""

    optimizations: Optimizations | None
    """None if even padded micro-batches do not give the model's own loss. The only note then says why."""
    notes: tuple[str, ...] = ()
    """For each optimization that is off, a sentence without its full stop that says why."""
    verdict: Verdict | None = None


def run_self_check(
    model: nn.Module,
    backend: Backend,
    rows: Sequence[Sequence[int]],
    *,
    vision: VisionProcessor | None = None,
    smoothing: float = 0.0,
    compiler: Compiler | None = None,
    earlier: Verdict | None = None,
) -> SelfCheckResult:
    """Compares the tuned path with the plain one on a few short `rows`, and keeps the optimizations that match.

    With sharded weights, the whole model's gradient is not compared: it would end up in the engine's own buffers.
    An `earlier` verdict under the same conditions stands, as long as the whole model matches.
    """
    candidate, notes = _candidate_optimizations(model, backend, compiler)
    device = introspection.unwrap_peft(model).device
    if vision and candidate.attention and introspection.has_bidirectional_images(model):
        candidate = replace(candidate, pads_images=True)
    with eval_mode_and_forked_rng(model), torch.set_grad_enabled(not backend.shards_weights):
        comparison = (ScoreComparison if score_head(introspection.unwrap_peft(model)) else PathComparison)(
            model, rows, vision, smoothing, sharded_over=backend.ranks if backend.shards_weights else None
        )
        if comparison.unsupported_reason:
            return SelfCheckResult(None, (comparison.unsupported_reason,))
        result = _choose(candidate, comparison, device, notes)
        if result.optimizations is None:
            return result
        verdict = describe_verdict(result.optimizations, candidate, device, introspection.compute_dtype(model, device))
        stands = earlier is not None and earlier != verdict and earlier["conditions"] == verdict["conditions"]
        if backend.shards_weights:  # every rank must make the same passes
            stands = all(backend.ranks.all_gather(stands))
        if earlier and stands and comparison.matches_as_a_whole(kept := chosen_in(earlier, candidate, device)):
            return SelfCheckResult(kept, (*notes, "The kernels are those that the run began with"), earlier)
        return replace(result, verdict=verdict)


def _choose(
    candidate: Optimizations, comparison: PathComparison, device: torch.device, known_notes: Sequence[str]
) -> SelfCheckResult:
    notes = list(known_notes)
    if comparison.find_mismatch(candidate) is None:
        return SelfCheckResult(candidate, tuple(notes))
    optimizations = Optimizations(single_head_call=candidate.single_head_call)
    if mismatch := comparison.find_mismatch(optimizations):
        return SelfCheckResult(None, (f"this model's batches cannot be split: {mismatch}",))
    if candidate.attention:
        optimizations = replace(
            optimizations, pads_images=candidate.pads_images, row_boundaries=candidate.row_boundaries
        )
        optimizations = _choose_attention(optimizations, comparison, device, notes)
    return SelfCheckResult(_add_passing_optimizations(optimizations, candidate, comparison, notes), tuple(notes))


def _candidate_optimizations(
    model: nn.Module, backend: Backend, compiler: Compiler | None
) -> tuple[Optimizations, list[str]]:
    """Returns every optimization that cannot be ruled out without running the model, and notes on the rest."""
    device, why_not_packable, can_fuse = (
        introspection.unwrap_peft(model).device,
        introspection.why_not_packable(model),
        not backend.single_head_call,
    )
    notes = [f"Packing is off: {why_not_packable}"] if why_not_packable else []
    if not can_fuse:
        notes.append(f"The chunked loss and fused layers are off: {backend.name} gathers weights at each call")
    try:
        kernels = fastest_kernels_for(device)
    except ImportError as error:
        kernels = EAGER
        logger.debug("The Triton kernels cannot be imported.", exc_info=True)
        cause = "is not installed" if error.name == "triton" else "is installed but cannot be imported"
        notes.append(f"The Triton kernels are off: Triton {cause}")
    fusion = Fusion(executor=Executor(kernels, compiler), decoder_layers=not why_not_packable)
    if compiler and not (can_fuse and fused_forwards(model, fusion)):
        compiler = None
        notes.append("torch.compile is off: no layer of this model can be compiled alone")
    optimizations = Optimizations(
        attention=None if why_not_packable else attention_kernels_for(device)[0],
        row_boundaries=introspection.has_linear_attention(model),
        label_logits=True,
        label_mlp=True,
        fused_lora=can_fuse,
        fused_layers=can_fuse and not why_not_packable,
        executor=Executor(kernels, compiler),
        single_head_call=backend.single_head_call,
    )
    return optimizations, notes


def _choose_attention(
    optimizations: Optimizations, comparison: PathComparison, device: torch.device, notes: list[str]
) -> Optimizations:
    if mismatch := comparison.find_mismatch(replace(optimizations, attention=EAGER_ATTENTION)):
        notes.append(f"Packing is off: {mismatch}")
        return optimizations
    for kernel in attention_kernels_for(device):
        if (mismatch := comparison.find_mismatch(replace(optimizations, attention=kernel))) is None:
            return replace(optimizations, attention=kernel)
        notes.append(f"The {kernel.name} attention kernel is off: {mismatch}")
    notes.append("Packing is off: no attention kernel passed the self-check")
    return optimizations


def _add_passing_optimizations(
    optimizations: Optimizations, candidate: Optimizations, comparison: PathComparison, notes: list[str]
) -> Optimizations:
    """Adds the candidate's other optimizations one at a time, keeping each that matches the plain path."""

    def attempt(fallback: str, **change: Any) -> None:
        nonlocal optimizations
        if mismatch := comparison.find_mismatch(replace(optimizations, **change)):
            notes.append(f"{fallback}: {mismatch}")
        else:
            optimizations = replace(optimizations, **change)

    for name, fallback in FALLBACKS.items():
        if getattr(candidate, name) and (
            name != "fused_layers" or (optimizations.attention and optimizations.fused_lora)
        ):
            attempt(fallback, **{name: True})
    kernels, compiler = candidate.executor.kernels, candidate.executor.compiler
    if kernels is not EAGER:
        attempt(f"The {kernels.name} kernels are off", executor=Executor(kernels))
    if compiler and optimizations.fused_lora:
        attempt("torch.compile is off", executor=replace(optimizations.executor, compiler=compiler))
    elif compiler:
        notes.append("torch.compile is off: it needs fused layers")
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
    """Turns dropout off for a block, and afterwards restores each module's mode and torch's random state."""
    gpus = list({parameter.device for parameter in model.parameters() if parameter.is_cuda})
    with eval_mode(model), torch.random.fork_rng(devices=gpus):
        yield
