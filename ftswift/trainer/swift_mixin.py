"""`SwiftMixin`: the tuned path, exact accumulation, run metrics and safe checkpoints over any transformers Trainer.

Each override only delegates. The work is in `StepRunner`, `CheckpointManager`, `TrainingMetrics` and their kin.
"""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ftswift.arguments.trainer import SwiftOptions
from ftswift.checkpoint.dataloader_workers import protect_workers
from ftswift.checkpoint.manager import CheckpointManager, TrainerHooks
from ftswift.checkpoint.resume import rng
from ftswift.checkpoint.save.eos_token import SavedEosToken
from ftswift.checkpoint.save.writer import CheckpointWriter
from ftswift.data.example_stream import ExampleStream
from ftswift.data.images.inputs import without_lengths
from ftswift.models.lora import count_parameters
from ftswift.models.stop_tokens import drop_unused_sampling_settings
from ftswift.trainer import signature
from ftswift.trainer.callbacks.divergence import DivergenceGuard
from ftswift.trainer.callbacks.jsonl_logger import JsonlLogger
from ftswift.trainer.flops import FlopCounter
from ftswift.trainer.labels import LabelCounter
from ftswift.trainer.metrics import TrainingMetrics
from ftswift.trainer.objective_checks import choose_objective
from ftswift.trainer.optimizer_setup import OptimizerSetup
from ftswift.trainer.overrides import is_overridden
from ftswift.trainer.path_selection import PathSelector
from ftswift.trainer.plain_step import PlainStep
from ftswift.trainer.run_setup import RunSetup
from ftswift.trainer.samplers import choose_sampler, same_on_all_ranks
from ftswift.trainer.step_runner import StepRunner
from ftswift.trainer.validation import Validation
from ftswift.utils import compat
from ftswift_backends.detection import detect_backend

if TYPE_CHECKING:
    from transformers import Trainer as _Trainer
else:
    _Trainer = object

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


