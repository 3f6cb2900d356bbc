"""Runs a few short rows through a model on the plain and the tuned path, and describes any difference."""

import logging
import re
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
from ftswift.data.constants import IGNORE_INDEX
from ftswift.data.images.inputs import without_lengths
from ftswift.data.images.processor import VisionProcessor
from ftswift.data.templates.encoder import Example
from ftswift.fast import accuracy
from ftswift.fast.attention import OWN_MASK_REASON, MaskPlaceholder, UnsupportedAttentionError
from ftswift.fast.autograd_functions import Executor
from ftswift.fast.batching import TEXT_INPUTS, MicroBatch, TokenLimits
from ftswift.fast.float32 import in_float32, uses_tf32
from ftswift.fast.kernels.attention import EAGER_ATTENTION, AttentionKernel
from ftswift.fast.layers import Fusion, fused_forwards, is_compilable
from ftswift.fast.loss import LabelLoss
from ftswift.fast.tuned_model import Optimizations, TunedModel
from ftswift.models import introspection
from ftswift.utils import compat
from ftswift_backends.ranks import Ranks

logger = logging.getLogger(__name__)

# Relative errors allowed in the whole model's losses and gradient.
FULL_PRECISION_TOLERANCES = (2e-5, 2e-3)
# Rounding alone comes near these, so they only catch components that are wrongly joined. `accuracy.py` checks each one.
HALF_PRECISION_TOLERANCES = (3e-2, 0.3)
UPCAST_LOSS_TOLERANCE = 2e-4
COMPARED_PARAMETERS = 4
TEST_TOKENS = 48
MIXES_ROWS = (
    "its linear_attention layers would mix rows, so rows of similar length are padded together (only the CUDA kernels "
    "of flash-linear-attention and causal-conv1d take row boundaries)"
)
# How Triton and torch.compile report that they have no compiler.
MISSING_COMPILER = re.compile(r"Failed to find C compiler|No working C\+\+ compiler")


@dataclass(frozen=True)
class _PassResult:
    losses: Tensor
    """Each label's loss, followed by the mean that the model reports."""
    gradient: Tensor


