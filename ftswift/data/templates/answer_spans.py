"""Finds the characters of each assistant turn in a rendered conversation.

Rendering ever longer prefixes does not work: thinking templates rewrite a turn once another follows.
So the conversation is rendered once more with a placeholder for each answer. That gives the template's
own text around the answers (the *frames*), and the answers are what lies between the frames in the real
rendering. A frame ends with the assistant's *header* and then, in some templates, a *lead-in* such as an
empty think block. The lead-in depends on the answer, so a frame is reliable only up to the header's end.
Two renderings take linear time, however many turns there are.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from ftswift.data.conversation import Message, Tool
from ftswift.data.templates.chat_template import SAMPLE_EXCHANGE, ChatTemplate, ChatTemplateError, common_prefix_length
from ftswift.data.templates.reasoning_dialect import SAMPLE_ANSWER, SAMPLE_THOUGHT
from ftswift.data.templates.tool_dialect import SAMPLE_CALL

PLACEHOLDER = "ftswift7answer7c1f0e9d"
EMPTY_THINK_BLOCK = re.compile(r"\s*<think>\s*</think>\s*")
THINK_TAGS = "<think>\n", "\n</think>\n\n"
PAST_THE_HEADER = re.compile(r"<think>.*|<[^<>]*\Z", re.DOTALL)


@dataclass(frozen=True)
class Span:
    """A span is the character range to train on: one answer and its end-of-turn marker."""

    start: int
    end: int
    follows_generation_prompt: bool
    """Whether it begins where the generation prompt would end."""
    closed: bool
    """Whether it includes an end-of-turn marker."""


@dataclass(frozen=True)
class AnswerFinder:
    """Locates the assistant's answers in any chat template's output, with no need for generation markers."""

    template: ChatTemplate

    def spans(self, messages: Sequence[Message], tools: Sequence[Tool], text: str) -> dict[int, Span]:
        """Returns each answer's span in `text`, by turn index. Turns that call tools are left to `CallFinder`."""
        frames = self._frames(messages, tools)
        answers = {turn: message["content"] for turn, message in enumerate(messages) if _is_answer(message)}
        if len(answers) != len(frames) - 1:
            raise ChatTemplateError(f"the chat template shows {len(frames) - 1} answers for the row's {len(answers)}")
        spans, cursor = {}, 0
        for index, (turn, answer) in enumerate(answers.items()):
            start, follows_generation_prompt = self._start(frames[index], text, cursor)
            following = frames[index + 1]
            if index + 1 < len(answers):
                cursor = _answer_end(text, start, answer, self._through_header(following))
            else:
                cursor = len(text) - len(following) if text.endswith(following) else -1
            if cursor < start:
                raise ChatTemplateError(f"the end of answer {index + 1} cannot be found in the chat template's output")
            closing = self._closing(following)
            spans[turn] = Span(start, cursor + len(closing), follows_generation_prompt, bool(closing))
        return spans

    @cached_property
    def end_of_turn(self) -> str:
        """The marker that ends an answer, where generation should stop."""
        _, between, last = self._sample_frames
        closing = self._closing(last) or self._closing(between)
        return (self.template.leading_special_token.findall(closing)[-1] if self._closing_marks else closing).strip()

    @cached_property
    def ends_at_next_turn(self) -> bool:
        """Whether an answer has no end of its own, so that the model stops by writing the next role's mark."""
        return not self._closing(self._sample_frames[-1])

    @cached_property
    def thought_marks(self) -> tuple[str, str]:
        """The text that opens a turn's reasoning, and the text between the reasoning and the answer."""
        render, question, thought = self.template.render, SAMPLE_EXCHANGE[0], {"reasoning_content": SAMPLE_THOUGHT}
        history = render([question], add_generation_prompt=True).removesuffix(self.prefill)
        answer = {"role": "assistant", "content": SAMPLE_ANSWER}
        before, shown, after = render([question, answer | thought]).partition(SAMPLE_THOUGHT)
        closing = after.partition(SAMPLE_ANSWER)[0]
        if not shown and self.template.reasoning_dialect.only_before_calls:
            before, _, after = render([question, SAMPLE_CALL[1] | thought]).partition(SAMPLE_THOUGHT)
            call = render(SAMPLE_CALL[:2]).removeprefix(history)
            closing = after.removesuffix(call) if after.endswith(call) else ""
        opening = before.removeprefix(history)
        is_own = before.startswith(history) and opening.strip() and closing.strip() and "</think>" not in closing
        return (opening, closing) if is_own else THINK_TAGS

    @cached_property
    def _closing_marks(self) -> str:
        """All that ends every answer alike, up to its last special token or EOS.

        The first of several marks may end a turn's reasoning too, so generation must not stop there.
        """
        _, between, last = self._sample_frames
        shared, eos = last[: common_prefix_length(between, last)], self.template.tokenizer.eos_token
        if eos and eos in shared:
            return shared.partition(eos)[0] + eos
        marks, last = self.template.leading_special_token.findall(last), last.rstrip()
        return last if marks and last.endswith(marks[-1]) and between.startswith(last) else ""

    @cached_property
    def turn_markers(self) -> re.Pattern[str]:
        """A pattern for the tokens that the template writes between turns. Think tags belong to a turn's text."""
        between = "".join(self._sample_frames[1:])
        tokens = {token.strip() for token in self.template.leading_special_token.findall(between)}
        markers = {
            marker for marker in (*tokens, self.end_of_turn) if len(marker) > 1 and "think" not in marker.lower()
        }
        return re.compile("|".join(map(re.escape, sorted(markers))) or "(?!)")

    @cached_property
    def _sample_frames(self) -> list[str]:
        frames = self._frames(SAMPLE_EXCHANGE * 2)
        if len(frames) != 3:
            raise ChatTemplateError("the chat template does not show each answer once")
        return frames

    @cached_property
    def header(self) -> str:
        """The assistant header: the text that both the generation prompt and a rendered answer begin with."""
        with_prompt, prompt = (
            self.template.render(SAMPLE_EXCHANGE[:1], add_generation_prompt=True),
            self.template.generation_prompt,
        )
        shared = common_prefix_length(with_prompt, self._frames(SAMPLE_EXCHANGE)[0])
        return PAST_THE_HEADER.sub("", with_prompt[len(with_prompt) - len(prompt) : shared])

    @cached_property
    def prefill(self) -> str:
        """The text that the generation prompt has after the header, such as an opened think block."""
        return self.template.generation_prompt[len(self.header) :]

    @cached_property
    def _lead_ins(self) -> list[str]:
        with_header = [frame for frame in self._sample_frames[:-1] if self.header and self.header in frame]
        return sorted((frame.rpartition(self.header)[2] for frame in with_header), key=len, reverse=True)

    def _frames(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> list[str]:
        placeholder = {"role": "assistant", "content": PLACEHOLDER}
        return self.template.render([placeholder if _is_answer(m) else m for m in messages], tools).split(PLACEHOLDER)

    def _through_header(self, frame: str) -> str:
        return frame.removesuffix(next((lead for lead in self._lead_ins if frame.endswith(self.header + lead)), ""))

    def _start(self, frame: str, text: str, cursor: int) -> tuple[int, bool]:
        """Returns where an answer's labels start, and whether the generation prompt ends there.

        The model writes all that the generation prompt does not supply, except for an empty think block.
        """
        reliable = self._through_header(frame)
        if not text.startswith(reliable, cursor):
            raise ChatTemplateError("the chat template's text around an answer depends on that answer")
        after_header, prefill = cursor + len(reliable), self.prefill
        lead_in = frame[len(reliable) :] if text.startswith(frame, cursor) else ""
        if not text.startswith(prefill, after_header):
            return after_header + len(lead_in), False
        if not prefill and EMPTY_THINK_BLOCK.fullmatch(lead_in):
            return after_header + len(lead_in), False
        return after_header + len(prefill), True

    def _closing(self, frame: str) -> str:
        """Returns the start of `frame` that ends the answer before it, with none of the next turn's header."""
        if self._closing_marks and frame.startswith(self._closing_marks):
            return self._closing_marks
        if marker := self.template.leading_special_token.match(frame):
            return marker.group()
        # The marker is made of ordinary tokens: it is the text that also follows a conversation's last answer.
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
