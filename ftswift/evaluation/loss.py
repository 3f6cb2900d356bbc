"""A model's loss and token accuracy on files, labelled as its run labelled them."""

from collections.abc import Mapping
from typing import Any

import torch

from ftswift.arguments.data import LabelOptions, LengthOptions
from ftswift.arguments.option import list_options
from ftswift.data.collation import PaddingCollator
from ftswift.data.examples import Examples, tokenize
from ftswift.data.preprocessor import Preprocessor
from ftswift.data.rows import Rows
from ftswift.data.templates.label_masking import ExampleBuilder
from ftswift.evaluation.metrics import EvalResults
from ftswift.generation.generator import Generator, to_model_device
from ftswift.storage.lookup import Checkpoint
from ftswift.trainer.labels import LabelCounter, TokenStats
from ftswift_backends.ranks import Ranks


def loss_scores(
    generator: Generator, files: Mapping[str, Rows], checkpoint: Checkpoint | None, ranks: Ranks, *, skip_bad_rows: bool
) -> EvalResults:
    """Means over all label tokens; with several files, also each one's."""
    model, text = generator.model, generator.text
    flags = checkpoint.record.flags if checkpoint and checkpoint.record else {}
    builder = ExampleBuilder(
        text.encoder, text.limited(_as_in_run(LengthOptions, flags)), _as_in_run(LabelOptions, flags)
    )
    by_file = ranks.main_process_first(
        lambda: {
            name: tokenize(rows, builder, name, skip_bad_rows=skip_bad_rows, processes=None)
            for name, rows in files.items()
        }
    )
    overall, of_all, of_each = TokenStats(), EvalResults(), EvalResults()
    for name, examples in by_file.items():
        tally = _tally(model, text, examples, ranks).pooled(ranks)
        overall.add(tally)
        of_each.add(tally.means(f"{name}_") if len(files) > 1 else {}, examples.rows)
    of_all.add(overall.means(), sum(examples.rows for examples in by_file.values()))
    return of_all | of_each


def _as_in_run(group: type, flags: Mapping[str, Any]) -> Any:
    return group(**{option.name: flags[option.name] for option in list_options(group) if option.name in flags})


@torch.no_grad()
def _tally(model: Any, text: Preprocessor, examples: Examples, ranks: Ranks) -> TokenStats:
    """A row at a time: a batch's logits could take more memory than the model."""
    tally, labels, collate = (
        TokenStats(),
        LabelCounter.of(model, ["labels"]),
        PaddingCollator(text.pad_token_id, text.vision),
    )
    for index in range(ranks.rank, len(examples), ranks.size):
        batch = to_model_device(model, collate([examples[index]]))
        with labels.scoring(model, batch, tally):
            tally.add_loss(model(**batch, use_cache=False).loss, labels.count(batch) or 0)
    return tally