class SwiftMixin(_Trainer):
    """Adds the tuned path, exact accumulation and safe checkpoints to a Trainer, set by the keyword `swift_options`.

    Put it before the Trainer class: `class MyTrainer(SwiftMixin, transformers.Trainer)`.
    """

    def __init__(
        self,
        model: Any = None,
        *args: Any,
        swift_options: SwiftOptions | None = None,
        run_setup: RunSetup | None = None,
        **kwargs: Any,
    ) -> None:
        self._swift_options = options = swift_options or SwiftOptions()
        run, self._is_in_run = run_setup or RunSetup(), run_setup is not None
        use_cache = getattr(getattr(model, "config", None), "use_cache", None)  # the Trainer turns it off
        super().__init__(*(() if model is None and not args else (model, *args)), **kwargs)

        self.state.last_model_checkpoint = None
        if options.gradient_checkpointing is not None:
            setattr(self.args, compat.gradient_checkpointing_field(), options.gradient_checkpointing)
        if self.args.label_names is None:
            self.label_names = signature.label_names(self.model)
        if (generation_config := getattr(self.model, "generation_config", None)) is not None:
            drop_unused_sampling_settings(generation_config)

        has_own_optimizer = bool(self.optimizer or self.optimizer_cls_and_kwargs or options.galore_config)
        has_own_optimizer |= is_overridden(self, "create_optimizer")
        self._backend = backend = run.backend or detect_backend(self, has_own_optimizer=has_own_optimizer)
        objective = choose_objective(options.objective, self, backend)
        labels = LabelCounter.for_model(self.model, self.label_names)
        paths = PathSelector(self, options, backend, run.path_choice, run.on_budget_change)
        self._training_metrics = metrics = TrainingMetrics(self, backend)
        self._optimizer_setup = optimizer = OptimizerSetup(self, options, backend)
        self._plain_step = plain = PlainStep(self, backend, labels, metrics, self._prepare_inputs)
        self._step_runner = steps = StepRunner(self, backend, objective, paths, plain, labels, metrics, optimizer)
        self._validation = Validation(self, backend, steps, plain, labels, metrics, run.extra_validation)
        self._divergence_guard, self._jsonl_logger = DivergenceGuard(self, backend), JsonlLogger()
        self._flop_counter = FlopCounter()
        end_token = SavedEosToken.from_flag(options.save_eos_token, self.processing_class)
        self._checkpoint_manager = CheckpointManager(
            self,
            # Looked up at each call, as the Trainer does, so that a method replaced on the instance is honoured.
            TrainerHooks(
                output_dir=lambda trial: self._get_output_dir(trial),
                load_rng_state=lambda checkpoint: self._load_rng_state(checkpoint),
                load_best_model=lambda: self._load_best_model(),
                push_checkpoint=lambda checkpoint: self._push_from_checkpoint(checkpoint),
            ),
            backend,
            options,
            CheckpointWriter(options=options, use_cache=use_cache, end_token=end_token),
            objective=options.objective,
            components=(metrics, paths, *[self.train_dataset] * isinstance(self.train_dataset, ExampleStream)),
            run=run.checkpoints,
        )
        for callback in (optimizer, metrics, self._divergence_guard, self._jsonl_logger):
            self.add_callback(callback)

    @property
    def perf(self) -> dict[str, float]:
        """`trainable_parameters`, `total_parameters`, `peak_memory_gib`, `steps_per_second`, `tokens_per_second`."""
        trainable, total = count_parameters(self.model)
        return {"trainable_parameters": trainable, "total_parameters": total, **self._training_metrics.rates()}

    def record(self, **values: Any) -> None:
        """Logs each value as its mean over the logging interval and the ranks; during validation, as `eval_<name>`."""
        self._training_metrics.means.record(values)

    # Set-up

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Trains. `resume_from_checkpoint` is a checkpoint, a run's folder, True for `output_dir`, or "auto"."""
        stock_train = super().train
        # That filter reads each loss back from the device, to hide what the divergence guard stops for.
        with compat.override_attr(self.args, "logging_nan_inf_filter", False):
            return self._checkpoint_manager.run_training(
                resume_from_checkpoint, trial, lambda checkpoint: stock_train(checkpoint, trial, *args, **kwargs)
            )

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        if (wrapper := self._backend.prepare(self.model, self.accelerator)) is not None:
            self.model_wrapped = wrapper
        # The Trainer would look for the engine's own files, so portable ones are loaded after the engine has started.
        portable = resume_from_checkpoint if self._checkpoint_manager.converts_engine_state else None
        stock_checkpoint = None if portable else resume_from_checkpoint
        model, loader = super()._prepare_for_training(max_steps, train_dataloader, stock_checkpoint)
        if portable:
            self._load_from_checkpoint(portable, self.model)
            self._load_optimizer_and_scheduler(portable)
            if self.accelerator.scaler is not None:
                self._load_scaler(portable)
        self._flop_counter = FlopCounter()
        self._step_runner.begin_training(model, loader)
        return model, loader

    def create_optimizer(self, model: nn.Module | None = None) -> Any:
        """Builds the optimizer over parameter groups with their own learning rates, unless one was passed in."""
        stock_create = partial(super().create_optimizer, *(() if model is None else (model,)))
        return self._optimizer_setup.create_optimizer(
            self.model if model is None else model, stock_create, self._checkpoint_manager.finds_norms_by_class
        )

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """Builds a scheduler that keeps the ratios between the groups' learning rates."""
        return self._optimizer_setup.create_scheduler(super().create_scheduler, num_training_steps, optimizer)

    # Data

    def get_train_dataloader(self) -> Any:
        """Returns a loader whose batches can be read without waiting for the device."""
        return self._backend.host_loader(super().get_train_dataloader())

    def get_resumed_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        """Returns such a loader for the rest of a resumed epoch."""
        return self._backend.host_loader(super().get_resumed_dataloader(*args, **kwargs))

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        """Returns such a loader for validation, with workers that survive a stop signal."""
        loader = super().get_eval_dataloader(*args, **kwargs)
        protect_workers(loader, self.args.seed)
        return self._backend.host_loader(loader)

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        dataset = self.train_dataset if train_dataset is None else train_dataset
        rows = self._train_batch_size * self.accelerator.num_processes
        sampler = choose_sampler(dataset, self.args, rows, by_modality=self._swift_options.group_by_modality_length)
        sampler = super()._get_train_sampler(train_dataset) if sampler is None else sampler
        return same_on_all_ranks(sampler, self.args, self._backend.ranks) if self._is_in_run else sampler

    def _set_signature_columns_if_needed(self) -> None:
        is_first_call = self._signature_columns is None
        super()._set_signature_columns_if_needed()
        if is_first_call:
            needed = signature.input_names(self.model) + self._step_runner.extra_columns
            self._signature_columns: Any = [*dict.fromkeys(self._signature_columns + needed)]

    def _prepare_inputs(self, inputs: Any) -> Any:
        inputs = super()._prepare_inputs(without_lengths(inputs))
        self._backend.shard_batch(inputs)
        return inputs

    # A step

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        """Fetches a step's batches, and counts their labels over all ranks."""
        if is_overridden(self, "get_batch_samples"):
            batches, num_items = super().get_batch_samples(epoch_iterator, num_batches, device)
            self._step_runner.begin_step(batches)
            return batches, num_items
        batches = list(islice(epoch_iterator, num_batches))
        self._step_runner.begin_step(batches)
        if self._step_runner.needs_stock_count:  # which waits for the device
            return super().get_batch_samples(iter(batches), len(batches), device)
        return batches, None

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        """Runs one batch's forward and backward passes, and returns its share of the step's loss."""
        stock_step = partial(super().training_step, model)
        plain_step = partial(self._plain_step.train, model, stock_step, num_items_in_batch, self._train_batch_size)
        loss = self._step_runner.train_batch(model, inputs, plain_step)
        self._divergence_guard.add_loss(loss)
        return loss

    def floating_point_ops(self, inputs: Any) -> int:
        """Estimates a batch's FLOPs as the Trainer does, without counting the parameters again for each batch."""
        if is_overridden(self, "floating_point_ops"):
            return super().floating_point_ops(inputs)
        return self._flop_counter.count(self.model, inputs, super().floating_point_ops)

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        norm = self._step_runner.clip_gradients()
        return super()._clip_grad_norm(model) if norm is None else norm

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        if grad_norm is None:
            grad_norm = self._backend.clip_gradients(self.accelerator, self.args.max_grad_norm)
        norm = super()._get_grad_norm(model, grad_norm)
        self._divergence_guard.grad_norm = self._backend.full_tensor(norm) if isinstance(norm, Tensor) else norm
        return self._divergence_guard.grad_norm

    def _maybe_log_save_evaluate(
        self, tr_loss: Tensor, grad_norm: Any, model: nn.Module, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        self._backend.end_step()
        if self.control.should_log or self.control.should_evaluate or self.control.should_training_stop:
            self._divergence_guard.check()
        if self.control.should_log:
            self._training_metrics.reduce_over_ranks()
        self._checkpoint_manager.after_step(
            partial(super()._maybe_log_save_evaluate, tr_loss, grad_norm, model, trial, *args, **kwargs),
            partial(self._save_checkpoint, model, trial),
        )

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Adds accuracy, speed, memory and recorded values to a training log."""
        if "loss" in logs:
            logs = {"loss": logs["loss"], **self._training_metrics.take_log_entries(), **logs}
        if "grad_norm" in logs and (layerwise := self._optimizer_setup.layerwise_optimizer) is not None:
            logs["grad_norm"] = layerwise.freed_gradient_norm()
        with self._jsonl_logger.surviving_full_disk(self.pop_callback):
            super().log(logs, *args, **kwargs)

    # Validation

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **kwargs: Any,
    ) -> dict[str, float]:
        """Evaluates. With several named data sets, it also reports the loss and accuracy over all of them."""
        stock_evaluate = partial(
            super().evaluate, eval_dataset, ignore_keys=ignore_keys, metric_key_prefix=metric_key_prefix, **kwargs
        )
        datasets = self.eval_dataset if eval_dataset is None else eval_dataset
        return self._validation.evaluate(stock_evaluate, datasets, metric_key_prefix)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Runs over one data set, and reports means that do not depend on the batch size."""
        stock_loop = partial(
            super().evaluation_loop, dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        )
        return self._validation.run_loop(stock_loop, dataloader, metric_key_prefix)

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        """Evaluates one batch, on the tuned path if only its loss is needed."""
        stock = super().prediction_step
        return self._validation.run_batch(
            model,
            inputs,
            lambda module, batch: stock(module, batch, prediction_loss_only, *args, **kwargs),
            loss_only=prediction_loss_only,
        )

    # Checkpoints

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Saves the model in one process's format, whichever engine holds it."""
        if not self._checkpoint_manager.supplies_state:
            super().save_model(output_dir, _internal_call)
            return
        weights = self._checkpoint_manager.weights_to_save(Path(output_dir or self.args.output_dir))
        if self.args.should_save:
            self._save(output_dir, weights)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def init_hf_repo(self, *args: Any, **kwargs: Any) -> None:
        """Creates the repo as private: without `PushToHubMixin`, the stock Trainer would make it public."""
        with compat.override_attr(self.args, "hub_private_repo", self.args.hub_private_repo is not False):
            super().init_hf_repo(*args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        folder = Path(output_dir or self.args.output_dir)
        self._checkpoint_manager.write_model(folder, state_dict, partial(super()._save, output_dir))

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        self._divergence_guard.check()
        self._checkpoint_manager.save_checkpoint(partial(super()._save_checkpoint, model, trial), trial)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if self._checkpoint_manager.supplies_state:
            self._checkpoint_manager.save_optimizer(Path(output_dir))
        else:
            super()._save_optimizer_and_scheduler(output_dir)

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        position = super()._init_training_state(*args, **kwargs)
        return self._checkpoint_manager.stream_position or position

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        stock_load = partial(super()._load_from_checkpoint, resume_from_checkpoint, model)
        self._checkpoint_manager.load_model(Path(resume_from_checkpoint), stock_load, engine_started=model is not None)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        self._checkpoint_manager.load_optimizer(checkpoint, partial(super()._load_optimizer_and_scheduler, checkpoint))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        rng.load_rng_state(checkpoint, self.args.world_size, self.args.device, super()._load_rng_state)

    def _load_best_model(self) -> None:
        self._checkpoint_manager.load_best_model(super()._load_best_model)

    def _finalize_training(self, trial: Any, num_train_samples: int, start_time: float) -> Any:
        with self._checkpoint_manager.finalizing():
            return super()._finalize_training(trial, num_train_samples, start_time)
