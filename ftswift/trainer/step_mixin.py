"""The part of `SwiftMixin` that runs a training or validation batch."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from itertools import islice
from typing import Any

import torch
from accelerate.data_loader import DataLoaderShard
from torch import Tensor, nn

from ftswift.fast.path import ForwardPass, TunedPath
from ftswift.models.introspection import why_not_a_language_model
from ftswift.trainer.bucketing import BucketPadder
from ftswift.trainer.callbacks.divergence import DivergenceGuard
from ftswift.trainer.labels import LabelCounter, TokenStats
from ftswift.trainer.meter import Meter
from ftswift.trainer.model_index import ModelIndex
from ftswift.trainer.oom_retry import StepRetry
from ftswift.trainer.optimizer_mixin import OptimizerMixin
from ftswift.trainer.path_selection import Router, is_overridden
from ftswift.utils import compat

TUNED_INPUT = "ftswift_micro_batch"


class StepMixin(OptimizerMixin):
    _router: Router
    _labels: LabelCounter
    _meter: Meter
    _guard: DivergenceGuard
    _evaluated: TokenStats
    _step_labels: int | None = None
    """Over all ranks."""
    _retry: StepRetry | None = None
    _index: ModelIndex | None = None
    _flops_per_token: int | None = None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # That filter reads each loss back from the device, to hide what the guard stops for.
        with compat.override_attr(self.args, "logging_nan_inf_filter", False):
            return super().train(*args, **kwargs)

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        model, loader = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        is_plain = self._backend.stock_steps_reason is None and not self._backend.manages_state
        self._index, self._flops_per_token = ModelIndex(model) if is_plain else None, None
        if self.args.gradient_accumulation_steps > 1 or self._backend.ranks.size > 1:
            self._router.probe_loss(loader, training=True)
        if isinstance(loader, DataLoaderShard) and self._router.reads_batches_alone():
            loader.device = None  # a batch is planned on the host, while the device is still at the last step
        return model, loader

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        if is_users := is_overridden(self, "get_batch_samples"):
            batches, num_items = super().get_batch_samples(epoch_iterator, num_batches, device)
        else:
            batches, num_items = list(islice(epoch_iterator, num_batches)), None
        by_rank = self._backend.ranks.all_gather([self._labels.count(batch) for batch in batches])
        counts = [count for own in by_rank for count in own]
        self._step_labels = None if None in counts else sum(filter(None, counts))
        # The Trainer's own count would wait for the device, and a weighted step has no use for it.
        if not is_users and (self._step_labels is None or not self._router.reads_batches_alone()):
            _, num_items = super().get_batch_samples(iter(batches), len(batches), device)
        # Other ranks would wait for ever, and layer-wise updates cannot be taken back.
        may_retry = not (self._is_one_of_several or self._backend.is_lazy or self._layer_wise)
        self._retry = StepRetry.from_here(self) if may_retry and batches and self._router.has_path(batches[0]) else None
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

    def floating_point_ops(self, inputs: Any) -> int:
        """The Trainer would count the parameters again for each batch."""
        name = getattr(self.model, "main_input_name", "input_ids")
        if name not in inputs or is_overridden(self, "floating_point_ops"):
            return super().floating_point_ops(inputs)
        if self._flops_per_token is None:
            self._flops_per_token = super().floating_point_ops({name: torch.empty(1)})
        return self._flops_per_token and self._flops_per_token * inputs[name].numel()

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        if self._index is None:
            return super()._clip_grad_norm(model)
        return self.accelerator.clip_grad_norm_(self._index.parameters, self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        self._guard.norm = super()._get_grad_norm(model, grad_norm)
        return self._guard.norm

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
                with torch.no_grad(), path.patched(one), self._backend.evaluating(self, model) as called:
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
        if self.control.should_log or self.control.should_evaluate or self.control.should_training_stop:
            self._guard.check()
        if self.control.should_log:
            self._meter.pool()
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self._guard.check()
        super()._save_checkpoint(model, trial)

    def _tallies_validation(self) -> bool:
        """With several ranks, only where the rows that even out the last batch can be left out."""
        alone = self._backend.ranks.size == 1
        return self._backend.stock_steps_reason is None and (alone or not why_not_a_language_model(self.model))

    @property
    def _is_one_of_several(self) -> bool:
        """Then a pass cannot be skipped: the engine or the other ranks wait for it."""
        return self._backend.ranks.size > 1 or self._backend.needs_lockstep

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

    def _tuned_step(self, model: nn.Module, path: TunedPath, passes: list[ForwardPass]) -> Tensor:
        loss = torch.zeros((), device=self.args.device)
        for one in passes:
            inputs = {TUNED_INPUT: partial(self._tuned_loss, path, one, self._meter.since_log)}
            with (
                self._retry.watching(path, one) if self._retry else nullcontext(),
                self._index.staying_in_training() if self._index else nullcontext(),
                path.patched(one),
                self._backend.accumulating(self, model, last=one is passes[-1]),
            ):
                loss += self._weighted_step(model, inputs, one.labels)
        return loss

    def _tuned_loss(self, path: TunedPath, one: ForwardPass, tally: TokenStats, wrapped: nn.Module) -> Tensor:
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
            loss = super().training_step(model, inputs, torch.full((), labels or 1, device=self.args.device))
        return loss if labels else nothing

    def _counting_own_labels(self) -> AbstractContextManager[None]:
        return compat.override_attr(self.args, "average_tokens_across_devices", False)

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
    def _buckets(self) -> BucketPadder:
        return BucketPadder(self.model, self.args.device)
