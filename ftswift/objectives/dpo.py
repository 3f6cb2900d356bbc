"""Direct preference optimization (Rafailov et al., 2023), and its variants."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from typing_extensions import override

from ftswift.arguments.rlhf import PreferenceLossOptions
from ftswift.objectives.base import LossMetrics
from ftswift.objectives.batch import StepBatch
from ftswift.objectives.pairs import PairObjective, chosen_nll, logistic_loss, pair_metrics, split_pairs
from ftswift.objectives.reference import ReferenceObjective


class DpoObjective(PairObjective, ReferenceObjective):
    """-log sigmoid(chosen reward - rejected reward), where a reward is beta x log(policy / reference)."""

    def __init__(self, options: PreferenceLossOptions) -> None:
        super().__init__()
        self._options, self._beta = options, options.beta or 0.0

    @override
    def answer_logps(self, logprobs: Tensor, batch: StepBatch) -> Tensor:
        if self._options.ld_alpha == 1:
            return logprobs.sum(1)
        mask = batch.label_mask
        shorter = mask.sum(1).view(-1, 2).amin(1).repeat_interleave(2).unsqueeze(1)
        return torch.where(mask.cumsum(1) > shorter, self._options.ld_alpha * logprobs, logprobs).sum(1)

    @override
    def loss(self, outputs: Tensor, batch: StepBatch) -> tuple[Tensor, LossMetrics]:
        logps, nll = self.answer_logps(outputs, batch), chosen_nll(outputs, batch)
        rewards = self._beta * (logps - batch["reference_logps"])
        losses = self._options.rpo_alpha * nll
        for loss_type, weight in self._options.weighted_losses:
            losses = losses + weight * (nll if loss_type == "sft" else self._pair_losses(loss_type, rewards, batch))
        return losses.sum(), pair_metrics(rewards, logps) | {"nll_loss": nll}

    def _pair_losses(self, loss_type: str, rewards: Tensor, batch: StepBatch) -> Tensor:
        (chosen, rejected), beta, smoothing = split_pairs(rewards), self._beta, self._options.label_smoothing
        margins = chosen - rejected
        match loss_type:
            case "sigmoid":
                return logistic_loss(margins, smoothing)
            case "robust":
                return (-(1 - smoothing) * logsigmoid(margins) + smoothing * logsigmoid(-margins)) / (1 - 2 * smoothing)
            case "hinge":
                return torch.relu(1 - margins)
            case "ipo":
                chosen, rejected = split_pairs(rewards / batch.label_mask.sum(1))
                return ((chosen - rejected - 0.5) / beta).square()
            case "exo_pair":
                wins = margins.sigmoid() * (logsigmoid(margins) - math.log(1 - smoothing))
                return wins + (-margins).sigmoid() * (logsigmoid(-margins) - math.log(smoothing))
            case "nca_pair":
                return -logsigmoid(chosen) - (logsigmoid(-chosen) + logsigmoid(-rejected)) / 2
            case "bco_pair":
                return -logsigmoid(chosen) - logsigmoid(-rejected)
            case "sppo_hard":
                return ((chosen - 0.5).square() + (rejected + 0.5).square()) / beta**2
            case "apo_zero":
                return (-chosen).sigmoid() + rejected.sigmoid()
            case "apo_down":
                return chosen.sigmoid() + (-margins).sigmoid()
            case "discopop":
                return torch.lerp(
                    -logsigmoid(margins), (-margins).exp(), (margins / self._options.discopop_tau).sigmoid()
                )
        raise ValueError(loss_type)
