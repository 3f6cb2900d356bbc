"""The `Predictor` of a language model: it generates each row's response, and computes the loss of its true answer."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import xxhash

from ftswift.arguments.base import Arguments
from ftswift.data.preprocessor import Preprocessor
from ftswift.evaluation.loss import RowLosses
from ftswift.evaluation.predictions import Prediction
from ftswift.generation.generator import Generator, default_max_new_tokens, prompt_ids
from ftswift.models.loading import DTYPES
from ftswift.utils.errors import InputError

logger = logging.getLogger(__name__)


class GenerativePredictor:
    """Answers rows for `eval`, which `scores` them, and for `infer`.

    A row that can have no loss stops only `eval`, and only there do responses keep the references' special tokens.
    """

    def __init__(self, generator: Generator, args: Arguments, run_flags: Mapping[str, Any], *, scores: bool) -> None:
        self._generator, self._args, self._run_flags, self._scores = generator, args, run_flags, scores
        self._losses: RowLosses | None = None
        dtype = next((name for name, dtype in DTYPES.items() if dtype == generator.model.dtype), args.dtype)
        self.settings: dict[str, Any] = {"dtype": dtype, "system": generator.system}

    def prepare(self, pending: Sequence[Prediction]) -> list[Prediction]:
        """Fits the generator to the references, tokenizes them for the loss, and drops what `--skip_bad_rows` skips."""
        generator, args = self._generator, self._args
        if self._scores:
            pending = answerable_rows(pending, generator.preprocessor) if args.skip_bad_rows else pending
            generator.keep_special_tokens_in(row.label for row in pending)
        if "max_new_tokens" not in args.given:
            references = [row.full_label for row in pending]
            generator.fit_max_new_tokens(references)
            self.settings["max_new_tokens"] = default_max_new_tokens(references, generator.preprocessor)
        if any(row.conversation for row in pending) and not (self._scores and args.skip_loss_eval):
            rows = [row.with_default_system(generator.system) for row in pending]
            fast_path = not self._scores or args.fast_path
            self._losses = RowLosses(
                generator.model, generator.preprocessor, self._run_flags, rows, fast_path=fast_path
            )
            if self._scores:
                self._losses.report_rows_without_loss(skip_bad_rows=args.skip_bad_rows)
        return [row.with_rendered_calls(generator.render_tool_calls) for row in pending]

    def predict(self, batch: Sequence[Prediction]) -> list[Prediction]:
        """Returns the rows with their responses and losses."""
        losses = self._losses.compute(batch) if self._losses else [None] * len(batch)
        # Each batch has its own seed, so that a command that was killed goes on to sample as it would have.
        first, seed = batch[0].number, self._args.seed
        torch.manual_seed(xxhash.xxh32_intdigest(str(first).encode(), seed) if first else seed)
        return [replace(row, loss=loss) for row, loss in zip(respond(self._generator, batch), losses, strict=True)]


def respond(generator: Generator, batch: Sequence[Prediction]) -> list[Prediction]:
    """Returns the rows with generated responses."""
    responses = generator.generate([row.question for row in batch])
    return [replace(row, response=response) for row, response in zip(batch, responses, strict=True)]


def answerable_rows(pending: Sequence[Prediction], preprocessor: Preprocessor) -> list[Prediction]:
    """Returns the rows whose prompt renders and fits the model, and warns of each other."""
    kept = []
    for row in pending:
        try:
            prompt_ids(row.question, preprocessor)
        except InputError as error:
            logger.warning("Not answered: %s", error)
        else:
            kept.append(row)
    if not kept:
        raise InputError("None of the rows to score can be answered; fix those named above.")
    return kept
