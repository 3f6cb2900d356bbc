"""Finds the characters of each tool-calling turn in a rendered conversation.

A placeholder cannot stand for such a turn: templates check that replies follow calls, and quote a call in its reply.
So the conversation is rendered once more with a mark in each function's name, and the turn is found around the marks.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ftswift.data.conversation import Message, Tool, get_answer, get_reasoning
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
                start = self._start(messages[: turn + 1], tools, text, cursor, min(positions))
                complete[turn] = self._span(text, start, max(positions))
            elif turn in spans:
                complete[turn] = spans[turn]
            elif message["role"] == "tool" and not self._shows_replies:
                raise ChatTemplateError("the chat template would drop the tools' replies")
            if turn in complete:
                if complete[turn].start < cursor:
                    raise ChatTemplateError("the end of a tool call cannot be found in the chat template's output")
                start, cursor = complete[turn].start, complete[turn].end
                if turn and messages[turn - 1]["role"] == "tool" and text.startswith(self._prefill_after_reply, start):
                    complete[turn] = replace(complete[turn], start=start + len(self._prefill_after_reply))
        return complete

    @cached_property
    def end_of_call(self) -> str:
        """The marker that ends a turn with tool calls, where generation should stop."""
        last, answered = self._sample_ends
        special, end_of_turn = self.answers.template.leading_special_token, self.answers.end_of_turn
        if end_of_turn and end_of_turn in last:
            return end_of_turn
        if self.answers.ends_at_next_turn and (next_role := special.match(answered.removeprefix(last.rstrip()))):
            return next_role[0].strip()
        marks = special.findall(last)
        return marks[-1].strip() if marks else last.strip().rpartition("\n")[2]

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

    def _start(
        self, messages: Sequence[Message], tools: Sequence[Tool], text: str, cursor: int, first_name: int
    ) -> int:
        """Returns where the last of `messages` begins in `text`, before any prefill."""
        header, said = self.answers.header, get_answer(messages[-1]).strip()
        if header and (header_start := text.rfind(header, cursor, first_name)) >= 0:
            start = header_start + len(header)
        else:
            start = text.rfind(self._opening, cursor, first_name)
            before = text[cursor : max(start, cursor)].rstrip()
            if said and before.endswith(said):
                start = cursor + len(before) - len(said)
        if start >= 0 and all(part in text[start:first_name] for part in (said, get_reasoning(messages[-1]))):
            return start
        # The turn has no header, or one for each of its parts. Its prompt costs a rendering, so it is the last resort.
        prompt = self.answers.template.render(messages[:-1], tools, add_generation_prompt=True)
        history = prompt.removesuffix(self.answers.prefill)
        if text.startswith(history) and cursor <= len(history) <= first_name:
            return len(history)
        if start < 0:
            raise ChatTemplateError("a tool call cannot be found in the chat template's output")
        return start

    def _span(self, text: str, start: int, last_name: int) -> Span:
        prefill, closing = self.answers.prefill, self._closings.search(text, last_name)
        if not (closing or self.answers.ends_at_next_turn):
            raise ChatTemplateError("the end of a tool call cannot be found in the chat template's output")
        empty_block = EMPTY_THINK_BLOCK.match(text, start)
        follows_generation_prompt = text.startswith(prefill, start) and bool(prefill or not empty_block)
        start = start + len(prefill) if follows_generation_prompt else empty_block.end() if empty_block else start
        return Span(start, closing.end() if closing else len(text), follows_generation_prompt, bool(closing))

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
    def _sample_ends(self) -> list[str]:
        """What follows a call's name when its turn is the last, and when a reply follows."""
        marked = [_marked(message, 0) for message in SAMPLE_CALL]
        texts = (self.answers.template.render(marked[:end], SAMPLE_TOOLS) for end in (2, 3))
        return [text.partition(MARK.format(0, 0))[2] for text in texts]

    @cached_property
    def _closings(self) -> re.Pattern[str]:
        """A pattern for the end of a turn with calls. Some templates write another marker once a turn follows."""
        last, answered = self._sample_ends
        markers = {self.end_of_call, self.answers.end_of_turn if self.answers.ends_at_next_turn else ""}
        call, stop, _ = last.rpartition(self.end_of_call or " ")
        if stop and answered.startswith(call):
            in_history = self.answers.template.leading_special_token.match(answered, len(call))
            markers.add(in_history[0].strip() if in_history else "")
        return re.compile("|".join(map(re.escape, sorted(filter(None, markers)))) or "(?!)")

    @cached_property
    def _prefill_after_reply(self) -> str:
        """The opening of a thought, where only the generation prompt after a tool's reply supplies it."""
        prompt = self.answers.template.render(SAMPLE_CALL[:3], SAMPLE_TOOLS, add_generation_prompt=True)
        opening = self.answers.thought_marks[0]
        return opening if prompt.endswith(opening) and not self.answers.prefill else ""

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
