"""Our part of a training step, top to bottom:

    step batch -> objective.prepare -> micro-batches -> forward -> objective.loss -> backward

Gradient clipping and the optimizer's update stay the Trainer's. The step starts from the Trainer's padded batches, not
from a loader of ours, so it serves any collator, and row order, workers and resuming stay the Trainer's too.
"""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from accelerate.data_loader import DataLoaderShard
from accelerate.utils.memory import clear_device_cache
from torch import Tensor, nn

from ftswift.data.collation import COLUMNS, GROUP_IDS
from ftswift.objectives.base import Objective
from ftswift.objectives.batch import StepBatch
from ftswift.trainer.labels import LabelCounter, TokenStats
from ftswift.trainer.metrics import TrainingMetrics
from ftswift.trainer.objective_checks import (
    check_trainer_supports,
    checked_denominator,
    checked_loss,
    checked_prepare,
    refuse_grouped_predictions,
)
from ftswift.trainer.oom_retry import OomRetry
from ftswift.trainer.optimizer_setup import OptimizerSetup
from ftswift.trainer.overrides import is_overridden, overridden_step_method
from ftswift.trainer.path_selection import PathSelector
from ftswift.trainer.plain_step import PlainStep
from ftswift.trainer.policy import MicroBatchPlan, ModelPolicy
from ftswift.utils.trainer_protocol import PublicTrainer
from ftswift_backends.base import Backend

PlainStepCall = Callable[[Any, float | None], Tensor]
"""Runs a batch through the stock `training_step`, given the step's labels over all ranks."""


