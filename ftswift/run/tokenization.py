"""Loads the model's preprocessor and tokenizes a command's rows as its flags say."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

import numpy as np

from ftswift.arguments.base import Arguments
from ftswift.arguments.data import LabelOptions, LengthOptions, MixOptions
from ftswift.arguments.task import ONLINE_TYPES, Task
from ftswift.arguments.trainer import BatchOptions
from ftswift.data.dataset_splits import DatasetSplits
from ftswift.data.examples import Examples
from ftswift.data.mismatched import Mismatch, MismatchedExamples
from ftswift.data.mixing import MixedExamples, count_draws
from ftswift.data.pipeline import PreparedData, StreamSettings
from ftswift.data.preprocessor import load_preprocessor
from ftswift.data.repeated_prompts import RepeatedPrompts
from ftswift.models.source import ModelSource
from ftswift.run.vision_setup import configure_vision_training, resolve_image_settings
from ftswift.utils.errors import InputError
from ftswift_backends.choice import Engine

logger = logging.getLogger(__name__)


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
    only_text, task = bool(rows.all_rows.metadata("is_text").all()), Task.of(args.to_dict())
    if only_text and task.head is None:
        unused = [*["train_on"] * (args.train_on != "all"), "split_turns", "truncation_strategy"]
        args.reject_if_given(unused, "on plain text, which is all trained")
    template_type = args.template_type
    if only_text and task.head is not None:
        unused = ["system", *["template_type"] * (template_type not in ("auto", "default-generation"))]
        args.reject_if_given(unused, "on a classifier's plain texts, which have no turns")
        template_type = "default-generation"  # not that of a starting adapter, or a prompt would be read otherwise
    use_im_start_end = engine is not None and args.use_im_start_end
    preprocessor = load_preprocessor(
        source,
        template_type,
        date=date,
        enable_thinking=args.enable_thinking,
        new_tokens=new_tokens,
        needs_chat=not only_text,
        for_classifier=task.head is not None,
        images=resolve_image_settings(source, args.max_pixels, use_im_start_end=use_im_start_end),
    )
    preprocessor.check_image_size(has_flag=args.max_pixels is not None and "max_pixels" in args.given)
    if engine is not None:
        preprocessor = configure_vision_training(preprocessor, args, engine, rows)
    data = PreparedData.from_rows(
        rows,
        preprocessor,
        args.group(LengthOptions),
        args.group(LabelOptions),
        task=task,
        skip_bad_rows=args.skip_bad_rows,
        processes=args.dataset_num_proc,
        streaming=_stream_settings(args) if rows.stream else None,
    )
    return replace(data, completion_length=args.max_completion_length) if engine and is_online(args) else data


def as_dataset(examples: Any, data: PreparedData, args: Arguments) -> Any:
    """Returns what the Trainer loads: the examples themselves, or for KTO each with a mismatched partner."""
    if Task.of(args.to_dict()).rows != "rated":
        return examples
    mismatch = Mismatch(data.builder.lengths.max_length, data.builder.encoder.is_encoder_decoder)
    if isinstance(examples, Examples):
        return MismatchedExamples(examples, mismatch, _order_seed(args))
    examples.join_with_next = mismatch
    return examples


def with_mixing(items: Any, args: Arguments) -> Any:
    """Returns the training items in the mix that `--interleave_prob` asks for, if any. A stream mixes by itself."""
    if args.streaming or not (shares := args.group(MixOptions).shares):
        return items
    sizes = np.bincount(items.dataset_ids, minlength=len(shares)).tolist()
    for name, size, share in zip(args.dataset, sizes, shares, strict=True):
        if share and not size:
            raise InputError(f"No row of {name} is left to train on; leave it out of --dataset and --interleave_prob.")
    draws = count_draws(sizes, shares, args.stopping_strategy)
    parts = (f"{n:,} of the {size:,} in {name}" for n, size, name in zip(draws, sizes, args.dataset, strict=True))
    logger.info("Each epoch draws %s.", ", ".join(parts))
    return MixedExamples(items, draws, seed=_order_seed(args), shuffles=_shuffles(args))


def with_sampling(items: Any, args: Arguments, devices: int | None = None) -> Any:
    """Returns one item for each completion, if the method samples. `devices` is None for validation rows."""
    if not is_online(args):
        return items
    generations = args.num_generations if args.rlhf_type == "grpo" else 1
    if devices is None:
        return RepeatedPrompts(examples=items, generations=args.num_generations_eval or generations)
    return RepeatedPrompts(
        examples=items,
        generations=generations,
        prompts_in_step=math.prod(args.group(BatchOptions).per_device(devices)) * devices // generations,
        iterations=args.num_iterations,
        seed=_order_seed(args) if _shuffles(args) else None,
    )


def is_online(args: Arguments) -> bool:
    """Tells whether the command's method samples as it trains."""
    return getattr(args, "rlhf_type", None) in ONLINE_TYPES


def _stream_settings(args: Arguments) -> StreamSettings:
    return StreamSettings(
        seed=_order_seed(args) if _shuffles(args) else None,
        buffer_size=args.shuffle_buffer_size,
        allow_val_overlap=args.allow_val_overlap,
        shares=args.group(MixOptions).shares,
    )


def _order_seed(args: Arguments) -> int:
    return args.seed if args.data_seed is None else args.data_seed


def _shuffles(args: Arguments) -> bool:
    return args.train_sampler_random and args.train_sampling_strategy != "sequential"
