"""Renders a conversation into the texts to train on, each with the character ranges that get labels."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ftswift.arguments.data import LabelOptions
from ftswift.data.bad_rows import BadRowError
from ftswift.data.conversation import (
    Conversation,
    Message,
    count_image_placeholders,
    get_answer,
    get_reasoning,
    is_trained,
)
from ftswift.data.images import tokens
from ftswift.data.templates import token_ranges
from ftswift.data.templates.answer_spans import EMPTY_THINK_BLOCK, THINK_TAGS, Span
from ftswift.data.templates.encoder import ChatEncoder

SPLIT = "split by turn, so that each turn is trained as it is served"
DROPPED_REASONING = "turn(s) whose reasoning the chat template leaves out"
DROPPED_SYSTEM = "whose system prompt the chat template leaves out"
DIFFERENT_OPENING = "whose last answer the chat template begins differently than at inference (a think block?)"
DIFFERENT_ENDING = "turn(s) that the chat template ends differently than at inference"
USE_CHATML = "or use --template_type chatml"
DROPPED_TEXT = f"the chat template leaves out text beside a tool call; remove it, {USE_CHATML}"
NO_PLACE_FOR_REASONING = (
    "the chat template has no place for the row's reasoning; write it into the answer, between <think> and </think>, "
    "or remove it"
)

WeightedRange = tuple[int, int, float]


@dataclass(frozen=True)
class RenderedText:
    """A rendered text becomes one example."""

    text: str
    trained: list[token_ranges.Range] | None
    """The character ranges that get labels, or None for a plain-text document."""
    images: Sequence[tokens.ImageTokens] = ()
    weights: Sequence[float] = ()
    """The weight of each trained range."""


@dataclass(frozen=True)
class ConversationRenderer:
    """Renders a conversation whole, or one text for each turn where the template would otherwise lose something."""

    encoder: ChatEncoder
    options: LabelOptions

    def trained_turns(self, messages: Sequence[Message]) -> list[int]:
        """Returns the indices of the assistant turns that get labels."""
        turns = [turn for turn, message in enumerate(messages) if is_trained(message)]
        return turns[-1:] if self.options.train_on == "last" else turns

    def check(self, row: Conversation) -> None:
        """Raises for a row that no rendering could show to the model faithfully."""
        self.encoder.require_tools_shown(row.tools)
        for message in row.messages:
            arguments = [call["function"]["arguments"] for call in message.get("tool_calls", ())]
            for text in (message["content"], message.get("reasoning_content"), *arguments):
                if marker := self.encoder.answers.turn_markers.search(text or ""):
                    raise BadRowError(
                        f"the {message['role']}'s text has {marker[0]}, which marks turns in the chat template; remove "
                        "it, and give each turn as a message of its own"
                    )

    def render(
        self, row: Conversation, images: Sequence[tokens.ImageTokens], adjustments: Counter[str]
    ) -> list[RenderedText]:
        """Renders a row into its texts, and counts in `adjustments` what the template leaves out."""
        turns, split = self.trained_turns(row.messages), self.options.split_turns
        if not split:
            text, spans = self._render_prefix(row, len(row.messages))
            omitted = self._omissions(row, turns, text, spans)
            keeps_text = all(_keeps_text(row.messages[turn], text, spans[turn]) for turn in turns)
            endings = [DIFFERENT_ENDING for turn in turns if not self._stops(row.messages[turn], text, spans[turn])]
            must_stay_whole = split is False and (len(turns) > 1 or self.options.train_on == "all")
            is_as_served = keeps_text and not endings and not self._misses_prefill(spans[turns[-1]])
            if must_stay_whole or (not omitted and (is_as_served or self.options.train_on == "all")):
                if not keeps_text:
                    raise BadRowError(DROPPED_TEXT)
                openings = [DIFFERENT_OPENING] * (not spans[turns[-1]].follows_generation_prompt)
                adjustments.update(omitted + openings + endings)
                return [_with_ranges(text, self._trained_ranges(row, turns, text, spans), images)]
            if self.options.train_on == "all":
                raise BadRowError(
                    "the chat template drops reasoning or a system prompt from the whole row; leave out --train_on "
                    "all, or add --split_turns false to train without it"
                )
            adjustments.update([SPLIT] * (len(turns) > 1))
        texts = []
        for turn in filter(None, turns):
            rendered, message = self._render_turn(row, turn, adjustments), row.messages[turn]
            ranges = [self._answer_range(message, rendered.text, *each) for each in rendered.trained or ()]
            earlier_images = images[: count_image_placeholders(row.messages[:turn])]
            texts.append(_with_ranges(rendered.text, ranges, earlier_images))
        return texts

    def _render_prefix(self, row: Conversation, end: int) -> tuple[str, dict[int, Span]]:
        """Renders the first `end` messages. If only the next turn's marker would end the last answer, that is added."""
        text, spans = self.encoder.render_with_spans(row.messages[:end], row.tools)
        if (last := spans.get(end - 1)) and not last.closed:
            marker = self.encoder.stop_marker(row.messages[end - 1]) or self.encoder.template.tokenizer.eos_token
            if not marker:
                raise BadRowError(f"nothing ends an answer in the chat template; fix the template, {USE_CHATML}")
            text = text[: last.end] + marker
            spans[end - 1] = replace(last, end=len(text), closed=True)
        return text, spans

    def _trained_ranges(
        self, row: Conversation, turns: list[int], text: str, spans: Mapping[int, Span]
    ) -> list[WeightedRange]:
        answers = {turn: self._answer_range(row.messages[turn], text, it.start, it.end) for turn, it in spans.items()}
        if self.options.train_on != "all":
            return [answers[turn] for turn in turns]
        ranges: list[WeightedRange] = []
        position = 0
        for turn, span in sorted(spans.items()):
            if answers[turn] != (span.start, span.end, 1):
                ranges += [(position, span.start, 1), *[answers[turn]] * is_trained(row.messages[turn])]
                position = span.end
        return [*ranges, (position, len(text), 1)]

    def _answer_range(self, message: Message, text: str, start: int, end: int) -> WeightedRange:
        empty = self._empty_thought.match(text, start, end) if self.options.ignore_empty_think else None
        return empty.end() if empty else start, end, message.get("weight", 1)

    @cached_property
    def _empty_thought(self) -> re.Pattern[str]:
        """The generation prompt may have opened the think block already."""
        marks = (
            [re.escape(mark.strip()) for mark in pair] for pair in (self.encoder.answers.thought_marks, THINK_TAGS)
        )
        return re.compile("|".join(rf"\s*({opening}\s*)?{closing}\s*" for opening, closing in marks))

    def _omissions(self, row: Conversation, turns: list[int], text: str, spans: Mapping[int, Span]) -> list[str]:
        omitted = [
            DROPPED_REASONING for turn in turns if not self._keeps_reasoning(row.messages[turn], text, spans[turn])
        ]
        return omitted + [DROPPED_SYSTEM] * (not _contains(text, row.system or ""))

    def _keeps_reasoning(self, message: Message, text: str, span: Span) -> bool:
        if not (reasoning := get_reasoning(message)):
            return True
        if self.encoder.answers.thought_marks[1].strip() in self.encoder.answers.prefill:
            raise BadRowError(
                "the row has reasoning, which the model cannot write while thinking is off; add --enable_thinking "
                "true, or remove it"
            )
        rendered, answer = text[span.start : span.end], (message["content"] or "").rpartition("</think>")[2]
        return rendered.count(reasoning) > answer.count(reasoning)  # the answer may repeat a short thought

    def _stops(self, message: Message, text: str, span: Span) -> bool:
        """Tells whether a turn ends with the marker that stops generation."""
        return text.endswith(self.encoder.stop_marker(message), span.start, span.end)

    def _misses_prefill(self, span: Span) -> bool:
        """Tells whether the generation prompt has text, such as a think block, that the rendered turn lacks."""
        return bool(self.encoder.answers.prefill.strip()) and not span.follows_generation_prompt

    def _render_turn(self, row: Conversation, turn: int, adjustments: Counter[str]) -> RenderedText:
        """Renders one turn as at inference: the prompt, and then what the model must write."""
        text, spans = self._render_prefix(row, turn + 1)
        message, span, template = row.messages[turn], spans[turn], self.encoder.template
        prompt = template.render(row.messages[:turn], row.tools, add_generation_prompt=True)
        if not _contains(prompt, row.system or ""):
            raise BadRowError(
                f"the chat template leaves out the system prompt; move it into the first question, {USE_CHATML}"
            )
        if text.startswith(prompt) and not EMPTY_THINK_BLOCK.fullmatch(text, len(prompt), span.start):
            span = replace(span, start=len(prompt), follows_generation_prompt=True)
        if not _keeps_text(message, text, span):
            raise BadRowError(DROPPED_TEXT)
        opening, closing = self.encoder.answers.thought_marks
        is_open, completion = prompt.rstrip().endswith(opening.strip()), text[span.start : span.end]
        lacks_thought = is_open and not (span.follows_generation_prompt and closing.strip() in completion)
        if lacks_thought or not self._keeps_reasoning(message, text, span):
            if not (is_open or template.strips_reasoning):
                raise BadRowError(NO_PLACE_FOR_REASONING)
            answer = completion.rpartition(closing.strip())[2].lstrip()
            return _after_prompt(prompt, f"{'' if is_open else opening}{get_reasoning(message)}{closing}{answer}")
        if self._misses_prefill(span):
            return _after_prompt(prompt, completion)
        adjustments.update([DIFFERENT_OPENING] * (not span.follows_generation_prompt))
        if not span.follows_generation_prompt or text.startswith(prompt := prompt.rstrip()):
            return RenderedText(text, [(span.start, span.end)])
        # Some templates render the history differently once the answer is there.
        history = len(text[: span.start].rstrip())
        shift = len(prompt) - history
        return RenderedText(prompt + text[history:], [(span.start + shift, span.end + shift)])


def _with_ranges(text: str, ranges: Sequence[WeightedRange], images: Sequence[tokens.ImageTokens]) -> RenderedText:
    return RenderedText(text, [(start, end) for start, end, _ in ranges], images, [weight for *_, weight in ranges])


def _after_prompt(prompt: str, completion: str) -> RenderedText:
    return RenderedText(prompt + completion, [(len(prompt), len(prompt) + len(completion))])


def _keeps_text(message: Message, text: str, span: Span) -> bool:
    """Tells whether the text beside a turn's tool calls is in its span."""
    return "tool_calls" not in message or _contains(text[span.start : span.end], get_answer(message))


def _contains(text: str, content: str) -> bool:
    """Tells whether `text` has `content`, or at least its longest word, since templates trim and escape."""
    return content in text or max(content.split(), key=len, default="") in text