class PathComparison:
    """Holds the plain path's results on a small test batch, and checks sets of optimizations against them.

    Create and use it with dropout off, under the run's autocast. `unsupported_reason` is set if no optimization
    applies.
    """

    def __init__(
        self,
        model: nn.Module,
        rows: Sequence[Sequence[int]],
        vision: VisionProcessor | None,
        smoothing: float,
        *,
        sharded_over: Ranks | None = None,
    ) -> None:
        """`rows` should be the tokens of real text: on random ones, half precision is too far from fp32 to judge."""
        self._model, self._vision, self._smoothing, self._sharded_over = model, vision, smoothing, sharded_over
        rows = sharded_over.broadcast(rows) if sharded_over else rows
        self._base = base = introspection.unwrap_peft(model)
        self._host_batch = _test_batch(base, rows, vision)
        self._batch = {name: tensor.to(base.device) for name, tensor in without_lengths(self._host_batch).items()}
        self._compared = _parameters_to_compare(model) if torch.is_grad_enabled() else []
        self._dtype = introspection.compute_dtype(model, base.device)
        self._is_low_precision = self._dtype != torch.float32 or uses_tf32(base.device)
        self._is_low_precision |= any(
            vars(layer).get("compute_dtype") not in (None, torch.float32) for layer in model.modules()
        )
        self._tolerances = HALF_PRECISION_TOLERANCES if self._is_low_precision else FULL_PRECISION_TOLERANCES
        self.unsupported_reason: str | None = None
        try:
            self._logits, self._targets, output = self._run_plain()
            self._plain = self._pass_result(self._losses(self._logits), output.loss)
            if introspection.may_have_own_loss(output) or self._adds_to_loss_in_training():
                self.unsupported_reason = "the model computes a loss of its own"
        except Exception as error:  # the real batch will show whether the model works at all
            logger.debug("The self-check failed on the plain path.", exc_info=True)
            self.unsupported_reason = _known_cause(error) or "the model does not run on a plain batch of tokens"

    def find_mismatch(self, optimizations: Optimizations) -> str | None:
        """Returns how these optimizations differ from the plain path or fail to run, or None if they match."""
        checks: list[Callable[[Optimizations], str | None]] = [self._check_whole_model]
        # In fp32 on a CPU the whole model's check is exact, and our tests cover the same kernels.
        if self._is_low_precision or self._base.device.type != "cpu" or optimizations.executor.compiler:
            checks = [self._check_loss, self._check_attention, self._check_layers, *checks]
        if optimizations.attention and optimizations.row_boundaries:
            checks = [self._check_rows_stay_apart, *checks]
        return next(filter(None, (self._run_check(check, optimizations) for check in checks)), None)

    def matches_as_a_whole(self, optimizations: Optimizations) -> bool:
        """Leaves out the checks of single components, whose margins are narrow."""
        return self._run_check(self._check_whole_model, optimizations) is None

    def _run_check(self, check: Callable[[Optimizations], str | None], optimizations: Optimizations) -> str | None:
        torch.clear_autocast_cache()  # before torch 2.11, a cast cached under no_grad never gets a gradient
        try:
            mismatch = check(optimizations)
        except Exception as error:  # an unknown architecture or device can fail in any way
            logger.debug("The self-check failed.", exc_info=True)
            mismatch = _known_cause(error) or "the self-check could not run it on this model and device"
        # Each pass gathers sharded weights, so every rank must go on to the same checks.
        return self._sharded_over.first_of(mismatch) if self._sharded_over else mismatch

    @torch.no_grad()
    def _check_rows_stay_apart(self, optimizations: Optimizations) -> str | None:
        """Reverses the first packed row's tokens. No other row's loss may move, which shows even in half precision."""
        tuned = TunedModel(self._model, replace(optimizations, label_mlp=False), vision=self._vision)
        text = {name: tensor[:2] for name, tensor in self._host_batch.items() if name in TEXT_INPUTS}
        (micro_batch,) = tuned.split(text, TokenLimits(sys.maxsize, sys.maxsize))
        assert micro_batch.layout is not None
        ids, end = micro_batch.inputs["input_ids"], micro_batch.layout.segments[0].stop
        changed = {**micro_batch.inputs, "input_ids": torch.cat([ids[:, :end].flip(1), ids[:, end:]], 1)}
        with tuned.patched(micro_batch):
            before, after = (
                tuned(each).per_token.cpu() for each in (micro_batch, replace(micro_batch, inputs=changed))
            )
        later = micro_batch.label_slots >= end
        return MIXES_ROWS if _describe_difference("loss", after[later], before[later], UPCAST_LOSS_TOLERANCE) else None

    def _check_whole_model(self, optimizations: Optimizations) -> str | None:
        tuned, (loss_tolerance, gradient_tolerance) = self._run_tuned(optimizations), self._tolerances
        layout_only = _unfused(optimizations, EAGER_ATTENTION if optimizations.attention else None)
        return (
            _describe_difference("loss", tuned.losses, self._plain.losses, loss_tolerance)
            or _describe_difference("gradient", tuned.gradient, self._plain.gradient, gradient_tolerance)
            or (self._check_layout(layout_only) if self._is_low_precision else None)
        )

    def _check_layout(self, optimizations: Optimizations) -> str | None:
        """Checks packing and label-only logits again in fp32, where even a slight leak between rows shows."""
        if self._fp32_losses is None:
            return None
        with torch.no_grad(), in_float32(self._model, self._base.device), compat.without_amp_wrapper(self._model):
            return _describe_difference(
                "loss", self._run_tuned(optimizations).losses, self._fp32_losses, UPCAST_LOSS_TOLERANCE
            )

    @cached_property
    def _fp32_losses(self) -> Tensor | None:
        """The plain path's losses in fp32, or None for a model that cannot run in fp32."""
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
            except RuntimeError:
                logger.debug("The model does not run in fp32.", exc_info=True)
                return None
            return None if mode.has_rounded else self._pass_result(self._losses(logits), output.loss).losses

    def _check_loss(self, optimizations: Optimizations) -> str | None:
        logits = self._logits.to(self._dtype)
        return accuracy.find_excessive_error(
            [accuracy.check_loss(optimizations.executor.kernels, logits, self._targets, self._smoothing)]
        )

    def _check_attention(self, optimizations: Optimizations) -> str | None:
        if (kernel := optimizations.attention) is None or kernel is EAGER_ATTENTION:
            return None
        with torch.no_grad():
            self._run_tuned(_unfused(optimizations, recorder := accuracy.RecordingAttention()))
        calls = accuracy.sample_evenly(recorder.calls)
        has_window = getattr(self._base.config.get_text_config(), "sliding_window", None)
        for window in (None, accuracy.TEST_WINDOW) if has_window else (None,):
            reports = [
                accuracy.check_attention(kernel, inputs, replace(params, window=window)) for inputs, params in calls
            ]
            if mismatch := accuracy.find_excessive_error(reports):
                return mismatch
        return None

    def _check_layers(self, optimizations: Optimizations) -> str | None:
        """Checks layers during the model's own pass, where their inputs are real and sharded weights are gathered."""
        if not optimizations.fused_lora:
            return None
        fusion = Fusion(
            executor=optimizations.executor,
            decoder_layers=optimizations.fused_layers,
            dropout_seed=accuracy.DROPOUT_SEED,
        )
        forwards = fused_forwards(self._base.get_decoder(), fusion)
        reports: dict[type, list[accuracy.ErrorReport]] = {type(layer): [] for layer in forwards}

        def check(layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
            hooks[layer].remove()  # one call is enough
            if args[0].numel():  # an expert may have no token
                with_dropout = not is_compilable(layer)
                reports[type(layer)] += [
                    accuracy.check_layer(layer, forwards[layer], args[0], kwargs, with_dropout=with_dropout)
                ]

        with ExitStack() as stack, torch.no_grad():
            hooks = {
                layer: stack.enter_context(layer.register_forward_pre_hook(check, with_kwargs=True))
                for layer_class in reports
                for layer in accuracy.sample_evenly([layer for layer in forwards if type(layer) is layer_class])
            }
            if hooks:
                self._run_tuned(replace(_unfused(optimizations, optimizations.attention), label_mlp=False))
        return next(filter(None, map(accuracy.find_excessive_error, reports.values())), None)

    @torch.no_grad()
    def _adds_to_loss_in_training(self) -> bool:
        """Looks for a loss term that only training mode has, which the other checks would miss in eval mode."""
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
        """Returns the labels' logits, the labels, and the model's output."""
        output = self._model(**self._batch, use_cache=False)
        logits, labels = output.logits.detach(), self._batch["labels"].to(output.logits.device)
        if not self._base.config.is_encoder_decoder:
            logits, labels = logits[:, :-1], labels[:, 1:]
        labelled = labels != IGNORE_INDEX
        return logits[labelled], labels[labelled], output

    def _losses(self, logits: Tensor) -> Tensor:
        return nn.functional.cross_entropy(logits.float(), self._targets, reduction="none")

    def _tuned_losses(self, tuned: TunedModel, micro_batch: MicroBatch) -> LabelLoss:
        return tuned(micro_batch)

    def _run_tuned(self, optimizations: Optimizations) -> _PassResult:
        tuned = TunedModel(self._model, optimizations, vision=self._vision)
        micro_batches = tuned.split(self._host_batch, TokenLimits(sys.maxsize, sys.maxsize))
        rows, per_token, mean, gradient = [], [], torch.zeros(()), torch.zeros(1)
        for micro_batch in micro_batches:  # two, where rows with an image are padded
            with tuned.patched(micro_batch):
                loss = self._tuned_losses(tuned, micro_batch)
                share = loss.total / len(self._targets)
                gradient, mean = gradient + self._gradient(share), mean + share.detach()
            rows.append(micro_batch.label_rows)
            per_token.append(loss.per_token.cpu())
        in_row_order = torch.cat(per_token)[torch.cat(rows).argsort(stable=True)]
        return _PassResult(_with_mean(in_row_order, mean), gradient)

    def _pass_result(self, per_token: Tensor, mean: Tensor) -> _PassResult:
        return _PassResult(_with_mean(per_token, mean), self._gradient(mean))

    def _gradient(self, loss: Tensor) -> Tensor:
        compared = self._compared if torch.is_grad_enabled() and loss.requires_grad else []
        gradients = torch.autograd.grad(loss, compared, materialize_grads=True) if compared else ()
        return torch.cat([torch.zeros(1), *(gradient.flatten().float().cpu() for gradient in gradients)])


def _with_mean(per_token: Tensor, mean: Tensor) -> Tensor:
    """The mean is weighted like all the labels together, so that a small extra loss term shows."""
    return torch.cat([per_token.cpu(), mean.detach().float().cpu().reshape(1) * len(per_token) ** 0.5])


def _known_cause(error: Exception) -> str | None:
    """Says in the user's terms why a test pass raised this error, if we can tell."""
    if isinstance(error, UnsupportedAttentionError):
        return str(error)
    if MaskPlaceholder.__name__ in str(error):  # the model's own code used the placeholder as a tensor
        return OWN_MASK_REASON
    if "can't keep packed sequences apart" in str(error):  # older transformers mixes them in silence
        return MIXES_ROWS
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return "the self-check ran out of memory"
    if MISSING_COMPILER.search(str(error)):
        return "no C or C++ compiler was found (install one, or set CC and CXX)"
    return None


def _unfused(optimizations: Optimizations, attention: AttentionKernel | None) -> Optimizations:
    return replace(optimizations, attention=attention, fused_lora=False, fused_layers=False, executor=Executor())


def _describe_difference(name: str, tuned: Tensor, plain: Tensor, tolerance: float) -> str | None:
    distance, norm = (tuned - plain).norm(), plain.norm()
    if distance <= tolerance * norm:
        return None
    return f"the {name} differs from the reference by {distance / norm:.2g} (tolerance {tolerance:g})"


def _test_batch(base: Any, real_rows: Sequence[Sequence[int]], vision: VisionProcessor | None) -> dict[str, Tensor]:
    """Builds three rows of uneven length, of which two share a prefix."""
    vocab_size, media_ids = introspection.embedding_shape(base)[0], vision.media_token_ids if vision else []
    text = [token for token in chain(*real_rows) if 0 <= token < vocab_size and token not in media_ids]
    # Without text: the middle of a vocabulary holds ordinary tokens, and its ends special ones and padding.
    tokens = list(islice(cycle(text or range(vocab_size // 4, vocab_size // 2)), TEST_TOKENS))
    rows = [tokens[:22], tokens[:8] + tokens[22:36], tokens[:1] + tokens[36:]]
    if base.config.is_encoder_decoder:
        return PaddingCollator(0)([Example(input_ids=row, labels=row[4:]) for row in rows])
    examples = [Example(input_ids=row, labels=[IGNORE_INDEX] * 2 + row[2:]) for row in rows]
    if vision is None:
        return PaddingCollator(0)(examples)
    ids, images = vision.dummy_image
    examples[-1]["input_ids"][1:1], examples[-1]["labels"][1:1] = ids, [IGNORE_INDEX] * len(ids)
    return vision.merge_inputs(PaddingCollator(0)(examples), images, keep_lengths=True)


def _parameters_to_compare(model: nn.Module) -> list[nn.Parameter]:
    """Picks a few small parameters from each end of the model: a second copy of every gradient might not fit."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    small = [parameter for parameter in trainable if parameter.numel() <= 2**22] or trainable[-1:]
    return small[:COMPARED_PARAMETERS] + small[COMPARED_PARAMETERS:][-COMPARED_PARAMETERS:]
