"""The part of `SwiftMixin` that makes the optimizer."""

import logging
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import nn
from transformers import TrainerCallback

from ftswift.models.quantization import import_bitsandbytes
from ftswift.optim import building, groups, parts
from ftswift.optim.galore import GaLore
from ftswift.trainer.checkpoint_mixin import CheckpointMixin
from ftswift.utils.errors import InputError

logger = logging.getLogger(__name__)


class OptimizerMixin(CheckpointMixin):
    _own_optimizer: Any = None

    def create_optimizer(self, model: nn.Module | None = None) -> Any:
        is_new, optimizer = self.optimizer is None, self._make_optimizer(model)
        if is_new:
            self._backend.register_optimizer(optimizer)
        return optimizer

    def _make_optimizer(self, model: nn.Module | None) -> Any:
        stock_arguments = () if model is None else (model,)
        model, options = self.model if model is None else model, self._options
        has_rules = groups.has_rules(model, options, options.galore_config)
        if self.optimizer is not None or not (has_rules or self._backend.stock_steps_reason is None):
            return super().create_optimizer(*stock_arguments)
        import_bitsandbytes()
        kind, settings = self.optimizer_cls_and_kwargs or self.get_optimizer_cls_and_kwargs(self.args, model)
        if not building.takes_groups(kind, settings):
            return super().create_optimizer(*stock_arguments)
        if options.galore_config is not None:
            self._require_fit_for_galore()
        decayed = set(self.get_decay_parameter_names(model))
        if self._keepers is None or self._keepers.continuity.finds_norms_by_class:
            decayed -= parts.norms(model)
        sorted_groups = groups.parameter_groups(
            model,
            rate=settings.get("lr", self.args.learning_rate),
            decay=self.args.weight_decay,
            decayed=decayed,
            rates=options,
            galore=options.galore_config,
        )
        self._own_optimizer = building.build_optimizer(model, sorted_groups, kind, settings)
        self.optimizer: Any = self._own_optimizer
        return self.optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        is_new = self.lr_scheduler is None
        schedule = super().create_scheduler(num_training_steps, optimizer)
        if is_new:
            building.keep_ratios(schedule, (optimizer or self.optimizer).param_groups, self.args.learning_rate)
        return schedule

    @property
    def _layer_wise(self) -> GaLore | None:
        galore = self._options.galore_config
        return self._own_optimizer if galore and galore.optim_per_parameter else None

    def _updating(self) -> AbstractContextManager[None]:
        """Surrounds a step's backward pass."""
        return self._layer_wise.updating_in_backward() if self._layer_wise else nullcontext()

    def _require_fit_for_galore(self) -> None:
        galore, args = self._options.galore_config, self.args
        building.require_fit_for_galore(args)
        if self.optimizer_cls_and_kwargs is not None:
            raise InputError("GaLore cannot run over optimizer_cls_and_kwargs; choose the optimizer with optim.")
        if self._backend.stock_steps_reason or self._backend.manages_state:
            raise InputError("GaLore needs whole gradients, and so one device or DDP.")
        if galore is None or not galore.optim_per_parameter:
            return
        if self._backend.ranks.size > 1:
            raise InputError("GaLore's optim_per_parameter updates before gradients are averaged; use one process.")
        if args.gradient_accumulation_steps > 1:
            raise InputError("GaLore's optim_per_parameter cannot accumulate; give the whole step as one batch.")
        if args.fp16:
            raise InputError("GaLore's optim_per_parameter cannot unscale fp16 gradients; use bf16 or fp32.")
        logger.warning("GaLore updates each weight during the backward pass, so gradient clipping is off.")

    def _announce_groups(self) -> None:
        asked = self._options.learning_rate_flags() + ["galore_config"] * bool(self._options.galore_config)
        layers = [self.optimizer]
        while hasattr(layers[-1], "optimizer"):  # accelerate's wrapper, and an engine's
            layers.append(layers[-1].optimizer)
        if asked and not any(layer is self._own_optimizer for layer in layers):
            raise InputError(f"{asked[0]} has no effect on an optimizer that brings its own groups; give only one.")
        if self.is_world_process_zero() and getattr(self.optimizer, "param_groups", None):
            logger.info("Parameter groups:\n%s", groups.table(self._backend.parameter_groups(self.optimizer)))


class GroupAnnouncer(TrainerCallback):
    def __init__(self, trainer: OptimizerMixin) -> None:
        self._trainer = trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._trainer._announce_groups()
