"""The Bradley-Terry loss of a reward model."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import logsigmoid
from typing_extensions import override

from ftswift.arguments.rlhf import PreferenceLossOptions
from ftswift.objectives.base import LossMetrics
from ftswift.objectives.batch import StepBatch
from ftswift.objectives.pairs import PairObjective, pair_metrics, split_pairs


@dataclass
class RewardObjective(PairObjective):
    """-log sigmoid(chosen score - rejected score - the row's margin), and a term that centres the scores on 0."""

    needs = "scores"
    options: PreferenceLossOptions

    @override
    def loss(self, outputs: Tensor, batch: StepBatch) -> tuple[Tensor, LossMetrics]:
        chosen, rejected = split_pairs(scores := outputs.squeeze(1))
        centring = self.options.center_rewards_coefficient * (chosen + rejected).square()
        losses = centring - logsigmoid(chosen - rejected - batch["margin"][::2])
        logged = {"center_rewards_loss": centring} if self.options.center_rewards_coefficient else {}
        return losses.sum(), pair_metrics(scores) | logged
