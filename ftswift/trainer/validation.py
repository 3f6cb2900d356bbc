"""Validation inside a Trainer: means over all labels, whatever the batch size, ranks and number of data sets."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ftswift.models.introspection import why_not_a_language_model
from ftswift.trainer.labels import LabelCounter, TokenStats
from ftswift.trainer.metrics import TrainingMetrics
from ftswift.trainer.objective_checks import refuse_grouped_predictions
from ftswift.trainer.plain_step import PlainStep
from ftswift.trainer.step_runner import StepRunner
from ftswift.utils.trainer_protocol import PublicTrainer
from ftswift_backends.base import Backend

ExtraValidation = Callable[[PublicTrainer, Backend], dict[str, float]]
"""Computes more `eval_` metrics at each validation, such as those of generated answers."""


class Validation:
    """Wraps the Trainer's `evaluate`, `evaluation_loop` and `prediction_step`."""

    def __init__(
        self,
        trainer: PublicTrainer,
        backend: Backend,
        steps: StepRunner,
        plain_step: PlainStep,
        labels: LabelCounter,
        metrics: TrainingMetrics,
        extra_validation: ExtraValidation | None = None,
    ) -> None:
        self._trainer, self._backend, self._steps, self._plain_step = trainer, backend, steps, plain_step
        self._labels, self._metrics, self._extra_validation = labels, metrics, extra_validation
        self._dataset_stats, self._overall_stats = TokenStats(), TokenStats()
        self._extra_metrics: dict[str, float] = {}

    def evaluate(self, stock_evaluate: Callable[[], dict[str, float]], datasets: Any, prefix: str) -> dict[str, float]:
        """Runs one validation. The Trainer calls this again for each of several data sets, under a longer prefix."""
        if self._extra_validation is not None and prefix == "eval":
            self._extra_metrics = self._extra_validation(self._trainer, self._backend)
            if not datasets:
                self._report(self._extra_metrics)
                return self._extra_metrics
        if not isinstance(datasets, dict):
            return stock_evaluate()
        self._overall_stats = TokenStats()
        metrics = stock_evaluate()
        if overall := self._overall_stats.means(f"{prefix}_"):
            overall |= self._extra_metrics_for(prefix)
            self._report(overall)
        return metrics | overall

    def run_loop(self, stock_loop: Callable[[], Any], dataloader: Any, prefix: str) -> Any:
        """Runs over one data set, and adds to the loop's metrics."""
        ranks = self._backend.ranks
        self._steps.check_objective()
        self._plain_step.probe_custom_loss(dataloader, training=False)
        self._dataset_stats = TokenStats()
        with self._metrics.separate_means() as recorded:
            output = stock_loop()
        if not self._steps.has_validation_loss:
            output.metrics.pop(f"{prefix}_loss", None)
        for name, mean in recorded.all_reduce(ranks).take_means().items():
            output.metrics.setdefault(f"{prefix}_{name}", mean)
        if self._counts_labels():
            stats = self._dataset_stats.all_reduce(ranks)
            # The Trainer's mean of batch means changes with the batch size. A user's own accuracy wins.
            means, accuracy = stats.means(f"{prefix}_"), f"{prefix}_acc"
            output.metrics.update({k: v for k, v in means.items() if k != accuracy or k not in output.metrics})
            self._overall_stats.add(stats)
        output.metrics.update(self._extra_metrics_for(prefix))
        return output

    def run_batch(
        self, model: nn.Module, batch: Any, stock_step: Callable[[nn.Module, Any], Any], *, loss_only: bool
    ) -> Any:
        """Runs one batch, and returns its loss, logits and labels as `prediction_step` does."""
        steps, stats, counts_labels = self._steps, self._dataset_stats, self._counts_labels()
        if steps.uses_logprobs and not loss_only:
            refuse_grouped_predictions(batch)
        if counts_labels:
            batch = self._without_repeated_items(batch)
        with self._metrics.means.recording_extra_losses(model):
            loss = steps.evaluate_batch(model, batch, stats) if loss_only or steps.uses_logprobs else None
            if loss is None:
                return self._plain_step.evaluate(
                    model, stock_step, batch, stats, loss_only=loss_only, counts_labels=counts_labels
                )
        if loss_only:
            return loss, None, None
        with self._backend.forward_only(model) as module:  # `compute_metrics` wants all the logits
            return loss, *stock_step(module, steps.model_inputs(batch))[1:]

    def _counts_labels(self) -> bool:
        """With several ranks, labels are counted only where the rows that even out the last batch can be masked."""
        is_alone = self._backend.ranks.size == 1
        is_managed = self._backend.stock_steps_reason is None
        return is_managed and (
            is_alone or self._steps.uses_logprobs or not why_not_a_language_model(self._trainer.model)
        )

    def _without_repeated_items(self, batch: Any) -> Any:
        """accelerate fills the ranks' last batches with items from the start of the data."""
        loading, ranks = self._trainer.accelerator.gradient_state, self._backend.ranks
        if ranks.size == 1 or not loading.end_of_dataloader or loading.remainder <= 0:
            return batch
        return self._labels.mask_after(batch, lambda items: loading.remainder - ranks.rank * items)

    def _extra_metrics_for(self, prefix: str) -> dict[str, float]:
        return self._extra_metrics if prefix == "eval" else {}

    def _report(self, metrics: dict[str, float]) -> None:
        trainer = self._trainer
        trainer.log(dict(metrics))
        trainer.control = trainer.callback_handler.on_evaluate(trainer.args, trainer.state, trainer.control, metrics)
