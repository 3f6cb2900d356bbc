"""The links `last` and `best` in a run's folder, which `--create_checkpoint_symlink` asks for."""

import logging
from pathlib import Path

from ftswift.storage.file_names import CHECKPOINT_NAME

logger = logging.getLogger(__name__)

LINK_NAMES = ("last", "best")


def write_checkpoint_links(last: Path, best: Path | None) -> None:
    """Links to the checkpoints by their names alone, so that the run's folder can move.

    Without validation, the last is also the best. Another file of such a name stays.
    """
    for name, checkpoint in zip(LINK_NAMES, (last, best or last), strict=True):
        link = checkpoint.with_name(name)
        try:
            if is_checkpoint_link(link):
                link.unlink()
            link.symlink_to(checkpoint.name, target_is_directory=True)
        except OSError as error:  # which must not cost the run its card and its push
            logger.warning("%s cannot be linked to %s: %s.", link, checkpoint.name, error.strerror)


def is_checkpoint_link(path: Path) -> bool:
    """Tells whether a path is such a link, even one whose checkpoint is gone."""
    return path.name in LINK_NAMES and path.is_symlink() and bool(CHECKPOINT_NAME.fullmatch(str(path.readlink())))


def follow_checkpoint_link(location: str) -> str:
    """Returns the checkpoint that such a link names, and any other location as it is."""
    path = Path(location).expanduser()
    return str(path.parent / path.readlink()) if is_checkpoint_link(path) else location
