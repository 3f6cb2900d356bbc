"""From conversations to token ids and labels, a batch at a time."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ftswift.arguments.data import LabelOptions, LengthOptions
from ftswift.data import image_tokens, token_ranges
from ftswift.data.bad_rows import BadRowError
from ftswift.data.conversation import Conversation, Message, count_marks, is_trained, reasoning_of
from ftswift.data.encoding import IGNORED, Encoder, Example
from ftswift.data.template import TemplateFaultError, adds_bos
from ftswift.errors import InputError

logger = logging.getLogger(__name__)

DROPPED_REASONING = "turn(s) whose reasoning the chat template leaves out"
CHANGE_IT = "change the row, or choose another --template_type"


@dataclass
class Labelled:
    examples: list[Example] = field(default_factory=list)
    losses: Counter[str] = field(default_factory=Counter)
    """Whatever was cut or left out, to be counted aloud."""
    bad_rows: list[tuple[str, str]] = field(default_factory=list)


@dataclass(frozen=True)
class _Passage:
    text: str
    trained: list[token_ranges.Range] | None
    """None for a document."""
    images: Sequence[image_tokens.Shown] = ()


@dataclass(frozen=True)
class Labeller:
    encoder: Encoder
    lengths: LengthOptions
    options: LabelOptions

    def __post_init__(self) -> None:
        if self.encoder.is_encoder_decoder and self.options.train_on == "all":
            raise InputError("An encoder-decoder learns only its answers; leave out --train_on all.")

    def label(self, conversations: Sequence[Conversation]) -> Labelled:
        result, passages = Labelled(), []
        for row in conversations:
            try:
                images = image_tokens.shown_in(row, self.encoder.vision)
                if self.encoder.is_encoder_decoder:
                    result.examples += filter(None, (self._fit(pair, result.losses) for pair in self._pairs(row)))
                else:
                    passages += self._passages(row, images, result.losses)
            except TemplateFaultError as fault:
                result.bad_rows.append((row.origin, f"{fault}; {CHANGE_IT}"))
            except BadRowError as fault:
                result.bad_rows.append((row.origin, str(fault)))
        if passages:
            result.examples = self._tokenized(passages, result.losses)
        return result

    def report(self, losses: Mapping[str, int], *, rows: int, examples: int, name: str) -> None:
        limit, counts = self.lengths.max_length, "; ".join(f"{count} {what}" for what, count in losses.items())
        if not examples:
            other_way = "" if self.lengths.truncation_strategy == "left" else ", or use --truncation_strategy left"
            raise InputError(
                f"No label is left in {name} at {limit} tokens a row ({counts}). Raise --max_length{other_way}."
            )
        if losses:
            may_help = DROPPED_REASONING in losses and not self.options.split_turns and self._shows_reasoning()
            advice = " --split_turns trains every turn's reasoning." * may_help
            logger.warning("Of %d rows in %s (--max_length %d): %s.%s", rows, name, limit, counts, advice)

    @property
    def _tokenizer(self) -> Any:
        return self.encoder.template.tokenizer

    @cached_property
    def _bos(self) -> list[int]:
        return [self._tokenizer.bos_token_id] if adds_bos(self._tokenizer) else []

    def _shows_reasoning(self) -> bool:
        answer = {"role": "assistant", "content": "<think>ftswift7</think>!", "reasoning_content": "ftswift7"}
        shown = self.encoder.template.render([{"role": "user", "content": "?"}, answer])
        return "ftswift7" in shown and answer["content"] not in shown

    def _trained_turns(self, messages: Sequence[Message]) -> list[int]:
        turns = [turn for turn, message in enumerate(messages) if is_trained(message)]
        return turns[-1:] if self.options.train_on == "last" else turns

    def _pairs(self, row: Conversation) -> list[Example]:
        if row.text is not None or any("tool_calls" in message for message in row.messages):
            raise TemplateFaultError("an encoder-decoder is taught neither plain text nor tool calls")
        return [
            Example(
                input_ids=self.encoder.prompt_ids(row.messages[:turn], row.tools),
                labels=self._tokenizer(text_target=row.messages[turn]["content"], verbose=False)["input_ids"],
            )
            for turn in self._trained_turns(row.messages)
            if turn > 0
        ]

    def _passages(
        self, row: Conversation, images: Sequence[image_tokens.Shown], losses: Counter[str]
    ) -> list[_Passage]:
        if row.text is not None:
            image_tokens.require_places(row.text, 0, self.encoder.vision)
            return [_Passage(row.text, None)]
        turns = self._trained_turns(row.messages)
        if self.options.split_turns:
            passages = [
                replace(self._served_turn(row, turn, losses), images=images[: count_marks(row.messages[:turn])])
                for turn in turns
                if turn > 0
            ]
        else:
            whole = self._whole(row, turns, losses)
            passages = [replace(whole, images=images) if images else whole]
        for passage in passages:
            image_tokens.require_places(passage.text, len(passage.images), self.encoder.vision)
        if not passages:
            losses["dropped with no label left"] += 1
        if row.tools and not self.encoder.template.shows_tools:
            losses["whose tool list the chat template leaves out"] += 1
        if passages and row.system and not _shows(passages[-1].text, row.system):
            losses["whose system prompt the chat template leaves out"] += 1
        return passages

    def _whole(self, row: Conversation, turns: list[int], losses: Counter[str]) -> _Passage:
        text, spans = self.encoder.rendered(row.messages, row.tools)
        self._count_losses(row.messages, turns, text, spans, losses)
        if self.options.train_on != "all":
            return _Passage(text, [(spans[turn].start, spans[turn].end) for turn in turns])
        untrained = [span for turn, span in spans.items() if not is_trained(row.messages[turn])]
        starts, ends = [0, *(span.end for span in untrained)], [*(span.start for span in untrained), len(text)]
        return _Passage(text, list(zip(starts, ends, strict=True)))

    def _served_turn(self, row: Conversation, turn: int, losses: Counter[str]) -> _Passage:
        text, spans = self.encoder.rendered(row.messages[: turn + 1], row.tools)
        self._count_losses(row.messages, [turn], text, spans, losses)
        span = spans[turn]
        prompt = self.encoder.template.render(row.messages[:turn], row.tools, for_answer=True).rstrip()
        if not span.as_served or text.startswith(prompt):
            return _Passage(text, [(span.start, span.end)])
        # Some templates show the history otherwise once the answer is there.
        history = len(text[: span.start].rstrip())
        shift = len(prompt) - history
        return _Passage(prompt + text[history:], [(span.start + shift, span.end + shift)])

    def _count_losses(
        self, messages: Sequence[Message], turns: list[int], text: str, spans: Mapping[int, Any], losses: Counter[str]
    ) -> None:
        for turn in turns:
            message, shown = messages[turn], text[spans[turn].start : spans[turn].end]
            if reasoning_of(message) not in shown:
                losses[DROPPED_REASONING] += 1
            if "tool_calls" in message and not _shows(shown, (message["content"] or "").rpartition("</think>")[2]):
                losses["turn(s) whose text beside a tool call the chat template leaves out"] += 1
        if turns and not spans[turns[-1]].as_served:
            losses["whose last answer the chat template begins otherwise than when it serves (a think block?)"] += 1
        if turns and not spans[turns[-1]].closed:
            losses["whose last answer gets no end-of-turn mark from the chat template, so teaches no stop"] += 1

    def _tokenized(self, passages: Sequence[_Passage], losses: Counter[str]) -> list[Example]:
        has_offsets = getattr(self._tokenizer, "is_fast", False)
        texts = [passage.text for passage in passages]
        batch = self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        examples: list[Example] = []
        for index, (passage, ids) in enumerate(zip(passages, batch["input_ids"], strict=True)):
            if passage.trained is None:
                examples += self._pieces(ids)
                continue
            if has_offsets:
                ranges = token_ranges.by_offsets(passage.trained, batch.encodings[index].offsets)
            else:
                ranges = token_ranges.by_counting(passage.trained, passage.text, ids, self._tokenizer)
            labels = [IGNORED] * len(ids)
            for first, last in ranges:
                labels[first:last] = ids[first:last]
            whole, spans = image_tokens.expanded(ids, labels, passage.images, self.encoder.vision)
            if example := self._fit(whole, losses, spans):
                examples.append(example)
        return examples

    def _pieces(self, ids: list[int]) -> list[Example]:
        """A document in rows that fit. Each begins with BOS, or else the token before, so every token has a label."""
        eos = self._tokenizer.eos_token_id
        ids = ids if ids[:1] == self._bos else self._bos + ids
        ids = ids if eos is None or ids[-1:] == [eos] else [*ids, eos]
        room = self.lengths.max_length - 1
        pieces = [((self._bos or ids[at - 1 : at]), ids[at : at + room]) for at in range(1, len(ids), room)]
        return [Example(input_ids=first + rest, labels=[IGNORED, *rest]) for first, rest in pieces]

    def _fit(self, example: Example, losses: Counter[str], spans: Sequence[token_ranges.Range] = ()) -> Example | None:
        """`spans` are the images' tokens. Each is kept whole or not at all."""
        images = example.get("images", [])
        ids, labels, limit = example["input_ids"], example["labels"], self.lengths.max_length
        strategy, too_long = self.lengths.truncation_strategy, max(len(ids), len(labels)) > limit
        if too_long and strategy == "delete":
            losses["dropped as too long"] += 1
            return None
        if too_long and strategy == "right":
            end = next((first for first, last in spans if first < limit < last), limit)
            ids, labels, images = ids[:end], labels[:end], images[: sum(last <= end for _, last in spans)]
        elif too_long and self.encoder.is_encoder_decoder:
            ids, labels = ids[-limit:], labels[:limit]
        elif too_long:
            kept = int(ids[:1] == self._bos)  # a model that always sees BOS first does badly without it
            start = len(ids) + kept - limit
            start = next((last for first, last in spans if first < start < last), start)
            ids, labels = ids[:kept] + ids[start:], labels[:kept] + labels[start:]
            images = images[sum(first < start for first, _ in spans) :]
        if not self.encoder.is_encoder_decoder:
            labels = [IGNORED, *labels[1:]]  # nothing comes before the first token to predict it
        if labels.count(IGNORED) == len(labels):
            losses["dropped with no label left"] += 1
            return None
        if too_long:
            losses[f"cut on the {strategy}"] += 1
        if len(images) < len(spans):
            losses["that lost an image to the cut"] += 1
        return Example(input_ids=ids, labels=labels, images=images) if images else Example(input_ids=ids, labels=labels)


def _shows(text: str, content: str) -> bool:
    """By its longest word, since templates trim and escape."""
    return content in text or max(content.split(), key=len, default="") in text
