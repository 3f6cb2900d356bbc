"""Choosing a Trainer's objective, and refusing whatever would be ignored beside it."""

from typing import Any

from ftswift.data.collation import GROUP_IDS
from ftswift.models import introspection
from ftswift.objectives.base import Objective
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
    if not isinstance(given, Objective) or given.needs != "logprobs":
        raise InputError("objective must be an instance of a subclass of ftswift.Objective, over log-probabilities.")
    if isinstance(given.columns, str):
        raise InputError(f"{type(given).__name__}.columns must be a list of names, such as [{given.columns!r}].")
    if reason := _unsupported_reason(trainer, backend):
        raise InputError(f"The objective {type(given).__name__} cannot be used here, because {reason}.")
    return given


def refuse_grouped_predictions(batch: Any) -> None:
    """Refuses to predict for groups: accelerate would keep only as many rows of a last batch as it has items."""
    if GROUP_IDS in batch:
        raise InputError(
            "compute_metrics and predict need one row for each item of the data set, and these batches have groups. "
            "Return metrics from the objective's loss instead."
        )


def _unsupported_reason(trainer: PublicTrainer, backend: Backend) -> str | None:
    args, base = trainer.args, introspection.unwrap_peft(trainer.model)
    if not (callable(can_generate := getattr(base, "can_generate", None)) and can_generate()):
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
