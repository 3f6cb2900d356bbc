"""Advances jobs on transformers' batched `generate`, each with its own sampling settings, limit and stops."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList, StoppingCriteria, StoppingCriteriaList

from ftswift.arguments.inference import SamplingOptions
from ftswift.generation.generator import limit_new_tokens
from ftswift.generation.jobs import Job


def run_padded_batch(jobs: Sequence[Job], should_pause: Callable[[], bool]) -> None:
    """Generates for jobs of one adapter until all are done, or until `should_pause`, asked after each step, says so."""
    generator, longest = jobs[0].generator, max(job.length for job in jobs)
    # A finished row is still fed padding, which must not run past a table of positions.
    steps = limit_new_tokens(longest, generator.preprocessor, max(job.remaining for job in jobs))
    delivery = _DeliverTokens(jobs, should_pause)
    generator.run_model(
        [job.continued() for job in jobs],
        SamplingOptions(max_new_tokens=steps),
        logits_processor=LogitsProcessorList([_ChooseTokens(jobs, delivery)]),
        stopping_criteria=StoppingCriteriaList([delivery]),
    )


class _ChooseTokens(LogitsProcessor):
    """Leaves a greedy `generate` only the token that each row's job chose."""

    def __init__(self, jobs: Sequence[Job], delivery: "_DeliverTokens") -> None:
        self._jobs, self._delivery = jobs, delivery

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._delivery.is_paused:  # on some devices `generate` takes one more step, which must draw no random number
            return scores
        filler = input_ids.new_full((1, 1), self._jobs[0].generator.preprocessor.pad_token_id)
        rows = zip(self._jobs, scores.split(1), strict=True)
        tokens = torch.cat([filler if job.is_done else job.choose(row) for job, row in rows])
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens, 0.0)


class _DeliverTokens(StoppingCriteria):
    """Hands each job its new token, and tells `generate` which rows are finished."""

    def __init__(self, jobs: Sequence[Job], should_pause: Callable[[], bool]) -> None:
        self._jobs, self._should_pause, self.is_paused = jobs, should_pause, False

    def __call__(self, input_ids: Tensor, scores: Any, **_: Any) -> Tensor:
        if not self.is_paused:
            for job, token in zip(self._jobs, input_ids[:, -1].tolist(), strict=True):
                if not job.is_done:
                    job.add(token)
            self.is_paused = self._should_pause()
        return torch.tensor([self.is_paused or job.is_done for job in self._jobs], device=input_ids.device)
