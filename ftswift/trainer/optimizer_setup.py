"""Building a Trainer's optimizer and scheduler from the parameter groups in `optim/`."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn
from transformers import TrainerCallback

from ftswift.arguments.trainer import SwiftOptions
from ftswift.models.quantization import import_bitsandbytes
from ftswift.optim import factory, groups, parameter_selection
from ftswift.optim.galore import GaLore
from ftswift.utils.errors import InputError
from ftswift.utils.trainer_protocol import PublicTrainer
from ftswift_backends.base import Backend

logger = logging.getLogger(__name__)


class OptimizerSetup(TrainerCallback):
    """Builds the optimizer with per-module learning rates, LoRA+ or GaLore, and logs its groups as training begins."""

    def __init__(self, trainer: PublicTrainer, options: SwiftOptions, backend: Backend) -> None:
        self._trainer, self._options, self._backend = trainer, options, backend
        self._built: Any = None

    @property
    def layerwise_optimizer(self) -> GaLore | None:
        """The optimizer, if it updates each weight during the backward pass."""
        galore = self._options.galore_config
        return self._built if galore and galore.optim_per_parameter else None

    def updating_in_backward(self) -> AbstractContextManager[None]:
        """Surrounds a step's backward pass, in which a layer-wise optimizer makes its updates."""
        return self.layerwise_optimizer.updating_in_backward() if self.layerwise_optimizer else nullcontext()

    def create_optimizer(self, model: nn.Module, stock_create: Callable[[], Any], finds_norms_by_class: bool) -> Any:
        """Returns the Trainer's optimizer. One that the user passed in wins."""
        trainer = self._trainer
        is_new = trainer.optimizer is None
        if is_new:
            trainer.optimizer = self._build(model, finds_norms_by_class)
        optimizer = trainer.optimizer if is_new and trainer.optimizer is not None else stock_create()
        if is_new:
            self._backend.register_optimizer(optimizer)
        return optimizer

    def create_scheduler(self, stock_create: Callable[[int, Any], Any], total_steps: int, optimizer: Any) -> Any:
        """Returns the Trainer's scheduler, made to keep the ratios between the groups' learning rates."""
        trainer = self._trainer
        is_new, scheduler = trainer.lr_scheduler is None, stock_create(total_steps, optimizer)
        if is_new:
            factory.preserve_lr_ratios(
                scheduler, (optimizer or trainer.optimizer).param_groups, trainer.args.learning_rate
            )
        return scheduler

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Refuses options that the optimizer in use would ignore, and logs its parameter groups."""
        optimizer = self._trainer.optimizer
        asked = self._options.learning_rate_flags() + ["galore_config"] * bool(self._options.galore_config)
        layers = [optimizer]
        while hasattr(layers[-1], "optimizer"):  # accelerate's wrapper, and an engine's
            layers.append(layers[-1].optimizer)
        if asked and not any(layer is self._built for layer in layers):
            raise InputError(f"{asked[0]} has no effect on an optimizer that brings its own groups; give only one.")
        if state.is_world_process_zero and getattr(optimizer, "param_groups", None):
            logger.info("Parameter groups:\n%s", groups.format_groups(self._backend.parameter_groups(optimizer)))

    def _build(self, model: nn.Module, finds_norms_by_class: bool) -> Any:
        """Returns None where the stock Trainer must build it."""
        trainer, options = self._trainer, self._options
        if self._backend.stock_steps_reason and not groups.has_custom_groups(model, options, options.galore_config):
            return None
        import_bitsandbytes()
        optimizer_cls, kwargs = trainer.optimizer_cls_and_kwargs or trainer.get_optimizer_cls_and_kwargs(
            trainer.args, model
        )
        if not factory.accepts_param_groups(optimizer_cls, kwargs):
            return None
        if options.galore_config is not None:
            self._check_galore(layerwise=options.galore_config.optim_per_parameter)
        decay_names = set(trainer.get_decay_parameter_names(model))
        if finds_norms_by_class:
            decay_names -= parameter_selection.norm_parameters(model)
        parameter_groups = groups.parameter_groups(
            model,
            lr=kwargs.get("lr", trainer.args.learning_rate),
            weight_decay=trainer.args.weight_decay,
            decay_names=decay_names,
            lr_options=options,
            galore=options.galore_config,
        )
        self._built = factory.build_optimizer(model, parameter_groups, optimizer_cls, kwargs)
        return self._built

    def _check_galore(self, *, layerwise: bool) -> None:
        args, backend = self._trainer.args, self._backend
        factory.check_galore_optimizer(args)
        if self._trainer.optimizer_cls_and_kwargs is not None:
            raise InputError("GaLore cannot run over optimizer_cls_and_kwargs; choose the optimizer with optim.")
        if backend.stock_steps_reason or backend.manages_state:
            raise InputError("GaLore needs whole gradients, and so one device or DDP.")
        if not layerwise:
            return
        if backend.ranks.size > 1:
            raise InputError("GaLore's optim_per_parameter updates before gradients are averaged; use one process.")
        if args.gradient_accumulation_steps > 1:
            raise InputError("GaLore's optim_per_parameter cannot accumulate; give the whole step as one batch.")
        if args.fp16:
            raise InputError("GaLore's optim_per_parameter cannot unscale fp16 gradients; use bf16 or fp32.")
        logger.warning("GaLore updates each weight during the backward pass, so gradient clipping is off.")
