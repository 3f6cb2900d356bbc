"""A few short rows, run through a model on the plain path and on the tuned one, and what differs between them."""

import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, cycle, islice
from typing import Any

import torch
from torch import Tensor, nn

from ftswift.data.collation import PaddingCollator
from ftswift.data.images.processor import VisionProcessor
from ftswift.data.templates.encoder import IGNORE_INDEX, Example
from ftswift.fast import accuracy
from ftswift.fast.autograd_functions import Executor
from ftswift.fast.batching import TokenLimits
from ftswift.fast.float32 import in_float32, uses_tf32
from ftswift.fast.kernels.attention import EAGER_ATTENTION, AttentionKernel
from ftswift.fast.layers import Fusion, fused_forwards, is_compilable
from ftswift.fast.tuned_model import Optimizations, TunedModel
from ftswift.models import introspection
from ftswift.utils import compat
from ftswift.utils.errors import one_line
from ftswift_backends.ranks import Ranks

logger = logging.getLogger(__name__)

# Relative errors allowed in the whole model's losses and gradient.
FULL_PRECISION_TOLERANCES = (2e-5, 2e-3)
# Rounding alone comes near these, so they only catch parts that are wrongly joined. `accuracy.py` judges the parts.
HALF_PRECISION_TOLERANCES = (3e-2, 0.3)
WIDENED_LOSS_TOLERANCE = 2e-4
WATCHED_PARAMETERS = 4
TRIAL_TOKENS = 48


@dataclass(frozen=True)
class _Outcome:
    losses: Tensor
    """Each label's, then the mean that the model reports."""
    gradient: Tensor


