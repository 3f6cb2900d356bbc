"""Renders a conversation into the texts to train on, each with the character ranges that get labels."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ftswift.arguments.data import LabelOptions
from ftswift.data.bad_rows import BadRowError
from ftswift.data.conversation import Conversation, Message, count_image_placeholders, get_reasoning, is_trained
from ftswift.data.images import tokens
from ftswift.data.templates import token_ranges
from ftswift.data.templates.answer_spans import Span
from ftswift.data.templates.encoder import ChatEncoder

SPLIT = "split by turn, so that each turn is trained as it is served"
DROPPED_REASONING = "turn(s) whose reasoning the chat template leaves out"
DROPPED_SYSTEM = "whose system prompt the chat template leaves out"
DIFFERENT_OPENING = "whose last answer the chat template begins differently than at inference (a think block?)"
USE_CHATML = "or use --template_type chatml"
NO_PLACE_FOR_REASONING = (
    "the chat template has no place for the row's reasoning; write it into the answer, between <think> and </think>, "
    "or remove it"
)


@dataclass(frozen=True)
class RenderedText:
    """A rendered text becomes one example."""

    text: str
    trained: list[token_ranges.Range] | None
    """The character ranges that get labels, or None for a plain-text document."""
    images: Sequence[tokens.ImageTokens] = ()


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
            must_stay_whole = split is False and (len(turns) > 1 or self.options.train_on == "all")
            if must_stay_whole or not (
                omitted or (self.options.train_on != "all" and self._misses_think_block(turns, spans))
            ):
                adjustments.update(omitted + [DIFFERENT_OPENING] * (not spans[turns[-1]].follows_generation_prompt))
                return [RenderedText(text, self._trained_ranges(row, turns, text, spans), images)]
            if self.options.train_on == "all":
                raise BadRowError(
                    "the chat template drops reasoning or a system prompt from the whole row; leave out --train_on "
                    "all, or add --split_turns false to train without it"
                )
            adjustments.update([SPLIT] * (len(turns) > 1))
        return [
            replace(
                self._render_turn(row, turn, adjustments),
                images=images[: count_image_placeholders(row.messages[:turn])],
            )
            for turn in turns
            if turn > 0
        ]

    def _render_prefix(self, row: Conversation, end: int) -> tuple[str, dict[int, Span]]:
        """Renders the first `end` messages. If only the next turn's marker would end the last answer, that is added."""
        text, spans = self.encoder.render_with_spans(row.messages[:end], row.tools)
        for turn, span in spans.items():
            if "tool_calls" in (message := row.messages[turn]) and is_trained(message):
                content = (message["content"] or "").rpartition("</think>")[2]
                if not _contains(text[span.start : span.end], content):
                    raise BadRowError(f"the chat template leaves out text beside a tool call; remove it, {USE_CHATML}")
        if (last := spans.get(end - 1)) and not last.closed:
            if not (marker := self.encoder.answers.end_of_turn or self.encoder.template.tokenizer.eos_token):
                raise BadRowError(f"nothing ends an answer in the chat template; fix the template, {USE_CHATML}")
            text = text[: last.end] + marker
            spans[end - 1] = replace(last, end=len(text), closed=True)
        return text, spans

    def _trained_ranges(
        self, row: Conversation, turns: list[int], text: str, spans: Mapping[int, Span]
    ) -> list[token_ranges.Range]:
        if self.options.train_on != "all":
            return [(spans[turn].start, spans[turn].end) for turn in turns]
        untrained = [span for turn, span in spans.items() if not is_trained(row.messages[turn])]
        starts, ends = [0, *(span.end for span in untrained)], [*(span.start for span in untrained), len(text)]
        return list(zip(starts, ends, strict=True))

    def _omissions(self, row: Conversation, turns: list[int], text: str, spans: Mapping[int, Span]) -> list[str]:
        omitted = [
            DROPPED_REASONING for turn in turns if not self._keeps_reasoning(row.messages[turn], text, spans[turn])
        ]
        return omitted + [DROPPED_SYSTEM] * (not _contains(text, row.system or ""))

    def _keeps_reasoning(self, message: Message, text: str, span: Span) -> bool:
        if not (reasoning := get_reasoning(message)):
            return True
        if "</think>" in self.encoder.answers.prefill:
            raise BadRowError(
                "the row has reasoning, which the model cannot write while thinking is off; add --enable_thinking "
                "true, or remove it"
            )
        rendered, answer = text[span.start : span.end], (message["content"] or "").rpartition("</think>")[2]
        return rendered.count(reasoning) > answer.count(reasoning)  # the answer may repeat a short thought

    def _misses_think_block(self, turns: list[int], spans: Mapping[int, Span]) -> bool:
        """Tells whether the generation prompt opens a think block that the rendered answer lacks."""
        return "</think>" not in (prefill := self.encoder.answers.prefill) and (
            "<think>" in prefill and not spans[turns[-1]].follows_generation_prompt
        )

    def _render_turn(self, row: Conversation, turn: int, adjustments: Counter[str]) -> RenderedText:
        """Renders one turn as at inference: the prompt, and then what the model must write."""
        text, spans = self._render_prefix(row, turn + 1)
        message, span, template = row.messages[turn], spans[turn], self.encoder.template
        prompt = template.render(row.messages[:turn], row.tools, add_generation_prompt=True)
        if not _contains(prompt, row.system or ""):
            raise BadRowError(
                f"the chat template leaves out the system prompt; move it into the first question, {USE_CHATML}"
            )
        is_open = prompt.rstrip().endswith("<think>")
        if not self._keeps_reasoning(message, text, span) or (is_open and not span.follows_generation_prompt):
            if not (is_open or template.strips_reasoning):
                raise BadRowError(NO_PLACE_FOR_REASONING)
            opening = "" if is_open else "<think>\n"
            answer = text[span.start : span.end].rpartition("</think>")[2].lstrip()
            text = f"{prompt}{opening}{get_reasoning(message)}\n</think>\n\n{answer}"
            return RenderedText(text, [(len(prompt), len(text))])
        adjustments.update([DIFFERENT_OPENING] * (not span.follows_generation_prompt))
        if not span.follows_generation_prompt or text.startswith(prompt := prompt.rstrip()):
            return RenderedText(text, [(span.start, span.end)])
        # Some templates render the history differently once the answer is there.
        history = len(text[: span.start].rstrip())
        shift = len(prompt) - history
        return RenderedText(prompt + text[history:], [(span.start + shift, span.end + shift)])


def _contains(text: str, content: str) -> bool:
    """Tells whether `text` has `content`, or at least its longest word, since templates trim and escape."""
    return content in text or max(content.split(), key=len, default="") in text
