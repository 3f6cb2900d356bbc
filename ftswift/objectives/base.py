"""The `Objective` that a training step optimizes, and the `Policy` that it may query."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any, ClassVar, Literal, Protocol

from torch import Tensor

from ftswift.fast.loss import LogitLoss
from ftswift.objectives.batch import StepBatch

LossMetrics = Mapping[str, Tensor]
"""Values to log, by name. Each is logged as the mean of its elements over the logging interval and all ranks."""


class Policy(Protocol):
    """The model in training, as `Objective.prepare` sees it."""

    def logprobs(self, batch: StepBatch, *, reference: bool = False) -> Tensor:
        """Returns each label's log-probability, shaped like `labels` and on the host, without dropout or gradients.

        With `reference`, the adapter is switched off. Every rank must make the same calls.
        """

    def generating(self) -> AbstractContextManager[Any]:
        """Gives the model, set up to generate in the run's precision."""


class Objective(ABC):
    """A loss over per-token log-probabilities. Subclass it, and pass an instance as `SwiftOptions(objective=...)`.

    A step's loss is the sum of `loss` over its micro-batches and ranks, divided by the sum of `denominator` over its
    batches and ranks. So neither the batch size nor the number of devices changes the gradient.
    """

    needs: ClassVar[Literal["logprobs", "scores", "logits", "cross_entropy"]] = "logprobs"
    """What `loss` is given. `scores` are a sequence classifier's, (rows, labels), and a row's one label marks its last
    token. With `logits`, it is the sum of `logit_loss`. Only SFT's objective takes the summed `cross_entropy`, whose
    gradient is cheaper."""
    temperature: float = 1.0
    """Divides the logits of all log-probabilities, in `loss` and from the `Policy`."""
    has_validation_loss: ClassVar[bool] = True
    """False if the labels are no references: validation then reports only `metrics`, and no log has an accuracy."""
    columns: Sequence[str] = ()
    """The entries of a batch that are for the objective, not for the model. Each has one item for each row."""
    greater_is_better: ClassVar[Mapping[str, bool]] = MappingProxyType({})
    """Those of its metrics by which a run may choose its best checkpoint."""

    def begin_training(self, policy: Policy) -> None:  # noqa: B027 - most objectives need nothing then
        """Runs before the first step, when the model has the weights that it starts or resumes from."""

    def prepare(self, batch: StepBatch, policy: Policy) -> StepBatch:
        """Adds what needs no gradient, such as reference log-probabilities, before the step's first backward pass."""
        return batch

    def prepare_step(self, batches: Sequence[StepBatch], policy: Policy) -> list[StepBatch]:
        """Prepares all of this rank's batches of a step, one for one. Override it for work that spans them."""
        return [self.prepare(batch, policy) for batch in batches]

    def denominator(self, batch: StepBatch) -> float:
        """Counts what the loss is a mean over: by default the labels, and for a pairwise loss `batch.num_groups`."""
        return batch.num_labels

    def step_totals(self, batch: StepBatch) -> Mapping[str, float]:
        """Returns sums over a prepared batch. `loss` finds them in `batch.totals`, added over the step and ranks."""
        return {}

    @abstractmethod
    def loss(self, outputs: Tensor, batch: StepBatch) -> Tensor | tuple[Tensor, LossMetrics]:
        """Returns the loss summed over a micro-batch of whole groups, and optionally metrics to log.

        `outputs[row, i]` is the log-probability of `batch["labels"][row, i]`: fp32, and 0 outside `batch.label_mask`.
        """

    def logit_loss(self, batch: StepBatch) -> LogitLoss:
        """Returns a micro-batch's loss over chunks of logits, for an objective that needs `logits`."""
        raise NotImplementedError(f"{type(self).__name__} needs logits, so it must define logit_loss.")

    def state_dict(self) -> dict[str, Any]:
        """Returns what an exact resume needs, as JSON values. The main process's state is saved."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027 - most objectives have no state
        """Restores what `state_dict` returned."""
