"""Which batches of a Trainer take the tuned path."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from ftswift import compat
from ftswift.arguments.trainer import TunedPathOptions
from ftswift.data.collation import PaddingCollator
from ftswift.fast.anatomy import has_balance_loss
from ftswift.fast.path import Pass, TunedPath, announce_plain_path, build_tuned_path
from ftswift_backends.base import Backend

logger = logging.getLogger(__name__)

STEP_METHODS = ("compute_loss", "training_step", "prediction_step", "_prepare_inputs", "_prepare_input")


def is_customised(trainer: Any, method: str) -> bool:
    owners = [owner for owner in type(trainer).__mro__ if method in vars(owner)]
    ours = ("transformers.", "ftswift.")
    return method in vars(trainer) or not all(owner.__module__.startswith(ours) for owner in owners)


class Router:
    def __init__(self, trainer: Any, options: TunedPathOptions, backend: Backend) -> None:
        self._trainer = trainer
        self._options = options
        self._backend = backend
        self._decided_for: Any = None
        self._path: TunedPath | None = None
        self._announced: set[str] = set()

    def adopt(self, path: TunedPath | None) -> None:
        """Use a decision that was already made for the trainer's model."""
        self._decided_for, self._path = self._trainer.model, path

    @property
    def budget(self) -> int | None:
        return self._path.limits.budget if self._path else None

    def reuse_budget(self, budget: int | None) -> None:
        """A budget chosen anew from free memory would change the order of sums and of dropout draws."""
        if budget and self._options.fast_path and self._options.token_budget is None:
            self.set_budget(budget)

    def set_budget(self, budget: int) -> None:
        self._options = replace(self._options, token_budget=budget)
        if self._path is not None:
            self._path = replace(self._path, limits=replace(self._path.limits, budget=budget))

    def plan(self, batch: Any, *, whole: bool = False) -> tuple[TunedPath, list[Pass]] | None:
        """None for the plain path. All ranks take the same path, and as many passes as their engine needs."""
        path, backend = self._path_for(batch), self._backend
        if self._path is None:
            return None
        passes = path.cut(batch, whole=whole) if path else None
        by_rank = backend.ranks.gather(None if passes is None else [one.recomputes for one in passes])
        if path is None or passes is None or None in by_rank:
            return None
        if backend.in_lockstep:
            recomputes = [any(each) for each in zip_longest(*filter(None, by_rank))] or [False]
            passes += [path.idle_pass() for _ in recomputes[len(passes) :]]
            return path, [replace(one, recomputes=flag) for one, flag in zip(passes, recomputes, strict=True)]
        return path, [path.idle_pass()] if backend.ranks.size > 1 and not passes else passes

    def has_path(self) -> bool:
        if self._decided_for is not self._trainer.model:
            self.adopt(self._decide())
        return self._path is not None

    def _path_for(self, batch: Any) -> TunedPath | None:
        if not self.has_path() or self._path is None:
            return None
        reason = self._path.why_not_for(batch) if isinstance(batch, Mapping) else "the batch is not a mapping"
        if reason is None:
            return self._path
        if reason not in self._announced:
            self._announced.add(reason)
            announce_plain_path(reason)
        return None

    def weighs_by_labels(self) -> bool:
        """Whether each batch's loss is a mean over its labels, to be weighted by their share of the step's.
        A `compute_loss_func` divides by the step's count itself, and a balance loss is not such a mean."""
        trainer = self._trainer
        return (
            self._backend.why_stock_steps is None
            and trainer.compute_loss_func is None
            and not compat.declares_loss_scale(trainer)
            and not has_balance_loss(trainer.model)
        )

    def averages_validation_by_labels(self) -> bool:
        return not (is_customised(self._trainer, "prediction_step") or compat.declares_loss_scale(self._trainer))

    def customised_step(self) -> str | None:
        """A method of the user's own that sees each batch."""
        return next((method for method in STEP_METHODS if is_customised(self._trainer, method)), None)

    def _decide(self) -> TunedPath | None:
        trainer = self._trainer
        accumulates = trainer.args.gradient_accumulation_steps > 1
        if accumulates and is_customised(trainer, "compute_loss") and self.weighs_by_labels():
            logger.warning(
                "Your compute_loss is taken as a mean over the batch's labels, and weighted by their number. "
                "If it is not, set loss_is_scaled_for_ga on the trainer to keep the stock scaling."
            )
        if not self._options.fast_path:
            return None
        if self._backend.why_stock_steps:
            announce_plain_path(self._backend.why_stock_steps)
        elif trainer.compute_loss_func is not None:
            announce_plain_path("the trainer has a compute_loss_func")
        elif compat.declares_loss_scale(trainer):
            announce_plain_path("the trainer sets loss_is_scaled_for_ga")
        elif method := self.customised_step():
            announce_plain_path(f"the trainer has its own {method}")
        else:
            vision = trainer.data_collator.vision if isinstance(trainer.data_collator, PaddingCollator) else None
            with trainer.accelerator.autocast():
                return build_tuned_path(trainer.model, self._options, trainer.args, self._backend, vision=vision)
        return None
