"""Chooses each row's next token from the row's own seed, and keeps its log-probability."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import LogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from ftswift.arguments.inference import SamplingOptions
from ftswift.fast.transfer import to_device


class SeededSampler(LogitsProcessor):
    """The last logits processor of a greedy `generate`. It leaves only the token that it drew.

    transformers samples a whole batch from torch's one generator, so a row's sample would depend on its neighbours.
    """

    def __init__(self, sampling: SamplingOptions, seeds: Sequence[int | None]) -> None:
        self._temperature = sampling.temperature
        self._generators = [random.Random(int(torch.randint(2**62, ())) if seed is None else seed) for seed in seeds]
        self._warpers: list[LogitsProcessor] = [TopKLogitsWarper(sampling.top_k)] if sampling.top_k > 0 else []
        self._warpers += [TopPLogitsWarper(sampling.top_p)] if sampling.top_p < 1 else []
        self._logprobs: list[Tensor] = []

    @property
    def logprobs(self) -> list[list[float]]:
        """Each row's log-probability at each step so far."""
        return torch.cat(self._logprobs, 1).tolist()

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Takes and returns (rows, vocabulary size)."""
        tokens, logprobs = self.choose(input_ids, scores)
        self._logprobs.append(logprobs.gather(1, tokens))
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens, 0.0)

    def choose(self, input_ids: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each row's next token, (rows, 1), and every token's log-probability, (rows, vocabulary size)."""
        logprobs = (scores / (self._temperature or 1)).log_softmax(-1)
        return self._draw(input_ids, logprobs) if self._temperature else scores.argmax(-1, keepdim=True), logprobs

    def _draw(self, input_ids: Tensor, logprobs: Tensor) -> Tensor:
        """Inverts the cumulative distribution, which takes one random number for each row."""
        for warper in self._warpers:
            logprobs = warper(input_ids, logprobs)
        # In fp32, a rare token would add nothing to a sum near 1.
        dtype = torch.float32 if logprobs.is_mps else torch.float64
        cumulative = logprobs.exp().cumsum(-1, dtype=dtype)
        uniform = torch.tensor([[1 - generator.random()] for generator in self._generators], dtype=dtype)
        drawn = torch.searchsorted(cumulative, to_device(uniform, logprobs.device) * cumulative[:, -1:])
        return drawn.clamp_(max=logprobs.shape[1] - 1)  # only if the scores are not finite
