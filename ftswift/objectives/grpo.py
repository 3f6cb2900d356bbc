"""Group relative policy optimization (Shao et al., 2024), with DAPO's, Dr. GRPO's and GSPO's variants."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override

from ftswift.arguments.online import GrpoOptions
from ftswift.data.repeated_prompts import SLOT, Slot
from ftswift.objectives.base import LossMetrics, Objective, Policy
from ftswift.objectives.batch import StepBatch
from ftswift.objectives.online import at_labels, own_slots, with_examples
from ftswift.objectives.reference import FrozenReference
from ftswift.rollouts.groups import GroupSampler, mean_metrics, step_metrics
from ftswift.rollouts.rewards import Rewards
from ftswift.rollouts.rollout import Collate, Rollout

# ms-swift's bounds, which keep one unlikely token from overflowing the KL.
MAX_LOG_RATIO, MAX_KL = 20.0, 10.0


class GrpoObjective(Objective):
    """-min(ratio x advantage, clipped ratio x advantage) + beta x KL, for each sampled token.

    A run sets `groups`, `collate`, and `reference` unless that is the policy without its adapter.
    """

    greater_is_better = MappingProxyType({"reward": True})
    has_validation_loss = False
    groups: GroupSampler
    collate: Collate

    def __init__(
        self,
        options: GrpoOptions,
        rewards: Rewards,
        *,
        loss_type: str,
        beta: float,
        temperature: float,
        max_length: int,
    ) -> None:
        self._options, self._loss_type, self._beta, self._max_length = options, loss_type, beta, max_length
        self.rewards, self.temperature = rewards, temperature
        self.reference = FrozenReference()
        self.rollouts: list[Rollout] = []
        """Those of the current step, from all ranks."""
        self.iteration = 0

    @override
    def begin_training(self, policy: Policy) -> None:
        self.reference.begin_training(policy)

    @override
    def prepare_step(self, batches: Sequence[StepBatch], policy: Policy) -> list[StepBatch]:
        slots = [own_slots(batch) for batch in batches]
        all_slots = [slot for of_batch in slots for slot in of_batch]
        if not batches[0].training:
            unlabelled = batches[0].with_labels_only_in(torch.zeros(len(batches[0]), dtype=torch.bool))
            return [replace(unlabelled, metrics=mean_metrics(self.groups.sample(all_slots, policy)))]
        self.iteration = batches[0][SLOT][0].iteration
        if self.iteration == 0 or not self.rollouts:
            self.rollouts = self.groups.sample_groups(all_slots, policy)
            self._add_fixed_logps(batches, slots, policy)
        for slot, rollout in zip(all_slots, self._find(all_slots), strict=True):
            rollout.prompt = rollout.prompt or self.groups.prompt_of(slot, rollout.attempt)  # a checkpoint has none
        prepared = [self._to_batch(batch, self._find(own)) for batch, own in zip(batches, slots, strict=True)]
        return [replace(prepared[0], metrics=step_metrics(self.rollouts)), *prepared[1:]]

    @override
    def denominator(self, batch: StepBatch) -> float:
        if self._loss_type in ("dapo", "bnpo"):
            return batch.num_labels
        # Filtered completions count too, and are in no micro-batch.
        rows = len(batch) * len(self.rollouts) / sum(map(self._is_trained, self.rollouts))
        return rows * (self._max_length if self._loss_type == "dr_grpo" else 1)

    @override
    def loss(self, outputs: Tensor, batch: StepBatch) -> tuple[Tensor, LossMetrics]:
        options, mask, advantages = self._options, batch.label_mask, batch["advantages"].unsqueeze(1)
        old = batch["old_logps"] if "old_logps" in batch else outputs.detach()
        lengths, log_ratios = mask.sum(1, keepdim=True), outputs - old
        if options.importance_sampling_level == "sequence":
            log_ratios = (log_ratios.sum(1, keepdim=True) / lengths).expand_as(outputs)
        ratios, low = log_ratios.exp(), 1 - options.epsilon
        high = 1 + (options.epsilon if options.epsilon_high is None else options.epsilon_high)
        losses = -torch.minimum(ratios * advantages, ratios.clamp(low, high) * advantages)
        is_low, is_high = (ratios < low) & (advantages < 0), (ratios > high) & (advantages > 0)
        metrics = {
            "clip_ratio/low_mean": is_low,
            "clip_ratio/high_mean": is_high,
            "clip_ratio/region_mean": is_low | is_high,
            "sampling/logp_difference": (old - batch["sampler_logps"]).abs(),
        }
        if self._beta:
            gap = (batch["reference_logps"] - outputs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
            metrics["kl"] = (gap.exp() - gap - 1).clamp(max=MAX_KL)
            losses = losses + self._beta * metrics["kl"]
        losses = losses * mask / (lengths if self._loss_type == "grpo" else 1)
        return losses.sum(), {name: values[mask] for name, values in metrics.items()}

    @override
    def state_dict(self) -> dict[str, Any]:
        is_used_again = self.iteration + 1 < self._options.num_iterations
        # A checkpoint may be pushed, so it holds none of the data's rows.
        return {"rollouts": [vars(each) | {"prompt": {}, "text": ""} for each in self.rollouts if is_used_again]}

    @override
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.rollouts = [Rollout(**each) for each in state["rollouts"]]

    def _add_fixed_logps(self, batches: Sequence[StepBatch], slots: Sequence[list[Slot]], policy: Policy) -> None:
        """Adds the log-probabilities that stay as they are through the iterations."""
        sources: dict[str, Callable[[StepBatch, Policy], Tensor]] = (
            {"reference_logps": self.reference} if self._beta else {}
        )
        if self._options.num_iterations > 1:
            sources["old_logps"] = lambda batch, policy: policy.logprobs(batch)
        if not sources:
            return
        own: list[Rollout] = []
        for stand_in, of_batch in zip(batches, slots, strict=True):
            own += (rollouts := self._find(of_batch))
            batch = self._to_batch(stand_in, rollouts)
            for name, source in sources.items():
                for rollout, logps, mask in zip(rollouts, source(batch, policy), batch.label_mask, strict=False):
                    setattr(rollout, name, logps[mask].tolist())
        self.rollouts = self.groups.gather(own)

    def _to_batch(self, stand_in: StepBatch, rollouts: Sequence[Rollout]) -> StepBatch:
        examples = [rollout.as_example(is_trained=self._is_trained(rollout)) for rollout in rollouts]
        batch = with_examples(stand_in, examples, self.collate)
        if not rollouts:
            return batch
        names = [
            name for name in ("sampler_logps", "old_logps", "reference_logps") if getattr(rollouts[0], name) is not None
        ]
        return batch.with_extras(
            advantages=torch.tensor([rollout.advantage for rollout in rollouts]),
            **{name: at_labels(batch, [getattr(rollout, name) for rollout in rollouts]) for name in names},
        )

    def _find(self, slots: Sequence[Slot]) -> list[Rollout]:
        return [self.rollouts[slot.group * self._options.num_generations + slot.generation] for slot in slots]

    def _is_trained(self, rollout: Rollout) -> bool:
        return not (self._options.overlong_filter and rollout.is_truncated)
