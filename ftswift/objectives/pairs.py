"""What the losses over preference pairs share. A pair is two adjacent rows: the chosen, then the rejected."""

from collections.abc import Mapping
from types import MappingProxyType

from torch import Tensor
from torch.nn.functional import logsigmoid
from typing_extensions import override

from ftswift.objectives.base import Objective
from ftswift.objectives.batch import StepBatch


class PairObjective(Objective):
    """A loss that is a mean over the step's pairs."""

    greater_is_better = MappingProxyType({"rewards/accuracies": True, "rewards/margins": True})

    @override
    def denominator(self, batch: StepBatch) -> float:
        return batch.num_groups

    @override
    def step_totals(self, batch: StepBatch) -> Mapping[str, float]:
        return {"pairs": batch.num_groups, "chosen_labels": int(batch.label_mask[::2].sum())}


def split_pairs(values: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the chosen rows' values, and the rejected rows'."""
    return values[::2], values[1::2]


def chosen_nll(logprobs: Tensor, batch: StepBatch) -> Tensor:
    """Returns (pairs,), whose mean over the step is the mean cross-entropy of all its chosen tokens."""
    return -logprobs[::2].sum(1) * (batch.totals["pairs"] / batch.totals["chosen_labels"])


def logistic_loss(margins: Tensor, smoothing: float) -> Tensor:
    """Returns -log sigmoid(margin), for labels that are flipped with the chance `smoothing`."""
    return -(1 - smoothing) * logsigmoid(margins) - smoothing * logsigmoid(-margins)


def pair_metrics(rewards: Tensor, logps: Tensor | None = None) -> dict[str, Tensor]:
    """Returns ms-swift's and TRL's log entries, from each row's reward and log-probability."""
    chosen, rejected = split_pairs(rewards)
    metrics = {
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/accuracies": chosen > rejected,
        "rewards/margins": chosen - rejected,
    }
    if logps is not None:
        metrics["logps/chosen"], metrics["logps/rejected"] = split_pairs(logps)
    return metrics
