"""Caches rows and examples on disk.

An entry is a folder that appears atomically, and is verified against its checksum at every use. It is held against
removal for as long as its `CacheEntry` is referenced.
"""

import json
import logging
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import IO, Any

import xxhash

from ftswift.data.cache_cleanup import CHECKSUM_FILE, SUMMARY_FILE, size_limit, trim
from ftswift.data.cache_holds import Hold, hold_entry
from ftswift.utils.disk_space import folder_size
from ftswift.utils.durable_writes import is_disk_full
from ftswift.utils.errors import FtswiftError

logger = logging.getLogger(__name__)

FOLDER_VARIABLE = "FTSWIFT_CACHE"
CODE_OUTSIDE_DATA = ("utils/text_files.py", "models/vision/parts.py")
"""The modules that shape cached rows or examples, other than through a value that is in the entry's key."""

_added_since_trim: dict[Path, int] = {}


@dataclass(frozen=True)
class CacheEntry:
    """A cache entry is a folder of files, their checksum, and the JSON summary that its builder returned."""

    folder: Path
    checksum: str
    summary: dict[str, Any]
    hold: Hold = field(compare=False, repr=False)


def get_or_build(key: Any, build: Callable[[Path], dict[str, Any]]) -> CacheEntry:
    """Returns the entry for `key`, and builds it if it is missing or damaged.

    `build` fills a folder and returns a summary. Of several processes with one key, one builds and the others wait.
    With a key of None it always builds, and the entry is named by its content.
    """
    limit, root = size_limit(), get_folder()
    try:
        if key is None:
            _draft_hold = hold_entry(unnamed := root / uuid.uuid4().hex)
            with _scratch_folder(unnamed) as scratch:
                draft = Path(scratch, "entry")
                return _load_or_build(root / _build_draft(draft, build), lambda path: shutil.move(draft, path), limit)
        name = hash_content(json.dumps([_code_version(), key], default=repr))
        return _load_or_build(root / name, lambda path: _build_draft(path, build), limit)
    except OSError as error:
        if not is_disk_full(error):
            raise
        raise FtswiftError(
            f"The data cache in {root} cannot be written ({error.strerror}). Make room, as with ftswift cache "
            f"--clear, or move it with {FOLDER_VARIABLE}=FOLDER."
        ) from error


def configured_folder() -> Path:
    """Returns where the cache is meant to be, without creating it."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ftswift")
    return Path(os.environ.get(FOLDER_VARIABLE) or default).expanduser().absolute() / "data"


def get_folder() -> Path:
    """Returns the cache's folder, or a temporary one if that cannot be written."""
    root = configured_folder()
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


def _load_or_build(path: Path, make: Callable[[Path], object], limit: int) -> CacheEntry:
    hold = hold_entry(path)
    if found := _load_if_intact(path, hold):
        return found

    from filelock import FileLock  # slow to import, and a hit needs none

    with FileLock(f"{path}.lock"):
        if found := _load_if_intact(path, hold):
            return found
        for leftover in (path, *path.parent.glob(f"{path.name}.draft-*")):
            shutil.rmtree(leftover, ignore_errors=True)
        with _scratch_folder(path) as scratch:
            make(draft := Path(scratch, "entry"))
            draft.rename(path)
    _trim_after_adding(path, limit)
    return _load(path, hold)


def _scratch_folder(entry: Path) -> tempfile.TemporaryDirectory[str]:
    """Returns a folder for a draft, named so that the entry's hold covers it."""
    return tempfile.TemporaryDirectory(prefix=f"{entry.name}.draft-", dir=entry.parent)


def _trim_after_adding(entry: Path, limit: int) -> None:
    """Trims after this process's first entry, and then after each 1% of the limit, since a trim lists every entry."""
    added = _added_since_trim.get(entry.parent, limit) + folder_size(entry)
    if added > limit / 100:
        trim(entry.parent, limit)
        added = 0
    _added_since_trim[entry.parent] = added


def _build_draft(draft: Path, build: Callable[[Path], dict[str, Any]]) -> str:
    draft.mkdir()
    (draft / SUMMARY_FILE).write_text(json.dumps(build(draft)), encoding="ascii")
    (draft / CHECKSUM_FILE).write_text(checksum := _checksum(draft), encoding="ascii")
    return checksum


def _load_if_intact(path: Path, hold: Hold) -> CacheEntry | None:
    try:
        return _load(path, hold) if (path / CHECKSUM_FILE).read_bytes() == _checksum(path).encode() else None
    except FileNotFoundError:
        return None


def _load(path: Path, hold: Hold) -> CacheEntry:
    with suppress(PermissionError):  # another user's entry, in a cache that was shared on purpose
        os.utime(path)  # the least recently used are removed first
    summary = json.loads((path / SUMMARY_FILE).read_bytes())
    return CacheEntry(path, (path / CHECKSUM_FILE).read_text("ascii"), summary, hold)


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
