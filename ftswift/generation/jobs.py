"""A request in progress, whose tokens one thread generates while others read them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor

from ftswift.generation.generator import Generator, limit_new_tokens
from ftswift.generation.requests import Completion, Request
from ftswift.generation.sampling import SeededSampler


@dataclass(frozen=True)
class TokenScores:
    """A generated token's log-probability, and the likeliest tokens at its place with theirs."""

    logprob: float
    top: list[tuple[int, float]]


class Job:
    """A job holds all that its request needs to go on in another batch: its tokens, and its random state."""

    def __init__(
        self,
        generator: Generator,
        request: Request,
        on_change: Callable[[], None] = lambda: None,
        top_logprobs: int = 0,
    ) -> None:
        """`on_change` is called in the generating thread, after each token and at the end."""
        self.generator, self.request = generator.for_adapter(request.adapter), request
        self.ids: list[int] = []
        self.scores: list[TokenScores] = []
        """One for each token, if the request asks for log-probabilities."""
        self.is_done = False
        self.error: Exception | None = None
        self._on_change, self._top_logprobs = on_change, top_logprobs
        sampling = request.sampling
        self._limit = limit_new_tokens(len(request.prompt_ids), generator.preprocessor, sampling.max_new_tokens)
        self._sampler = SeededSampler(sampling, [request.seed])
        self._stops = self.generator.stop_strings(sampling)
        # A token is at least a byte, and a decoder may drop the first one's space.
        self._stop_window = max((len(stop.encode()) for stop in self._stops), default=0) + 1

    @property
    def length(self) -> int:
        """The tokens of the prompt and of the completion so far."""
        return len(self.request.prompt_ids) + len(self.ids)

    @property
    def remaining(self) -> int:
        """The most tokens that it may still generate."""
        return self._limit - len(self.ids)

    @property
    def can_pause(self) -> bool:
        """Whether its tokens so far can be given back to the model as a part of the prompt."""
        return not (self.request.images or self.generator.preprocessor.encoder.is_encoder_decoder)

    def continued(self) -> Request:
        """Returns the request whose prompt ends with the tokens so far."""
        return replace(self.request, prompt_ids=[*self.request.prompt_ids, *self.ids])

    def choose(self, scores: Tensor) -> Tensor:
        """Picks the next token, (1, 1), from the model's scores, (1, vocabulary size)."""
        sampling, seen = self.request.sampling, scores.new_empty((1, 0), dtype=torch.long)
        if sampling.repetition_penalty != 1:
            start = self.generator.model.generation_config.decoder_start_token_id
            before = [start] if self.generator.preprocessor.encoder.is_encoder_decoder else self.request.prompt_ids
            seen = seen.new_tensor([[*before, *self.ids]])
            scores = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(seen, scores)
        if not (sampling.temperature or self.request.logprobs):
            return scores.argmax(-1, keepdim=True)
        token, logprobs = self._sampler.choose(seen, scores)
        if self.request.logprobs:
            values, tokens = logprobs[0].topk(self._top_logprobs)
            top = list(zip(tokens.tolist(), values.tolist(), strict=True))
            self.scores[len(self.ids) :] = [TokenScores(logprobs.gather(1, token).item(), top)]
        return token

    def add(self, token: int) -> None:
        """Appends a generated token, and ends the job if that was its last."""
        self.ids.append(token)
        end = self.generator.preprocessor.tokenizer.decode(self.ids[-self._stop_window :]) if self._stops else ""
        if not self.remaining or token in self.generator.stop_ids or any(stop in end for stop in self._stops):
            self.is_done = True
        self._on_change()

    def cancel(self) -> None:
        """Ends the job from any thread. At most one more token is generated for it."""
        self.is_done = True

    def fail(self, error: Exception) -> None:
        """Ends the job with an error."""
        self.error, self.is_done = error, True
        self._on_change()

    def completion(self) -> Completion:
        """Returns the result of a job that is done."""
        logprobs = [each.logprob for each in self.scores] if self.request.logprobs else None
        return self.generator.completion(self.ids, self.request.sampling, logprobs)
