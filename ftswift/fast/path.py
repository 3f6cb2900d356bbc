"""Decides whether a model takes the tuned path, sizes its token budget, and logs the result."""

import logging
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn

from ftswift.arguments.trainer import TunedPathOptions
from ftswift.data.images.processor import VisionProcessor
from ftswift.fast.batching import MicroBatch, TokenLimits, unsupported_batch_reason
from ftswift.fast.budget import (
    USABLE_MEMORY_FRACTION,
    ActivationBytes,
    choose_token_budget,
    free_memory_by_device,
    memory_for_activations,
)
from ftswift.fast.gradient_checkpointing import NO_RECOMPUTATION, Recomputation
from ftswift.fast.images import text_inputs
from ftswift.fast.kernels.choice import attention_kernels_for
from ftswift.fast.kernels.compiled import choose_compiler
from ftswift.fast.self_check import run_self_check
from ftswift.fast.tuned_model import Optimizations, TunedModel
from ftswift.fast.verdict import Verdict
from ftswift.models import introspection
from ftswift.models.classifier import score_head
from ftswift.utils import compat
from ftswift_backends.base import Backend
from ftswift_backends.state_sharding import StateSharding

logger = logging.getLogger(__name__)

# At this limit, one layer's gathered keys and values and their gradients take about as much as two layers save.
GATHERED_KEYS_PER_TOKEN = 8


@dataclass(frozen=True)
class ForwardPass:
    """The plan for one micro-batch's forward and backward pass."""

    micro_batch: MicroBatch
    labels: int
    """How many labels count towards the loss: 0 in a dummy pass that only keeps this rank in step with the others."""
    recomputation: Recomputation = NO_RECOMPUTATION


@dataclass(frozen=True)
class TunedPath:
    """A model on the tuned path, with the memory limits by which its batches are split into passes."""

    tuned_model: TunedModel
    limits: TokenLimits
    activations: ActivationBytes
    activation_memory: int
    """The bytes that a pass's activations may take."""
    min_recomputation: Recomputation
    """What every pass recomputes."""
    max_recomputation: Recomputation
    """The most that a row over the budget may recompute."""
    verdict: Verdict | None = None

    def unsupported_reason(self, batch: Mapping[str, Any]) -> str | None:
        """Returns why this batch must take the plain path, or None."""
        model = self.tuned_model.model
        batch = text_inputs(batch) if self.tuned_model.vision else batch
        reason = unsupported_batch_reason(
            batch, is_encoder_decoder=introspection.unwrap_peft(model).config.is_encoder_decoder
        )
        return reason or introspection.why_length_dependent(model, batch["input_ids"].shape[1])

    def split(
        self, batch: Mapping[str, Any], group_ids: Sequence[int] | None = None, *, single: bool = False
    ) -> list[ForwardPass]:
        """Plans a batch's passes. A `single` pass that is over the budget recomputes its activations."""
        limits = TokenLimits(sys.maxsize, sys.maxsize) if single else self.limits
        micro_batches = self.tuned_model.split(batch, limits, group_ids)
        return [
            ForwardPass(micro_batch, len(micro_batch.targets), self.recomputation_for(micro_batch.tokens))
            for micro_batch in micro_batches
        ]

    def recomputation_for(self, tokens: int) -> Recomputation:
        """Returns the gradient checkpointing that a pass of this many tokens needs."""
        if tokens <= self.limits.budget:
            return self.min_recomputation
        needed = self.activations.recomputation_to_fit(tokens, self.activation_memory)
        return max(self.min_recomputation, min(needed, self.max_recomputation))

    def with_budget(self, budget: int) -> Self:
        """Returns a copy with another token budget, and the activation memory that goes with it."""
        activation_memory = budget * self.activations.per_token(self.min_recomputation)
        return replace(self, limits=replace(self.limits, budget=budget), activation_memory=activation_memory)

    def smaller_budget(self, failed: ForwardPass) -> int | None:
        """Returns a token budget under which the failed pass would need less memory, or None if there is none."""
        tokens, is_splittable = failed.micro_batch.tokens, failed.micro_batch.groups > 1
        budget = min(self.limits.budget, tokens) // 2
        while (
            budget and not is_splittable and self.with_budget(budget).recomputation_for(tokens) <= failed.recomputation
        ):
            budget //= 2
        return budget or None

    def dummy_pass(self) -> ForwardPass:
        """Returns a tiny pass with no labels that count, for a rank that has fewer micro-batches than the others."""
        ids = torch.zeros(1, 3, dtype=torch.long)
        return replace(self.split({"input_ids": ids, "labels": ids})[0], labels=0, recomputation=self.min_recomputation)

    def patched(self, forward_pass: ForwardPass) -> AbstractContextManager[None]:
        """Patches the model for this pass. The block must cover the backward pass too."""
        # The minimum is transformers' own gradient checkpointing, which is already on.
        recomputation = (
            forward_pass.recomputation if forward_pass.recomputation > self.min_recomputation else NO_RECOMPUTATION
        )
        return self.tuned_model.patched(forward_pass.micro_batch, recomputation)


def log_plain_path(reason: str) -> None:
    """Logs why the tuned path is off."""
    logger.warning("Tuned path: off, because %s.", reason)


def is_ruled_out(
    model: nn.Module, options: TunedPathOptions, training_args: Any, backend: Backend, longest_row: int
) -> bool:
    """Tells whether the tuned path is off for a reason that is known without running the model, and logs it."""
    reason = options.fast_path and (
        ("XLA compiles each shape anew, so batches are padded to buckets" if backend.is_lazy else None)
        or _why_not_a_known_model(model, options)
        or _why_arguments_forbid(training_args)
        or introspection.why_batch_dependent(model, longest_row)
    )
    if reason:
        log_plain_path(reason)
    return bool(reason) or not options.fast_path


