"""Writes that survive a kill or a power cut, and what they need from a file system."""

import errno
import os
import re
import tempfile
from pathlib import Path

from ftswift.utils.errors import InputError

# How safetensors, tokenizers and torch.save, none of which raises OSError, report a failed write.
NATIVE_WRITE_FAILURE = re.compile(
    r"os error \d+|PytorchStreamWriter failed|unexpected pos \d+ vs|iostream error|open file failed|cannot be opened"
)


def flush_file(path: Path) -> None:
    """Makes a file's contents durable, with `fsync`."""
    _flush(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)


def flush_folder(path: Path) -> None:
    """Makes a folder's entries durable. Windows and some mounts have no such call, and need none."""
    try:
        if os.name != "nt":
            _flush(path, os.O_RDONLY)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise


def write_text_atomically(path: Path, text: str) -> None:
    """Writes a UTF-8 file atomically."""
    write_bytes_atomically(path, text.encode())


def write_bytes_atomically(path: Path, content: bytes) -> None:
    """Writes a file through a flushed temporary one, so that a kill leaves the old content or the new."""
    draft = path.with_name(f"_{path.name}.draft")
    try:
        draft.write_bytes(content)
        flush_file(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def is_disk_full(error: OSError) -> bool:
    """Says whether the error means a full disk, a used-up quota or a file size limit."""
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_storage_failure(error: BaseException) -> bool:
    """Says whether the error is a failed read or write, from Python or from a native library."""
    return isinstance(error, OSError) or NATIVE_WRITE_FAILURE.search(str(error)) is not None


def check_file_system(scratch: Path, run_dir: Path) -> None:
    """Tries in `scratch` each operation that a save needs, since bucket mounts may lack one.

    An error names `run_dir`.
    """
    action = "write a file"
    try:
        scratch.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=scratch) as place:
            folder = Path(place, "before")
            folder.mkdir()
            (folder / "file").write_bytes(b"probe")
            flush_file(folder / "file")
            action = "change a file's mode, as safetensors does"
            (folder / "file").chmod(0o644)
            action = "rename a folder, which is how a checkpoint is saved atomically"
            folder.rename(Path(place, "after"))
    except OSError as error:
        raise InputError(
            f"In {run_dir}, ftswift cannot {action} ({error.strerror or error}). "
            "Choose an --output_dir on an ordinary file system with free space."
        ) from error


def _flush(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
