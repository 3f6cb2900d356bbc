"""Computes a model's loss and token accuracy on files, with labels masked as its run masked them."""

from collections.abc import Mapping
from typing import Any

import torch

from ftswift.arguments.data import LabelOptions, LengthOptions
from ftswift.arguments.option import list_options
from ftswift.data.collation import PaddingCollator
from ftswift.data.examples import Examples, tokenize
from ftswift.data.images.inputs import without_lengths
from ftswift.data.preprocessor import Preprocessor
from ftswift.data.rows import Rows
from ftswift.data.templates.label_masking import ExampleBuilder
from ftswift.evaluation.metrics import EvalResults
from ftswift.generation.generator import Generator, to_model_device
from ftswift.storage.lookup import Checkpoint
from ftswift.trainer.labels import LabelCounter, TokenStats
from ftswift_backends.ranks import Ranks


def evaluate_loss(
    generator: Generator, files: Mapping[str, Rows], checkpoint: Checkpoint | None, ranks: Ranks, *, skip_bad_rows: bool
) -> EvalResults:
    """Returns the mean loss and accuracy over all label tokens and, with several files, over each."""
    model, preprocessor = generator.model, generator.preprocessor
    flags = checkpoint.record.flags if checkpoint and checkpoint.record else {}
    builder = ExampleBuilder(
        preprocessor.encoder,
        preprocessor.resolve_lengths(_options_from_run(LengthOptions, flags)),
        _options_from_run(LabelOptions, flags),
    )
    by_file = ranks.main_process_first(
        lambda: {
            name: tokenize(rows, builder, name, skip_bad_rows=skip_bad_rows, processes=None)
            for name, rows in files.items()
        }
    )
    overall, overall_results, file_results = TokenStats(), EvalResults(), EvalResults()
    for name, examples in by_file.items():
        stats = _token_stats(model, preprocessor, examples, ranks).all_reduce(ranks)
        overall.add(stats)
        file_results.add(stats.means(f"{name}_") if len(files) > 1 else {}, examples.rows)
    overall_results.add(overall.means(), sum(examples.rows for examples in by_file.values()))
    return overall_results | file_results


def _options_from_run(group: type, flags: Mapping[str, Any]) -> Any:
    return group(**{option.name: flags[option.name] for option in list_options(group) if option.name in flags})


@torch.no_grad()
def _token_stats(model: Any, preprocessor: Preprocessor, examples: Examples, ranks: Ranks) -> TokenStats:
    """Sums this rank's statistics one example at a time: a batch's logits could take more memory than the model."""
    stats, counter, collate = (
        TokenStats(),
        LabelCounter.for_model(model, ["labels"]),
        PaddingCollator(preprocessor.pad_token_id, preprocessor.vision),
    )
    for index in range(ranks.rank, len(examples), ranks.size):
        batch = to_model_device(model, without_lengths(collate([examples[index]])))
        with counter.recording_accuracy(model, batch, stats):
            stats.add_loss(model(**batch, use_cache=False).loss, counter.count(batch) or 0)
    return stats
