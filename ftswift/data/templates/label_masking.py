"""Tokenizes conversations and masks their labels, so that only the trained turns count in the loss."""

import logging
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, groupby
from typing import Any, Literal

from ftswift.arguments.data import LabelOptions, LengthOptions
from ftswift.data.bad_rows import BadRowError
from ftswift.data.constants import IGNORE_INDEX, LABEL_WEIGHTS
from ftswift.data.conversation import Conversation
from ftswift.data.images import tokens
from ftswift.data.templates import long_documents, token_ranges
from ftswift.data.templates.chat_template import ChatTemplateError, adds_bos
from ftswift.data.templates.encoder import ChatEncoder, Example
from ftswift.data.templates.rendering import NO_PLACE_FOR_REASONING, SPLIT, ConversationRenderer, RenderedText
from ftswift.utils.errors import InputError

logger = logging.getLogger(__name__)

TOO_LONG, NO_LABEL = "dropped as too long", "dropped with no label left"
EQUAL_ANSWERS = "dropped because the two answers are the same"
TEMPLATE_ADVICE = "change the row, or choose another --template_type"
DEFAULT_TEXT_LENGTH = 2048
"""The length at which plain text is split for a model that names no context length."""
CHARACTERS_AT_ONCE = 1_000_000
"""The most text that the tokenizer gets in one call, unless a single conversation has more."""


@dataclass
class BuildResult:
    """The result of tokenizing a batch of rows: the examples, and what could not be used."""

    examples: list[Example] = field(default_factory=list)
    adjustments: Counter[str] = field(default_factory=Counter)
    """How many examples were truncated, dropped or split, by the phrase that the log uses for it."""
    bad_rows: list[tuple[str, str]] = field(default_factory=list)
    counts: dict[int, int] = field(default_factory=dict)
    """The number of examples that each good row gave, by its index in the batch."""

    @property
    def rows(self) -> int:
        """The number of rows that gave at least one example."""
        return sum(map(bool, self.counts.values()))


def count_dropped(adjustments: Mapping[str, int]) -> int:
    """Counts the examples that were dropped as too long, or as having nothing left to learn."""
    return sum(adjustments.get(why, 0) for why in (TOO_LONG, NO_LABEL, EQUAL_ANSWERS))


