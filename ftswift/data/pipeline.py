"""From the chosen rows to all that a run needs to know of its data, before any weights load."""

import hashlib
import json
import logging
import sys
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

from ftswift.arguments.data import LabelOptions, LengthOptions
from ftswift.data import display
from ftswift.data.bad_rows import BadRow, skipped_rows_text, warn_of_skipped
from ftswift.data.dataset_splits import DatasetSplits
from ftswift.data.example_stream import ExampleStream
from ftswift.data.examples import Examples, tokenize
from ftswift.data.preprocessor import Preprocessor
from ftswift.data.templates.encoder import digested_form
from ftswift.data.templates.label_masking import ExampleBuilder

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class StreamSettings:
    """The settings of a training stream."""

    seed: int | None
    """None keeps the rows in the files' order."""
    buffer_size: int
    allow_val_overlap: bool


@dataclass(frozen=True)
class PreparedData:
    preprocessor: Preprocessor
    examples: Examples
    """Of a stream, only its first."""
    validation: dict[str, Examples]
    rows: DatasetSplits
    max_length: int | None
    """None unless it was given."""
    stream: ExampleStream | None

    @classmethod
    def from_rows(
        cls,
        rows: DatasetSplits,
        preprocessor: Preprocessor,
        lengths: LengthOptions,
        labels: LabelOptions,
        *,
        skip_bad_rows: bool = False,
        processes: int | None = None,
        streaming: StreamSettings | None = None,
    ) -> Self:
        """Tokenizes the training and validation rows. Streamed rows need `streaming`."""
        if preprocessor.encoder.template.enable_thinking is None:
            preprocessor = preprocessor.thinking_like(data_has_reasoning=bool(rows.train.metadata("reasons").any()))
        else:
            preprocessor.require_thinking_switch()
        builder = ExampleBuilder(preprocessor.encoder, preprocessor.limited(lengths), labels)
        tokenized = partial(tokenize, skip_bad_rows=skip_bad_rows, processes=processes)
        examples = tokenized(rows.train, builder, "the stream's start" if rows.stream else "the training data")
        validation = {
            name: tokenized(held_out, builder, f"the validation data {name}")
            for name, held_out in rows.validation.items()
        }
        stream = None
        if rows.stream is not None:
            assert streaming is not None
            # A stream is unknown past its first rows, so there an overlapping row is dropped from training instead.
            scored = [] if streaming.allow_val_overlap else rows.validation.values()
            stream = ExampleStream(
                rows.stream,
                builder,
                seed=streaming.seed,
                buffer_size=streaming.buffer_size,
                skip_bad_rows=skip_bad_rows,
                held_out={content for part in scored for content in part.metadata("content").tolist()},
            )
        return cls(preprocessor, examples, validation, rows, lengths.max_length and builder.lengths.max_length, stream)

    @property
    def train(self) -> Any:
        return self.examples if self.stream is None else self.stream

    @cached_property
    def digest(self) -> str:
        """Of tokens and labels, so that it covers the files, the sample, the template and the length limit."""
        if self.rows.stream is None:
            return self.examples.digest
        return hashlib.sha256(repr([self.examples.digest, self.rows.stream.sketch()]).encode()).hexdigest()

    @cached_property
    def validation_digest(self) -> str | None:
        if len(self.validation) < 2:
            return next((examples.digest for examples in self.validation.values()), None)
        digest = hashlib.sha256()
        for examples in self.validation.values():
            for example in examples:
                digest.update(digested_form(example))
        return digest.hexdigest()

    @property
    def longest_row(self) -> int:
        """Of a stream, `--max_length`, or else the longest of its first rows."""
        if self.stream is not None and self.max_length:
            return self.max_length
        return max(int(examples.lengths.max()) for examples in (self.examples, *self.validation.values()))

    @property
    def skipped(self) -> list[BadRow]:
        """It grows as a stream is read."""
        refused = [row for examples in (self.examples, *self.validation.values()) for row in examples.skipped]
        met = self.stream.skipped.items() if self.stream is not None else ()
        return list(dict.fromkeys(map(tuple, [*self.rows.skipped, *refused, *met])))

    def skipped_text(self) -> str:
        return skipped_rows_text(self.skipped)

    def held_out_lines(self) -> list[str]:
        return [json.dumps(row.as_row(), ensure_ascii=False) for rows in self.rows.validation.values() for row in rows]

    def show(self, skipped_file: object) -> None:
        colour, streams = display.use_colour(sys.stderr), self.stream is not None
        read = "; ".join(self.rows.train.descriptions)
        logger.info("%s %s.", "Streaming, having checked the first" if streams else "Read", display.printable(read))
        warn_of_skipped(self.skipped, skipped_file)
        row = display.format_example(self.preprocessor.encoder, self.examples[0], colour=colour, brief=True)
        logger.info("First row (%s):\n  %s", display.legend(colour=colour), row)
        statistics = display.format_length_statistics(self.examples.lengths, self.examples.label_counts)
        logger.info("%s: %s.", "Their tokens" if streams else "Data", statistics)
