"""What a `Generator` is asked, and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ftswift.arguments.inference import SamplingOptions


@dataclass(frozen=True, kw_only=True)
class Request:
    """A tokenized prompt, and how to complete it. `Generator.request` makes one from a conversation."""

    prompt_ids: Sequence[int]
    sampling: SamplingOptions
    images: Sequence[str] = ()
    """The references of the images whose tokens the prompt has."""
    seed: int | None = None
    """With one, the sample does not depend on the other requests. Without, it draws from torch's generator."""
    logprobs: bool = False
    adapter: str | None = None
    """One of the generator's `adapters`, or None for its own model."""


@dataclass(frozen=True, kw_only=True)
class Completion:
    """The model's continuation of one request."""

    ids: list[int]
    """The generated tokens, with the one that ended generation."""
    text: str
    finish_reason: Literal["stop", "length"]
    logprobs: list[float] | None = None
    """Each token's, after the repetition penalty and the temperature, and before top-k and top-p."""
