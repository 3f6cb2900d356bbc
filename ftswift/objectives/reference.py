"""The base class of objectives that compare the policy with a frozen reference."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from typing_extensions import override

from ftswift.objectives.base import Objective, Policy
from ftswift.objectives.batch import StepBatch


class FrozenReference:
    """A reference that can score any rows, in any step. This one is the policy with its adapter off."""

    def begin_training(self, policy: Policy) -> None:
        """Runs before the first step."""

    def __call__(self, batch: StepBatch, policy: Policy) -> Tensor:
        """Returns what `Policy.logprobs` does. Every rank must call it."""
        return policy.logprobs(batch, reference=True)


class Reference:
    """Gives the reference's log-probability of each row's answer. This one switches the adapter off for each batch."""

    def __init__(self, objective: "ReferenceObjective") -> None:
        self._objective = objective

    def begin_training(self, policy: Policy) -> None:
        """Runs before the first step."""

    def logps(self, batch: StepBatch, policy: Policy) -> Tensor:
        """Returns (rows,) on the host. Every rank must call it."""
        return self._objective.answer_logps(policy.logprobs(batch, reference=True), batch)

    def state_dict(self) -> dict[str, Any]:
        """Returns what a resume needs."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores it."""


class ReferenceObjective(Objective):
    """Adds each row's `reference_logps` to a batch. A run replaces `reference` with one that has a cache."""

    def __init__(self) -> None:
        self.reference = Reference(self)

    def answer_logps(self, logprobs: Tensor, batch: StepBatch) -> Tensor:
        """Reduces the tokens' log-probabilities to one for each row, for the policy and the reference alike."""
        return logprobs.sum(1)

    @override
    def begin_training(self, policy: Policy) -> None:
        self.reference.begin_training(policy)

    @override
    def prepare(self, batch: StepBatch, policy: Policy) -> StepBatch:
        return batch.with_extras(reference_logps=self.reference.logps(batch, policy))

    @override
    def state_dict(self) -> dict[str, Any]:
        return self.reference.state_dict()

    @override
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reference.load_state_dict(state)
