"""Contrastive preference optimization (Xu et al., 2024), and SimPO (Meng et al., 2024). Neither has a reference."""

from dataclasses import dataclass

import torch
from torch import Tensor
from typing_extensions import override

from ftswift.arguments.rlhf import PreferenceLossOptions
from ftswift.objectives.base import LossMetrics
from ftswift.objectives.batch import StepBatch
from ftswift.objectives.pairs import PairObjective, chosen_nll, logistic_loss, pair_metrics, split_pairs


@dataclass
class CpoObjective(PairObjective):
    """-log sigmoid(beta (log p(chosen) - log p(rejected))) + cpo_alpha x the chosen answer's cross-entropy.

    SimPO takes each answer's mean log-probability, and subtracts a margin.
    """

    options: PreferenceLossOptions

    @override
    def loss(self, outputs: Tensor, batch: StepBatch) -> tuple[Tensor, LossMetrics]:
        options, beta, [(loss_type, _)] = self.options, self.options.beta or 0.0, self.options.weighted_losses
        logps = outputs.sum(1) / (batch.label_mask.sum(1) if loss_type in ("ipo", "simpo") else 1)
        chosen, rejected = split_pairs(beta * logps)
        margins, nll = chosen - rejected, chosen_nll(outputs, batch)
        if loss_type == "hinge":
            losses = torch.relu(1 - margins)
        elif loss_type == "ipo":
            losses = ((margins - 0.5) / beta).square()
        else:
            losses = logistic_loss(margins - options.simpo_gamma * (loss_type == "simpo"), options.label_smoothing)
        return (losses + options.cpo_alpha * nll).sum(), pair_metrics(beta * logps, logps) | {"nll_loss": nll}
