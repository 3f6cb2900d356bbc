"""A conversation as the texts to train on, each with the stretches that get labels."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ftswift.arguments.data import LabelOptions
from ftswift.data.bad_rows import BadRowError
from ftswift.data.conversation import Conversation, Message, count_marks, is_trained, reasoning_of
from ftswift.data.images import tokens
from ftswift.data.templates import token_ranges
from ftswift.data.templates.answer_spans import Span
from ftswift.data.templates.encoder import ChatEncoder

SPLIT = "split by turn, so that each turn is trained as it is served"
DROPPED_REASONING = "turn(s) whose reasoning the chat template leaves out"
DROPPED_SYSTEM = "whose system prompt the chat template leaves out"
OTHER_OPENING = "whose last answer the chat template begins otherwise than when it serves (a think block?)"
USE_CHATML = "or use --template_type chatml"
NO_PLACE_FOR_REASONING = (
    "the chat template has no place for the row's reasoning; write it into the answer, between <think> and </think>, "
    "or remove it"
)


@dataclass(frozen=True)
class Passage:
    text: str
    trained: list[token_ranges.Range] | None
    """None for a document."""
    images: Sequence[tokens.Shown] = ()


@dataclass(frozen=True)
class PassageWriter:
    encoder: ChatEncoder
    options: LabelOptions

    def trained_turns(self, messages: Sequence[Message]) -> list[int]:
        turns = [turn for turn, message in enumerate(messages) if is_trained(message)]
        return turns[-1:] if self.options.train_on == "last" else turns

    def check(self, row: Conversation) -> None:
        """Refuses what no way of rendering could show the model."""
        self.encoder.require_tools_shown(row.tools)
        for message in row.messages:
            arguments = [call["function"]["arguments"] for call in message.get("tool_calls", ())]
            for text in (message["content"], message.get("reasoning_content"), *arguments):
                if mark := self.encoder.answers.turn_marks.search(text or ""):
                    raise BadRowError(
                        f"the {message['role']}'s text has {mark[0]}, which marks turns in the chat template; remove "
                        "it, and give each turn as a message of its own"
                    )

    def passages(self, row: Conversation, images: Sequence[tokens.Shown], losses: Counter[str]) -> list[Passage]:
        turns, split = self.trained_turns(row.messages), self.options.split_turns
        if not split:
            text, spans = self._rendered(row, len(row.messages))
            lost = self._lost(row, turns, text, spans)
            keeps_whole = split is False and (len(turns) > 1 or self.options.train_on == "all")
            if keeps_whole or not (lost or (self.options.train_on != "all" and self._opens_otherwise(turns, spans))):
                losses.update(lost + [OTHER_OPENING] * (not spans[turns[-1]].as_served))
                return [Passage(text, self._trained(row, turns, text, spans), images)]
            if self.options.train_on == "all":
                raise BadRowError(
                    "the chat template drops reasoning or a system prompt from the whole row; leave out --train_on "
                    "all, or add --split_turns false to train without it"
                )
            losses.update([SPLIT] * (len(turns) > 1))
        return [
            replace(self._served_turn(row, turn, losses), images=images[: count_marks(row.messages[:turn])])
            for turn in turns
            if turn > 0
        ]

    def _rendered(self, row: Conversation, end: int) -> tuple[str, dict[int, Span]]:
        """The first `end` messages. Where only the next turn's mark would end the last answer, that is added."""
        text, spans = self.encoder.rendered(row.messages[:end], row.tools)
        for turn, span in spans.items():
            if "tool_calls" in (message := row.messages[turn]) and is_trained(message):
                said = (message["content"] or "").rpartition("</think>")[2]
                if not _shows(text[span.start : span.end], said):
                    raise BadRowError(f"the chat template leaves out text beside a tool call; remove it, {USE_CHATML}")
        if (last := spans.get(end - 1)) and not last.closed:
            if not (mark := self.encoder.answers.end_of_turn or self.encoder.template.tokenizer.eos_token):
                raise BadRowError(f"nothing ends an answer in the chat template; mend the template, {USE_CHATML}")
            text = text[: last.end] + mark
            spans[end - 1] = replace(last, end=len(text), closed=True)
        return text, spans

    def _trained(
        self, row: Conversation, turns: list[int], text: str, spans: Mapping[int, Span]
    ) -> list[token_ranges.Range]:
        if self.options.train_on != "all":
            return [(spans[turn].start, spans[turn].end) for turn in turns]
        untrained = [span for turn, span in spans.items() if not is_trained(row.messages[turn])]
        starts, ends = [0, *(span.end for span in untrained)], [*(span.start for span in untrained), len(text)]
        return list(zip(starts, ends, strict=True))

    def _lost(self, row: Conversation, turns: list[int], text: str, spans: Mapping[int, Span]) -> list[str]:
        lost = [DROPPED_REASONING for turn in turns if not self._has_reasoning(row.messages[turn], text, spans[turn])]
        return lost + [DROPPED_SYSTEM] * (not _shows(text, row.system or ""))

    def _has_reasoning(self, message: Message, text: str, span: Span) -> bool:
        if not (reasoning := reasoning_of(message)):
            return True
        if "</think>" in self.encoder.answers.supplied:
            raise BadRowError(
                "the row has reasoning, which the model cannot write while thinking is off; add --enable_thinking "
                "true, or remove it"
            )
        shown, answer = text[span.start : span.end], (message["content"] or "").rpartition("</think>")[2]
        return shown.count(reasoning) > answer.count(reasoning)  # the answer may repeat a short thought

    def _opens_otherwise(self, turns: list[int], spans: Mapping[int, Span]) -> bool:
        """Serving opens a think block that the rendered answer lacks."""
        return "</think>" not in (supplied := self.encoder.answers.supplied) and (
            "<think>" in supplied and not spans[turns[-1]].as_served
        )

    def _served_turn(self, row: Conversation, turn: int, losses: Counter[str]) -> Passage:
        """The prompt that serving builds, and then what the model must write."""
        text, spans = self._rendered(row, turn + 1)
        message, span, template = row.messages[turn], spans[turn], self.encoder.template
        prompt = template.render(row.messages[:turn], row.tools, add_generation_prompt=True)
        if not _shows(prompt, row.system or ""):
            raise BadRowError(
                f"the chat template leaves out the system prompt; move it into the first question, {USE_CHATML}"
            )
        is_open = prompt.rstrip().endswith("<think>")
        if not self._has_reasoning(message, text, span) or (is_open and not span.as_served):
            if not (is_open or template.strips_reasoning):
                raise BadRowError(NO_PLACE_FOR_REASONING)
            opening = "" if is_open else "<think>\n"
            answer = text[span.start : span.end].rpartition("</think>")[2].lstrip()
            text = f"{prompt}{opening}{reasoning_of(message)}\n</think>\n\n{answer}"
            return Passage(text, [(len(prompt), len(text))])
        losses.update([OTHER_OPENING] * (not span.as_served))
        if not span.as_served or text.startswith(prompt := prompt.rstrip()):
            return Passage(text, [(span.start, span.end)])
        # Some templates show the history otherwise once the answer is there.
        history = len(text[: span.start].rstrip())
        shift = len(prompt) - history
        return Passage(prompt + text[history:], [(span.start + shift, span.end + shift)])


def _shows(text: str, content: str) -> bool:
    """By its longest word, since templates trim and escape."""
    return content in text or max(content.split(), key=len, default="") in text