class StepRunner:
    """Runs the forward and backward passes of each training step, and the forward passes of validation.

    A batch that the tuned path cannot take falls back on `PlainStep` under SFT, where the model or the user's
    `compute_loss` defines the loss. Any other objective gets its log-probabilities from a plain forward pass.
    """

    def __init__(
        self,
        trainer: PublicTrainer,
        backend: Backend,
        objective: Objective,
        paths: PathSelector,
        plain_step: PlainStep,
        labels: LabelCounter,
        metrics: TrainingMetrics,
        optimizer: OptimizerSetup,
    ) -> None:
        self._trainer, self._backend, self._objective, self._paths = trainer, backend, objective, paths
        self._plain_step, self._labels, self._metrics, self._optimizer = plain_step, labels, metrics, optimizer
        # Listed once: each walk through an adapted model takes milliseconds, which a small model's GPU step waits for.
        self._modules: list[nn.Module] | None = None
        self._parameters: list[nn.Parameter] | None = None
        # The state of the current step.
        self._unprepared: Sequence[Any] = ()
        self._prepared: deque[StepBatch] = deque()
        self._denominator: float | None = None
        self._retry: OomRetry | None = None

    @property
    def uses_logprobs(self) -> bool:
        """Whether the objective is another than SFT's, so that neither the model's loss nor the stock step applies."""
        return self._objective.needs != "cross_entropy"

    @property
    def has_validation_loss(self) -> bool:
        """Whether the objective's loss means anything in validation."""
        return self._objective.has_validation_loss

    @property
    def extra_columns(self) -> list[str]:
        """The data set's columns that the Trainer must keep for the objective."""
        return [*self._objective.columns, GROUP_IDS, COLUMNS] if self.uses_logprobs else []

    @property
    def needs_stock_count(self) -> bool:
        """Whether the stock step may need the Trainer's own `num_items_in_batch` for the current step."""
        return not self.uses_logprobs and (self._denominator is None or not self._keeps_batches_on_host())

    def check_objective(self) -> None:
        """Checks the trainer again, since a subclass may have changed it after the mixin's constructor."""
        check_trainer_supports(self._objective, self._trainer, self._backend)

    def begin_training(self, model: nn.Module, loader: Any) -> None:
        """Sets up for a call of `train`, once the engine has wrapped the model."""
        self.check_objective()
        backend = self._backend
        # Any other engine replaces parameters as it runs.
        is_stable = backend.stock_steps_reason is None and not backend.manages_state
        self._modules = list(model.modules()) if is_stable else None
        self._parameters = list(model.parameters()) if is_stable else None
        if self._trainer.args.gradient_accumulation_steps > 1 or backend.ranks.size > 1:
            self._plain_step.probe_custom_loss(loader, training=True)
        if isinstance(loader, DataLoaderShard) and (self.uses_logprobs or self._keeps_batches_on_host()):
            loader.device = None  # a batch is planned on the host, while the device is still at the last step
        self._objective.begin_training(self._policy(model))

    def begin_step(self, batches: Sequence[Any]) -> None:
        """Takes this rank's batches of the next optimizer step. Every rank must call it."""
        if self.uses_logprobs:
            # `prepare` waits for the first batch: a resumed Trainer restores the random state only after this call.
            self._unprepared, self._prepared = batches, deque()
        else:
            self._denominator = self._sum_over_ranks([self._labels.count(batch) for batch in batches])
        # Other ranks would wait for ever, and layer-wise updates cannot be taken back.
        may_retry = not (self._backend.waits_for_every_pass or self._backend.is_lazy)
        may_retry &= self._optimizer.layerwise_optimizer is None and bool(batches)
        has_retry = may_retry and self._paths.has_tuned_path(self.model_inputs(batches[0]))
        self._retry = OomRetry(self._trainer, self._paths, self._metrics) if has_retry else None

    def train_batch(self, model: nn.Module, batch: Any, plain_step: PlainStepCall) -> Tensor:
        """Runs the step's next batch, and returns its share of the step's loss."""
        if self.uses_logprobs:
            if not self._prepared:
                self._prepare_step(model, self._unprepared or [batch])
            batch = self._prepared.popleft()
        self._metrics.count_tokens(batch.inputs if self.uses_logprobs else batch)
        run = partial(self._forward_backward, model, batch, plain_step)
        with self._metrics.means.recording_extra_losses(model):
            return self._retry.run(run) if self._retry else run()

    def _prepare_step(self, model: nn.Module, batches: Sequence[Any]) -> None:
        if self._trainer.compute_metrics is not None:  # now, and not at the first validation
            refuse_grouped_predictions(batches[0])
        self._unprepared = ()
        self._prepared = deque(self._prepare(model, batches, training=True))
        self._denominator = self._sum_over_ranks(
            [checked_denominator(self._objective, batch) for batch in self._prepared]
        )

    def _forward_backward(self, model: nn.Module, batch: Any, plain_step: PlainStepCall) -> Tensor:
        trainer, backend, policy = self._trainer, self._backend, self._policy(model)
        micro_batches = self._split(policy, batch, single=self._optimizer.layerwise_optimizer is not None)
        with self._optimizer.updating_in_backward():
            if micro_batches is None or self._denominator is None:
                return plain_step(batch, self._denominator)
            self._enter_training_mode(model)
            # The engines average over the ranks.
            scale = backend.ranks.size / self._denominator if self._denominator else 0.0
            total = torch.zeros((), device=trainer.args.device)
            for micro_batch in micro_batches:
                with (
                    self._retry.watching(micro_batch.tuned) if self._retry else nullcontext(),
                    micro_batch.patched(),
                    backend.accumulate(model, trainer.accelerator, last=micro_batch is micro_batches[-1]),
                ):
                    loss = self._loss(policy, model, micro_batch, self._metrics.token_stats) * scale
                    backend.backward(loss, trainer.accelerator)
                total += loss.detach()
        if (interval := trainer.args.torch_empty_cache_steps) and trainer.state.global_step % interval == 0:
            clear_device_cache()
        return total

    def _loss(self, policy: ModelPolicy, model: nn.Module, micro_batch: MicroBatchPlan, stats: TokenStats) -> Tensor:
        """Returns the objective's loss, summed over one micro-batch."""
        device, objective = self._trainer.args.device, self._objective
        if not micro_batch.rows:  # a dummy pass, which only keeps step with the other ranks
            return policy.forward(model, micro_batch, objective.needs)[0].sum().to(device) * 0
        batch = micro_batch.batch.select(micro_batch.rows)
        on_device = batch.to(device) if self.uses_logprobs else batch
        logit_loss = objective.logit_loss(on_device) if objective.needs == "logits" else None
        outputs, correct = policy.forward(model, micro_batch, objective.needs, logit_loss)
        loss, metrics = checked_loss(objective, outputs.to(device), on_device)
        if objective.needs != "scores" and objective.has_validation_loss:
            stats.add_accuracy(correct, batch.num_labels)
        elif (is_right := (metrics := dict(metrics)).pop("acc", None)) is not None:  # only the objective can tell
            stats.add_accuracy(is_right.sum(), is_right.numel())
        self._metrics.means.record_elements(metrics)
        return loss

    def clip_gradients(self) -> Tensor | None:
        """Clips the gradients and returns their norm, or returns None to leave that to the Trainer."""
        accelerator, max_norm = self._trainer.accelerator, self._trainer.args.max_grad_norm
        if self._parameters is None:
            return self._backend.clip_gradients(accelerator, max_norm)
        return accelerator.clip_grad_norm_(self._parameters, max_norm)

    @torch.no_grad()
    def evaluate_batch(self, model: nn.Module, batch: Any, stats: TokenStats) -> Tensor | None:
        """Adds a validation batch to `stats` and returns its mean loss, or None if it needs the stock step."""
        if self.uses_logprobs:
            (batch,) = self._prepare(model, [batch], training=False)
        policy = self._policy(model)
        micro_batches = self._split(policy, batch, single=False)
        if micro_batches is None or not (micro_batches or self.uses_logprobs):
            return None
        total = torch.zeros((), device=self._trainer.args.device)
        for micro_batch in micro_batches:
            with micro_batch.patched(), self._backend.forward_only(model) as module:
                total += self._loss(policy, module, micro_batch, stats)
        count = checked_denominator(self._objective, micro_batches[0].batch) if micro_batches else 0
        stats.add_loss(mean := total / count if count else total * 0, count)
        return mean

    def _prepare(self, model: nn.Module, collated: Sequence[Any], *, training: bool) -> list[StepBatch]:
        columns, causal = self._objective.columns, self._labels.causal
        batches = [StepBatch.from_collated(each, columns, causal=causal, training=training) for each in collated]
        batches = checked_prepare(self._objective, batches, self._policy(model))
        for batch in batches:
            self._metrics.means.record_elements(batch.metrics)
        return self._with_totals(batches)

    def _with_totals(self, batches: list[StepBatch]) -> list[StepBatch]:
        """Adds up the objective's `step_totals`. Every rank must call it."""
        trained = [batch.select(rows) for batch in batches if (rows := batch.trained_rows())]
        totals: Counter[str] = Counter()
        for of_rank in self._backend.ranks.all_gather([dict(self._objective.step_totals(each)) for each in trained]):
            for sums in of_rank:
                totals.update(sums)
        return [replace(batch, totals=dict(totals)) for batch in batches]

    def _split(self, policy: ModelPolicy, batch: Any, *, single: bool) -> list[MicroBatchPlan] | None:
        """Returns None for an SFT batch that needs the stock step."""
        if self.uses_logprobs:
            return policy.split(batch, single=single)
        if (plan := self._paths.plan(batch, single=single)) is None or not self._plain_step.weights_by_labels():
            return None
        return MicroBatchPlan.on_tuned_path(StepBatch.from_collated(batch, causal=self._labels.causal), *plan)

    def _sum_over_ranks(self, counts: list[Any]) -> float | None:
        """Returns None if any batch on any rank could not be counted."""
        counts = [count for of_rank in self._backend.ranks.all_gather(counts) for count in of_rank]
        return None if None in counts else sum(counts)

    def _policy(self, model: nn.Module) -> ModelPolicy:
        return ModelPolicy.for_trainer(self._trainer, self._backend, self._paths, model, self._objective.temperature)

    def model_inputs(self, batch: Any) -> Any:
        """Returns a collated batch without the entries that are only for the objective."""
        if not self.uses_logprobs:
            return batch
        return StepBatch.from_collated(batch, self._objective.columns, causal=self._labels.causal).inputs

    def _enter_training_mode(self, model: nn.Module) -> None:
        if self._modules is None or not all(module.training for module in self._modules):
            model.train()
        if callable(train := getattr(self._trainer.optimizer, "train", None)):  # schedule-free optimizers have modes
            train()

    def _keeps_batches_on_host(self) -> bool:
        """Whether nothing of the user's, or of the stock step, expects the batches on the device."""
        has_user_code = overridden_step_method(self._trainer) or is_overridden(self._trainer, "get_batch_samples")
        return self._paths.is_enabled and self._plain_step.weights_by_labels() and not has_user_code
