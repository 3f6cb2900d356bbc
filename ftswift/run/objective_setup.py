"""Choosing a run's objective from its recipe, flags and data."""

from ftswift.arguments.commands import SftArguments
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
    is_dft = isinstance(args, SftArguments) and args.enable_dft_loss
    reasons = {
        "--enable_dft_loss": is_dft,
        "--enable_channel_loss": args.enable_channel_loss,
        "A turn's weight other than 0 or 1": data.examples.has_weights,
    }
    if not (asked := next((name for name, applies in reasons.items() if applies), None)):
        return own
    conflicts = {
        f"the loss of this {recipe.name} run": own is not None,
        "--label_smoothing_factor": args.label_smoothing_factor,
        "--router_aux_loss_coef": args.router_aux_loss_coef,
    }
    if conflict := next((name for name, applies in conflicts.items() if applies), None):
        raise InputError(f"{asked} cannot go with {conflict}; leave one of them out.")
    return WeightedSftObjective(is_dft=is_dft)
