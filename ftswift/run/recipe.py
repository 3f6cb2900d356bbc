"""`Recipe`: all that a training method must say to get a whole run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ftswift.arguments.train import TrainArguments

if TYPE_CHECKING:
    from ftswift.objectives.base import Objective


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
    build_callbacks: Callable[[Any], list[Any]] = lambda args: []
