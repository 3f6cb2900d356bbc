"""`SwiftMixin`: the tuned path, exact accumulation, run metrics and safe checkpoints over any transformers Trainer."""

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import TensorBoardCallback

from ftswift import compat
from ftswift.arguments.trainer import SwiftOptions
from ftswift.checkpoint.durable import is_disk_full
from ftswift.checkpoint.writer import CheckpointWriter
from ftswift.errors import InputError
from ftswift.fast.path import TunedPath
from ftswift.models.stopping import drop_unused_sampling_settings
from ftswift.models.tuner import count_parameters
from ftswift.trainer import signature
from ftswift.trainer.divergence import DivergenceGuard
from ftswift.trainer.labels import LabelReader, Tally
from ftswift.trainer.meter import Meter
from ftswift.trainer.optimizer_mixin import GroupAnnouncer, OptimizerMixin
from ftswift.trainer.routing import Router
from ftswift.trainer.run_log import RunLog
from ftswift_backends import NativeBackend

logger = logging.getLogger(__name__)

# The private Trainer methods that the mixins override, and their parameters. A test holds transformers to them.
PRIVATE_HOOKS = {
    "_finalize_training": "trial num_train_samples start_time",
    "_finish_current_push": "",
    "_init_training_state": "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial",
    "_load_best_model": "",
    "_load_from_checkpoint": "resume_from_checkpoint model",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_maybe_log_save_evaluate": "tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time learning_rate",
    "_push_from_checkpoint": "checkpoint_folder",
    "_save": "output_dir state_dict",
    "_save_checkpoint": "model trial",
    "_set_signature_columns_if_needed": "",
}
TUNED_INPUT = "ftswift_micro_batch"


