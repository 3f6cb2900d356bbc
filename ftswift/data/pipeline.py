"""From the chosen rows to all that a run needs to know of its data, before any weights load."""

import hashlib
import json
import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from typing import Any, Self

from ftswift.arguments.base import Arguments
from ftswift.arguments.data import LabelOptions, LengthOptions
from ftswift.data import display
from ftswift.data.bad_rows import BadRow, skipped_rows_text, warn_of_skipped
from ftswift.data.dataset_splits import DatasetSplits
from ftswift.data.example_stream import ExampleStream
from ftswift.data.examples import Examples, tokenize
from ftswift.data.preprocessor import Preprocessor, load_preprocessor
from ftswift.data.templates.encoder import digested_form
from ftswift.data.templates.label_masking import ExampleBuilder
from ftswift.models.source import ModelSource
from ftswift.run import vision_setup
from ftswift_backends.choice import Engine

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedData:
    text: Preprocessor
    examples: Examples
    """Of a stream, only its first."""
    validation: dict[str, Examples]
    rows: DatasetSplits
    max_length: int | None
    """None unless it was given."""
    stream: ExampleStream | None

    @classmethod
    def of(
        cls,
        args: Arguments,
        rows: DatasetSplits,
        source: ModelSource,
        date: datetime,
        new_tokens: Sequence[str] = (),
        engine: Engine | None = None,
    ) -> Self:
        """Without an `engine`, the rows are only to be shown."""
        only_text = bool(rows.all_rows.metadata("is_text").all())
        if only_text:
            args.reject_if_given(
                ["train_on", "split_turns", "truncation_strategy"], "on plain text, which is all trained"
            )
        text = load_preprocessor(
            source,
            args.template_type,
            date=date,
            enable_thinking=args.enable_thinking,
            new_tokens=new_tokens,
            needs_chat=not only_text,
            images=vision_setup.image_settings(args, source),
        )
        if engine is not None:
            text = vision_setup.for_training(text, args, engine)
        if args.enable_thinking is None:
            text = text.thinking_like(data_has_reasoning=bool(rows.train.metadata("reasons").any()))
        else:
            text.require_thinking_switch()
        builder = ExampleBuilder(text.encoder, text.limited(args.group(LengthOptions)), args.group(LabelOptions))
        tokenized = partial(tokenize, skip_bad_rows=args.skip_bad_rows, processes=args.dataset_num_proc)
        examples = tokenized(rows.train, builder, "the stream's start" if rows.stream else "the training data")
        validation = {
            name: tokenized(held_out, builder, f"the validation data {name}")
            for name, held_out in rows.validation.items()
        }
        stream = None
        if rows.stream is not None:
            seed = args.seed if args.data_seed is None else args.data_seed
            shuffles = args.train_sampler_random and args.train_sampling_strategy != "sequential"
            # Past its first rows, a stream cannot be known ahead, so there it is the training row that gives way.
            scored = [] if args.allow_val_overlap else rows.validation.values()
            stream = ExampleStream(
                rows.stream,
                builder,
                seed=seed if shuffles else None,
                buffer_size=args.shuffle_buffer_size,
                skip_bad_rows=args.skip_bad_rows,
                held_out={content for part in scored for content in part.metadata("content").tolist()},
            )
        return cls(text, examples, validation, rows, args.max_length and builder.lengths.max_length, stream)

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
        row = display.format_example(self.text.encoder, self.examples[0], colour=colour, brief=True)
        logger.info("First row (%s):\n  %s", display.legend(colour=colour), row)
        statistics = display.format_length_statistics(self.examples.lengths, self.examples.label_counts)
        logger.info("%s: %s.", "Their tokens" if streams else "Data", statistics)
