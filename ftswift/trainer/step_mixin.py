"""The part of `SwiftMixin` that runs a training or validation batch."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ftswift import compat
from ftswift.fast.anatomy import why_not_a_language_model
from ftswift.fast.path import Pass, TunedPath
from ftswift.trainer.buckets import Buckets
from ftswift.trainer.divergence import DivergenceGuard
from ftswift.trainer.labels import LabelReader, Tally
from ftswift.trainer.meter import Meter
from ftswift.trainer.optimizer_mixin import OptimizerMixin
from ftswift.trainer.retrying import StepRetry
from ftswift.trainer.routing import Router

TUNED_INPUT = "ftswift_micro_batch"


class StepMixin(OptimizerMixin):
    _router: Router
    _labels: LabelReader
    _meter: Meter
    _guard: DivergenceGuard
    _evaluated: Tally
    _step_labels: int | None = None
    """Over all ranks."""
    _retry: StepRetry | None = None

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        batches, num_items = super().get_batch_samples(epoch_iterator, num_batches, device)
        by_rank = self._backend.ranks.gather([self._labels.count(batch) for batch in batches])
        counts = [count for own in by_rank for count in own]
        self._step_labels = None if None in counts else sum(filter(None, counts))
        # Other ranks would wait for ever, and layer-wise updates cannot be taken back.
        may_retry = not (self._is_one_of_several or self._backend.is_lazy or self._layer_wise)
        self._retry = StepRetry.from_here(self) if may_retry and batches and self._router.has_path() else None
        return batches, num_items

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        self._meter.count_tokens(inputs)
        batch = partial(self._batch_step, model, inputs, num_items_in_batch)
        loss = self._retry.run(batch) if self._retry else batch()
        self._guard.watch(loss)
        return loss

    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if TUNED_INPUT in inputs:
            return inputs[TUNED_INPUT](model)
        return super().compute_loss(model, inputs, *args, **kwargs)

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        is_tallied = self._tallies_validation()
        if is_tallied:
            inputs = self._without_repeated_rows(inputs)
        labels = self._labels.count(inputs)
        if prediction_loss_only and (plan := self._router.plan(inputs)) and (labels or self._is_one_of_several):
            path, passes = plan
            loss = torch.zeros((), device=self.args.device)
            for one in passes:
                with torch.no_grad(), path.engaged(one), self._backend.evaluating(self, model) as called:
                    loss += self._tuned_loss(path, one, self._evaluated, called) * (one.labels / (labels or 1))
            result = loss, None, None
        else:
            if prediction_loss_only:
                inputs = self._in_fixed_shape(inputs, self.args.eval_batch_size)
            with (
                self._counting_own_labels() if is_tallied and self._router.weighs_by_labels() else nullcontext(),
                self._labels.scoring(model, inputs, self._evaluated),
                self._backend.evaluating(self, model) as called,
            ):
                result = super().prediction_step(called, inputs, prediction_loss_only, *args, **kwargs)
        if labels and result[0] is not None and self._router.averages_validation_by_labels():
            self._evaluated.add_loss(result[0], labels)
        return result

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self._backend.end_step()
        if self.control.should_log:
            self._meter.pool()
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _tallies_validation(self) -> bool:
        """With several ranks, only where the rows that even out the last batch can be left out."""
        alone = self._backend.ranks.size == 1
        return self._backend.why_stock_steps is None and (alone or not why_not_a_language_model(self.model))

    @property
    def _is_one_of_several(self) -> bool:
        """Then a pass cannot be skipped: the engine or the other ranks wait for it."""
        return self._backend.ranks.size > 1 or self._backend.in_lockstep

    def _set_budget(self, budget: int) -> None:
        self._router.set_budget(budget)

    def _batch_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any) -> Tensor:
        labels, plan = self._labels.count(inputs), self._router.plan(inputs, whole=self._layer_wise is not None)
        is_weighted = self._step_labels is not None and self._router.weighs_by_labels()
        with self._updating():
            if is_weighted and plan is not None:
                return self._tuned_step(model, *plan)
            inputs = self._in_fixed_shape(inputs, self._train_batch_size)
            with (
                self._labels.scoring(model, inputs, self._meter.since_log),
                self._backend.accumulating(self, model, last=True),
            ):
                if labels is not None and (is_weighted or (labels == 0 and self._backend.ranks.size > 1)):
                    return self._weighted_step(model, inputs, labels)
                return super().training_step(model, inputs, num_items_in_batch)

    def _tuned_step(self, model: nn.Module, path: TunedPath, passes: list[Pass]) -> Tensor:
        loss = torch.zeros((), device=self.args.device)
        for one in passes:
            inputs = {TUNED_INPUT: partial(self._tuned_loss, path, one, self._meter.since_log)}
            with (
                self._retry.watching(path, one) if self._retry else nullcontext(),
                path.engaged(one),
                self._backend.accumulating(self, model, last=one is passes[-1]),
            ):
                loss += self._weighted_step(model, inputs, one.labels)
        return loss

    def _tuned_loss(self, path: TunedPath, one: Pass, tally: Tally, wrapped: nn.Module) -> Tensor:
        with self.accelerator.autocast():
            result = path.tuned_model(one.micro_batch, wrapped if self._is_one_of_several else None)
        if one.labels:
            tally.add_hits(result.correct, one.labels)
        return result.total.to(self.args.device) / len(one.micro_batch.targets)

    def _weighted_step(self, model: nn.Module, inputs: Any, labels: int) -> Tensor:
        """Told the batch's own count, a loss is the batch's mean whether or not it uses that count."""
        nothing = torch.zeros((), device=self.args.device)
        if not (labels or self._is_one_of_several):
            return nothing
        share = labels / (self._step_labels or 1) * self._backend.ranks.size  # the engines average over ranks
        with compat.loss_weighted(self, share), self._counting_own_labels():
            loss = super().training_step(model, inputs, torch.tensor(labels or 1, device=self.args.device))
        return loss if labels else nothing

    def _counting_own_labels(self) -> AbstractContextManager[None]:
        return compat.meanwhile(self.args, "average_tokens_across_devices", False)

    def _without_repeated_rows(self, batch: Any) -> Any:
        """accelerate fills the ranks' last batches up with rows from the start."""
        loading, ranks = self.accelerator.gradient_state, self._backend.ranks
        if ranks.size == 1 or not loading.end_of_dataloader or loading.remainder <= 0:
            return batch
        return self._labels.with_only_first_rows(batch, lambda rows: loading.remainder - ranks.rank * rows)

    def _in_fixed_shape(self, batch: Any, rows: int) -> Any:
        if not self._backend.is_lazy:
            return batch
        batch = self._buckets.padded(batch, rows)
        return batch if self._router.customised_step() else self._buckets.with_ready_mask(batch)

    @cached_property
    def _buckets(self) -> Buckets:
        return Buckets(self.model, self.args.device)
