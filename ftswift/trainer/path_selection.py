"""Choosing, for a Trainer and for each of its batches, between the tuned path and the plain one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from torch import Tensor

from ftswift.arguments.trainer import TunedPathOptions
from ftswift.data.collation import PaddingCollator
from ftswift.fast.batching import TEXT_INPUTS
from ftswift.fast.path import ForwardPass, TunedPath, build_tuned_path, log_plain_path
from ftswift.fast.verdict import Verdict
from ftswift.trainer.overrides import overridden_step_method
from ftswift.utils import compat
from ftswift.utils.errors import InputError
from ftswift.utils.trainer_protocol import PublicTrainer
from ftswift_backends.base import Backend


@dataclass(frozen=True)
class PathChoice:
    """A run's choice of path. It comes before the Trainer, because the tuned path loads each step as one batch."""

    path: TunedPath | None = None
    waits_for_engine: bool = False
    """Sharded weights can take the self-check only once the engine runs."""
    joins_batches: bool = False
    """Several of the user's batches are loaded as one."""

    @property
    def loads_whole_steps(self) -> bool:
        """Whether the Trainer should load each step as one batch, for the tuned path to split."""
        return self.path is not None or self.waits_for_engine


class PathSelector:
    """Builds the tuned path at a model's first batch, plans each batch's passes, and holds the token budget."""

    def __init__(
        self,
        trainer: PublicTrainer,
        options: TunedPathOptions,
        backend: Backend,
        choice: PathChoice | None = None,
        on_budget_change: Callable[[int], None] | None = None,
    ) -> None:
        self._trainer, self._options, self._backend = trainer, options, backend
        self._on_budget_change = on_budget_change
        self._is_required = choice is not None and choice.waits_for_engine and choice.joins_batches
        self._chosen_for = trainer.model if choice and not choice.waits_for_engine else None
        self._logged_reasons: set[str] = set()
        self._saved_verdict: Verdict | None = None
        self.path = choice.path if choice else None

    @property
    def is_enabled(self) -> bool:
        """Whether the user allows the tuned path."""
        return self._options.fast_path

    def has_tuned_path(self, batch: Any) -> bool:
        """Tells whether the model takes the tuned path. The first `batch` gives the self-check its text."""
        if self._chosen_for is not self._trainer.model:
            self._chosen_for, self.path = self._trainer.model, self._build(batch)
        if self.path is None and self._is_required:
            raise InputError(
                "Without the tuned path, a rank would run its whole share of a step as one batch. "
                "Add --fast_path false, which keeps to --batch_size."
            )
        return self.path is not None

    def plan(
        self, batch: Any, group_ids: Sequence[int] | None = None, *, single: bool = False
    ) -> tuple[TunedPath, list[ForwardPass]] | None:
        """Returns a batch's passes on the tuned path, or None for the plain path.

        All ranks take the same path, and as many passes as their engine needs.
        """
        if not self.has_tuned_path(batch) or (path := self.path) is None:
            return None
        backend = self._backend
        passes = path.split(_on_host(batch), group_ids, single=single) if self._supports(path, batch) else None
        by_rank = backend.ranks.all_gather(None if passes is None else [each.recomputation for each in passes])
        if passes is None or None in by_rank:
            return None
        if backend.needs_lockstep:
            minimum = path.min_recomputation
            plans = [max(each) for each in zip_longest(*filter(None, by_rank), fillvalue=minimum)] or [minimum]
            passes += [path.dummy_pass() for _ in plans[len(passes) :]]
            return path, [replace(each, recomputation=plan) for each, plan in zip(passes, plans, strict=True)]
        return path, [path.dummy_pass()] if backend.ranks.size > 1 and not passes else passes

    def lower_budget(self, budget: int) -> None:
        """Uses a smaller token budget for the rest of the run."""
        self._set_budget(budget)
        if self._on_budget_change is not None:
            self._on_budget_change(budget)

    def state_dict(self) -> dict[str, Any]:
        """Returns the token budget and the kernels. Chosen anew, they would change the order of sums and of dropout."""
        path = self.path
        return {"token_budget": path and path.limits.budget, "self_check": path and path.verdict}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes the saved token budget, unless the user gave one, and the verdict for a path not yet built."""
        self._saved_verdict = state.get("self_check")
        if (budget := state.get("token_budget")) and self.is_enabled and self._options.token_budget is None:
            self._set_budget(budget)

    def _set_budget(self, budget: int) -> None:
        self._options = replace(self._options, token_budget=budget)
        if self.path is not None and budget != self.path.limits.budget:
            self.path = self.path.with_budget(budget)

    def _supports(self, path: TunedPath, batch: Any) -> bool:
        reason = path.unsupported_reason(batch) if isinstance(batch, Mapping) else "the batch is not a mapping"
        if reason is not None and reason not in self._logged_reasons:
            self._logged_reasons.add(reason)
            log_plain_path(reason)
        return reason is None

    def _build(self, batch: Any) -> TunedPath | None:
        trainer = self._trainer
        if not self.is_enabled:
            return None
        if self._backend.stock_steps_reason:
            log_plain_path(self._backend.stock_steps_reason)
        elif trainer.compute_loss_func is not None:
            log_plain_path("the trainer has a compute_loss_func")
        elif compat.declares_loss_scale(trainer):
            log_plain_path("the trainer sets loss_is_scaled_for_ga")
        elif method := overridden_step_method(trainer):
            log_plain_path(f"the trainer has its own {method}")
        else:
            vision = trainer.data_collator.vision if isinstance(trainer.data_collator, PaddingCollator) else None
            with trainer.accelerator.autocast():
                return build_tuned_path(
                    trainer.model,
                    self._options,
                    trainer.args,
                    self._backend,
                    sample_rows=_rows(batch),
                    vision=vision,
                    earlier=self._saved_verdict,
                )
        return None


def _on_host(batch: Mapping[str, Any]) -> dict[str, Any]:
    """The training loader leaves a batch on the host. Any other batch is read back once."""
    return {name: value.cpu() if name in TEXT_INPUTS else value for name, value in batch.items()}


def _rows(batch: Any) -> list[list[int]]:
    """Returns the batch's token ids, without their padding."""
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(ids, Tensor) or ids.ndim != 2:
        return []
    mask = batch.get("attention_mask")
    return [ids[mask.bool()].tolist()] if isinstance(mask, Tensor) and mask.shape == ids.shape else ids.tolist()
