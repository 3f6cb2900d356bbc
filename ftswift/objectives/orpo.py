"""Odds ratio preference optimization (Hong et al., 2024)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from typing_extensions import override

from ftswift.arguments.rlhf import PreferenceLossOptions
from ftswift.objectives.base import LossMetrics
from ftswift.objectives.batch import StepBatch
from ftswift.objectives.pairs import PairObjective, chosen_nll, pair_metrics, split_pairs

# In fp32 a learnt answer's log-probability can round to 0, whose odds are infinite.
MAX_LOGP = -1e-7


@dataclass
class OrpoObjective(PairObjective):
    """The chosen answer's cross-entropy - beta x log sigmoid(log odds ratio), with odds of mean log-probabilities."""

    options: PreferenceLossOptions

    @override
    def loss(self, outputs: Tensor, batch: StepBatch) -> tuple[Tensor, LossMetrics]:
        beta, logps = self.options.beta or 0.0, outputs.sum(1) / batch.label_mask.sum(1)
        chosen, rejected = split_pairs(logps - torch.log(-torch.expm1(logps.clamp(max=MAX_LOGP))))
        preference, nll = logsigmoid(chosen - rejected), chosen_nll(outputs, batch)
        metrics = {"nll_loss": nll, "log_odds_ratio": preference, "log_odds_chosen": chosen - rejected}
        return (nll - beta * preference).sum(), pair_metrics(beta * logps, logps) | metrics
