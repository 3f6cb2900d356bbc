"""Checking that a run's checkpoints fit on the disk."""

import logging
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from ftswift.utils.errors import InputError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckpointSize:
    """The estimated size of one checkpoint, in bytes."""

    at_least: int
    likely: int
    weights: int = 0
    final_model: int = 0
    """What a run with sharded checkpoints needs once more, at its end."""


def free_bytes(folder: Path) -> int:
    """Returns the free space on the folder's disk."""
    return shutil.disk_usage(folder).free


def folder_size(folder: Path) -> int:
    """Returns the total bytes of the files under a folder."""
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def format_size(size: float) -> str:
    """Formats a number of bytes in KiB, MiB or GiB."""
    for unit in ("KiB", "MiB", "GiB"):
        size /= 1024
        if size < 1024 or unit == "GiB":
            break
    return f"{size:.1f} {unit}"


def parse_size(text: str) -> int | None:
    """Returns the bytes of a size such as 5GB or 500MiB, or None if it is not one."""
    if match := re.fullmatch(r"(\d+\.?\d*) ?([KMGT])(I?)B?", text.upper()):
        return int(float(match[1]) * (1024 if match[3] else 1000) ** (1 + "KMGT".index(match[2])))
    return None


def require_free_space(folder: Path, needed: int, what: str) -> None:
    """Raises `InputError` unless the folder's disk has `needed` bytes free for `what`."""
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < needed:
        raise InputError(
            f"{what} needs {format_size(needed)}, and its disk has {format_size(usage.free)} free. "
            "Free some space, or choose another --output_dir."
        )


def require_space_for_checkpoint(run: Path, size: CheckpointSize, *, reclaimed: int = 0) -> None:
    """Raises `InputError` unless one checkpoint fits, counting `reclaimed` bytes that are about to be deleted."""
    usage = shutil.disk_usage(run)
    if usage.total and usage.free + reclaimed < size.at_least + size.final_model:  # some mounts report only zeros
        final = f", the final model {format_size(size.final_model)}" * bool(size.final_model)
        raise InputError(
            f"A checkpoint needs about {format_size(size.likely)}{final}, and {run} has {format_size(usage.free)} "
            "free. Free some space, choose another --output_dir, or use --save_only_model."
        )


def warn_if_low_space(run: Path, size: CheckpointSize, *, more: int) -> None:
    """Warns unless `more` further checkpoints fit: as many as the folder will gain at its fullest."""
    if (free := free_bytes(run)) < (needed := more * size.likely + size.final_model):
        logger.warning(
            "This run needs about %s for %d more checkpoints at once, and %s has %s free. "
            "Free some space or lower --save_total_limit, or later saves will fail.",
            *(format_size(needed), more, run, format_size(free)),
        )
