"""Checking an objective: what it returns, and that nothing beside it would be ignored."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ftswift.data.collation import GROUP_IDS
from ftswift.models import introspection
from ftswift.models.classifier import is_classifier
from ftswift.objectives.base import LossMetrics, Objective, Policy
from ftswift.objectives.batch import StepBatch
from ftswift.objectives.sft import SftObjective
from ftswift.trainer.overrides import overridden_step_method
from ftswift.utils import compat
from ftswift.utils.errors import InputError
from ftswift.utils.trainer_protocol import PublicTrainer
from ftswift_backends.base import Backend


def choose_objective(given: Any, trainer: PublicTrainer, backend: Backend) -> Objective:
    """Returns the `given` objective if the trainer can run it, and SFT's if none is given."""
    if given is None:
        return SftObjective()
    if not isinstance(given, Objective) or given.needs == "cross_entropy":
        raise InputError("objective must be an instance of a subclass of ftswift.Objective, over log-probabilities.")
    if isinstance(given.columns, str):
        raise InputError(f"{type(given).__name__}.columns must be a list of names, such as [{given.columns!r}].")
    check_trainer_supports(given, trainer, backend)
    return given


def check_trainer_supports(objective: Objective, trainer: PublicTrainer, backend: Backend) -> None:
    """Refuses a trainer whose model, engine or own code cannot go with another objective than SFT's."""
    if objective.needs != "cross_entropy" and (reason := _unsupported_reason(objective, trainer, backend)):
        raise InputError(f"The objective {type(objective).__name__} cannot be used here, because {reason}.")


def checked_prepare(objective: Objective, batches: Sequence[StepBatch], policy: Policy) -> list[StepBatch]:
    """Calls `prepare_step` without gradients, and refuses a result that is no batch or has lost a model input."""
    name = type(objective).__name__
    with torch.no_grad():
        results = objective.prepare_step(batches, policy)
    if not isinstance(results, list) or len(results) != len(batches):
        raise InputError(f"{name}.prepare_step must return a list with one batch for each that it is given.")
    for batch, prepared in zip(batches, results, strict=True):
        if not isinstance(prepared, StepBatch):
            raise InputError(f"{name}.prepare must return a batch, such as batch.with_extras(...).")
        if lost := batch.inputs.keys() - prepared.inputs.keys():
            raise InputError(
                f"{name}.prepare returned a batch without {min(lost)}. To leave a row out, mask its labels."
            )
    return results


def checked_denominator(objective: Objective, batch: StepBatch) -> float:
    """Calls `denominator` on the groups that have a label, and refuses anything but a finite number of at least 0."""
    if not (rows := batch.trained_rows()):
        return 0
    count: Any = objective.denominator(batch.select(rows))
    count = count.item() if isinstance(count, Tensor) and count.numel() == 1 else count
    if not (isinstance(count, Real) and 0 <= float(count) < math.inf):
        raise InputError(f"{type(objective).__name__}.denominator must return one finite number of at least 0.")
    return float(count)


def checked_loss(objective: Objective, outputs: Tensor, batch: StepBatch) -> tuple[Tensor, LossMetrics]:
    """Calls `loss`, and returns the loss and its metrics. A loss that could not train the model is refused."""
    name, result = type(objective).__name__, objective.loss(outputs, batch)
    loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(loss, Tensor) or loss.ndim:
        raise InputError(f"{name}.loss must return one number as a tensor, and optionally a dict of metrics.")
    if not (isinstance(metrics, Mapping) and all(isinstance(value, Tensor | Real) for value in metrics.values())):
        raise InputError(f"The metrics that {name}.loss returns must be a dict of tensors or numbers.")
    if outputs.requires_grad and not loss.requires_grad:
        raise InputError(
            f"{name}.loss has no gradient, so it would train nothing. Compute it from outputs with torch operations; "
            "for a micro-batch that should not count, return outputs.sum() * 0."
        )
    return loss, metrics


def refuse_grouped_predictions(batch: Any) -> None:
    """Refuses to predict for groups: accelerate would keep only as many rows of a last batch as it has items."""
    if GROUP_IDS in batch:
        raise InputError(
            "compute_metrics and predict need one row for each item of the data set, and these batches have groups. "
            "Return metrics from the objective's loss instead."
        )


def _unsupported_reason(objective: Objective, trainer: PublicTrainer, backend: Backend) -> str | None:
    args, base = trainer.args, introspection.unwrap_peft(trainer.model)
    if objective.needs == "scores":
        if not is_classifier(base):
            return "the model is not one of transformers' sequence classifiers"
    elif not (callable(can_generate := getattr(base, "can_generate", None)) and can_generate()):
        return "the model is not one of transformers' generating language models"
    if method := overridden_step_method(trainer):
        return f"the trainer has its own {method}, which would not be called"
    conflicts = {
        "XLA would compile each micro-batch anew": backend.is_lazy,
        "the trainer has a compute_loss_func, which would not be called": trainer.compute_loss_func is not None,
        "the trainer sets loss_is_scaled_for_ga, and the objective's denominator scales the loss": (
            compat.declares_loss_scale(trainer)
        ),
        "label_smoothing_factor applies only to cross-entropy": args.label_smoothing_factor,
        "LOMO updates the weights in every backward pass": "lomo" in args.optim,
        "output_router_logits asks for a router loss, which it would leave out": (
            introspection.has_router_aux_loss(trainer.model)
        ),
    }
    return backend.stock_steps_reason or next((reason for reason, applies in conflicts.items() if applies), None)
