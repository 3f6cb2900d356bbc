"""The plain path under SFT: the stock Trainer's own steps, with each batch weighted by its share of the labels.

Every loss is taken as its batch's own mean. The Trainer guesses from `forward`'s signature who divides by the number of
accumulated batches, and is wrong for a `**kwargs` forward that ignores the count. Passing the batch's own count makes
both conventions agree, and the weight is applied here.
"""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ftswift.checkpoint.resume import rng
from ftswift.fast.self_check import eval_mode_and_forked_rng
from ftswift.trainer.bucketing import BucketPadder
from ftswift.trainer.labels import LabelCounter, TokenStats
from ftswift.trainer.loss_probe import why_not_a_label_mean
from ftswift.trainer.metrics import TrainingMetrics
from ftswift.trainer.overrides import is_overridden, overridden_step_method
from ftswift.utils import compat
from ftswift.utils.trainer_protocol import PublicTrainer
from ftswift_backends.base import Backend

logger = logging.getLogger(__name__)


class PlainStep:
    """Runs batches through the stock `training_step` and `prediction_step`, so that any model and loss work."""

    def __init__(
        self,
        trainer: PublicTrainer,
        backend: Backend,
        labels: LabelCounter,
        metrics: TrainingMetrics,
        prepare_inputs: Callable[[Any], Any],
    ) -> None:
        self._trainer, self._backend, self._labels, self._metrics = trainer, backend, labels, metrics
        self._prepare_inputs = prepare_inputs
        self._loss_is_label_mean: bool | None = None

    def train(
        self,
        model: nn.Module,
        stock_step: Callable[[Any, Any], Tensor],
        num_items_in_batch: Any,
        batch_size: int,
        batch: Any,
        step_labels: float | None,
    ) -> Tensor:
        """Runs one batch's forward and backward pass. `step_labels` counts the step's labels over all ranks."""
        trainer, backend = self._trainer, self._backend
        labels, is_weighted = self._labels.count(batch), step_labels is not None and self.weights_by_labels()
        batch = self._in_fixed_shape(batch, batch_size)
        with (
            self._labels.recording_accuracy(model, batch, self._metrics.token_stats),
            backend.accumulate(model, trainer.accelerator, last=True),
        ):
            if labels is None or not (is_weighted or (labels == 0 and backend.ranks.size > 1)):
                return stock_step(batch, num_items_in_batch)
            zero = torch.zeros((), device=trainer.args.device)
            if not (labels or backend.waits_for_every_pass):
                return zero
            weight = labels / (step_labels or 1) * backend.ranks.size  # the engines average over the ranks
            with compat.loss_weighted(trainer, weight), self._counting_per_batch():
                loss = stock_step(batch, torch.full((), labels or 1, device=trainer.args.device))
            return loss if labels else zero

    def evaluate(
        self,
        model: nn.Module,
        stock_step: Callable[[nn.Module, Any], Any],
        batch: Any,
        stats: TokenStats,
        *,
        loss_only: bool,
        counts_labels: bool,
    ) -> Any:
        """Runs one validation batch, adds it to `stats`, and returns what `prediction_step` does."""
        trainer, labels = self._trainer, self._labels.count(batch)
        if loss_only:
            batch = self._in_fixed_shape(batch, trainer.args.eval_batch_size)
        with (
            self._counting_per_batch() if counts_labels and self.weights_by_labels() else nullcontext(),
            self._labels.recording_accuracy(model, batch, stats),
            self._backend.forward_only(model) as module,
        ):
            result = stock_step(module, batch)
        has_own_scale = is_overridden(trainer, "prediction_step") or compat.declares_loss_scale(trainer)
        if labels and result[0] is not None and not has_own_scale and self._loss_is_label_mean is not False:
            stats.add_loss(result[0], labels)
        return result

    def weights_by_labels(self) -> bool:
        """Tells whether each batch's loss is a mean over its labels, to be weighted by their share of the step's.

        A `compute_loss_func` divides by the step's count itself. A router's balance loss is weighted with its batch,
        where transformers would add it whole for each.
        """
        trainer = self._trainer
        return (
            self._backend.stock_steps_reason is None
            and self._loss_is_label_mean is not False
            and trainer.compute_loss_func is None
            and not compat.declares_loss_scale(trainer)
        )

    def probe_custom_loss(self, loader: Any, *, training: bool) -> None:
        """Finds out, once, whether a user's `compute_loss` is a mean over labels. If it is not, one line says so.

        The model, the random state and the logged metrics are left as they were.
        """
        trainer, model = self._trainer, self._trainer.model
        if self._loss_is_label_mean is not None or not (
            is_overridden(trainer, "compute_loss") and self.weights_by_labels()
        ):
            return
        is_half = trainer.args.bf16 or trainer.args.fp16 or any(p.element_size() < 4 for p in model.parameters())
        with (
            rng.preserving_host_rng(),
            eval_mode_and_forked_rng(model),
            torch.no_grad(),
            self._metrics.separate_means(),
        ):
            model.training = training  # for a loss that asks; every dropout layer is off
            reason = why_not_a_label_mean(loader, self._batch_loss, self._labels.count, half_precision=is_half)
        if reason := self._backend.ranks.first_of(reason):
            logger.warning("Your compute_loss %s, so batches keep transformers' own scaling.", reason)
        self._loss_is_label_mean = reason is None

    def _batch_loss(self, batch: Any) -> float:
        trainer = self._trainer
        labels = torch.tensor(self._labels.count(batch), device=trainer.args.device)
        with (
            self._counting_per_batch(),
            self._backend.forward_only(trainer.model_wrapped) as model,
            trainer.compute_loss_context_manager(),
        ):
            return float(trainer.compute_loss(model, self._prepare_inputs(batch), num_items_in_batch=labels).mean())

    def _counting_per_batch(self) -> AbstractContextManager[None]:
        """Keeps the Trainer from treating a batch's label count as one over all ranks."""
        return compat.override_attr(self._trainer.args, "average_tokens_across_devices", False)

    def _in_fixed_shape(self, batch: Any, batch_size: int) -> Any:
        if not self._backend.is_lazy:
            return batch
        batch = self._padder.pad(batch, batch_size)
        return batch if overridden_step_method(self._trainer) else self._padder.with_causal_mask(batch)

    @cached_property
    def _padder(self) -> BucketPadder:
        return BucketPadder(self._trainer.model, self._trainer.args.device)
