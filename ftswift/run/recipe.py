"""`Recipe`: all that a training method must say to get a whole run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ftswift.arguments.train import TrainArguments

if TYPE_CHECKING:
    from ftswift.data.pipeline import PreparedData
    from ftswift.objectives.base import Objective
    from ftswift.run.context import RunContext
    from ftswift.run.inputs import RunInputs


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A training method. `run_recipe` gives it run folders, resuming, engines, pushes, cards and `--dry_run`."""

    name: str
    """Its command, `ftswift NAME`. The ranks of a launched run call `ftswift.NAME_main`."""
    arguments: type[TrainArguments]
    columns: Sequence[str] = ()
    """The columns that every row must have, and that reach the objective as the batch's extras."""
    build_objective: "Callable[[Any], Objective | None]" = lambda args: None
    """Is given the arguments, once torch may be imported. None stands for SFT's objective."""
    check_data: "Callable[[Any, RunInputs, PreparedData], None]" = lambda objective, inputs, data: None
    """Refuses what it can before any weights are fetched, also under `--dry_run`."""
    set_up: "Callable[[Any, RunContext], list[Any]]" = lambda objective, run: []
    """Gives the objective any other models, before the policy loads. Returns the run's callbacks."""
