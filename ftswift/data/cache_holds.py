"""Keeps a cache entry from being removed while a live process uses it.

Each entry has a byte of one lock file, so a run with thousands of data files needs one descriptor. A process takes
a shared lock on that byte, which the system releases if it dies.
"""

import errno
import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

if sys.platform != "win32":
    import fcntl

LOCK_FILE = "ftswift-holds.lock"

_descriptors: dict[tuple[int, int], int] = {}
"""By device and inode. None is ever closed, since that would release all of this process's locks on the file."""
_holds: weakref.WeakValueDictionary[tuple[int, int], "Hold"] = weakref.WeakValueDictionary()
"""This process's holds, by descriptor and byte. Its own locks would not stop it."""


class Hold:
    """An entry stays for as long as its hold is referenced, in whichever process unpickles it too."""

    def __init__(self, entry: Path) -> None:
        self._entry = entry

    def __reduce__(self) -> tuple[Any, ...]:
        return hold_entry, (self._entry,)


def hold_entry(entry: Path) -> Hold:
    """Holds an entry, which need not exist yet. It waits for a removal that has begun."""
    with suppress(OSError):  # where there are no locks, nothing is removed
        place = _place(entry)
        if (hold := _holds.get(place)) is None:
            hold = _holds[place] = Hold(entry)
            weakref.finalize(hold, _unlock, *place)
        fcntl.lockf(place[0], fcntl.LOCK_SH, 1, place[1])  # even if it is known: a fork inherits no lock
        return hold
    return Hold(entry)


@contextmanager
def unless_in_use(entry: Path) -> Iterator[bool]:
    """Yields whether no process holds the entry, and if so makes new users wait until the block ends.

    Raises `OSError` on a file system without locks.
    """
    if is_free := (place := _place(entry)) not in _holds:
        try:
            fcntl.lockf(place[0], fcntl.LOCK_EX | fcntl.LOCK_NB, 1, place[1])
        except (BlockingIOError, PermissionError):  # POSIX allows either
            is_free = False
    try:
        yield is_free
    finally:
        if is_free:
            _unlock(*place)


def _unlock(descriptor: int, byte: int) -> None:
    with suppress(OSError):  # the lock was never granted
        fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, byte)


def _place(entry: Path) -> tuple[int, int]:
    """Returns the lock file's descriptor, and the entry's byte. Two entries that share a byte only stay longer."""
    if sys.platform == "win32":
        raise OSError(errno.ENOLCK, "Windows has no shared locks")
    path = entry.parent / LOCK_FILE
    if not path.exists() or (descriptor := _descriptors.get(_identity(path))) is None:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        _descriptors[_identity(descriptor)] = descriptor
    return descriptor, xxhash.xxh32_intdigest(entry.name.encode()) >> 1


def _identity(file: Path | int) -> tuple[int, int]:
    status = os.stat(file)  # noqa: PTH116 - it may be a descriptor
    return status.st_dev, status.st_ino
