"""Keeping validation rows apart from training rows."""

import json
import logging
import random
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import xxhash

from ftswift.data.conversation import Conversation
from ftswift.data.rows import Rows, content_of
from ftswift.utils.errors import InputError

logger = logging.getLogger(__name__)


def split(rows: Rows, ratio: float, seed: int, held_out: np.ndarray | None = None) -> tuple[Rows, Rows]:
    """Training and validation rows. `held_out` are the contents that a resumed run chose."""
    contents = rows.metadata("content")
    chosen = _by_hash(rows, ratio, seed) if held_out is None else np.isin(contents, held_out)
    if chosen.all():
        raise InputError(
            f"--dataset_test_ratio {ratio} leaves none of the {len(set(contents))} distinct rows to train on; "
            "lower it or add rows."
        )
    is_first = np.zeros(len(rows), dtype=bool)
    is_first[np.unique(contents, return_index=True)[1]] = True
    return rows.where(~chosen), rows.where(chosen & is_first)


def read_held_out_hashes(file: Path | None, rows: Rows) -> np.ndarray | None:
    """Of a run's saved validation rows. None unless they are all among `rows`."""
    try:
        lines = file.read_bytes().splitlines() if file else []
        contents = np.array([content_of(Conversation.from_row(json.loads(line), "")) for line in lines], "<u8")
    except (ValueError, AttributeError, TypeError):
        return None  # damaged, and the caller has another way
    return contents if len(contents) and np.isin(contents, rows.metadata("content")).all() else None


def sample_held_out_hashes(rows: Rows, ratio: float, seed: int) -> np.ndarray:
    """Recovers the lost validation rows of a stored run that drew them by position, as one from a hub did."""
    contents = rows.metadata("content")
    distinct = np.sort(np.unique(contents, return_index=True)[1])
    return contents[distinct[random.Random(seed).sample(range(len(distinct)), max(1, round(len(distinct) * ratio)))]]


def without_trained(files: Mapping[str, Rows], trained: np.ndarray) -> dict[str, Rows]:
    kept = {}
    for name, rows in files.items():
        seen = np.isin(rows.metadata("content"), trained)
        kept[name] = rows.where(~seen)
        if not seen.any():
            continue
        first = next(iter(rows.where(seen))).origin
        if seen.all():
            raise InputError(
                f"Each validation row in {name} is also a training row, from {first} on, so its scores would say "
                "nothing of new rows. Give other rows, or add --allow_val_overlap if this is meant."
            )
        logger.warning(
            "%d of the %d validation rows in %s are also training rows, and are left out of the scores; the first "
            "is %s.",
            *(seen.sum(), len(rows), name, first),
        )
    return kept


def _by_hash(rows: Rows, ratio: float, seed: int) -> np.ndarray:
    """A row's side depends on no other row, so a file can grow. If none is under the ratio, the lowest is taken."""
    keys = rows.metadata("split_key").tolist()
    hashes = (xxhash.xxh3_64_intdigest(key.to_bytes(8, "little"), seed % 2**64) for key in keys)
    draws = np.fromiter(hashes, "<u8", len(keys)) / 2.0**64
    return (draws < ratio) | (draws == draws.min())
