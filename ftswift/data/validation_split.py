"""Keeps the validation set apart from the training set."""

import json
import logging
import random
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import xxhash

from ftswift.data.conversation import Conversation
from ftswift.data.rows import Rows, hash_row
from ftswift.utils.errors import InputError

logger = logging.getLogger(__name__)


def split_by_ratio(rows: Rows, ratio: float, seed: int, held_out: np.ndarray | None = None) -> tuple[Rows, Rows]:
    """Splits rows into training and validation rows. `held_out` are the row hashes that a resumed run chose."""
    hashes = rows.metadata("hash")
    is_validation = _choose_by_hash(rows, ratio, seed) if held_out is None else np.isin(hashes, held_out)
    if is_validation.all():
        raise InputError(
            f"--dataset_test_ratio {ratio} leaves none of the {len(set(hashes))} distinct rows to train on; "
            "lower it or add rows."
        )
    is_first = np.zeros(len(rows), dtype=bool)
    is_first[np.unique(hashes, return_index=True)[1]] = True
    return rows.where(~is_validation), rows.where(is_validation & is_first)


def read_held_out_hashes(file: Path | None, rows: Rows) -> np.ndarray | None:
    """Returns the hashes of a run's saved validation rows, or None unless they are all among `rows`."""
    try:
        lines = file.read_bytes().splitlines() if file else []
        hashes = np.array([hash_row(Conversation.from_row(json.loads(line), "")) for line in lines], "<u8")
    except (ValueError, AttributeError, TypeError):
        return None  # the file is damaged, and the caller has a fallback
    return hashes if len(hashes) and np.isin(hashes, rows.metadata("hash")).all() else None


def sample_held_out_hashes(rows: Rows, ratio: float, seed: int) -> np.ndarray:
    """Recovers the validation rows of an older run that sampled them by position and has lost its file of them.

    A run that comes from a hub has no such file.
    """
    hashes = rows.metadata("hash")
    distinct = np.sort(np.unique(hashes, return_index=True)[1])
    return hashes[distinct[random.Random(seed).sample(range(len(distinct)), max(1, round(len(distinct) * ratio)))]]


def remove_trained_rows(files: Mapping[str, Rows], trained: np.ndarray) -> dict[str, Rows]:
    """Removes from each validation file the rows whose hash is in `trained`, and warns about them."""
    kept = {}
    for name, rows in files.items():
        overlaps = np.isin(rows.metadata("hash"), trained)
        kept[name] = rows.where(~overlaps)
        if not overlaps.any():
            continue
        first = next(iter(rows.where(overlaps))).origin
        if overlaps.all():
            raise InputError(
                f"Each validation row in {name} is also a training row, from {first} on, so its scores would say "
                "nothing of new rows. Give other rows, or add --allow_val_overlap if this is meant."
            )
        logger.warning(
            "%d of the %d validation rows in %s are also training rows, and are left out of the scores; the first "
            "is %s.",
            *(overlaps.sum(), len(rows), name, first),
        )
    return kept


def _choose_by_hash(rows: Rows, ratio: float, seed: int) -> np.ndarray:
    """Marks the validation rows. Each depends only on its own hash, so a file can grow without moving rows.

    If no hash falls under the ratio, the lowest is taken.
    """
    keys = rows.metadata("split_key").tolist()
    seeded = (xxhash.xxh3_64_intdigest(key.to_bytes(8, "little"), seed % 2**64) for key in keys)
    draws = np.fromiter(seeded, "<u8", len(keys)) / 2.0**64
    return (draws < ratio) | (draws == draws.min())
