"""Tokenizes preference data: pairs of answers, and KTO's answers that are marked good or bad."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import xxhash
from typing_extensions import override

from ftswift.arguments.data import LengthOptions
from ftswift.data.conversation import Conversation, last_round_start
from ftswift.data.templates.encoder import Example, serialize_for_digest
from ftswift.data.templates.label_masking import EQUAL_ANSWERS, NO_LABEL, BuildResult, ExampleBuilder
from ftswift.utils.errors import InputError

REFERENCE_KEY = "reference_key"
"""The column that identifies a group's tokens, under which its reference log-probabilities are cached."""


@dataclass(frozen=True)
class PairBuilder(ExampleBuilder):
    """Makes one example of a pair: the chosen side, with the rejected one as its `partner`."""

    @override
    def build(self, conversations: Sequence[Conversation]) -> BuildResult:
        result = BuildResult()
        for index, row in enumerate(conversations):
            sides = self._build_sides(row.sides)
            result.bad_rows += sides.bad_rows[:1]
            if sides.bad_rows:
                continue
            examples = self._join(row, sides)
            result.examples += examples
            result.counts[index] = len(examples)
            result.adjustments.update(sides.adjustments.keys())  # once for the row
        return result

    @override
    def report(self, adjustments: Mapping[str, int], *, rows: int, examples: int, name: str) -> None:
        if not examples and adjustments.get(EQUAL_ANSWERS) == rows:
            cut = " as far as --max_length keeps them" * any(what.startswith("cut") for what in adjustments)
            raise InputError(f"In each pair of {name}, the two answers are the same{cut}. Give pairs that differ.")
        super().report(adjustments, rows=rows, examples=examples, name=name)

    @cached_property
    def _side_builder(self) -> ExampleBuilder:
        return ExampleBuilder(
            self.encoder, self.lengths, replace(self.options, train_on="assistant", split_turns=False)
        )

    def _build_sides(self, sides: Sequence[Conversation]) -> BuildResult:
        """Returns an example for each side that is left with an answer."""
        sides = list(map(_last_round_only, sides)) if self.options.train_on == "last" else sides
        builder, limit = self._side_builder, self.lengths.max_length
        if self.lengths.truncation_strategy != "left" or not limit or self.encoder.is_encoder_decoder:
            return builder.build(sides)
        whole = replace(builder, lengths=LengthOptions()).build(sides)
        lengths = [len(example["input_ids"]) for example in whole.examples]
        if len(lengths) < len(sides) or (excess := max(lengths) - limit) <= 0:
            return whole
        # Both lose the same start, or their answers would follow different prompts.
        result = BuildResult()
        for side, length in zip(sides, lengths, strict=True):
            if length - excess < 2:
                result.adjustments[NO_LABEL] += 1
                continue
            cut = replace(builder, lengths=replace(self.lengths, max_length=length - excess)).build([side])
            result.examples += cut.examples
            result.adjustments.update(cut.adjustments)
        return result

    def _join(self, row: Conversation, sides: BuildResult) -> list[Example]:
        if len(sides.examples) < 2:
            for what in [what for what in sides.adjustments if what.startswith("cut")]:
                del sides.adjustments[what]
            return []
        chosen, rejected = sides.examples
        if serialize_for_digest(chosen) == serialize_for_digest(rejected):
            sides.adjustments[EQUAL_ANSWERS] += 1
            return []
        return [with_partner(chosen, rejected, row.columns | self._columns(row))]

    def _columns(self, row: Conversation) -> dict[str, object]:
        if row.extras.get("margin"):
            raise InputError(
                f'{row.origin} has a "margin", which only --rlhf_type rm trains with. Drop it with --columns margin=_.'
            )
        return {}


@dataclass(frozen=True)
class RatedBuilder(PairBuilder):
    """Makes an example of each answer, with whether it is good as its `label` column."""

    @override
    def _join(self, row: Conversation, sides: BuildResult) -> list[Example]:
        if row.rejected is None:
            return [_with_key(example, row.columns | {"label": row.extras["label"]}) for example in sides.examples]
        if not super()._join(row, sides):
            return []
        ratings = zip(sides.examples, (True, False), strict=True)
        return [_with_key(example, row.columns | {"label": is_good}) for example, is_good in ratings]


def with_partner(example: Example, partner: Example, columns: Mapping[str, object]) -> Example:
    """Returns the example with its partner. Both get `columns`, and the key of the two together."""
    joined = example.copy()
    joined["partner"] = partner
    joined = _with_key(joined, columns)
    joined["partner"] = partner = partner.copy()
    partner["columns"] = joined["columns"]
    return joined


def _with_key(example: Example, columns: Mapping[str, object]) -> Example:
    keyed = example.copy()
    keyed["columns"] = {**columns, REFERENCE_KEY: xxhash.xxh3_64_intdigest(serialize_for_digest(example)) >> 1}
    return keyed


def _last_round_only(row: Conversation) -> Conversation:
    start = last_round_start(row.messages)
    earlier = (turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in row.messages[:start])
    return replace(row, messages=(*earlier, *row.messages[start:]))
