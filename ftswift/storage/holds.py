"""Keeping rotation from deleting a checkpoint while another command reads it.

A reader takes a shared lock on the checkpoint's `trainer_state.json`. So it needs no permission to write, and a reader
that dies holds nothing. On Windows, the open file itself keeps the folder from being renamed.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ftswift.storage.checkpoint_list import SavedCheckpoint, list_checkpoints
from ftswift.storage.file_names import TRAINER_STATE_FILE
from ftswift.utils.errors import FtswiftError

if sys.platform != "win32":
    import fcntl

MAX_HELD = 32
"""Each hold is an open file. Rotation takes the oldest first, so holding these covers the rest for as many saves."""


@contextmanager
def hold_checkpoint(folder: Path) -> Iterator[bool]:
    """Keeps rotation from deleting the folder during the block, and yields whether it is still there.

    If it goes all the same, as on a file system without locks, the block ends in an error that says so.
    """
    with ExitStack() as stack:
        with suppress(OSError):  # it is no checkpoint, or cannot be read or locked, which its reader finds out
            file = stack.enter_context((folder / TRAINER_STATE_FILE).open("rb"))
            if sys.platform != "win32":
                fcntl.flock(file, fcntl.LOCK_SH)
        if (stamp := _stamp(folder)) is None:
            yield False
            return
        gone = FtswiftError(
            f"{folder} was deleted or replaced while it was read, so any result is void. Run the command again, on a "
            "copy if a run is saving there."
        )
        try:
            yield True
        except Exception as error:
            if _stamp(folder) == stamp:
                raise
            raise gone from error
        if _stamp(folder) != stamp:
            raise gone


@contextmanager
def hold_run(run: Path) -> Iterator[list[SavedCheckpoint]]:
    """Yields a run's checkpoints, oldest first, and keeps rotation from deleting them during the block."""
    while True:
        with ExitStack() as stack:
            checkpoints = list_checkpoints(run)
            if all(stack.enter_context(hold_checkpoint(saved.folder)) for saved in checkpoints[:MAX_HELD]):
                yield checkpoints
                return


@contextmanager
def unless_held(folder: Path) -> Iterator[bool]:
    """Yields whether no reader holds the checkpoint, and if so makes new readers wait until the block ends."""
    path, is_free = folder / TRAINER_STATE_FILE, True
    with ExitStack() as stack:
        try:
            if sys.platform != "win32":
                # NFS grants an exclusive lock only on a file that is open for writing.
                file = stack.enter_context(path.open("r+b" if os.access(path, os.W_OK) else "rb"))
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            is_free = not isinstance(error, BlockingIOError)  # without the file or without locks, none can hold it
        yield is_free


def _stamp(folder: Path) -> float | None:
    """Returns what tells one save from another of the same name: its state's time, 0 without one, or None if gone."""
    try:
        return (folder / TRAINER_STATE_FILE).stat().st_mtime
    except OSError:
        return 0 if folder.exists() else None
