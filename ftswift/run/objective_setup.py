"""Choosing a run's objective from its recipe, flags and data."""

from ftswift.data.pipeline import PreparedData
from ftswift.objectives.base import Objective
from ftswift.objectives.weighted_sft import WeightedSftObjective
from ftswift.run.inputs import RunInputs
from ftswift.utils.errors import InputError


def build_objective(inputs: RunInputs, data: PreparedData) -> Objective | None:
    """Returns the recipe's objective, else the one that weights or channels need, and None for plain cross-entropy."""
    recipe, args = inputs.recipe, inputs.args
    own = recipe.build_objective(args)
    recipe.check_data(own, inputs, data)
    if not (data.examples.has_weights or args.enable_channel_loss):
        return own
    conflicts = {
        f"the loss of this {recipe.name} run": own is not None,
        "--label_smoothing_factor": args.label_smoothing_factor,
        "--router_aux_loss_coef": args.router_aux_loss_coef,
    }
    if conflict := next((name for name, applies in conflicts.items() if applies), None):
        asked = "--enable_channel_loss" if args.enable_channel_loss else "A turn's weight other than 0 or 1"
        raise InputError(f"{asked} cannot go with {conflict}; leave one of them out.")
    return WeightedSftObjective()
