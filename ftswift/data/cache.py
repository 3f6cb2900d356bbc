"""Caches rows and examples on disk.

An entry is a folder that appears atomically, and is verified against its checksum at every use.
"""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any

import xxhash

from ftswift.utils.durable_writes import is_disk_full
from ftswift.utils.errors import FtswiftError

logger = logging.getLogger(__name__)

FOLDER_VARIABLE = "FTSWIFT_CACHE"
SUMMARY_FILE, CHECKSUM_FILE = "summary.json", "checksum"
CODE_OUTSIDE_DATA = ("utils/text_files.py", "models/vision/families.py")
"""The modules that shape cached rows or examples, other than through a value that is in the entry's key."""


@dataclass(frozen=True)
class CacheEntry:
    """A cache entry is a folder of files, their checksum, and the JSON summary that its builder returned."""

    folder: Path
    checksum: str
    summary: dict[str, Any]


def get_or_build(key: Any, build: Callable[[Path], dict[str, Any]]) -> CacheEntry:
    """Returns the entry for `key`, and builds it if it is missing or damaged.

    `build` fills a folder and returns a summary. Of several processes with one key, one builds and the others wait.
    With a key of None it always builds, and the entry is named by its content.
    """
    root = get_folder()
    try:
        if key is None:
            with tempfile.TemporaryDirectory(prefix="draft-", dir=root) as scratch:
                draft = Path(scratch, "entry")
                return _load_or_build(root / _build_draft(draft, build), lambda path: shutil.move(draft, path))
        return _load_or_build(
            root / hash_content(json.dumps([_code_version(), key], default=repr)),
            lambda path: _build_draft(path, build),
        )
    except OSError as error:
        if not is_disk_full(error):
            raise
        raise FtswiftError(
            f"The data cache in {root} cannot be written ({error.strerror}). Make room, or move it with "
            f"{FOLDER_VARIABLE}=FOLDER."
        ) from error


def get_folder() -> Path:
    """Returns the cache's folder, or a temporary one if that cannot be written."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ftswift")
    root = Path(os.environ.get(FOLDER_VARIABLE) or default).expanduser().absolute() / "data"
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds copies of the user's data
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        return Path(_temporary_cache(root, error.strerror).name)
    return root


def hash_content(content: str | bytes) -> str:
    """Returns the 128-bit xxHash of text or bytes, in hex."""
    return xxhash.xxh3_128_hexdigest(content.encode(errors="surrogatepass") if isinstance(content, str) else content)


def hash_file(file: IO[bytes]) -> str:
    """Returns the 128-bit xxHash of an open file, in hex, and closes the file."""
    hasher = xxhash.xxh3_128()
    with file:
        while block := file.read(2**18):
            hasher.update(block)
    return hasher.hexdigest()


def _load_or_build(path: Path, make: Callable[[Path], object]) -> CacheEntry:
    if found := _load_if_intact(path):
        return found

    from filelock import FileLock  # slow to import, and a hit needs none

    with FileLock(f"{path}.lock"):
        if found := _load_if_intact(path):
            return found
        for leftover in (path, *path.parent.glob(f"{path.name}.draft-*")):
            shutil.rmtree(leftover, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=f"{path.name}.draft-", dir=path.parent) as scratch:
            make(draft := Path(scratch, "entry"))
            draft.rename(path)
    return _load(path)


def _build_draft(draft: Path, build: Callable[[Path], dict[str, Any]]) -> str:
    draft.mkdir()
    (draft / SUMMARY_FILE).write_text(json.dumps(build(draft)), encoding="ascii")
    (draft / CHECKSUM_FILE).write_text(checksum := _checksum(draft), encoding="ascii")
    return checksum


def _load_if_intact(path: Path) -> CacheEntry | None:
    try:
        return _load(path) if (path / CHECKSUM_FILE).read_bytes() == _checksum(path).encode() else None
    except FileNotFoundError:
        return None


def _load(path: Path) -> CacheEntry:
    return CacheEntry(path, (path / CHECKSUM_FILE).read_text("ascii"), json.loads((path / SUMMARY_FILE).read_bytes()))


def _checksum(folder: Path) -> str:
    files = sorted(path for path in folder.iterdir() if path.name != CHECKSUM_FILE)
    return hash_content(" ".join(f"{path.name} {hash_file(path.open('rb'))}" for path in files))


@cache
def _code_version() -> str:
    """Hashes the code that shapes rows and examples, so that any change to it invalidates old entries."""
    data, package = Path(__file__).parent, Path(__file__).parents[1]
    files = [*sorted(data.rglob("*.py")), *(package / name for name in CODE_OUTSIDE_DATA)]
    return hash_content(b"".join(path.read_bytes() for path in files))


@cache
def _temporary_cache(root: Path, reason: str | None) -> tempfile.TemporaryDirectory[str]:
    """Returns a folder that is removed when the process ends."""
    logger.warning("%s cannot hold the data cache (%s), so none is kept. Set %s.", root, reason, FOLDER_VARIABLE)
    return tempfile.TemporaryDirectory(prefix="ftswift-")