def build_tuned_path(
    model: nn.Module,
    options: TunedPathOptions,
    training_args: Any,
    backend: Backend,
    *,
    sample_rows: Sequence[Sequence[int]] = (),
    longest_row: int = 0,
    vision: VisionProcessor | None = None,
    compile_over_steps: int = 0,
    earlier: Verdict | None = None,
) -> TunedPath | None:
    """Runs the self-check on `sample_rows` and returns the tuned path, or logs why not and returns None.

    Without `torch_compile`, layers are still compiled if that would pay off within `compile_over_steps`.
    """
    if is_ruled_out(model, options, training_args, backend, longest_row):
        return None
    smoothing = training_args.label_smoothing_factor
    compiler = choose_compiler(
        training_args, backend.device, introspection.embedding_shape(model)[1], compile_over_steps
    )
    result = run_self_check(
        model, backend, sample_rows, vision=vision, smoothing=smoothing, compiler=compiler, earlier=earlier
    )
    reason = backend.ranks.first_of(None if result.optimizations else result.notes[0])
    if result.optimizations is None or reason:
        log_plain_path(str(reason))
        return None

    path = _fit_to_memory(
        TunedModel(model, result.optimizations, smoothing, vision),
        options,
        training_args,
        backend,
        free_memory_by_device(model, backend),
        backend.state_sharding,
    )
    budget = path.limits.budget
    if result.notes:
        logger.warning("Tuned path: on, with a budget of %d tokens. %s.", budget, ". ".join(result.notes))
    else:
        logger.info("Tuned path: on (%s, budget %d tokens).", ", ".join(_optimization_names(path)), budget)
    return replace(path, verdict=result.verdict)


def forecast_tuned_path(
    model: nn.Module,
    options: TunedPathOptions,
    training_args: Any,
    backend: Backend,
    free_bytes: int,
    longest_row: int,
    *,
    sharding: StateSharding,
    single_head_call: bool,
) -> TunedPath | None:
    """Returns the path that a model without weights would get if it passed the self-check, to plan batches with."""
    if is_ruled_out(model, options, training_args, backend, longest_row):
        return None
    is_padded = introspection.why_not_packable(model) or introspection.has_linear_attention(model)
    kernel = None if is_padded else attention_kernels_for(backend.device)[0]
    can_fuse = kernel is not None and not single_head_call
    optimizations = Optimizations(
        attention=kernel, label_logits=True, fused_layers=can_fuse, single_head_call=single_head_call
    )
    return _fit_to_memory(
        TunedModel(model, optimizations), options, training_args, backend, {backend.device: free_bytes}, sharding
    )


def _fit_to_memory(
    tuned_model: TunedModel,
    options: TunedPathOptions,
    training_args: Any,
    backend: Backend,
    free: Mapping[torch.device, int],
    sharding: StateSharding,
) -> TunedPath:
    model, base, optimizations = (
        tuned_model.model,
        introspection.unwrap_peft(tuned_model.model),
        tuned_model.optimizations,
    )
    all_logits = optimizations.single_head_call or not optimizations.label_logits
    activations = ActivationBytes.estimate(
        model, backend.device, fused=optimizations.fused_layers, all_logits=all_logits
    )
    always_recomputes = compat.wants_gradient_checkpointing(training_args) or compat.has_gradient_checkpointing(base)
    min_recomputation = max_recomputation = Recomputation(activations.layers) if always_recomputes else NO_RECOMPUTATION
    if options.gradient_checkpointing is not False and base.supports_gradient_checkpointing:
        max_recomputation = Recomputation(activations.layers, offload=backend.device.type != "cpu")
    has_small_state = any(name in training_args.optim for name in ("8bit", "4bit", "adafactor"))
    small_state = has_small_state or getattr(options, "galore_config", None) is not None
    activation_memory = int(
        USABLE_MEMORY_FRACTION * memory_for_activations(model, free, sharding, small_state=small_state)
    )
    gathers_keys = optimizations.attention is not None and optimizations.attention.gathers_keys
    limits = TokenLimits(
        choose_token_budget(activation_memory, activations.per_token(min_recomputation)),
        backend.saturating_tokens,
        GATHERED_KEYS_PER_TOKEN if gathers_keys else None,
    )
    path = TunedPath(tuned_model, limits, activations, activation_memory, min_recomputation, max_recomputation)
    return path if options.token_budget in (None, limits.budget) else path.with_budget(options.token_budget or 0)


def _optimization_names(path: TunedPath) -> list[str]:
    optimizations = path.tuned_model.optimizations
    packing = "no padding in rows without images" if optimizations.pads_images else "no padding"
    names = [packing, *["shared prefixes"] * (not optimizations.row_boundaries)]
    names += ["label-only logits"] * (path.tuned_model.score_head is None)
    return (
        names
        + ["fused layers"] * bool(path.activations.fused_layers)
        + ["compiled"] * bool(optimizations.executor.compiler)
    )


def _why_not_a_known_model(model: nn.Module, options: TunedPathOptions) -> str | None:
    """A classifier takes the tuned path only under an objective over its scores."""
    if getattr(getattr(options, "objective", None), "needs", None) != "scores":
        return introspection.why_not_a_language_model(model)
    return None if score_head(introspection.unwrap_peft(model)) else "the model does not score a row by its last token"


def _why_arguments_forbid(training_args: Any) -> str | None:
    if training_args.neftune_noise_alpha:
        return "NEFTune's noise depends on the padded length"
    if training_args.use_liger_kernel:
        return "use_liger_kernel is on"
    if "lomo" in training_args.optim:
        return "LOMO updates the weights in every backward pass"
    return None
