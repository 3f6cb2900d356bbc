"""`Recipe`: all that a training method must say to get a whole run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ftswift.arguments.train import TrainArguments

if TYPE_CHECKING:
    from ftswift.data.templates.encoder import Example
    from ftswift.objectives.base import Objective


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A training method. `run_recipe` gives it run folders, resuming, engines, pushes, cards and `--dry_run`."""

    name: str
    """Its command, `ftswift NAME`. The ranks of a launched run call `ftswift.NAME_main`."""
    arguments: type[TrainArguments]
    columns: Sequence[str] = ()
    """The columns that every row must have, and that reach the objective as the batch's extras."""
    build_objective: "Callable[[Any], Objective] | None" = None
    """Is given the arguments, once torch may be imported. Without it, the objective is SFT's."""
    find_groups: "Callable[[Sequence[Example]], list[list[int]]] | None" = None
    """Lists the indices of the examples that must share a micro-batch. A batch size then counts those groups."""
