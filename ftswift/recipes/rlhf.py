"""Training after SFT, on preferences, rewards or a teacher: `ftswift rlhf` and `rlhf_main`."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ftswift.arguments.online import DistillationOptions, GrpoOptions
from ftswift.arguments.rlhf import PreferenceLossOptions, RlhfArguments
from ftswift.arguments.task import ONLINE_TYPES
from ftswift.run.inputs import RunInputs
from ftswift.run.lifecycle import run_recipe
from ftswift.run.recipe import Recipe

if TYPE_CHECKING:
    from ftswift.data.pipeline import PreparedData
    from ftswift.objectives.base import Objective
    from ftswift.run.context import RunContext

logger = logging.getLogger(__name__)


def _build_objective(args: RlhfArguments) -> "Objective":
    from ftswift.objectives import cpo, dpo, gkd, grpo, kto, orpo, reward
    from ftswift.rollouts.rewards import Rewards

    if args.rlhf_type == "grpo":
        settings = {"beta": args.beta, "temperature": args.temperature, "max_length": args.max_completion_length}
        return grpo.GrpoObjective(
            args.group(GrpoOptions), Rewards(args), loss_type=args.loss_type[0].lower(), **settings
        )
    if args.rlhf_type == "gkd":
        return gkd.GkdObjective(args.group(DistillationOptions), beta=args.beta, temperature=args.temperature)
    kinds: dict[str, Any] = {
        "dpo": dpo.DpoObjective,
        "kto": kto.KtoObjective,
        "orpo": orpo.OrpoObjective,
        "simpo": cpo.CpoObjective,
        "cpo": cpo.CpoObjective,
        "rm": reward.RewardObjective,
    }
    return kinds[args.rlhf_type](args.group(PreferenceLossOptions))


def _check_data(objective: Any, inputs: RunInputs, data: "PreparedData") -> None:
    from ftswift.run import online_setup
    from ftswift.run.reference_model import named_reference

    if inputs.args.rlhf_type in ONLINE_TYPES:
        online_setup.check_data(objective, inputs, data)
    if inputs.inherited.resumed_record is None:  # a checkpoint may have all that it needs of the reference
        named_reference(inputs.args).check(inputs, data)
    if inputs.args.rlhf_type == "kto" and data.stream is None:
        labels = (data.examples[row]["columns"]["label"] for row in range(len(data.examples)))
        first = next(labels)
        if all(label == first for label in labels):
            logger.warning(
                "Every row is marked %s. KTO learns from both kinds; check the labels.", "good" if first else "bad"
            )


def _set_up(objective: Any, run: "RunContext") -> list[Any]:
    from ftswift.run import online_setup
    from ftswift.run.reference_model import ReferenceSetup
    from ftswift.trainer.callbacks.chosen_likelihood import ChosenLikelihoodWarning

    args = run.inputs.args
    if args.rlhf_type == "grpo":
        return online_setup.set_up_grpo(objective, run)
    if args.rlhf_type == "gkd":
        return online_setup.set_up_gkd(objective, run)
    if args.rlhf_type in ("dpo", "kto"):
        ReferenceSetup(run).attach_cache(objective)
    has_nll = args.rpo_alpha or "sft" in args.loss_type
    return [ChosenLikelihoodWarning(args.beta)] if args.rlhf_type == "dpo" and not has_nll else []


RLHF = Recipe(
    name="rlhf",
    arguments=RlhfArguments,
    build_objective=_build_objective,
    check_data=_check_data,
    set_up=_set_up,
)


def rlhf_main(arguments: RlhfArguments | Sequence[str], *, callbacks: Sequence[Any] = ()) -> dict[str, Any]:
    """Trains by `rlhf_type`. It takes and returns what `sft_main` does."""
    return run_recipe(RLHF, arguments, callbacks)
