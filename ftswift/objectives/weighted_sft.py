"""Supervised fine-tuning with a weight for each turn or token, and a logged loss for each channel of the data."""

import torch
from torch import Tensor

from ftswift.data.constants import CHANNEL, LABEL_WEIGHTS
from ftswift.fast.transfer import to_device
from ftswift.objectives.base import LossMetrics, Objective
from ftswift.objectives.batch import StepBatch


class WeightedSftObjective(Objective):
    """Minimizes -sum(weight * log p(label | prefix)) / labels. The weights do not enter the denominator."""

    def __init__(self, *, is_dft: bool = False) -> None:
        """With `is_dft`, a label's probability is a further, constant weight (Wu et al., 2025)."""
        self._is_dft = is_dft

    def loss(self, outputs: Tensor, batch: StepBatch) -> tuple[Tensor, LossMetrics]:
        """Returns the weighted sum, and the weighted loss of each label under `loss_<channel>`."""
        losses, mask = -outputs, batch.label_mask
        # Not in validation: -p log p also falls as p nears 0, so it could not choose the best checkpoint.
        if self._is_dft and outputs.requires_grad:
            losses = losses * outputs.detach().exp()
        if LABEL_WEIGHTS in batch:
            weights = [_row_weights(runs, labels) for runs, labels in zip(batch[LABEL_WEIGHTS], mask, strict=True)]
            losses = losses * torch.stack(weights)
        channels = batch.extras.get(CHANNEL, [])
        metrics = {}
        for channel in dict.fromkeys(channels):
            rows = [row for row, name in enumerate(channels) if name == channel]
            metrics[f"loss_{channel}"] = losses[rows][mask[rows]]
        return losses.sum(), metrics


def _row_weights(runs: list[list[float]] | None, mask: Tensor) -> Tensor:
    """Lays `[weight, labels]` pairs out over the row's positions that have a label."""
    ones = torch.ones_like(mask, dtype=torch.float32)
    if runs is None:
        return ones
    by_label = torch.cat([torch.full((int(labels),), float(weight)) for weight, labels in runs])
    return ones.masked_scatter(mask, to_device(by_label, mask.device))
