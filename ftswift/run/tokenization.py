"""Loads the model's preprocessor and tokenizes a command's rows as its flags say."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from ftswift.arguments.base import Arguments
from ftswift.arguments.data import LabelOptions, LengthOptions
from ftswift.data.dataset_splits import DatasetSplits
from ftswift.data.groups import GroupedExamples
from ftswift.data.pipeline import PreparedData, StreamSettings
from ftswift.data.preprocessor import load_preprocessor
from ftswift.models.source import ModelSource
from ftswift.run.recipe import Recipe
from ftswift.run.vision_setup import configure_vision_training, resolve_image_settings
from ftswift_backends.choice import Engine


def prepare_data(
    args: Arguments,
    rows: DatasetSplits,
    source: ModelSource,
    date: datetime,
    new_tokens: Sequence[str] = (),
    engine: Engine | None = None,
) -> PreparedData:
    """Tokenizes the rows and masks their labels, before any weights load.

    `engine` is None for `ftswift data`, which only shows the examples and has no training flags.
    """
    only_text = bool(rows.all_rows.metadata("is_text").all())
    if only_text:
        unused = [*["train_on"] * (args.train_on != "all"), "split_turns", "truncation_strategy"]
        args.reject_if_given(unused, "on plain text, which is all trained")
    use_im_start_end = engine is not None and args.use_im_start_end
    preprocessor = load_preprocessor(
        source,
        args.template_type,
        date=date,
        enable_thinking=args.enable_thinking,
        new_tokens=new_tokens,
        needs_chat=not only_text,
        images=resolve_image_settings(source, args.max_pixels, use_im_start_end=use_im_start_end),
    )
    if engine is not None:
        preprocessor = configure_vision_training(preprocessor, args, engine, rows)
    return PreparedData.from_rows(
        rows,
        preprocessor,
        args.group(LengthOptions),
        args.group(LabelOptions),
        skip_bad_rows=args.skip_bad_rows,
        processes=args.dataset_num_proc,
        streaming=_stream_settings(args) if rows.stream else None,
    )


def as_dataset(examples: Any, recipe: Recipe) -> Any:
    """Returns what the Trainer loads: the examples themselves, or the recipe's groups of them."""
    return GroupedExamples(examples, recipe.find_groups(examples)) if recipe.find_groups else examples


def _stream_settings(args: Arguments) -> StreamSettings:
    seed = args.seed if args.data_seed is None else args.data_seed
    shuffles = args.train_sampler_random and args.train_sampling_strategy != "sequential"
    return StreamSettings(
        seed=seed if shuffles else None, buffer_size=args.shuffle_buffer_size, allow_val_overlap=args.allow_val_overlap
    )
