"""From conversations to token ids and labels."""

import logging
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypedDict

from ftswift.arguments.data import LengthOptions
from ftswift.data.answers import AnswerFinder
from ftswift.data.conversation import Conversation, Message, reasoning_of
from ftswift.data.template import ChatTemplate, TemplateFaultError, adds_bos, common_prefix_length
from ftswift.errors import InputError

logger = logging.getLogger(__name__)

IGNORED = -100


class Example(TypedDict):
    """For a causal model, `labels` lies beside `input_ids`; for an encoder-decoder it is the target."""

    input_ids: list[int]
    labels: list[int]


@dataclass(frozen=True)
class Encoder:
    template: ChatTemplate
    is_encoder_decoder: bool

    @cached_property
    def answers(self) -> AnswerFinder:
        return AnswerFinder(self.template)

    def prompt_ids(self, messages: Sequence[Message]) -> list[int]:
        """What the model reads before it answers."""
        text = self.template.render(messages, for_answer=True)
        # A chat template writes its own special tokens; an encoder's come from the tokenizer.
        return self.template.tokenizer(text, add_special_tokens=self.is_encoder_decoder, verbose=False)["input_ids"]

    def encode(self, conversations: Sequence[Conversation], lengths: LengthOptions, name: str) -> list[Example]:
        """Every row that has a label within the length limit. Whatever is lost is counted aloud."""
        examples: list[Example] = []
        losses: Counter[str] = Counter()
        for conversation in conversations:
            try:
                whole = self._examples(conversation.messages, losses)
            except TemplateFaultError as fault:
                raise InputError(
                    f"{conversation.origin}: {fault}. Change the row, or choose another --template_type."
                ) from fault
            examples += filter(None, (self._fit(example, lengths, losses) for example in whole))
        report = "; ".join(f"{count} {what}" for what, count in losses.items())
        if not examples:
            other_way = "" if lengths.truncation_strategy == "left" else ", or use --truncation_strategy left"
            raise InputError(
                f"No label is left in {name} at {lengths.max_length} tokens a row ({report}). "
                f"Raise --max_length{other_way}."
            )
        if losses:
            logger.warning(
                "Of %d rows in %s (--max_length %d): %s.",
                len(conversations),
                name,
                lengths.max_length,
                report,
            )
        return examples

    def _examples(self, messages: Sequence[Message], losses: Counter[str]) -> list[Example]:
        if self.is_encoder_decoder:
            return [
                Example(input_ids=self.prompt_ids(messages[:index]), labels=self._target_ids(message["content"]))
                for index, message in enumerate(messages)
                if message["role"] == "assistant" and index > 0
            ]
        text = self.template.render(messages)
        spans = self.answers.spans(messages, text)
        answers = [message for message in messages if message["role"] == "assistant"]
        for answer, span in zip(answers, spans, strict=True):
            if reasoning_of(answer) not in text[span.start : span.end]:
                losses["turn(s) whose reasoning the chat template leaves out"] += 1
        if spans and not spans[-1].as_served:
            losses["whose last answer the chat template begins otherwise than when it serves (a think block?)"] += 1
        if spans and not spans[-1].closed:
            losses["whose last answer gets no end-of-turn mark from the chat template, so teaches no stop"] += 1
        return [self._labelled(text, [(span.start, span.end) for span in spans])]

    def _target_ids(self, answer: str) -> list[int]:
        return self.template.tokenizer(text_target=answer, verbose=False)["input_ids"]

    def _labelled(self, text: str, spans: list[tuple[int, int]]) -> Example:
        tokenizer = self.template.tokenizer
        has_offsets = getattr(tokenizer, "is_fast", False)
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=has_offsets, verbose=False)
        ids = encoded["input_ids"]
        if has_offsets:
            starts, ends = zip(*encoded["offset_mapping"], strict=True)
            # Some tokenizers trim a token's spaces from its offsets; it still begins where the last one ended.
            starts = tuple(map(min, starts, (0, *ends)))
            ranges = [(bisect_right(ends, start), bisect_left(starts, end)) for start, end in spans]
        else:
            ranges = [(self._tokens_in(text[:start], ids), self._tokens_in(text[:end], ids)) for start, end in spans]
        labels = [IGNORED] * len(ids)
        for first, last in ranges:
            labels[first:last] = ids[first:last]
        return Example(input_ids=ids, labels=labels)

    def _tokens_in(self, prefix: str, ids: list[int]) -> int:
        return common_prefix_length(self.template.tokenizer.encode(prefix, add_special_tokens=False), ids)

    def _fit(self, example: Example, lengths: LengthOptions, losses: Counter[str]) -> Example | None:
        ids, labels, limit = example["input_ids"], example["labels"], lengths.max_length
        too_long = max(len(ids), len(labels)) > limit
        if too_long and lengths.truncation_strategy == "delete":
            losses["dropped as too long"] += 1
            return None
        if too_long and lengths.truncation_strategy == "right":
            ids, labels = ids[:limit], labels[:limit]
        elif too_long and self.is_encoder_decoder:
            ids, labels = ids[-limit:], labels[:limit]
        elif too_long:
            # A model that always sees BOS first does badly without it.
            tokenizer = self.template.tokenizer
            kept = int(ids[0] == tokenizer.bos_token_id and adds_bos(tokenizer))
            ids, labels = ids[:kept] + ids[kept - limit :], labels[:kept] + labels[kept - limit :]
        if not self.is_encoder_decoder:
            labels = [IGNORED, *labels[1:]]  # nothing comes before the first token to predict it
        if all(label == IGNORED for label in labels):
            losses["dropped with no label left"] += 1
            return None
        if too_long:
            losses[f"cut on the {lengths.truncation_strategy}"] += 1
        return Example(input_ids=ids, labels=labels)
