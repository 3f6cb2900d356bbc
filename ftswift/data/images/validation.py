"""Checks that every image decodes, before a model loads. The result is cached until one of the files changes."""

from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ftswift.data import cache
from ftswift.data.bad_rows import BadRows
from ftswift.data.conversation import Conversation, stored_parts
from ftswift.data.images.references import ImageError, file_stamp
from ftswift.data.images.videos import first_frame
from ftswift.data.rows import Rows
from ftswift.data.workers import map_in_order, usable_cores

BATCH_ROWS = 64


def find_image_error(row: Conversation) -> str | None:
    """Returns why one of the row's images cannot be decoded, or None if all can."""
    try:
        for reference in row.all_images:
            first_frame(reference)
    except ImageError as error:
        return str(error)
    return None


def check_images(rows: Rows, *, skip_bad_rows: bool) -> Rows:
    """Returns the rows whose images decode, and treats the rest as bad rows. All must come from one cache entry."""
    has_images = rows.metadata("has_images")
    if not has_images.any():
        return rows
    image_rows, indices = rows.where(has_images), np.flatnonzero(has_images)
    files = [part for row in image_rows for reference in row.all_images for part in stored_parts(reference)]
    stamps = cache.hash_content(repr([file_stamp(file) for file in files]))

    def build(_: Path) -> dict[str, Any]:
        batches = map_in_order(
            _check_batch, _batches(iter(image_rows)), min(usable_cores(), len(image_rows) // BATCH_ROWS)
        )
        errors = (error for batch in batches for error in batch)
        progress = tqdm(errors, "Checking images", len(image_rows), leave=False, unit="row", delay=2, disable=None)
        found = [(int(indices[index]), *error) for index, error in enumerate(progress) if error]
        return {"errors": found, "description": f"the check of the images of {rows.descriptions[0]}"}

    bad, kept = BadRows(skip=skip_bad_rows), np.ones(len(rows), dtype=bool)
    for row_index, origin, cause in cache.get_or_build(
        ("images", image_rows.key, indices.tolist(), stamps, bool(find_spec("av"))), build
    ).summary["errors"]:
        bad.add(origin, cause)
        kept[row_index] = False
    bad.raise_unless_skipped(any_good=bool(kept.any()))
    ((entry, metadata),) = rows.parts
    summary = entry.summary | {"skipped": [*entry.summary["skipped"], *bad.listed], "image_stamps": stamps}
    return Rows(((replace(entry, summary=summary), metadata[kept]),))


def _batches(rows: Iterator[Conversation]) -> Iterator[list[Conversation]]:
    while batch := list(islice(rows, BATCH_ROWS)):
        yield batch


def _check_batch(rows: list[Conversation]) -> list[tuple[str, str] | None]:
    return [(row.origin, error) if (error := find_image_error(row)) else None for row in rows]
