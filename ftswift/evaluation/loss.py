"""Computes each row's loss and token accuracy, with labels masked as the model's run masked them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from ftswift.arguments.data import LabelOptions, LengthOptions
from ftswift.arguments.option import list_options
from ftswift.data.bad_rows import BadRows
from ftswift.data.collation import PaddingCollator
from ftswift.data.images.inputs import without_lengths
from ftswift.data.preprocessor import Preprocessor
from ftswift.data.templates.encoder import Example
from ftswift.data.templates.label_masking import ExampleBuilder
from ftswift.evaluation.predictions import Prediction, RowLoss
from ftswift.fast.batching import TokenLimits
from ftswift.fast.path import GATHERED_KEYS_PER_TOKEN, log_plain_path
from ftswift.fast.self_check import run_self_check
from ftswift.fast.tuned_model import TunedModel
from ftswift.generation.generator import to_model_device
from ftswift.models import introspection
from ftswift.trainer.labels import LabelCounter, TokenStats
from ftswift_backends.base import Backend

TOKEN_BUDGET = 4096
"""Without gradients a pass keeps no activations, so this needs less memory than generating for the same rows."""
MIN_TUNED_EXAMPLES = 16
"""Fewer would not repay the self-check."""
SELF_CHECK_ROWS = 4


class RowLosses:
    """Tokenizes all rows at once, and then computes the losses of any batch of them."""

    def __init__(
        self,
        model: Any,
        preprocessor: Preprocessor,
        run_flags: Mapping[str, Any],
        rows: Sequence[Prediction],
        *,
        fast_path: bool,
    ) -> None:
        self._model, self._collate = model, PaddingCollator(preprocessor.pad_token_id, preprocessor.vision)
        lengths = preprocessor.resolve_lengths(_options_from_run(LengthOptions, run_flags))
        self._builder = ExampleBuilder(preprocessor.encoder, lengths, _options_from_run(LabelOptions, run_flags))
        conversations = {row.number: replace(row.conversation, columns={}) for row in rows if row.conversation}
        self._built, self._rows = self._builder.build(list(conversations.values())), len(conversations)
        examples, counts = iter(self._built.examples), self._built.counts
        self._examples = {number: list(islice(examples, counts.get(at, 0))) for at, number in enumerate(conversations)}
        is_tuned = fast_path and len(self._built.examples) >= MIN_TUNED_EXAMPLES
        self._tuned = _tuned_model(model, preprocessor, self._built.examples) if is_tuned else None

    def report_rows_without_loss(self, *, skip_bad_rows: bool) -> None:
        """Logs what was truncated or dropped, and raises as training would for bad rows or if no label is left."""
        bad = BadRows(skip=skip_bad_rows)
        for origin, cause in self._built.bad_rows:
            bad.add(origin, cause)
        bad.raise_unless_skipped(any_good=bad.count < self._rows)
        if self._rows:
            examples = len(self._built.examples)
            self._builder.report(self._built.adjustments, rows=self._rows, examples=examples, name="the rows to score")

    @torch.no_grad()
    def compute(self, batch: Sequence[Prediction]) -> list[RowLoss | None]:
        """Returns each row's loss, or None for one without labels."""
        examples = [example for row in batch for example in self._examples.get(row.number, ())]
        owners = torch.tensor([index for index, row in enumerate(batch) for _ in self._examples.get(row.number, ())])
        sums = torch.zeros(len(batch), len(RowLoss._fields), dtype=torch.float64)
        if examples:
            by_example = self._on_tuned_path(self._tuned, examples) if self._tuned else self._on_plain_path(examples)
            sums.index_add_(0, owners, by_example)
        return [
            RowLoss(total, int(labels), int(correct)) if labels else None for total, labels, correct in sums.tolist()
        ]

    def _on_tuned_path(self, tuned: TunedModel, examples: Sequence[Example]) -> torch.Tensor:
        """Returns (examples, 3) sums, as in `RowLoss`."""
        attention = tuned.optimizations.attention
        gathered_keys = GATHERED_KEYS_PER_TOKEN if attention and attention.gathers_keys else None
        sums = torch.zeros(len(examples), 3, dtype=torch.float64)
        for micro_batch in tuned.split(self._collate(examples), TokenLimits(TOKEN_BUDGET, TOKEN_BUDGET, gathered_keys)):
            with tuned.patched(micro_batch):
                loss = tuned(micro_batch)
            by_label = torch.stack([loss.per_token, torch.ones_like(loss.per_token), loss.is_correct.float()], dim=1)
            sums.index_add_(0, micro_batch.label_rows, by_label.cpu().double())
        return sums

    def _on_plain_path(self, examples: Sequence[Example]) -> torch.Tensor:
        """Goes one example at a time: a batch's logits could take more memory than the model."""
        counter, sums = LabelCounter.for_model(self._model, ["labels"]), []
        for example in examples:
            stats, batch = TokenStats(), to_model_device(self._model, without_lengths(self._collate([example])))
            with counter.recording_accuracy(self._model, batch, stats):
                stats.add_loss(self._model(**batch, use_cache=False).loss, counter.count(batch) or 0)
            sums.append([float(stats.loss), stats.loss_count, int(stats.correct)])
        return torch.tensor(sums, dtype=torch.float64)


def _tuned_model(model: Any, preprocessor: Preprocessor, examples: Sequence[Example]) -> TunedModel | None:
    """Returns the model with the optimizations that pass the self-check, or logs why it takes the plain path."""
    longest = max(len(example["input_ids"]) for example in examples)
    reason = (
        introspection.why_not_a_language_model(model)
        or introspection.why_batch_dependent(model, longest)
        or introspection.why_length_dependent(model, longest)
    )
    if not reason:
        model.requires_grad_(False)  # the self-check then compares no gradients, and more layers can be fused
        rows = [example["input_ids"] for example in examples[:SELF_CHECK_ROWS]]
        result = run_self_check(model, Backend(model.device), rows, vision=preprocessor.vision)
        if result.optimizations and result.optimizations.label_logits:
            return TunedModel(model, result.optimizations, vision=preprocessor.vision)
        reason = ". ".join(result.notes)
    log_plain_path(reason)
    return None


def _options_from_run(group: type, flags: Mapping[str, Any]) -> Any:
    return group(**{option.name: flags[option.name] for option in list_options(group) if option.name in flags})
