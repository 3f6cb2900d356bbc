"""Takes a run's rows through tokenization to its data sets, digests and statistics, before any weights load."""

import hashlib
import json
import logging
import math
import sys
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

from ftswift.arguments.data import LabelOptions, LengthOptions
from ftswift.arguments.task import Task
from ftswift.data import display
from ftswift.data.bad_rows import BadRow, format_skipped_rows, warn_about_skipped
from ftswift.data.dataset_splits import DatasetSplits
from ftswift.data.example_stream import ExampleStream
from ftswift.data.examples import Examples, tokenize
from ftswift.data.preprocessor import Preprocessor
from ftswift.data.templates.encoder import serialize_for_digest
from ftswift.data.templates.label_masking import ExampleBuilder
from ftswift.data.templates.pair_examples import PairBuilder, RatedBuilder
from ftswift.data.templates.prompt_examples import PromptBuilder
from ftswift.data.templates.scored_examples import ScoredBuilder
from ftswift.utils.escaping import printable

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class StreamSettings:
    """The settings of a training stream."""

    seed: int | None
    """None keeps the rows in the files' order."""
    buffer_size: int
    allow_val_overlap: bool
    shares: tuple[float, ...] = ()
    """Each data set's share of the rows, for a weighted mix."""


def example_builder(
    preprocessor: Preprocessor, lengths: LengthOptions, labels: LabelOptions, task: Task
) -> ExampleBuilder:
    """Returns what tokenizes this task's rows."""
    settings = preprocessor.encoder, preprocessor.resolve_lengths(lengths), labels
    if task.head is not None:
        has_chat_template = preprocessor.template_type != "default-generation"
        return ScoredBuilder(
            *settings, head=task.head, pad_token_id=preprocessor.pad_token_id, has_chat_template=has_chat_template
        )
    return {"pairs": PairBuilder, "rated": RatedBuilder, "prompts": PromptBuilder}.get(task.rows, ExampleBuilder)(
        *settings
    )


@dataclass(frozen=True)
class PreparedData:
    """A run's tokenized data: its training and validation sets, and the preprocessor that made them."""

    preprocessor: Preprocessor
    examples: Examples
    """The training examples. For a stream, only those of its first rows."""
    validation: dict[str, Examples]
    rows: DatasetSplits
    max_length: int | None
    """The length limit in effect, or None unless `--max_length` was given."""
    stream: ExampleStream | None
    builder: ExampleBuilder
    completion_length: int = 0
    """The most tokens that sampling adds to an example."""

    @classmethod
    def from_rows(
        cls,
        rows: DatasetSplits,
        preprocessor: Preprocessor,
        lengths: LengthOptions,
        labels: LabelOptions,
        *,
        task: Task,
        skip_bad_rows: bool = False,
        processes: int | None = None,
        streaming: StreamSettings | None = None,
    ) -> Self:
        """Tokenizes the training and validation rows. Streamed rows need `streaming`."""
        if preprocessor.encoder.template.enable_thinking is not None:
            preprocessor.require_thinking_switch()
        elif preprocessor.tokenizer.chat_template:
            preprocessor = preprocessor.with_thinking_for_data(
                data_has_reasoning=bool(rows.train.metadata("has_reasoning").any())
            )
        builder = example_builder(preprocessor, lengths, labels, task)
        tokenize_rows = partial(tokenize, skip_bad_rows=skip_bad_rows, processes=processes)
        weighting = replace(builder, weights="keep")
        examples = tokenize_rows(rows.train, weighting, "the stream's start" if rows.stream else "the training data")
        validation = {
            name: tokenize_rows(held_out, builder, f"the validation data {name}")
            for name, held_out in rows.validation.items()
        }
        stream = None
        if rows.stream is not None:
            assert streaming is not None
            # A stream is unknown past its first rows, so there an overlapping row is dropped from training instead.
            validation_rows = [] if streaming.allow_val_overlap else rows.validation.values()
            stream = ExampleStream(
                rows.stream,
                weighting if examples.has_weights else replace(builder, weights="refuse"),
                shares=streaming.shares,
                seed=streaming.seed,
                buffer_size=streaming.buffer_size,
                skip_bad_rows=skip_bad_rows,
                held_out={row_hash for part in validation_rows for row_hash in part.metadata("hash").tolist()},
            )
        max_length = lengths.max_length and builder.lengths.max_length
        return cls(preprocessor, examples, validation, rows, max_length, stream, builder)

    @property
    def train(self) -> Any:
        """The data set to train on: the stream if there is one, else the examples."""
        return self.examples if self.stream is None else self.stream

    @cached_property
    def digest(self) -> str:
        """A hash of the training tokens and labels, which covers the files, sampling, template and length limit."""
        if self.rows.stream is None:
            return self.examples.digest
        parts = [self.examples.digest, self.rows.stream.fingerprint(), *filter(None, self.rows.stream.limits)]
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    @cached_property
    def validation_digest(self) -> str | None:
        """A hash of the validation tokens and labels, or None without a validation set."""
        if len(self.validation) < 2:
            return next((examples.digest for examples in self.validation.values()), None)
        digest = hashlib.sha256()
        for examples in self.validation.values():
            for example in examples:
                digest.update(serialize_for_digest(example))
        return digest.hexdigest()

    @property
    def longest_row(self) -> int:
        """The length of the longest row that may be trained."""
        limit = max(self.preprocessor.position_limit or math.inf, longest := self.longest_example)
        return int(min(longest + self.completion_length, limit))

    @property
    def longest_example(self) -> int:
        """The length of the longest example. For a stream it is `--max_length`, or else that of its first rows."""
        if self.stream is not None and self.max_length:
            return self.max_length
        return max(int(examples.lengths.max()) for examples in (self.examples, *self.validation.values()))

    @property
    def skipped(self) -> list[BadRow]:
        """The bad rows that were skipped. The list grows as a stream is read."""
        in_tokenizing = [row for examples in (self.examples, *self.validation.values()) for row in examples.skipped]
        in_stream = self.stream.skipped.items() if self.stream is not None else ()
        return list(dict.fromkeys(map(tuple, [*self.rows.skipped, *in_tokenizing, *in_stream])))

    def skipped_text(self) -> str:
        """Returns the skipped rows as JSONL."""
        return format_skipped_rows(self.skipped)

    def held_out_lines(self) -> list[str]:
        """Returns the validation rows as JSON lines, for the run's folder."""
        return [json.dumps(row.as_row(), ensure_ascii=False) for rows in self.rows.validation.values() for row in rows]

    def show(self, skipped_file: object) -> None:
        """Logs what was read, the first example with its labels, and length statistics."""
        colour, is_streaming = display.use_colour(sys.stderr), self.stream is not None
        description = "; ".join(self.rows.train.descriptions)
        logger.info("%s %s.", "Streaming, having checked the first" if is_streaming else "Read", printable(description))
        warn_about_skipped(self.skipped, skipped_file)
        row = display.format_item(self.preprocessor.encoder, self.examples[0], colour=colour, brief=True)
        logger.info("First row (%s):\n  %s", display.legend(colour=colour), row, extra={"styled": True})
        statistics = display.format_length_statistics(self.examples)
        logger.info("%s: %s.", "Their tokens" if is_streaming else "Data", statistics)
