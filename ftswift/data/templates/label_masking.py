"""From conversations to token ids and labels, a batch at a time."""

import logging
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ftswift.arguments.data import LabelOptions, LengthOptions
from ftswift.data.bad_rows import BadRowError
from ftswift.data.conversation import Conversation
from ftswift.data.images import tokens
from ftswift.data.templates import token_ranges
from ftswift.data.templates.chat_template import ChatTemplateError, adds_bos
from ftswift.data.templates.encoder import IGNORE_INDEX, ChatEncoder, Example
from ftswift.data.templates.rendering import NO_PLACE_FOR_REASONING, SPLIT, Passage, PassageWriter
from ftswift.utils.errors import InputError

logger = logging.getLogger(__name__)

TOO_LONG, NO_LABEL = "dropped as too long", "dropped with no label left"
CHANGE_IT = "change the row, or choose another --template_type"
TEXT_LENGTH = 2048
"""Where plain text is split for a model that names no context."""


@dataclass
class Labelled:
    examples: list[Example] = field(default_factory=list)
    losses: Counter[str] = field(default_factory=Counter)
    """Whatever was cut or left out, to be counted aloud."""
    bad_rows: list[tuple[str, str]] = field(default_factory=list)
    rows: int = 0
    """Those that gave an example."""


def count_dropped(losses: Mapping[str, int]) -> int:
    return losses.get(TOO_LONG, 0) + losses.get(NO_LABEL, 0)


