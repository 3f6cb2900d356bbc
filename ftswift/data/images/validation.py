"""Decoding each image once before a model loads. The verdict is cached until one of the files changes."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ftswift.data import cache
from ftswift.data.bad_rows import BadRows
from ftswift.data.conversation import Conversation
from ftswift.data.images.references import ImageError, open_image, stamp
from ftswift.data.rows import Rows
from ftswift.data.workers import map_in_order, usable_cores

BATCH_ROWS = 64


def image_fault(row: Conversation) -> str | None:
    try:
        for reference in row.images:
            open_image(reference)
    except ImageError as error:
        return str(error)
    return None


def with_sound_images(rows: Rows, *, skip_bad_rows: bool) -> Rows:
    """For the rows of one entry."""
    has_images = rows.metadata("has_images")
    if not has_images.any():
        return rows
    shown, places = rows.where(has_images), np.flatnonzero(has_images)
    stamps = cache.hash_of(repr([stamp(reference) for row in shown for reference in row.images]))

    def build(_: Path) -> dict[str, Any]:
        batches = map_in_order(_faults, _batches(iter(shown)), min(usable_cores(), len(shown) // BATCH_ROWS))
        faults = (fault for batch in batches for fault in batch)
        counted = tqdm(faults, "Checking images", len(shown), leave=False, unit="row", delay=2, disable=None)
        return {"faults": [(int(places[index]), *fault) for index, fault in enumerate(counted) if fault]}

    bad, kept = BadRows(skip=skip_bad_rows), np.ones(len(rows), dtype=bool)
    for place, origin, cause in cache.entry(("images", shown.key, places.tolist(), stamps), build).summary["faults"]:
        bad.add(origin, cause)
        kept[place] = False
    bad.refuse(any_good=bool(kept.any()))
    ((entry, facts),) = rows.parts
    summary = entry.summary | {"skipped": [*entry.summary["skipped"], *bad.listed], "image_stamps": stamps}
    return Rows(((replace(entry, summary=summary), facts[kept]),))


def _batches(rows: Iterator[Conversation]) -> Iterator[list[Conversation]]:
    while batch := list(islice(rows, BATCH_ROWS)):
        yield batch


def _faults(rows: list[Conversation]) -> list[tuple[str, str] | None]:
    return [(row.origin, fault) if (fault := image_fault(row)) else None for row in rows]
