"""The objective of supervised fine-tuning."""

from torch import Tensor

from ftswift.objectives.base import Objective
from ftswift.objectives.batch import StepBatch


class SftObjective(Objective):
    """Minimizes the mean cross-entropy over the step's labels: -sum(log p(label | prefix)) / labels."""

    needs = "cross_entropy"

    def loss(self, outputs: Tensor, batch: StepBatch) -> Tensor:
        """Returns `outputs`, which is already the cross-entropy summed over the micro-batch."""
        return outputs
