"""Kahneman-Tversky optimization (Ethayarajh et al., 2024), over answers that are each marked good or bad."""

from collections.abc import Mapping

import torch
from torch import Tensor
from typing_extensions import override

from ftswift.arguments.rlhf import PreferenceLossOptions
from ftswift.objectives.base import LossMetrics, Policy
from ftswift.objectives.batch import StepBatch
from ftswift.objectives.reference import ReferenceObjective


class KtoObjective(ReferenceObjective):
    """1 - sigmoid(+-beta (log(policy / reference) - KL)), with + for a good row.

    A group is a row, then its prompt with another row's answer. The KL is the mean log-ratio of those over the step.
    """

    def __init__(self, options: PreferenceLossOptions) -> None:
        super().__init__()
        self._options = options

    @override
    def prepare(self, batch: StepBatch, policy: Policy) -> StepBatch:
        batch, is_mismatched = super().prepare(batch, policy), torch.arange(len(batch)) % 2 == 1
        log_ratios = torch.zeros(len(batch))
        if self._options.weighted_losses[0][0] == "kto":
            log_ratios = policy.logprobs(batch.with_labels_only_in(is_mismatched)).sum(1) - batch["reference_logps"]
        return batch.with_labels_only_in(~is_mismatched).with_extras(mismatched_log_ratios=log_ratios * is_mismatched)

    @override
    def denominator(self, batch: StepBatch) -> float:
        return batch.num_groups

    @override
    def step_totals(self, batch: StepBatch) -> Mapping[str, float]:
        good, log_ratios = int(torch.as_tensor(batch["label"])[::2].sum()), float(batch["mismatched_log_ratios"].sum())
        return {"rows": batch.num_groups, "good": good, "log_ratios": log_ratios}

    @override
    def loss(self, outputs: Tensor, batch: StepBatch) -> tuple[Tensor, LossMetrics]:
        options, beta, kl = self._options, self._options.beta or 0.0, batch.totals["log_ratios"] / batch.totals["rows"]
        logps, is_good, kl = outputs[::2].sum(1), batch["label"][::2].bool(), max(kl, 0.0)
        rewards = beta * (logps - batch["reference_logps"][::2])
        gains = rewards - beta * kl
        losses = torch.where(
            is_good, options.desirable_weight * (-gains).sigmoid(), options.undesirable_weight * gains.sigmoid()
        )
        metrics = {"kl": torch.full_like(rewards, kl)}
        for name, rows in (("chosen", is_good), ("rejected", ~is_good)):
            metrics |= {f"rewards/{name}": rewards[rows], f"logps/{name}": logps[rows]}
        good, bad = batch.totals["good"], batch.totals["rows"] - batch.totals["good"]
        if good and bad:  # over the step, their mean is the good rows' mean reward less the bad rows'
            metrics["rewards/margins"] = (good + bad) * torch.where(is_good, rewards / good, -rewards / bad)
        return losses.sum(), metrics
