"""Preference training: `ftswift rlhf` and `rlhf_main`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ftswift.arguments.rlhf import PreferenceLossOptions, RlhfArguments
from ftswift.run.lifecycle import run_recipe
from ftswift.run.recipe import Recipe

if TYPE_CHECKING:
    from ftswift.objectives.base import Objective


def _build_objective(args: RlhfArguments) -> "Objective":
    from ftswift.objectives.cpo import CpoObjective
    from ftswift.objectives.dpo import DpoObjective
    from ftswift.objectives.kto import KtoObjective
    from ftswift.objectives.orpo import OrpoObjective
    from ftswift.objectives.reward import RewardObjective

    kinds: dict[str, Any] = {
        "dpo": DpoObjective,
        "kto": KtoObjective,
        "orpo": OrpoObjective,
        "simpo": CpoObjective,
        "cpo": CpoObjective,
        "rm": RewardObjective,
    }
    return kinds[args.rlhf_type](args.group(PreferenceLossOptions))


def _build_callbacks(args: RlhfArguments) -> list[Any]:
    from ftswift.trainer.callbacks.chosen_likelihood import ChosenLikelihoodWarning

    has_nll = args.rpo_alpha or "sft" in args.loss_type
    return [ChosenLikelihoodWarning(args.beta)] if args.rlhf_type == "dpo" and not has_nll else []


RLHF = Recipe(name="rlhf", arguments=RlhfArguments, build_objective=_build_objective, build_callbacks=_build_callbacks)


def rlhf_main(arguments: RlhfArguments | Sequence[str], *, callbacks: Sequence[Any] = ()) -> dict[str, Any]:
    """Trains on preferences by `rlhf_type`. It takes and returns what `sft_main` does."""
    return run_recipe(RLHF, arguments, callbacks)
