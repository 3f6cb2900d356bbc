"""Supervised fine-tuning: `ftswift sft` and `sft_main`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ftswift.arguments.commands import SftArguments
from ftswift.arguments.task import Task
from ftswift.run.lifecycle import run_recipe
from ftswift.run.recipe import Recipe

if TYPE_CHECKING:
    from ftswift.objectives.base import Objective


def _build_objective(args: SftArguments) -> "Objective | None":
    from ftswift.objectives.classification import ClassificationObjective

    return ClassificationObjective(head) if (head := Task.of(args.to_dict()).head) else None


SFT = Recipe(name="sft", arguments=SftArguments, build_objective=_build_objective)


def sft_main(arguments: SftArguments | Sequence[str], *, callbacks: Sequence[Any] = ()) -> dict[str, Any]:
    """Fine-tunes a model. `arguments` may be a command line's words; `callbacks` are `TrainerCallback`s.

    Returns `output_dir`, `last_model_checkpoint`, `best_model_checkpoint` and `best_metric` (None without
    validation), `final_model` (None unless checkpoints are sharded), `global_step`, `log_history`, `perf` (empty if the
    run had already finished) and `hub_urls`.
    A signal raises `TrainingInterrupted`, once the step is saved. With several processes, each returns the same.
    With `dry_run` it returns only `plan`, the text that the command prints.
    """
    return run_recipe(SFT, arguments, callbacks)
