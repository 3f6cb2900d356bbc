"""Where the assistant's turns lie in a rendered conversation.

Rendering ever longer prefixes does not work: thinking templates rewrite a turn once another follows.
So the conversation is rendered once more with a placeholder for each answer. That gives the template's
own text around the answers (the *frames*), and the answers are what lies between the frames in the real
rendering. A frame ends with the assistant's *header* and then, in some templates, a *lead-in* such as an
empty think block. The lead-in depends on the answer, so a frame is reliable only up to the header's end.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ftswift.data.conversation import Message, Tool
from ftswift.data.templates.chat_template import SAMPLE_EXCHANGE, ChatTemplate, ChatTemplateError, common_prefix_length

PLACEHOLDER = "ftswift7answer7c1f0e9d"
EMPTY_THINK_BLOCK = re.compile(r"\s*<think>\s*</think>\s*")
PAST_THE_HEADER = re.compile(r"<think>.*|<[^<>]*\Z", re.DOTALL)


@dataclass(frozen=True)
class Span:
    """The characters to train on: one answer and its end-of-turn mark."""

    start: int
    end: int
    as_served: bool
    """Whether it begins where the generation prompt would end."""
    closed: bool


@dataclass(frozen=True)
class AnswerFinder:
    template: ChatTemplate

    def spans(self, messages: Sequence[Message], tools: Sequence[Tool], text: str) -> dict[int, Span]:
        """By the turn's index. A turn that calls tools is part of a frame here, and left to `CallFinder`."""
        frames = self._frames(messages, tools)
        answers = {turn: message["content"] for turn, message in enumerate(messages) if _is_answer(message)}
        if len(answers) != len(frames) - 1:
            raise ChatTemplateError(f"the chat template shows {len(frames) - 1} answers for the row's {len(answers)}")
        spans, cursor = {}, 0
        for index, (turn, answer) in enumerate(answers.items()):
            start, as_served = self._start(frames[index], text, cursor)
            following = frames[index + 1]
            if index + 1 < len(answers):
                cursor = _answer_end(text, start, answer, self._through_header(following))
            else:
                cursor = len(text) - len(following) if text.endswith(following) else -1
            if cursor < start:
                raise ChatTemplateError(f"the end of answer {index + 1} cannot be found in the chat template's output")
            closing = self._closing(following)
            spans[turn] = Span(start, cursor + len(closing), as_served, bool(closing))
        return spans

    @cached_property
    def end_of_turn(self) -> str:
        """The mark that ends an answer: where generation should stop."""
        _, between, last = self._sample_frames
        return (self._closing(last) or self._closing(between)).strip()

    @cached_property
    def turn_marks(self) -> re.Pattern[str]:
        """Matches the tokens that the template writes between turns. Think tags belong to a turn's text."""
        between = "".join(self._sample_frames[1:])
        tokens = {token.strip() for token in self.template.leading_special_token.findall(between)}
        marks = {mark for mark in (*tokens, self.end_of_turn) if len(mark) > 1 and "think" not in mark.lower()}
        return re.compile("|".join(map(re.escape, sorted(marks))) or "(?!)")

    @cached_property
    def _sample_frames(self) -> list[str]:
        frames = self._frames(SAMPLE_EXCHANGE * 2)
        if len(frames) != 3:
            raise ChatTemplateError("the chat template does not show each answer once")
        return frames

    @cached_property
    def header(self) -> str:
        """What the generation prompt and a rendered answer begin with alike."""
        asked, prompt = (
            self.template.render(SAMPLE_EXCHANGE[:1], add_generation_prompt=True),
            self.template.generation_prompt,
        )
        shared = common_prefix_length(asked, self._frames(SAMPLE_EXCHANGE)[0])
        return PAST_THE_HEADER.sub("", asked[len(asked) - len(prompt) : shared])

    @cached_property
    def supplied(self) -> str:
        """The rest of the generation prompt."""
        return self.template.generation_prompt[len(self.header) :]

    @cached_property
    def _lead_ins(self) -> list[str]:
        headed = [frame for frame in self._sample_frames[:-1] if self.header and self.header in frame]
        return sorted((frame.rpartition(self.header)[2] for frame in headed), key=len, reverse=True)

    def _frames(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> list[str]:
        blank = {"role": "assistant", "content": PLACEHOLDER}
        return self.template.render([blank if _is_answer(m) else m for m in messages], tools).split(PLACEHOLDER)

    def _through_header(self, frame: str) -> str:
        return frame.removesuffix(next((lead for lead in self._lead_ins if frame.endswith(self.header + lead)), ""))

    def _start(self, frame: str, text: str, cursor: int) -> tuple[int, bool]:
        """The model writes all that the generation prompt does not supply, but for an empty think block."""
        reliable = self._through_header(frame)
        if not text.startswith(reliable, cursor):
            raise ChatTemplateError("the chat template's text around an answer depends on that answer")
        after_header, supplied = cursor + len(reliable), self.supplied
        lead_in = frame[len(reliable) :] if text.startswith(frame, cursor) else ""
        if not text.startswith(supplied, after_header):
            return after_header + len(lead_in), False
        if not supplied and EMPTY_THINK_BLOCK.fullmatch(lead_in):
            return after_header + len(lead_in), False
        return after_header + len(supplied), True

    def _closing(self, frame: str) -> str:
        """The start of `frame` that ends the answer before it, and none of the next turn's header."""
        if mark := self.template.leading_special_token.match(frame):
            return mark.group()
        # A mark of ordinary tokens: it is what also follows a conversation's last answer.
        shared = frame[: common_prefix_length(frame, self._sample_frames[-1])]
        return shared.rstrip() or shared


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _answer_end(text: str, start: int, answer: str, following: str) -> int:
    # An answer may quote the very text that follows it, so the answer as written is tried first.
    for written in (answer, answer.strip()):
        if text.startswith(written + following, start):
            return start + len(written)
    return text.find(following, start)