@dataclass(frozen=True)
class ExampleBuilder:
    encoder: ChatEncoder
    lengths: LengthOptions
    """As `Preprocessor.limited` gives them."""
    options: LabelOptions

    def __post_init__(self) -> None:
        if self.encoder.is_encoder_decoder and self.options.train_on == "all":
            raise InputError("An encoder-decoder learns only its answers; leave out --train_on all.")

    def label(self, conversations: Sequence[Conversation]) -> Labelled:
        result, faults = Labelled(), {}
        passages: dict[int, list[Passage]] = {}
        losses: list[Counter[str]] = [Counter() for _ in conversations]
        for index, row in enumerate(conversations):
            try:
                passages[index] = self._passages(row, losses[index])
            except (ChatTemplateError, BadRowError) as fault:
                faults[index] = fault
        for index, tokenized in zip(passages, self._tokenized(list(passages.values())), strict=True):
            try:
                examples = self._examples(conversations[index], tokenized, losses[index])
            except (ChatTemplateError, BadRowError) as fault:
                faults[index] = fault
            else:
                if columns := conversations[index].columns:
                    for example in examples:
                        example["columns"] = dict(columns)
                result.examples += examples
                result.losses.update(losses[index])
                result.rows += bool(examples)
        result.bad_rows = [
            (
                conversations[index].origin,
                f"{cause}; {CHANGE_IT}" if isinstance(cause, ChatTemplateError) else str(cause),
            )
            for index, cause in sorted(faults.items())
        ]
        return result

    def report(self, losses: Mapping[str, int], *, rows: int, examples: int, name: str) -> None:
        limit, counts = self.lengths.max_length, "; ".join(f"{count} {what}" for what, count in losses.items())
        if not examples:
            other_way = "" if self.lengths.truncation_strategy == "left" else ", or use --truncation_strategy left"
            raise InputError(
                f"No label is left in {name} at {limit} tokens a row ({counts}). Raise --max_length{other_way}."
            )
        if losses:
            level = logging.INFO if losses.keys() == {SPLIT} else logging.WARNING
            limited = f" (--max_length {limit})" if self.lengths.truncation_strategy else ""
            logger.log(level, "Of %d rows in %s%s: %s.", rows, name, limited, counts)

    @property
    def _tokenizer(self) -> Any:
        return self.encoder.template.tokenizer

    @cached_property
    def _bos(self) -> list[int]:
        return [self._tokenizer.bos_token_id] if adds_bos(self._tokenizer) else []

    @cached_property
    def _writer(self) -> PassageWriter:
        return PassageWriter(self.encoder, self.options)

    def _passages(self, row: Conversation, losses: Counter[str]) -> list[Passage]:
        """None for an encoder-decoder, whose two sides are tokenized apart."""
        images = tokens.shown_in(row, self.encoder.vision)
        if self.encoder.is_encoder_decoder:
            return []
        if row.text is not None:
            passages = [Passage(row.text, None)]
        else:
            self._writer.check(row)
            passages = self._writer.passages(row, images, losses)
        for passage in passages:
            tokens.require_places(passage.text, len(passage.images), self.encoder.vision)
        if not passages:
            losses[NO_LABEL] += 1
        return passages

    def _tokenized(self, by_row: Sequence[Sequence[Passage]]) -> list[list[tuple[Passage, list[int], Any]]]:
        """Each passage with its ids, and with its encoding if the tokenizer gives offsets."""
        if not (texts := [passage.text for passages in by_row for passage in passages]):
            return [[] for _ in by_row]
        batch = self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        encodings = batch.encodings if getattr(self._tokenizer, "is_fast", False) else [None] * len(texts)
        tokens = zip(batch["input_ids"], encodings, strict=True)
        return [[(passage, *next(tokens)) for passage in passages] for passages in by_row]

    def _examples(
        self, row: Conversation, tokenized: Sequence[tuple[Passage, list[int], Any]], losses: Counter[str]
    ) -> list[Example]:
        if self.encoder.is_encoder_decoder:
            return [fitted for pair in self._pairs(row) if (fitted := self._fit(pair, losses))]
        examples: list[Example] = []
        for passage, ids, encoding in tokenized:
            if passage.trained is None:
                examples += self._pieces(ids)
                continue
            if encoding is not None:
                ranges = token_ranges.by_offsets(passage.trained, encoding.offsets)
            else:
                ranges = token_ranges.by_counting(passage.trained, passage.text, ids, self._tokenizer)
            labels = [IGNORE_INDEX] * len(ids)
            for first, last in ranges:
                labels[first:last] = ids[first:last]
            whole, spans = tokens.expanded(ids, labels, passage.images, self.encoder.vision)
            if example := self._fit(whole, losses, spans):
                examples.append(example)
        return examples

    def _pairs(self, row: Conversation) -> list[Example]:
        if row.text is not None or any("tool_calls" in message for message in row.messages):
            raise ChatTemplateError("an encoder-decoder is taught neither plain text nor tool calls")
        self._writer.check(row)
        turns = [turn for turn in self._writer.trained_turns(row.messages) if turn > 0]
        if any(row.messages[turn].get("reasoning_content") for turn in turns):
            raise BadRowError(NO_PLACE_FOR_REASONING)
        return [
            Example(
                input_ids=self.encoder.prompt_ids(row.messages[:turn], row.tools),
                labels=self._tokenizer(text_target=row.messages[turn]["content"], verbose=False)["input_ids"],
            )
            for turn in turns
        ]

    def _pieces(self, ids: list[int]) -> list[Example]:
        """A document in rows that fit. Each begins with BOS, or else the token before, so every token has a label."""
        eos = self._tokenizer.eos_token_id
        ids = ids if ids[:1] == self._bos else self._bos + ids
        ids = ids if eos is None or ids[-1:] == [eos] else [*ids, eos]
        room = (self.lengths.max_length or TEXT_LENGTH) - 1
        pieces = [((self._bos or ids[at - 1 : at]), ids[at : at + room]) for at in range(1, len(ids), room)]
        return [Example(input_ids=first + rest, labels=[IGNORE_INDEX, *rest]) for first, rest in pieces]

    def _fit(self, example: Example, losses: Counter[str], spans: Sequence[token_ranges.Range] = ()) -> Example | None:
        """`spans` are the images' tokens. Each is kept whole or not at all."""
        images = example.get("images", [])
        ids, labels, limit = example["input_ids"], example["labels"], self.lengths.max_length or sys.maxsize
        strategy, too_long = self.lengths.truncation_strategy, (length := max(len(ids), len(labels))) > limit
        if too_long and strategy is None:
            raise BadRowError(
                f"the row has {length:,} tokens, and the model holds {limit:,}; shorten it, drop such rows with "
                f"--max_length {limit}, or cut them with --truncation_strategy left"
            )
        if too_long and strategy == "delete":
            losses[TOO_LONG] += 1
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
            labels = [IGNORE_INDEX, *labels[1:]]  # nothing comes before the first token to predict it
        if labels.count(IGNORE_INDEX) == len(labels):
            losses[NO_LABEL] += 1
            return None
        if too_long:
            losses[f"cut on the {strategy}"] += 1
        if len(images) < len(spans):
            losses["that lost an image to the cut"] += 1
        return Example(input_ids=ids, labels=labels, images=images) if images else Example(input_ids=ids, labels=labels)