class SwiftMixin(OptimizerMixin):
    """Put it before the Trainer class: `class MyTrainer(SwiftMixin, transformers.Trainer)`.

    It adds the keyword `swift_options`, and accepts `tokenizer` for `processing_class`.
    """

    def __init__(
        self,
        model: Any = None,
        *args: Any,
        swift_options: SwiftOptions | None = None,
        tokenizer: Any = None,
        **kwargs: Any,
    ) -> None:
        if tokenizer is not None and kwargs.setdefault("processing_class", tokenizer) is not tokenizer:
            raise InputError("tokenizer= is the old name of processing_class=; give only one.")
        self._options = options = swift_options or SwiftOptions()
        use_cache = getattr(getattr(model, "config", None), "use_cache", None)
        self._writer = CheckpointWriter(options=options, use_cache=use_cache)
        super().__init__(*(() if model is None and not args else (model, *args)), **kwargs)

        self.state.last_model_checkpoint = None
        if options.gradient_checkpointing is not None:
            setattr(self.args, compat.recomputation_field(), options.gradient_checkpointing)
        if self.args.label_names is None:
            self.label_names = signature.label_names(self.model)
        if (generation_config := getattr(self.model, "generation_config", None)) is not None:
            drop_unused_sampling_settings(generation_config)
        self._backend = NativeBackend(self.args.device)
        self._router = Router(self, options, self._backend)
        self._labels = LabelReader.of(self.model, self.label_names)
        self._meter, self._guard, self._run_log = Meter(self._backend), DivergenceGuard(), RunLog()
        self._step_labels: int | None = None
        self._evaluated, self._evaluated_together = Tally(), Tally()
        for callback in (GroupAnnouncer(self), self._meter, self._guard, self._run_log):
            self.add_callback(callback)

    @property
    def perf(self) -> dict[str, float]:
        """`trainable_parameters`, `total_parameters`, `peak_memory_gib`, `steps_per_second`, `tokens_per_second`."""
        trainable, total = count_parameters(self.model)
        return {"trainable_parameters": trainable, "total_parameters": total, **self._meter.rates()}

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        batches, num_items = super().get_batch_samples(epoch_iterator, num_batches, device)
        counts = [count for batch in batches if (count := self._labels.count(batch)) is not None]
        self._step_labels = sum(counts) if len(counts) == len(batches) else None
        return batches, num_items

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        self._meter.count_tokens(inputs)
        labels, path = self._labels.count(inputs), self._router.path_for(inputs)
        if self._step_labels is None or labels is None or not self._router.weighs_by_labels():
            with self._updating(), self._labels.scoring(model, inputs, self._meter.since_log):
                loss = super().training_step(model, inputs, num_items_in_batch)
        elif path is not None:
            with self._updating():
                loss = self._tuned_step(path, model, inputs, self._step_labels)
        else:
            with self._updating(), self._labels.scoring(model, inputs, self._meter.since_log):
                loss = self._weighted_step(model, inputs, labels, self._step_labels)
        self._guard.watch(loss)
        return loss

    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if TUNED_INPUT in inputs:
            return inputs[TUNED_INPUT]()
        return super().compute_loss(model, inputs, *args, **kwargs)

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        labels = self._labels.count(inputs)
        if prediction_loss_only and labels and (path := self._router.path_for(inputs)):
            loss = torch.zeros((), device=self.args.device)
            for part in path.cut(inputs):
                with torch.no_grad(), path.engaged(part):
                    loss += self._tuned_loss(path, part, self._evaluated) * (len(part.targets) / labels)
            result = loss, None, None
        else:
            with self._labels.scoring(model, inputs, self._evaluated):
                result = super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)
        if labels and result[0] is not None and self._router.averages_validation_by_labels():
            self._evaluated.add_loss(result[0], labels)
        return result

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        self._evaluated = Tally()
        output = super().evaluation_loop(dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        if self._backend.is_single_process(self):
            # The Trainer's mean of batch means changes with the batch size; a user's own accuracy wins.
            means, accuracy = self._evaluated.means(f"{metric_key_prefix}_"), f"{metric_key_prefix}_acc"
            output.metrics.update({k: v for k, v in means.items() if k != accuracy or k not in output.metrics})
            self._evaluated_together.add(self._evaluated)
        return output

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **kwargs: Any,
    ) -> dict[str, float]:
        """With several named data sets, also reports the loss and accuracy over all of them."""
        several = isinstance(self.eval_dataset if eval_dataset is None else eval_dataset, dict)
        if several:
            self._evaluated_together = Tally()
        metrics = super().evaluate(eval_dataset, ignore_keys=ignore_keys, metric_key_prefix=metric_key_prefix, **kwargs)
        if several and (overall := self._evaluated_together.means(f"{metric_key_prefix}_")):
            self.log(dict(overall))
            metrics |= overall
            self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, overall)
        return metrics

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs = {"loss": logs["loss"], **self._meter.take_log_entries(), **logs}
        if "grad_norm" in logs and self._layer_wise is not None:
            logs["grad_norm"] = self._layer_wise.freed_gradient_norm()
        try:
            super().log(logs, *args, **kwargs)
        except OSError as error:
            # Its writer does not recover, and the run matters more than its curves.
            if not is_disk_full(error) or self.pop_callback(TensorBoardCallback) is None:
                raise
            logger.warning("TensorBoard is off for the rest of this run: %s.", error.strerror)
            self._run_log.fall_behind()

    def _set_signature_columns_if_needed(self) -> None:
        first_time = self._signature_columns is None
        super()._set_signature_columns_if_needed()
        if first_time:
            self._signature_columns: Any = [*dict.fromkeys(self._signature_columns + signature.input_names(self.model))]

    def _tuned_step(self, path: TunedPath, model: nn.Module, batch: Any, step_labels: int) -> Tensor:
        loss, parts = torch.zeros((), device=self.args.device), path.cut(batch, whole=self._layer_wise is not None)
        for part in parts:
            inputs = {TUNED_INPUT: partial(self._tuned_loss, path, part, self._meter.since_log)}
            with path.engaged(part), self._backend.accumulating(self, model, last=part is parts[-1]):
                loss += self._weighted_step(model, inputs, len(part.targets), step_labels)
        return loss

    def _tuned_loss(self, path: TunedPath, part: Any, tally: Tally) -> Tensor:
        with self.accelerator.autocast():
            result = path.tuned_model(part)
        tally.add_hits(result.correct, len(part.targets))
        return result.total.to(self.args.device) / len(part.targets)

    def _weighted_step(self, model: nn.Module, inputs: Any, labels: int, step_labels: int) -> Tensor:
        """Told the batch's own count, a loss is the batch's mean whether or not it uses that count."""
        if not labels:
            return torch.zeros((), device=self.args.device)
        with compat.loss_weighted(self, labels / step_labels):
            return super().training_step(model, inputs, torch.tensor(labels, device=self.args.device))
