"""Samples the policy's completions in the training process."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import xxhash

from ftswift.arguments.inference import SamplingOptions
from ftswift.data.preprocessor import Preprocessor
from ftswift.data.repeated_prompts import Slot
from ftswift.generation.generator import Generator, preserving_training_state
from ftswift.generation.requests import Completion, Request
from ftswift.rollouts.rollout import Rollout
from ftswift.rollouts.vllm_server import VllmServer


class GeneratingPolicy(Protocol):
    """The model in training, as a sampler sees it."""

    def generating(self) -> AbstractContextManager[Any]:
        """Gives the model, set up to generate."""


@dataclass(frozen=True, kw_only=True)
class Sampler:
    """Completes prompts with the weights that train, which it never writes to."""

    preprocessor: Preprocessor
    sampling: SamplingOptions
    batch_size: int
    server: VllmServer | None = None

    def sample(self, slots: Sequence[Slot], policy: GeneratingPolicy, attempt: int = 0) -> list[Rollout]:
        """Returns each slot's rollout. Every rank must call it."""
        requests, vision = [self._request(slot, attempt) for slot in slots], self.preprocessor.vision
        with policy.generating() as model, preserving_training_state(model, model.device):
            # An image's token without an image would fail in the pass that trains.
            suppressed = vision.media_token_ids if vision else ()
            generator = Generator(model, self.preprocessor, self.sampling, None, suppressed_tokens=suppressed)
            if self.server is not None:
                completions = self.server.complete(requests, generator)
            else:
                batches = (requests[at : at + self.batch_size] for at in range(0, len(requests), self.batch_size))
                completions = [completion for batch in batches for completion in generator.complete(batch)]
        return [self._rollout(slot, each, generator.stop_ids) for slot, each in zip(slots, completions, strict=True)]

    def _request(self, slot: Slot, attempt: int) -> Request:
        numbers = repr((self.sampling.seed, slot.draw, slot.group, slot.generation, attempt))
        return Request(
            prompt_ids=slot.example["input_ids"],
            images=slot.example.get("images", ()),
            sampling=self.sampling,
            seed=xxhash.xxh3_64_intdigest(numbers.encode()) >> 1,
            logprobs=True,
        )

    def _rollout(self, slot: Slot, completion: Completion, stops: Sequence[int]) -> Rollout:
        ids, answers = completion.ids, self.preprocessor.encoder.answers
        text = self.preprocessor.tokenizer.decode(ids[:-1] if ids[-1] in stops else ids)
        return Rollout(
            prompt=slot.example,
            group=slot.group,
            generation=slot.generation,
            ids=ids,
            text=answers.prefill.lstrip() + text.removesuffix(answers.end_of_turn),
            is_truncated=completion.finish_reason == "length",
            sampler_logps=completion.logprobs or [],
        )