@dataclass(frozen=True)
class ExampleBuilder:
    """Turns conversations into examples: it renders, tokenizes, masks labels and truncates."""

    encoder: ChatEncoder
    lengths: LengthOptions
    """The length options, as `Preprocessor.resolve_lengths` returns them."""
    options: LabelOptions
    weights: Literal["keep", "drop", "refuse"] = "drop"
    """What becomes of a turn's weight other than 0 and 1. Validation drops it."""

    def __post_init__(self) -> None:
        if self.encoder.is_encoder_decoder and self.options.train_on == "all":
            raise InputError("An encoder-decoder learns only its answers; leave out --train_on all.")
        if self.encoder.is_encoder_decoder and self.options.ignore_empty_think:
            raise InputError("An encoder-decoder learns its answers whole; leave out ignore_empty_think.")

    def build(self, conversations: Sequence[Conversation]) -> BuildResult:
        """Builds the examples of a batch of rows. Bad rows are listed in the result, and not raised."""
        result, errors = BuildResult(), {}
        texts_by_row: dict[int, list[RenderedText]] = {}
        adjustments: list[Counter[str]] = [Counter() for _ in conversations]
        for index, row in enumerate(conversations):
            try:
                texts_by_row[index] = self._render(row, adjustments[index])
            except (ChatTemplateError, BadRowError) as error:
                errors[index] = error
        by_row = chain.from_iterable(map(self._tokenize, _bounded_groups(texts_by_row.values())))
        for index, tokenized in zip(texts_by_row, by_row, strict=True):
            try:
                examples = self._mask_labels(conversations[index], tokenized, adjustments[index])
            except (ChatTemplateError, BadRowError) as error:
                errors[index] = error
            else:
                if columns := conversations[index].columns:
                    for example in examples:
                        example["columns"] = columns | example.get("columns", {})
                result.examples += examples
                result.adjustments.update(adjustments[index])
                result.counts[index] = len(examples)
        result.bad_rows = [
            (
                conversations[index].origin,
                f"{cause}; {TEMPLATE_ADVICE}" if isinstance(cause, ChatTemplateError) else str(cause),
            )
            for index, cause in sorted(errors.items())
        ]
        return result

    def report(self, adjustments: Mapping[str, int], *, rows: int, examples: int, name: str) -> None:
        """Logs what was truncated or dropped in the data called `name`, and raises if no example is left."""
        limit, counts = self.lengths.max_length, "; ".join(f"{count} {what}" for what, count in adjustments.items())
        if not examples:
            hint = "" if self.lengths.truncation_strategy == "left" else ", or use --truncation_strategy left"
            raise InputError(
                f"No label is left in {name} at {limit} tokens a row ({counts}). Raise --max_length{hint}."
            )
        if adjustments:
            level = logging.INFO if adjustments.keys() == {SPLIT} else logging.WARNING
            limited = f" (--max_length {limit})" if self.lengths.truncation_strategy else ""
            logger.log(level, "Of %d rows in %s%s: %s.", rows, name, limited, counts)

    @property
    def _tokenizer(self) -> Any:
        return self.encoder.template.tokenizer

    @property
    def _has_offsets(self) -> bool:
        return getattr(self._tokenizer, "is_fast", False)

    @cached_property
    def _bos(self) -> list[int]:
        return [self._tokenizer.bos_token_id] if adds_bos(self._tokenizer) else []

    @cached_property
    def _renderer(self) -> ConversationRenderer:
        return ConversationRenderer(self.encoder, self.options)

    def _render(self, row: Conversation, adjustments: Counter[str]) -> list[RenderedText]:
        """Renders a row's texts. An encoder-decoder gets none, since its two sides are tokenized separately."""
        images = tokens.tokenize_images(row, self.encoder)
        if self.encoder.is_encoder_decoder:
            return []
        if row.text is not None:
            row_texts = [RenderedText(row.text, None)]
        else:
            self._renderer.check(row)
            row_texts = self._renderer.render(row, images, adjustments)
        for rendered in row_texts:
            tokens.check_image_token_count(rendered.text, len(rendered.images), self.encoder.vision)
        if not row_texts:
            adjustments[NO_LABEL] += 1
        return row_texts

    def _tokenize(self, by_row: Sequence[Sequence[RenderedText]]) -> list[list[tuple[RenderedText, list[int], Any]]]:
        """Returns each text with its ids, and with its encoding if the tokenizer gives offsets.

        A long document gets neither, and is left to `_mask_labels`.
        """
        texts = [rendered.text for row_texts in by_row for rendered in row_texts if not self._needs_windows(rendered)]
        encoded: Iterator[tuple[list[int], Any]] = iter(())
        if texts:
            batch = self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
            encoded = zip(
                batch["input_ids"], batch.encodings if self._has_offsets else [None] * len(texts), strict=True
            )
        return [
            [(each, [], None) if self._needs_windows(each) else (each, *next(encoded)) for each in row_texts]
            for row_texts in by_row
        ]

    def _needs_windows(self, rendered: RenderedText) -> bool:
        return rendered.trained is None and len(rendered.text) > CHARACTERS_AT_ONCE and self._has_offsets

    def _mask_labels(
        self, row: Conversation, tokenized: Sequence[tuple[RenderedText, list[int], Any]], adjustments: Counter[str]
    ) -> list[Example]:
        if self.encoder.is_encoder_decoder:
            fitted = ((self._fit(pair, adjustments), weight) for pair, weight in self._seq2seq_examples(row))
            return [self._with_weights(pair, [weight] * len(pair["labels"])) for pair, weight in fitted if pair]
        examples: list[Example] = []
        for rendered, ids, encoding in tokenized:
            if self._needs_windows(rendered):
                ids = long_documents.tokenize_in_windows(rendered.text, self._tokenizer)
            if rendered.trained is None:
                examples += self._split_document(ids)
                continue
            if encoding is not None:
                ranges = token_ranges.by_offsets(rendered.trained, encoding.offsets)
            else:
                ranges = token_ranges.by_counting(rendered.trained, rendered.text, ids, self._tokenizer)
            # Every label is masked, except in the trained ranges.
            labels = [IGNORE_INDEX] * len(ids)
            for first, last in ranges:
                labels[first:last] = ids[first:last]
            full_example, spans = tokens.expand_image_tokens(ids, labels, rendered.images, self.encoder.vision)
            if example := self._fit(full_example, adjustments, spans):
                examples.append(self._with_weights(example, self._label_weights(rendered, ids, ranges)))
        return examples

    def _label_weights(self, rendered: RenderedText, ids: list[int], ranges: list[token_ranges.Range]) -> list[float]:
        """Returns the weight of each label that is left after truncation, or nothing if they are all 1."""
        if all(weight == 1 for weight in rendered.weights):
            return []
        # Each range's number takes the same way as its labels, around the images and through the cut.
        numbers = [IGNORE_INDEX] * len(ids)
        for number, (first, last) in enumerate(ranges):
            numbers[first:last] = [number] * (last - first)
        numbered, spans = tokens.expand_image_tokens(ids, numbers, rendered.images, self.encoder.vision)
        kept = self._fit(numbered, Counter(), spans)
        assert kept is not None
        return [rendered.weights[number] for number in kept["labels"] if number != IGNORE_INDEX]

    def _with_weights(self, example: Example, weights: Sequence[float]) -> Example:
        if self.weights == "drop" or all(weight == 1 for weight in weights):
            return example
        if self.weights == "refuse":
            raise BadRowError(
                "a turn has a weight other than 0 or 1, and none of the stream's first rows had, which decide the "
                "loss; move such a row to the start"
            )
        example["columns"] = {LABEL_WEIGHTS: [[weight, len(list(run))] for weight, run in groupby(weights)]}
        return example

    def _seq2seq_examples(self, row: Conversation) -> list[tuple[Example, float]]:
        if row.text is not None or any("tool_calls" in message for message in row.messages):
            raise ChatTemplateError("an encoder-decoder cannot be trained on plain text or tool calls")
        self._renderer.check(row)
        turns = [turn for turn in self._renderer.trained_turns(row.messages) if turn > 0]
        if any(row.messages[turn].get("reasoning_content") for turn in turns):
            raise BadRowError(NO_PLACE_FOR_REASONING)
        examples = []
        for turn in turns:
            answer, prompt = row.messages[turn], self.encoder.prompt_ids(row.messages[:turn], row.tools)
            labels = self._tokenizer(text_target=answer["content"], verbose=False)["input_ids"]
            examples.append((Example(input_ids=prompt, labels=labels), answer.get("weight", 1)))
        return examples

    def _split_document(self, ids: list[int]) -> list[Example]:
        """Splits a document into examples that fit.

        Each begins with BOS or the previous token, so every token has a label.
        """
        eos = self._tokenizer.eos_token_id
        ids = ids if ids[:1] == self._bos else self._bos + ids
        ids = ids if eos is None or ids[-1:] == [eos] else [*ids, eos]
        capacity = (self.lengths.max_length or DEFAULT_TEXT_LENGTH) - 1
        pieces = [
            ((self._bos or ids[start - 1 : start]), ids[start : start + capacity])
            for start in range(1, len(ids), capacity)
        ]
        return [Example(input_ids=first + rest, labels=[IGNORE_INDEX, *rest]) for first, rest in pieces]

    def _fit(
        self, example: Example, adjustments: Counter[str], spans: Sequence[token_ranges.Range] = ()
    ) -> Example | None:
        """Applies the length limit, and returns None if the example is dropped.

        `spans` are the images' token ranges. Each is kept whole or not at all.
        """
        images = example.get("images", [])
        ids, labels, limit = example["input_ids"], example["labels"], self.lengths.max_length or sys.maxsize
        strategy, too_long = self.lengths.truncation_strategy, (length := max(len(ids), len(labels))) > limit
        if too_long and strategy is None:
            raise BadRowError(
                f"the row has {length:,} tokens, and the model holds {limit:,}; shorten it, drop such rows with "
                f"--max_length {limit}, or cut them with --truncation_strategy left"
            )
        if too_long and strategy == "delete":
            adjustments[TOO_LONG] += 1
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
            adjustments[NO_LABEL] += 1
            return None
        if too_long:
            adjustments[f"cut on the {strategy}"] += 1
        if len(images) < len(spans):
            adjustments["that lost an image to the cut"] += 1
        return Example(input_ids=ids, labels=labels, images=images) if images else Example(input_ids=ids, labels=labels)


def _bounded_groups(by_row: Iterable[list[RenderedText]]) -> Iterator[list[list[RenderedText]]]:
    """Groups rows' texts up to `CHARACTERS_AT_ONCE`, since a stream's batch is bounded only in rows."""
    group: list[list[RenderedText]] = []
    size = 0
    for row_texts in by_row:
        length = sum(len(rendered.text) for rendered in row_texts)
        if group and size + length > CHARACTERS_AT_ONCE:
            yield group
            group, size = [], 0
        group.append(row_texts)
        size += length
    yield group
