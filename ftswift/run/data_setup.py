"""Reads and splits a command's rows as its flags say. Imports no torch."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ftswift.arguments.base import Arguments
from ftswift.arguments.data import DatasetOptions, ReaderOptions
from ftswift.arguments.task import Task
from ftswift.data.constants import CHANNEL
from ftswift.data.conversation_reader import ConversationReader
from ftswift.data.dataset_splits import DatasetSplits, read_splits, separate_validation
from ftswift.utils.errors import InputError


def load_data(args: Arguments, *, streaming: bool = False, keep_columns: Sequence[str] = ()) -> DatasetSplits:
    """Reads and splits the rows for a run that continues no earlier one."""
    return split_data(read_data(args, streaming=streaming, keep_columns=keep_columns), args)


def read_data(args: Arguments, *, streaming: bool = False, keep_columns: Sequence[str] = ()) -> DatasetSplits:
    """Reads the training and validation files, with no row held out or removed yet.

    Every row must have the columns named in `keep_columns`; its examples get their values as `example["columns"]`.
    """
    kept = (*keep_columns, *[CHANNEL] * args.enable_channel_loss)
    reader = ConversationReader(args.group(ReaderOptions), args.system, keep_columns=kept, task=Task.of(args.to_dict()))
    try:
        return read_splits(args.group(DatasetOptions), args.val_dataset, reader, streaming=streaming)
    except InputError as error:
        if getattr(args, "rlhf_type", None) == "gkd" and reader.task.rows != "prompts" and _are_prompts(args, reader):
            raise InputError(f"{error} With --lmbda 1, the student writes all answers, and rows need none.") from error
        raise


def _are_prompts(args: Arguments, reader: ConversationReader) -> bool:
    """Tells whether the rows can be read once they need no answers."""
    try:
        read_splits(args.group(DatasetOptions), args.val_dataset, replace(reader, task=Task("prompts")))
    except InputError:
        return False
    return True


def split_data(
    rows: DatasetSplits,
    args: Arguments,
    *,
    held_out: np.ndarray | None = None,
    trained_before: np.ndarray | None = None,
) -> DatasetSplits:
    """Applies `--dataset_test_ratio` and `--allow_val_overlap`. The arrays are row hashes from an earlier run."""
    return separate_validation(
        rows,
        test_ratio=args.dataset_test_ratio,
        seed=args.dataset_seed,
        allow_overlap=args.allow_val_overlap,
        held_out=held_out,
        trained_before=trained_before,
    )
