"""Which batches of a Trainer take the tuned path."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from torch import Tensor

from ftswift.arguments.trainer import TunedPathOptions
from ftswift.data.collation import PaddingCollator
from ftswift.fast.batching import TEXT_INPUTS
from ftswift.fast.path import ForwardPass, TunedPath, build_tuned_path, log_plain_path
from ftswift.models.introspection import has_router_aux_loss
from ftswift.trainer.loss_probe import is_mean_over_labels
from ftswift.utils import compat
from ftswift_backends.base import Backend

logger = logging.getLogger(__name__)

STEP_METHODS = ("compute_loss", "training_step", "prediction_step", "_prepare_inputs", "_prepare_input")


def is_overridden(trainer: Any, method: str) -> bool:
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
        self._loss_is_label_mean: bool | None = None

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
        if self._path is not None and budget != self.budget:
            self._path = self._path.with_budget(budget)

    def plan(self, batch: Any, *, whole: bool = False) -> tuple[TunedPath, list[ForwardPass]] | None:
        """None for the plain path. All ranks take the same path, and as many passes as their engine needs."""
        path, backend = self._path_for(batch), self._backend
        if self._path is None:
            return None
        passes = path.split(_on_host(batch), whole=whole) if path else None
        by_rank = backend.ranks.all_gather(None if passes is None else [one.recomputation for one in passes])
        if path is None or passes is None or None in by_rank:
            return None
        if backend.needs_lockstep:
            plans = [max(each) for each in zip_longest(*filter(None, by_rank), fillvalue=path.least)] or [path.least]
            passes += [path.dummy_pass() for _ in plans[len(passes) :]]
            return path, [replace(one, recomputation=plan) for one, plan in zip(passes, plans, strict=True)]
        return path, [path.dummy_pass()] if backend.ranks.size > 1 and not passes else passes

    def has_path(self, batch: Any) -> bool:
        """The first `batch` gives the self-check its text."""
        if self._decided_for is not self._trainer.model:
            self.adopt(self._decide(batch))
        return self._path is not None

    def _path_for(self, batch: Any) -> TunedPath | None:
        if not self.has_path(batch) or self._path is None:
            return None
        reason = self._path.unsupported_reason(batch) if isinstance(batch, Mapping) else "the batch is not a mapping"
        if reason is None:
            return self._path
        if reason not in self._announced:
            self._announced.add(reason)
            log_plain_path(reason)
        return None

    def probe_loss(self, loader: Any, *, training: bool) -> None:
        """Tries a user's own `compute_loss`, once."""
        trainer = self._trainer
        if self._loss_is_label_mean is None and is_overridden(trainer, "compute_loss") and self.weighs_by_labels():
            self._loss_is_label_mean = is_mean_over_labels(trainer, loader, training=training)

    def weighs_by_labels(self) -> bool:
        """Whether each batch's loss is a mean over its labels, to be weighted by their share of the step's.
        A `compute_loss_func` divides by the step's count itself, and a balance loss is not such a mean."""
        trainer = self._trainer
        return (
            self._backend.stock_steps_reason is None
            and self._loss_is_label_mean is not False
            and trainer.compute_loss_func is None
            and not compat.declares_loss_scale(trainer)
            and not has_router_aux_loss(trainer.model)
        )

    def averages_validation_by_labels(self) -> bool:
        is_users = is_overridden(self._trainer, "prediction_step") or compat.declares_loss_scale(self._trainer)
        return not is_users and self._loss_is_label_mean is not False

    def reads_batches_alone(self) -> bool:
        """Whether nothing of the user's, or of the stock step, expects them on the device."""
        is_users = self.customised_step() or is_overridden(self._trainer, "get_batch_samples")
        return self._options.fast_path and self.weighs_by_labels() and not is_users

    def customised_step(self) -> str | None:
        """A method of the user's own that sees each batch."""
        return next((method for method in STEP_METHODS if is_overridden(self._trainer, method)), None)

    def _decide(self, batch: Any) -> TunedPath | None:
        trainer = self._trainer
        if not self._options.fast_path:
            return None
        if self._backend.stock_steps_reason:
            log_plain_path(self._backend.stock_steps_reason)
        elif trainer.compute_loss_func is not None:
            log_plain_path("the trainer has a compute_loss_func")
        elif compat.declares_loss_scale(trainer):
            log_plain_path("the trainer sets loss_is_scaled_for_ga")
        elif method := self.customised_step():
            log_plain_path(f"the trainer has its own {method}")
        else:
            vision = trainer.data_collator.vision if isinstance(trainer.data_collator, PaddingCollator) else None
            with trainer.accelerator.autocast():
                return build_tuned_path(
                    trainer.model, self._options, trainer.args, self._backend, sample_rows=_rows(batch), vision=vision
                )
        return None


def _on_host(batch: Mapping[str, Any]) -> dict[str, Any]:
    """The training loader leaves it there. Any other batch is read back once."""
    return {name: value.cpu() if name in TEXT_INPUTS else value for name, value in batch.items()}


def _rows(batch: Any) -> list[list[int]]:
    """Without their padding."""
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(ids, Tensor) or ids.ndim != 2:
        return []
    mask = batch.get("attention_mask")
    return [ids[mask.bool()].tolist()] if isinstance(mask, Tensor) and mask.shape == ids.shape else ids.tolist()
