"""The losses of a sequence classifier, as transformers defines them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from typing_extensions import override

from ftswift.arguments.task import REGRESSION, SINGLE_LABEL, ClassifierHead
from ftswift.objectives.base import LossMetrics, Objective
from ftswift.objectives.batch import StepBatch


@dataclass
class ClassificationObjective(Objective):
    """Cross-entropy over one class, binary cross-entropy over several, or the squared error."""

    needs = "scores"
    head: ClassifierHead

    @override
    def loss(self, outputs: Tensor, batch: StepBatch) -> tuple[Tensor, LossMetrics]:
        losses, is_right = classification_losses(outputs, batch["label"], self.head)
        return losses.sum(), {} if is_right is None else {"acc": is_right}


def classification_losses(scores: Tensor, labels: object, head: ClassifierHead) -> tuple[Tensor, Tensor | None]:
    """Returns each row's loss, and unless it is a regression, whether the row is right."""
    targets = torch.as_tensor(labels, device=scores.device)
    if head.problem_type == SINGLE_LABEL:
        return cross_entropy(scores, targets, reduction="none"), scores.argmax(1) == targets
    targets = targets.view_as(scores).to(scores.dtype)
    if head.problem_type == REGRESSION:
        return (scores - targets).square().mean(1), None
    losses = binary_cross_entropy_with_logits(scores, targets, reduction="none").mean(1)
    return losses, ((scores > 0) == targets.bool()).all(1)
