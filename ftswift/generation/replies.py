"""Splits a response into reasoning, answer and tool calls, by the marks that its chat template writes around them."""

import json
import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from ftswift.data.conversation import Message, Tool
from ftswift.data.templates.answer_spans import EMPTY_THINK_BLOCK, THINK_TAGS
from ftswift.data.templates.chat_template import SAMPLE_EXCHANGE, ChatTemplateError
from ftswift.data.templates.encoder import ChatEncoder
from ftswift.data.templates.reasoning_dialect import SAMPLE_ANSWER
from ftswift.data.templates.tool_dialect import SAMPLE_CALL, SAMPLE_NAME, SAMPLE_TOOLS
from ftswift.generation.requests import Request
from ftswift.generation.tool_calls import Call, parse_calls

if TYPE_CHECKING:
    from ftswift.generation.generator import Generator


@dataclass(frozen=True)
class Reply:
    """An assistant's turn, in its parts."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)

    def as_message(self) -> Message:
        """Returns it in OpenAI's form."""
        message: Message = {"role": "assistant", "content": self.content or (None if self.tool_calls else "")}
        parts = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return message | {key: part for key, part in parts.items() if part}


@dataclass(frozen=True, kw_only=True)
class ReplyMarks:
    """The texts that a template writes around the parts of an assistant's turn."""

    thought_start: str
    thought_end: str
    after_thought: str
    """What stands between `thought_end` and the answer, such as the header of another channel."""
    answer_start: str
    """What begins an answer that has no reasoning."""
    call_start: str
    """What begins a tool call. It is empty where the call's name or its JSON comes first."""
    call_sample: str

    @classmethod
    def from_template(cls, encoder: ChatEncoder) -> Self:
        """Finds the marks by rendering samples."""
        template, question = encoder.template, SAMPLE_EXCHANGE[0]
        opening, closing = THINK_TAGS if encoder.is_encoder_decoder else encoder.answers.thought_marks
        first_mark = template.leading_special_token.match(closing)
        thought_end = first_mark[0] if first_mark else closing
        prompt = template.render([question], add_generation_prompt=True)
        before_answer = template.render([question, {"role": "assistant", "content": SAMPLE_ANSWER}])
        before_answer = before_answer.partition(SAMPLE_ANSWER)[0]
        lead_in = before_answer[len(prompt) :] if before_answer.startswith(prompt) else ""
        call = _sample_call(encoder)
        return cls(
            thought_start=opening.strip(),
            thought_end=thought_end.strip(),
            after_thought=closing.removeprefix(thought_end).strip(),
            answer_start="" if thought_end.strip() in lead_in else lead_in.strip(),
            call_start=re.split(rf"\[?\s*{{|{SAMPLE_NAME}", EMPTY_THINK_BLOCK.sub("", call))[0].strip(),
            call_sample=call,
        )


