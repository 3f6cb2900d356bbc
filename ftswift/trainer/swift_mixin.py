"""`SwiftMixin`: the tuned path, exact accumulation, run metrics and safe checkpoints over any transformers Trainer."""

import logging
from dataclasses import replace
from typing import Any

from transformers.integrations import TensorBoardCallback

from ftswift.arguments.trainer import SwiftOptions
from ftswift.checkpoint.save.eos_token import SavedEosToken
from ftswift.checkpoint.save.writer import CheckpointWriter
from ftswift.models.lora import count_parameters
from ftswift.models.stop_tokens import drop_unused_sampling_settings
from ftswift.trainer import signature
from ftswift.trainer.callbacks.divergence import DivergenceGuard
from ftswift.trainer.callbacks.jsonl_logger import JsonlLogger
from ftswift.trainer.figure_mixin import FigureMixin
from ftswift.trainer.grouping import GroupingMixin
from ftswift.trainer.labels import LabelCounter, TokenStats
from ftswift.trainer.meter import Meter
from ftswift.trainer.optimizer_mixin import GroupAnnouncer
from ftswift.trainer.path_selection import Router, is_overridden
from ftswift.utils import compat
from ftswift.utils.durable_writes import is_disk_full
from ftswift_backends.base import Backend
from ftswift_backends.detection import detect_backend

logger = logging.getLogger(__name__)

# The private Trainer methods that the mixins override, and their parameters. A test holds transformers to them.
PRIVATE_HOOKS = {
    "_clip_grad_norm": "model",
    "_finalize_training": "trial num_train_samples start_time",
    "_finish_current_push": "",
    "_get_grad_norm": "model grad_norm",
    "_get_train_sampler": "train_dataset",
    "_init_training_state": "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial",
    "_load_best_model": "",
    "_load_from_checkpoint": "resume_from_checkpoint model",
    "_load_optimizer_and_scheduler": "checkpoint",
    "_load_rng_state": "checkpoint",
    "_maybe_log_save_evaluate": "tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time learning_rate",
    "_prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
    "_prepare_inputs": "inputs",
    "_push_from_checkpoint": "checkpoint_folder",
    "_save": "output_dir state_dict",
    "_save_checkpoint": "model trial",
    "_save_optimizer_and_scheduler": "output_dir",
    "_set_signature_columns_if_needed": "",
}


class SwiftMixin(GroupingMixin, FigureMixin):
    """Put it before the Trainer class: `class MyTrainer(SwiftMixin, transformers.Trainer)`.

    It adds the keyword `swift_options`.
    """

    def __init__(self, model: Any = None, *args: Any, swift_options: SwiftOptions | None = None, **kwargs: Any) -> None:
        self._options = options = swift_options or SwiftOptions()
        use_cache = getattr(getattr(model, "config", None), "use_cache", None)
        self._writer = CheckpointWriter(options=options, use_cache=use_cache)
        super().__init__(*(() if model is None and not args else (model, *args)), **kwargs)

        self._writer = replace(
            self._writer, end_token=SavedEosToken.from_flag(options.save_eos_token, self.processing_class)
        )
        self.state.last_model_checkpoint = None
        if options.gradient_checkpointing is not None:
            setattr(self.args, compat.gradient_checkpointing_field(), options.gradient_checkpointing)
        if self.args.label_names is None:
            self.label_names = signature.label_names(self.model)
        if (generation_config := getattr(self.model, "generation_config", None)) is not None:
            drop_unused_sampling_settings(generation_config)
        self._backend = self._open_backend()
        self._router = Router(self, options, self._backend)
        self._labels = LabelCounter.of(self.model, self.label_names)
        self._meter, self._guard, self._run_log = Meter(self._backend), DivergenceGuard(self), JsonlLogger()
        self._further_scores: dict[str, dict[str, float]] = {}
        self._evaluated, self._evaluated_together = TokenStats(), TokenStats()
        for callback in (GroupAnnouncer(self), self._meter, self._guard, self._run_log):
            self.add_callback(callback)

    @property
    def perf(self) -> dict[str, float]:
        """`trainable_parameters`, `total_parameters`, `peak_memory_gib`, `steps_per_second`, `tokens_per_second`."""
        trainable, total = count_parameters(self.model)
        return {"trainable_parameters": trainable, "total_parameters": total, **self._meter.rates()}

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        self._router.probe_loss(dataloader, training=False)
        self._evaluated = TokenStats()
        output = super().evaluation_loop(dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        if self._tallies_validation():
            self._evaluated = self._evaluated.pooled(self._backend.ranks)
            # The Trainer's mean of batch means changes with the batch size; a user's own accuracy wins.
            means, accuracy = self._evaluated.means(f"{metric_key_prefix}_"), f"{metric_key_prefix}_acc"
            output.metrics.update({k: v for k, v in means.items() if k != accuracy or k not in output.metrics})
            self._evaluated_together.add(self._evaluated)
        output.metrics.update(self._further_scores.get(metric_key_prefix, {}))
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
            self._evaluated_together = TokenStats()
        metrics = super().evaluate(eval_dataset, ignore_keys=ignore_keys, metric_key_prefix=metric_key_prefix, **kwargs)
        if several and (overall := self._evaluated_together.means(f"{metric_key_prefix}_")):
            overall |= self._further_scores.get(metric_key_prefix, {})
            self._announce_scores(overall)
            metrics |= overall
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

    def _announce_scores(self, scores: dict[str, float]) -> None:
        self.log(dict(scores))
        self.control: Any = self.callback_handler.on_evaluate(self.args, self.state, self.control, scores)

    def _set_signature_columns_if_needed(self) -> None:
        first_time = self._signature_columns is None
        super()._set_signature_columns_if_needed()
        if first_time:
            self._signature_columns: Any = [*dict.fromkeys(self._signature_columns + signature.input_names(self.model))]

    def _open_backend(self) -> Backend:
        has_own_optimizer = bool(self.optimizer or self.optimizer_cls_and_kwargs or self._options.galore_config)
        return detect_backend(self, has_own_optimizer=has_own_optimizer or is_overridden(self, "create_optimizer"))
