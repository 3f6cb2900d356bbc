"""Deciding how a model's steps are run, and saying so."""

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from ftswift import compat
from ftswift.arguments.trainer import TunedPathOptions
from ftswift.fast import anatomy
from ftswift.fast.budget import choose_token_budget
from ftswift.fast.images import text_of
from ftswift.fast.kernels import kernels_for
from ftswift.fast.planning import Limits, MicroBatch, why_unsuitable
from ftswift.fast.self_check import choose_parts
from ftswift.fast.tuned_model import Parts, TunedModel
from ftswift.models.vision import Vision
from ftswift_backends.base import Backend

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pass:
    """One forward and backward pass."""

    micro_batch: MicroBatch
    labels: int
    """Those that count. None do in a pass that only keeps step with the other ranks."""
    recomputes: bool = False


@dataclass(frozen=True)
class TunedPath:
    tuned_model: TunedModel
    limits: Limits
    recomputes_long_rows: bool

    def why_not_for(self, batch: Mapping[str, Any]) -> str | None:
        model = self.tuned_model.model
        batch = text_of(batch) if self.tuned_model.vision else batch
        unsuitable = why_unsuitable(batch, is_encoder_decoder=anatomy.base_of(model).config.is_encoder_decoder)
        return unsuitable or anatomy.why_cut_matters(model, batch["input_ids"].shape[1])

    def cut(self, batch: Mapping[str, Any], *, whole: bool = False) -> list[Pass]:
        """A `whole` batch that is over the budget recomputes its activations."""
        parts = self.tuned_model.cut(batch, Limits(sys.maxsize, sys.maxsize) if whole else self.limits)
        return [Pass(p, len(p.targets), self.recomputes_long_rows and p.tokens > self.limits.budget) for p in parts]

    def smaller_budget(self, failed: Pass) -> int | None:
        """One under which that pass would need less memory, if there is one."""
        rows = len(failed.micro_batch.label_rows.unique())
        can_shrink = rows > 1 or (self.recomputes_long_rows and not failed.recomputes)
        return (min(self.limits.budget, failed.micro_batch.tokens) // 2 or None) if can_shrink else None

    def idle_pass(self) -> Pass:
        ids = torch.zeros(1, 3, dtype=torch.long)
        return replace(self.cut({"input_ids": ids, "labels": ids})[0], labels=0, recomputes=False)

    @contextmanager
    def engaged(self, one: Pass) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self.tuned_model.engaged(one.micro_batch))
            if one.recomputes:
                stack.enter_context(compat.recomputing(anatomy.base_of(self.tuned_model.model)))
            yield


def announce_plain_path(reason: str) -> None:
    logger.warning("Tuned path: off, because %s.", reason)


def is_ruled_out(
    model: nn.Module, options: TunedPathOptions, training_arguments: Any, backend: Backend, longest_row: int
) -> bool:
    """By what can be told without running the model. If so, one log line says why."""
    reason = options.fast_path and (
        ("XLA compiles each shape anew, so batches are padded to buckets" if backend.is_lazy else None)
        or anatomy.why_not_a_language_model(model)
        or _why_arguments_forbid(training_arguments)
        or anatomy.why_cut_matters(model, longest_row)
    )
    if reason:
        announce_plain_path(reason)
    return bool(reason) or not options.fast_path


def build_tuned_path(
    model: nn.Module,
    options: TunedPathOptions,
    training_arguments: Any,
    backend: Backend,
    *,
    longest_row: int = 0,
    vision: Vision | None = None,
) -> TunedPath | None:
    """None, and one log line, when the steps must take the plain path."""
    if is_ruled_out(model, options, training_arguments, backend, longest_row):
        return None
    verdict = choose_parts(model, backend, vision)
    faults = backend.ranks.gather(None if verdict.parts else verdict.notes[0])
    if verdict.parts is None or any(faults):
        announce_plain_path(next(filter(None, faults)))
        return None

    path = _fitted(
        TunedModel(model, verdict.parts, training_arguments.label_smoothing_factor, vision),
        options,
        training_arguments,
        backend,
        min(backend.ranks.gather(backend.free_memory())),
        shards=backend.devices if backend.splits_weights else 1,
    )
    budget = path.limits.budget
    if verdict.notes:
        logger.warning("Tuned path: on, with a budget of %d tokens, but %s.", budget, "; ".join(verdict.notes))
    else:
        logger.info("Tuned path: on (no padding, shared prefixes, label-only logits, budget %d tokens).", budget)
    return path


def forecast_tuned_path(
    model: nn.Module,
    options: TunedPathOptions,
    training_arguments: Any,
    backend: Backend,
    free_bytes: int,
    longest_row: int,
    *,
    shards: int,
    head_runs_once: bool,
) -> TunedPath | None:
    """For a model without weights, supposing that it would pass the self-check. It can only cut batches."""
    if is_ruled_out(model, options, training_arguments, backend, longest_row):
        return None
    kernel = None if anatomy.why_not_packable(model) else kernels_for(backend.device)[0]
    is_rounded = getattr(anatomy.base_of(model), "is_loaded_in_4bit", False)
    fuses = kernel is not None and not (head_runs_once or is_rounded or torch.is_autocast_enabled(backend.device.type))
    parts = Parts(kernel=kernel, label_logits=True, fused_layers=fuses, head_runs_once=head_runs_once)
    tuned_model = TunedModel(model, parts)
    return _fitted(tuned_model, options, training_arguments, backend, free_bytes, shards=shards)


def _fitted(
    tuned_model: TunedModel,
    options: TunedPathOptions,
    training_arguments: Any,
    backend: Backend,
    free_bytes: int,
    *,
    shards: int,
) -> TunedPath:
    base, parts = anatomy.base_of(tuned_model.model), tuned_model.parts
    always_recomputes = compat.asks_for_recomputation(training_arguments) or compat.is_recomputing(base)
    budget = options.token_budget or choose_token_budget(
        tuned_model.model,
        free_bytes,
        recomputes=always_recomputes,
        all_logits=parts.head_runs_once or not parts.label_logits,
        fused=parts.fused_layers and not torch.is_autocast_enabled(backend.device.type),
        shards=shards,
    )
    return TunedPath(
        tuned_model,
        Limits(budget, backend.saturating_tokens),
        recomputes_long_rows=(
            options.gradient_checkpointing is None and not always_recomputes and base.supports_gradient_checkpointing
        ),
    )


def _why_arguments_forbid(training_arguments: Any) -> str | None:
    if training_arguments.neftune_noise_alpha:
        return "NEFTune's noise depends on the padded length"
    if training_arguments.torch_compile:
        return "torch_compile is on"
    if training_arguments.use_liger_kernel:
        return "use_liger_kernel is on"
    return None
