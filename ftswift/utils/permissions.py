"""Giving written files the mode that the user expects, and telling an unreadable file from a damaged one."""

import errno
import stat
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from ftswift.utils.errors import InputError


class UnreadableError(InputError):
    """A file is there, and the system refuses or fails to read it. That says nothing of its content."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"{self.path} cannot be read ({self.reason}). Check its owner and permissions, and its disk."


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns the block's failure to read `path` into `UnreadableError`. The errors for a missing file pass through."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise
    except OSError as error:
        if error.errno in (None, errno.EINVAL):  # a library's complaint about the content, or a seek that it misled
            raise
        raise UnreadableError(path, str(error.strerror)) from error


def require_readable(path: Path) -> None:
    """Raises `UnreadableError` if the file is there and cannot be opened, which safetensors would call missing."""
    with reading(path):
        if path.is_file():
            path.open("rb").close()


def apply_umask(files: Iterable[Path]) -> None:
    """Gives files the mode of a new file in their folder. safetensors writes through a temporary file of mode 0600."""
    new_file_mode = cache(_new_file_mode)
    for file in files:
        if not file.is_symlink() and stat.S_IMODE(file.stat().st_mode) != new_file_mode(file.parent):
            file.chmod(new_file_mode(file.parent))


def _new_file_mode(folder: Path) -> int:
    """Creates a file to see: a folder's default ACL overrides the umask, and reading the umask is not thread-safe."""
    probe = folder / f"_ftswift_mode_{uuid.uuid4().hex}"
    probe.touch(exist_ok=False)
    try:
        return stat.S_IMODE(probe.stat().st_mode)
    finally:
        probe.unlink()
