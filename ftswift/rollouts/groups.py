"""Samples and rewards a step's completions over all ranks, and compares each with the others of its prompt."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby
from operator import attrgetter
from statistics import fmean, stdev

import torch
from torch import Tensor

from ftswift.arguments.online import GrpoOptions
from ftswift.data.repeated_prompts import Slot
from ftswift.data.templates.encoder import Example
from ftswift.rollouts.rewards import Rewards
from ftswift.rollouts.rollout import Rollout
from ftswift.rollouts.sampler import GeneratingPolicy, Sampler
from ftswift_backends.ranks import Ranks

STD_FLOOR = 1e-4


@dataclass(frozen=True, kw_only=True)
class GroupSampler:
    """Forms groups from a whole step, so that it does not matter how batches and ranks cut it."""

    options: GrpoOptions
    sampler: Sampler
    rewards: Rewards
    ranks: Ranks
    examples: Sequence[Example]
    """The training prompts, from which `--dynamic_sample` draws."""

    def sample(self, slots: Sequence[Slot], policy: GeneratingPolicy, attempt: int = 0) -> list[Rollout]:
        """Returns the rewarded rollouts of all ranks' slots, in order. Every rank must call it."""
        rollouts = [replace(each, attempt=attempt) for each in self.sampler.sample(slots, policy, attempt)]
        with self.ranks.together():
            self.rewards.score(rollouts)
        return self.gather(rollouts)

    def sample_groups(self, slots: Sequence[Slot], policy: GeneratingPolicy) -> list[Rollout]:
        """Does the same for a training step, with each rollout's advantage."""
        groups = _by_group(self.sample(slots, policy))
        for attempt in range(1, self.options.max_resample_times + 1) if self.options.dynamic_sample else ():
            if not (flat := {number for number, group in groups.items() if _is_flat(group)}):
                break
            again = [replace(slot, example=self.prompt_of(slot, attempt)) for slot in slots if slot.group in flat]
            redrawn = _by_group(self.sample(again, policy, attempt))
            groups |= {number: group for number, group in redrawn.items() if not _is_flat(group)}
        rollouts = list(chain.from_iterable(groups.values()))
        step_deviation = _deviation(rollouts)
        for group in filter(None, map(_scored, groups.values())):
            mean = fmean(rollout.reward for rollout in group)
            deviation = {"group": _deviation(group), "batch": step_deviation}.get(self.options.scale_rewards)
            for rollout in group:
                rollout.advantage = (rollout.reward - mean) / (1 if deviation is None else deviation + STD_FLOOR)
        return rollouts

    def gather(self, own: Sequence[Rollout]) -> list[Rollout]:
        """Returns all ranks' rollouts, by group."""
        return sorted(chain.from_iterable(self.ranks.all_gather(own)), key=attrgetter("group", "generation"))

    def prompt_of(self, slot: Slot, attempt: int) -> Example:
        """Returns the slot's own prompt, or the one that `--dynamic_sample` draws in its place."""
        draw = random.Random(repr((self.sampler.sampling.seed, slot.draw, slot.group, attempt)))
        return self.examples[int(draw.random() * len(self.examples))] if attempt else slot.example


def mean_metrics(rollouts: Sequence[Rollout]) -> dict[str, Tensor]:
    """Returns the log entries that are means over completions."""
    return {
        "reward": torch.tensor([rollout.reward for rollout in _scored(rollouts) or rollouts]),
        **{f"rewards/{name}/mean": values for name, values in _rewards_by_name(rollouts).items()},
        "completions/mean_length": torch.tensor([len(rollout.ids) for rollout in rollouts]),
        "completions/clipped_ratio": torch.tensor([rollout.is_truncated for rollout in rollouts]),
    }


def step_metrics(rollouts: Sequence[Rollout]) -> dict[str, Tensor]:
    """Adds those that take a step's whole groups."""
    groups, lengths = _by_group(rollouts).values(), torch.tensor([len(rollout.ids) for rollout in rollouts])
    return mean_metrics(rollouts) | {
        "reward_std": torch.tensor(list(map(_deviation, groups))),
        "frac_reward_zero_std": torch.tensor(list(map(_is_flat, groups))),
        **{f"rewards/{name}/std": it.std() for name, it in _rewards_by_name(rollouts).items() if len(it) > 1},
        "completions/min_length": lengths.min(),
        "completions/max_length": lengths.max(),
    }


def _rewards_by_name(rollouts: Sequence[Rollout]) -> dict[str, Tensor]:
    names = rollouts[0].rewards if rollouts else ()
    return {name: torch.tensor([it for each in rollouts if (it := each.rewards[name]) is not None]) for name in names}


def _by_group(rollouts: Sequence[Rollout]) -> dict[int, list[Rollout]]:
    return {number: list(group) for number, group in groupby(rollouts, attrgetter("group"))}


def _scored(rollouts: Sequence[Rollout]) -> list[Rollout]:
    return [rollout for rollout in rollouts if rollout.is_scored]


def _deviation(rollouts: Sequence[Rollout]) -> float:
    return 0.0 if _is_flat(rollouts) else stdev(rollout.reward for rollout in _scored(rollouts))


def _is_flat(group: Sequence[Rollout]) -> bool:
    return len({rollout.reward for rollout in _scored(group)}) <= 1
