"""Finds the characters of each tool-calling turn in a rendered conversation.

A placeholder cannot stand for such a turn: templates check that replies follow calls, and quote a call in its reply.
So the conversation is rendered once more with a mark in each function's name, and the turn is found around the marks.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ftswift.data.conversation import Message, Tool, get_reasoning
from ftswift.data.templates.answer_spans import EMPTY_THINK_BLOCK, AnswerFinder, Span
from ftswift.data.templates.chat_template import ChatTemplateError, common_prefix_length
from ftswift.data.templates.tool_dialect import SAMPLE_CALL, SAMPLE_NAME, SAMPLE_REPLY, SAMPLE_TOOLS

MARK = "ftswift7call{}n{}x"
MARKS = re.compile(MARK.format(r"(\d+)", r"(\d+)"))


@dataclass(frozen=True)
class CallFinder:
    """Locates the turns that call tools in any chat template's output."""

    answers: AnswerFinder

    def with_calls(
        self, spans: dict[int, Span], messages: Sequence[Message], tools: Sequence[Tool], text: str
    ) -> dict[int, Span]:
        """Returns `spans`, which has the plain answers by turn index, with the tool-calling turns added."""
        names = self._name_positions(messages, tools, text)
        complete, cursor = {}, 0
        for turn, message in enumerate(messages):
            if "tool_calls" in message:
                positions = [names.get((turn, index), -1) for index in range(len(message["tool_calls"]))]
                if min(positions) < cursor:
                    raise ChatTemplateError("the chat template would drop the row's tool calls")
                complete[turn] = span = self._span(
                    text, cursor, min(positions), max(positions), message["content"] or ""
                )
                if get_reasoning(message) not in text[span.start : span.end]:
                    complete[turn] = self._with_reasoning(span, messages[: turn + 1], tools, text)
            elif turn in spans:
                complete[turn] = spans[turn]
            elif message["role"] == "tool" and not self._shows_replies:
                raise ChatTemplateError("the chat template would drop the tools' replies")
            if turn in complete:
                if complete[turn].start < cursor:
                    raise ChatTemplateError("the end of a tool call cannot be found in the chat template's output")
                cursor = complete[turn].end
        return complete

    def _with_reasoning(self, span: Span, messages: Sequence[Message], tools: Sequence[Tool], text: str) -> Span:
        """Extends a span over its reasoning, which precedes the call's opening in a turn without a header."""
        prompt = self.answers.template.render(messages[:-1], tools, add_generation_prompt=True)
        is_before = text.startswith(prompt) and get_reasoning(messages[-1]) in text[len(prompt) : span.start]
        return replace(span, start=len(prompt), follows_generation_prompt=True) if is_before else span

    def _name_positions(
        self, messages: Sequence[Message], tools: Sequence[Tool], text: str
    ) -> dict[tuple[int, int], int]:
        marked = self.answers.template.render([_marked(m, turn) for turn, m in enumerate(messages)], tools)
        if MARKS.sub("", marked) != text:
            raise ChatTemplateError("the chat template's text around a tool call depends on the function's name")
        positions: dict[tuple[int, int], int] = {}
        removed = 0
        for mark in MARKS.finditer(marked):
            positions.setdefault((int(mark[1]), int(mark[2])), mark.start() - removed)
            removed += len(mark[0])
        return positions

    def _span(self, text: str, cursor: int, first_name: int, last_name: int, content: str) -> Span:
        header, prefill = self.answers.header, self.answers.prefill
        if header and (header_start := text.rfind(header, cursor, first_name)) >= 0:
            start = header_start + len(header)
        else:
            start = text.rfind(self._opening, cursor, first_name)
            before = text[cursor : max(start, cursor)].rstrip()
            if content.strip() and before.endswith(content.strip()):
                start = cursor + len(before) - len(content.strip())
        end = text.find(self._closing, last_name)
        if start < 0 or end < 0:
            raise ChatTemplateError("a tool call cannot be found in the chat template's output")
        empty_block = EMPTY_THINK_BLOCK.match(text, start)
        follows_generation_prompt = text.startswith(prefill, start) and bool(prefill or not empty_block)
        start = start + len(prefill) if follows_generation_prompt else empty_block.end() if empty_block else start
        return Span(start, end + len(self._closing), follows_generation_prompt, True)

    @cached_property
    def _sample(self) -> str:
        return self.answers.template.render(SAMPLE_CALL[:2], SAMPLE_TOOLS)

    @cached_property
    def _opening(self) -> str:
        """The text that begins a tool call, in a turn that has no header."""
        header, before_name = self.answers.header, self._sample.rpartition(SAMPLE_NAME)[0]
        if header and header in before_name:
            return before_name.rpartition(header)[2]
        prompt = self.answers.template.render(SAMPLE_CALL[:1], SAMPLE_TOOLS, add_generation_prompt=True)
        return before_name[common_prefix_length(prompt, before_name) :]

    @cached_property
    def _closing(self) -> str:
        after_name, end_of_turn = self._sample.rpartition(SAMPLE_NAME)[2], self.answers.end_of_turn
        if end_of_turn and end_of_turn in after_name:
            return end_of_turn
        marks = self.answers.template.leading_special_token.findall(after_name)
        return marks[-1].strip() if marks else after_name.strip().rpartition("\n")[2]

    @cached_property
    def _shows_replies(self) -> bool:
        return SAMPLE_REPLY in self.answers.template.render(SAMPLE_CALL, SAMPLE_TOOLS)


def _marked(message: Message, turn: int) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [
        call | {"function": call["function"] | {"name": MARK.format(turn, index) + call["function"]["name"]}}
        for index, call in enumerate(message["tool_calls"])
    ]
    return message | {"tool_calls": calls}
