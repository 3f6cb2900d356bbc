"""What a run has decided before its Trainer exists."""

from collections.abc import Callable
from dataclasses import dataclass

from ftswift.checkpoint.manager import RunCheckpoints
from ftswift.trainer.path_selection import PathChoice
from ftswift.trainer.validation import ExtraValidation
from ftswift_backends.base import Backend


@dataclass(frozen=True, kw_only=True)
class RunSetup:
    """Hands a run's decisions to `SwiftMixin`. In a user's own Trainer, the mixin works each out by itself."""

    backend: Backend | None = None
    path_choice: PathChoice | None = None
    on_budget_change: Callable[[int], None] | None = None
    """Is told the new token budget after a step has run out of memory."""
    checkpoints: RunCheckpoints | None = None
    extra_validation: ExtraValidation | None = None
