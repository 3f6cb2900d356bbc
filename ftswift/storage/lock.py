"""Keeping a second process out of a run's folder."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from ftswift.storage.file_names import LOCK_FILE
from ftswift.utils.errors import InputError

logger = logging.getLogger(__name__)


@contextmanager
def lock_folder(run: Path, flag: str = "--output_dir") -> Iterator[None]:
    """Locks the folder for the block, or raises if another process has it.

    The system releases the lock when its holder dies, so a file that is left behind blocks nobody.
    """
    path = run / LOCK_FILE
    lock = filelock.FileLock(path, blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise InputError(
            f"Another process is working in {run}. Wait for it, stop it, or choose another {flag}."
        ) from error
    except PermissionError as error:
        raise InputError(f"{path} cannot be locked ({error.strerror}). Choose another {flag}.") from error
    except OSError as error:
        logger.warning("%s cannot be locked (%s), so a second run there would not be refused.", run, error.strerror)
    try:
        yield
    finally:
        if os.name != "nt":  # there the release removes it
            path.unlink(missing_ok=True)
        lock.release()