class PathComparison:
    """Make it, and ask it, with dropout off and under the run's autocast."""

    def __init__(
        self,
        model: nn.Module,
        rows: Sequence[Sequence[int]],
        vision: VisionProcessor | None,
        smoothing: float,
        *,
        sharded_over: Ranks | None = None,
    ) -> None:
        """`rows` are the tokens of real text: on random ones, half precision is too far from fp32 to judge by."""
        self._model, self._vision, self._smoothing, self._sharded_over = model, vision, smoothing, sharded_over
        rows = sharded_over.broadcast(rows) if sharded_over else rows
        self._base = base = introspection.unwrap_peft(model)
        self._host_batch = _trial_batch(base, rows, vision)
        self._batch = {name: tensor.to(base.device) for name, tensor in self._host_batch.items()}
        self._watched = _watched_parameters(model) if torch.is_grad_enabled() else []
        self._dtype = introspection.compute_dtype(model, base.device)
        self._rounds = self._dtype != torch.float32 or uses_tf32(base.device)
        self._rounds |= any(vars(layer).get("compute_dtype") not in (None, torch.float32) for layer in model.modules())
        self._tolerances = HALF_PRECISION_TOLERANCES if self._rounds else FULL_PRECISION_TOLERANCES
        self.fault: str | None = None
        try:
            self._logits, self._targets, output = self._run_plain()
            self._plain = self._outcome(self._losses(self._logits), output.loss)
            if introspection.may_have_own_loss(output) or self._adds_to_loss_in_training():
                self.fault = "the model computes a loss of its own"
        except Exception as error:  # noqa: BLE001 - the real batch will show whether the model works at all
            self.fault = f"the model rejects a plain batch of tokens ({one_line(error, 100)})"

    def find_mismatch(self, optimizations: Optimizations) -> str | None:
        checks: list[Callable[[Optimizations], str | None]] = [self._check_whole_model]
        # In fp32 on a CPU the whole model's check is exact, and the project's tests run those very kernels.
        if self._rounds or self._base.device.type != "cpu" or optimizations.executor.compiler:
            checks = [self._check_loss, self._check_attention, self._check_layers, *checks]
        return next(filter(None, (self._fault_by(check, optimizations) for check in checks)), None)

    def _fault_by(self, check: Callable[[Optimizations], str | None], optimizations: Optimizations) -> str | None:
        torch.clear_autocast_cache()  # before torch 2.11, a cast that was cached without gradients stays without
        try:
            fault = check(optimizations)
        except Exception as error:  # an unknown architecture or device can fail in any way
            logger.debug("The self-check failed.", exc_info=True)
            fault = one_line(error, 100)
        # Each pass gathers sharded weights, so every rank must go on to the same trials.
        return self._sharded_over.first_of(fault) if self._sharded_over else fault

    def _check_whole_model(self, optimizations: Optimizations) -> str | None:
        tuned, (for_loss, for_gradient) = self._run_tuned(optimizations), self._tolerances
        layout_alone = _unfused(optimizations, EAGER_ATTENTION if optimizations.attention else None)
        return (
            _difference("loss", tuned.losses, self._plain.losses, for_loss)
            or _difference("gradient", tuned.gradient, self._plain.gradient, for_gradient)
            or (self._check_layout(layout_alone) if self._rounds else None)
        )

    def _check_layout(self, optimizations: Optimizations) -> str | None:
        """Packing and the labels' logits again, in fp32, where a slight leak between rows shows."""
        if self._widened_losses is None:
            return None
        with torch.no_grad(), in_float32(self._model, self._base.device), compat.without_amp_wrapper(self._model):
            return _difference(
                "loss", self._run_tuned(optimizations).losses, self._widened_losses, WIDENED_LOSS_TOLERANCE
            )

    @cached_property
    def _widened_losses(self) -> Tensor | None:
        """None for a model that cannot run in fp32."""
        base = self._base
        if self._sharded_over or (
            getattr(base, "is_quantized", False) and not getattr(base, "is_loaded_in_4bit", False)
        ):
            return None
        config = base.config.get_text_config()
        attention = "sdpa" if config._attn_implementation == "sdpa" else "eager"
        with (
            torch.no_grad(),
            in_float32(self._model, base.device) as mode,
            compat.without_amp_wrapper(self._model),
            compat.override_attr(config, "_attn_implementation_internal", attention),
        ):
            try:
                logits, _, output = self._run_plain()
            except RuntimeError as error:
                logger.debug("The model does not run in fp32: %s", one_line(error))
                return None
            return None if mode.has_rounded else self._outcome(self._losses(logits), output.loss).losses

    def _check_loss(self, optimizations: Optimizations) -> str | None:
        logits = self._logits.to(self._dtype)
        return accuracy.first_fault(
            [accuracy.check_loss(optimizations.executor.kernels, logits, self._targets, self._smoothing)]
        )

    def _check_attention(self, optimizations: Optimizations) -> str | None:
        if (kernel := optimizations.attention) is None or kernel is EAGER_ATTENTION:
            return None
        with torch.no_grad():
            self._run_tuned(Optimizations(attention=(recorder := accuracy.RecordingAttention())))
        calls = accuracy.spread_sample(recorder.calls)
        has_window = getattr(self._base.config.get_text_config(), "sliding_window", None)
        for window in (None, accuracy.TRIAL_WINDOW) if has_window else (None,):
            reports = [accuracy.check_attention(kernel, inputs, replace(each, window=window)) for inputs, each in calls]
            if fault := accuracy.first_fault(reports):
                return fault
        return None

    def _check_layers(self, optimizations: Optimizations) -> str | None:
        """Each is checked inside the model's own pass, where its input is real and sharded weights are whole."""
        if not optimizations.fused_lora:
            return None
        fusion = Fusion(
            executor=optimizations.executor, whole_layers=optimizations.fused_layers, dropout_seed=accuracy.DROPOUT_SEED
        )
        forwards = fused_forwards(self._base.get_decoder(), fusion)
        reports: dict[type, list[accuracy.Report]] = {type(layer): [] for layer in forwards}

        def check(layer: nn.Module, arguments: tuple[Tensor, ...], keywords: dict[str, Any]) -> None:
            hooks[layer].remove()  # one call is enough
            if arguments[0].numel():  # an expert may have no token
                drops = not is_compilable(layer)
                reports[type(layer)] += [
                    accuracy.check_layer(layer, forwards[layer], arguments[0], keywords, drops=drops)
                ]

        with ExitStack() as stack, torch.no_grad():
            hooks = {
                layer: stack.enter_context(layer.register_forward_pre_hook(check, with_kwargs=True))
                for kind in reports
                for layer in accuracy.spread_sample([layer for layer in forwards if type(layer) is kind])
            }
            if hooks:
                self._run_tuned(replace(_unfused(optimizations, optimizations.attention), label_mlp=False))
        return next(filter(None, map(accuracy.first_fault, reports.values())), None)

    @torch.no_grad()
    def _adds_to_loss_in_training(self) -> bool:
        """The rest of the check runs without dropout, so it would miss a term that only training has."""
        self._model.train()
        try:
            logits, _, output = self._run_plain()
        finally:
            self._model.eval()
        mean = self._losses(logits).mean()
        # Both come from the same logits, so only a loss that is itself taken in half precision may differ by more.
        tolerance = FULL_PRECISION_TOLERANCES[0] if output.loss.dtype == torch.float32 else self._tolerances[0]
        return bool((output.loss.to(mean.device) - mean).abs() > tolerance * mean)

    def _run_plain(self) -> tuple[Tensor, Tensor, Any]:
        """The labels' logits, the labels, and the model's output."""
        output = self._model(**self._batch, use_cache=False)
        logits, labels = output.logits.detach(), self._batch["labels"].to(output.logits.device)
        if not self._base.config.is_encoder_decoder:
            logits, labels = logits[:, :-1], labels[:, 1:]
        labelled = labels != IGNORE_INDEX
        return logits[labelled], labels[labelled], output

    def _losses(self, logits: Tensor) -> Tensor:
        return nn.functional.cross_entropy(logits.float(), self._targets, reduction="none")

    def _run_tuned(self, optimizations: Optimizations) -> _Outcome:
        tuned = TunedModel(self._model, optimizations, vision=self._vision)
        (micro_batch,) = tuned.split(self._host_batch, TokenLimits(sys.maxsize, sys.maxsize))
        with tuned.patched(micro_batch):
            loss = tuned(micro_batch)
            in_row_order = loss.per_token[micro_batch.label_rows.argsort(stable=True)]
            return self._outcome(in_row_order, loss.total / len(loss.per_token))

    def _outcome(self, each: Tensor, mean: Tensor) -> _Outcome:
        watched = self._watched if torch.is_grad_enabled() else []
        gradients = torch.autograd.grad(mean, watched, materialize_grads=True) if watched else ()
        flat = [gradient.flatten().float().cpu() for gradient in gradients]
        # The mean is weighted like all the labels together, so that a small extra loss term shows.
        losses = torch.cat([each.cpu(), mean.detach().float().cpu().reshape(1) * len(each) ** 0.5])
        return _Outcome(losses, torch.cat([torch.zeros(1), *flat]))


