"""Generalized knowledge distillation (Agarwal et al., 2024): a teacher's distribution over the student's own tokens."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor
from typing_extensions import override

from ftswift.arguments.online import DistillationOptions
from ftswift.data.repeated_prompts import SLOT, Slot
from ftswift.data.templates.encoder import Example, answer_start
from ftswift.data.templates.prompt_examples import ROW
from ftswift.fast.loss import LogitLoss
from ftswift.objectives.base import Objective, Policy
from ftswift.objectives.batch import StepBatch
from ftswift.objectives.online import own_slots, with_examples
from ftswift.rollouts.rollout import Collate, Rollout
from ftswift.rollouts.sampler import Sampler


class Teacher(Protocol):
    """A frozen model, in two halves, so that its logits need exist only a chunk at a time."""

    def hidden_states(self, batch: StepBatch) -> list[Tensor]:
        """Returns, for each row, the (labels, hidden size) states that predict its labels."""

    def logits(self, hidden_states: Tensor) -> Tensor:
        """Applies the LM head."""


class GkdObjective(Objective):
    """The mean Jensen-Shannon divergence of student and teacher. A run sets `teacher`, `sampler` and `collate`."""

    needs = "logits"
    teacher: Teacher
    sampler: Sampler
    collate: Collate

    def __init__(self, options: DistillationOptions, *, beta: float, temperature: float) -> None:
        self._options, self._beta, self._temperature = options, beta, temperature
        self.rollouts: list[Rollout] = []
        """This rank's samples of the current step."""

    @override
    def prepare_step(self, batches: Sequence[StepBatch], policy: Policy) -> list[StepBatch]:
        slots, first = [own_slots(batch) for batch in batches], batches[0][SLOT][0]
        chance = random.Random(repr((self.sampler.sampling.seed, first.draw))).random()
        is_sampled = self._options.lmbda == 1 or (batches[0].training and chance < self._options.lmbda)
        all_slots = [slot for of_batch in slots for slot in of_batch]
        rollouts = self.sampler.sample(list(map(_prompt_only, all_slots)), policy) if is_sampled else []
        if batches[0].training:
            self.rollouts = rollouts
        examples = iter([rollout.as_example() for rollout in rollouts] or [slot.example for slot in all_slots])
        prepared = []
        for stand_in, own in zip(batches, slots, strict=True):
            batch = with_examples(stand_in, [next(examples) for _ in own], self.collate)
            sft_alpha = [0.0 if is_sampled else self._options.sft_alpha] * len(batch)
            prepared.append(batch.with_extras(teacher_states=self.teacher.hidden_states(batch), sft_alpha=sft_alpha))
        return prepared

    @override
    def logit_loss(self, batch: StepBatch) -> LogitLoss:
        states, sft_alpha = torch.cat(batch["teacher_states"]), batch["sft_alpha"][0]

        def losses(logits: Tensor, places: Tensor, labels: Tensor) -> Tensor:
            teacher = self.teacher.logits(states[places.to(states.device)]).to(logits.device)
            size = min(logits.shape[1], teacher.shape[1])  # past the shared tokens, either may have padding rows
            both = ((each[:, :size].float() / self._temperature).log_softmax(1) for each in (logits, teacher))
            divergence = jensen_shannon(*both, beta=self._beta)
            if not sft_alpha:
                return divergence
            return divergence + sft_alpha * torch.nn.functional.cross_entropy(logits.float(), labels, reduction="none")

        return losses

    @override
    def loss(self, outputs: Tensor, batch: StepBatch) -> Tensor:
        return outputs


def jensen_shannon(student: Tensor, teacher: Tensor, *, beta: float) -> Tensor:
    """Returns each row's beta KL(T || M) + (1 - beta) KL(S || M), with M = beta T + (1 - beta) S.

    It takes log-probabilities. At beta 0 it is KL(T || S), and at 1 KL(S || T), which are its limits up to a factor.
    """
    if beta in (0, 1):
        return _kl(student, teacher) if beta else _kl(teacher, student)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log(1 - beta))
    return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)


def _kl(p: Tensor, q: Tensor) -> Tensor:
    return (p.exp() * (p - q)).sum(1)


def _prompt_only(slot: Slot) -> Slot:
    if ROW in slot.example.get("columns", {}):
        return slot
    ids = slot.example["input_ids"][: answer_start(slot.example)]
    return replace(slot, example=Example(input_ids=ids, labels=[]))
