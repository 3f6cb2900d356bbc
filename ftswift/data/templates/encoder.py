"""Defines tokenized examples (`input_ids` and `labels`), and the encoder that renders conversations for one model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

from ftswift.data.bad_rows import BadRowError
from ftswift.data.constants import IGNORE_INDEX
from ftswift.data.conversation import Message, Tool
from ftswift.data.images.references import content_hash
from ftswift.data.templates.answer_spans import AnswerFinder, Span
from ftswift.data.templates.chat_template import ChatTemplate
from ftswift.data.templates.tool_call_spans import CallFinder

if TYPE_CHECKING:
    from ftswift.data.images.processor import VisionProcessor


class Example(TypedDict):
    """An example is one tokenized sequence, with `IGNORE_INDEX` for the labels that are masked.

    For a causal model, `labels` is aligned with `input_ids` and not shifted. For an encoder-decoder it is the target.
    """

    input_ids: list[int]
    labels: list[int]
    images: NotRequired[list[str]]
    columns: NotRequired[dict[str, Any]]
    """The row's values of the columns that a recipe asked to keep."""
    partner: NotRequired["Example"]
    """The example that its loss compares it with, such as a pair's rejected side. The two are one item of a batch."""


def serialize_for_digest(example: Example) -> bytes:
    """Serializes an example for a run's `data_digest`. Stored runs depend on every byte."""
    parts: list[Any] = [example["input_ids"], example["labels"], *map(content_hash, example.get("images", ()))]
    if "columns" in example:
        parts.append(example["columns"])
    return json.dumps(parts).encode() + (serialize_for_digest(example["partner"]) if "partner" in example else b"")


@dataclass(frozen=True)
class ChatEncoder:
    """A chat encoder renders prompts and conversations for one model, and locates the assistant's turns in them."""

    template: ChatTemplate
    is_encoder_decoder: bool
    vision: "VisionProcessor | None" = None
    why_no_images: str = "name a vision-language model"

    @cached_property
    def answers(self) -> AnswerFinder:
        """The finder of answers in this template's output."""
        return AnswerFinder(self.template)

    @cached_property
    def _calls(self) -> CallFinder:
        return CallFinder(self.answers)

    @property
    def end_of_turn_ids(self) -> list[int]:
        """The token ids of the marker that ends an assistant turn. An encoder-decoder has none."""
        if self.is_encoder_decoder:
            return []
        return self.template.tokenizer.encode(self.answers.end_of_turn, add_special_tokens=False)

    def stop_marker(self, message: Message) -> str:
        """Returns the marker at which generation stops after this assistant turn."""
        return self._calls.end_of_call if "tool_calls" in message else self.answers.end_of_turn

    def require_tools_shown(self, tools: Sequence[Tool]) -> None:
        """Raises if a row has tools and the template would leave them out."""
        if tools and not self.template.shows_tools:
            raise BadRowError(
                "the chat template leaves out the tool list; use --template_type chatml, which shows it, or leave the "
                "tools out (in a file, with --columns tools=_)"
            )

    def prompt_ids(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> list[int]:
        """Returns the token ids that the model reads before it answers."""
        text = self.template.render(messages, tools, add_generation_prompt=True)
        # A chat template writes its own special tokens; an encoder's come from the tokenizer.
        return self.template.tokenizer(text, add_special_tokens=self.is_encoder_decoder, verbose=False)["input_ids"]

    def render_with_spans(self, messages: Sequence[Message], tools: Sequence[Tool]) -> tuple[str, dict[int, Span]]:
        """Returns the rendered text, and the span of each assistant turn in it by turn index."""
        text = self.template.render(messages, tools)
        spans = self.answers.spans(messages, tools, text)
        if any("tool_calls" in message or message["role"] == "tool" for message in messages):
            spans = self._calls.with_calls(spans, messages, tools, text)
        return text, spans


def answer_start(example: Example) -> int:
    """Returns where an example's last run of labels begins."""
    labelled = [label != IGNORE_INDEX for label in example["labels"]]
    return max(at for at in range(1, len(labelled)) if labelled[at] and not labelled[at - 1])