def _unfused(optimizations: Optimizations, attention: AttentionKernel | None) -> Optimizations:
    return replace(optimizations, attention=attention, fused_lora=False, fused_layers=False, executor=Executor())


def _difference(name: str, tuned: Tensor, plain: Tensor, tolerance: float) -> str | None:
    distance, size = (tuned - plain).norm(), plain.norm()
    if distance <= tolerance * size:
        return None
    return f"the {name} differs from the plain path's by {distance / size:.2g} (tolerance {tolerance:g})"


def _trial_batch(base: Any, real_rows: Sequence[Sequence[int]], vision: VisionProcessor | None) -> dict[str, Tensor]:
    """Rows of uneven length; two share a prefix."""
    vocabulary, image = introspection.embedding_shape(base)[0], vision.token_id if vision else None
    text = [token for token in chain(*real_rows) if 0 <= token < vocabulary and token != image]
    # Without text: the middle of a vocabulary holds ordinary tokens, and its ends special ones and padding.
    tokens = list(islice(cycle(text or range(vocabulary // 4, vocabulary // 2)), TRIAL_TOKENS))
    rows = [tokens[:22], tokens[:8] + tokens[22:36], tokens[:1] + tokens[36:]]
    if base.config.is_encoder_decoder:
        return PaddingCollator(0)([Example(input_ids=row, labels=row[4:]) for row in rows])
    examples = [Example(input_ids=row, labels=[IGNORE_INDEX] * 2 + row[2:]) for row in rows]
    if vision is None:
        return PaddingCollator(0)(examples)
    ids, images = vision.dummy_image
    examples[-1]["input_ids"][1:1], examples[-1]["labels"][1:1] = ids, [IGNORE_INDEX] * len(ids)
    return vision.merge_inputs(PaddingCollator(0)(examples), images)


def _watched_parameters(model: nn.Module) -> list[nn.Parameter]:
    """A few from each end, none of them large: a second copy of every gradient might not fit."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    small = [parameter for parameter in trainable if parameter.numel() <= 2**22] or trainable[-1:]
    return small[:WATCHED_PARAMETERS] + small[WATCHED_PARAMETERS:][-WATCHED_PARAMETERS:]