class ReplyParser:
    """Parses the completions of one request. As tokens are added, each part only grows, so that it can be streamed."""

    def __init__(self, generator: "Generator", request: Request, tools: Sequence[Tool] = ()) -> None:
        self._generator, self._sampling, self._marks = generator, request.sampling, generator.reply_marks
        self._tools = [_text_arguments(tool["function"]) for tool in tools]
        marks, tokenizer = self._marks, generator.preprocessor.tokenizer
        marked = (marks.thought_start, marks.thought_end, marks.after_thought, marks.answer_start)
        marked_ids = {
            token
            for text in (*marked, marks.call_sample if tools else "")
            for token in tokenizer.encode(text, add_special_tokens=False)
        }
        self._special_ids = marked_ids - set(generator.shown_ids(sorted(marked_ids - set(generator.stop_ids))))
        self._special_texts = [tokenizer.decode([token]) for token in self._special_ids]
        prompt_end = tokenizer.decode(request.prompt_ids[-len(marks.thought_start.encode()) - 4 :])
        self._starts_in_thought = prompt_end.rstrip().endswith(marks.thought_start)

    def parse(self, ids: Sequence[int], *, is_final: bool = True, stops: Sequence[str] = ()) -> Reply:
        """Parses the tokens so far. Unless they are all, what may yet become a mark is held back.

        The text ends before the first of `stops`.
        """
        text = self._generator.preprocessor.tokenizer.decode(self._generator.shown_ids(ids, self._special_ids))
        text = self._generator.cut_at_stop(text, self._sampling, stops, is_final=is_final).strip()
        reasoning, answer = self._split_thought(text, is_final)
        content, calls = self._split_calls(answer, is_final) if self._tools else (answer, [])
        return Reply(self._plain(content), self._plain(reasoning), [_openai_call(*call) for call in calls])

    def _split_thought(self, text: str, is_final: bool) -> tuple[str, str]:
        marks = self._marks
        if not (self._starts_in_thought or text.startswith(marks.thought_start)):
            is_undecided = not is_final and any(m.startswith(text) for m in (marks.thought_start, marks.answer_start))
            return "", "" if is_undecided else text.removeprefix(marks.answer_start).lstrip()
        start = 0 if self._starts_in_thought else len(marks.thought_start)
        thought, is_closed, rest = text[start:].partition(marks.thought_end)
        if not is_closed:
            return thought if is_final else without_partial(thought, [marks.thought_end]), ""
        rest = rest.lstrip()
        return thought, "" if marks.after_thought.startswith(rest) else rest.removeprefix(marks.after_thought).lstrip()

    def _split_calls(self, text: str, is_final: bool) -> tuple[str, list[Call]]:
        names = [name for name, _ in self._tools]
        if mark := self._marks.call_start:
            start = text.find(mark) if mark in text else len(without_partial(text, [mark]))
        else:
            plain = self._plain(text)
            may_be_call = any(plain.startswith(each) or each.startswith(plain) for each in ("{", "[", *names))
            start = 0 if may_be_call else len(text)
        if not is_final:
            return text[:start], []
        calls = parse_calls(text[start:], self._tools)
        # A call that is cut off or names no tool stays text, so that nothing that the model wrote is lost.
        is_whole = calls and all(name in names for name, _ in calls) and not (mark and self._has_broken(text, calls))
        return (text[:start], calls) if is_whole else (text, [])

    def _has_broken(self, text: str, calls: Sequence[Call]) -> bool:
        """Tells whether more calls begin than were parsed. An argument may quote the mark."""
        mark = self._marks.call_start
        quoted = json.dumps(calls, ensure_ascii=False).count(json.dumps(mark, ensure_ascii=False)[1:-1])
        return text.count(mark) - quoted > len(calls)

    def _plain(self, text: str) -> str:
        for special in self._special_texts:
            text = text.replace(special, "")
        return text.strip()


def without_partial(text: str, marks: Iterable[str]) -> str:
    """Removes the longest end of `text` that one of the marks begins with, and that more text could complete."""
    lengths = (n for mark in marks for n in range(1, min(len(mark), len(text) + 1)) if text.endswith(mark[:n]))
    return text[: len(text) - max(lengths, default=0)]


def _sample_call(encoder: ChatEncoder) -> str:
    """Returns what a model writes to make a call, or "" if the template has no form for one."""
    try:
        text, spans = encoder.render_with_spans(SAMPLE_CALL[:2], SAMPLE_TOOLS)
    except ChatTemplateError:
        return ""
    return text[spans[1].start : spans[1].end]


def _text_arguments(function: dict[str, Any]) -> Call:
    """Returns a call to the function with each of its string parameters, which tells `parse_calls` their type."""
    schema = function.get("parameters")
    properties = schema.get("properties") if isinstance(schema, dict) else None
    described = properties.items() if isinstance(properties, dict) else ()
    return function["name"], {
        key: ""
        for key, each in described
        if isinstance(each, dict) and each.get("type") in ("string", ["string", "null"])
    }


def _openai_call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
