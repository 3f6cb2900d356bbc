"""Work that is done once. An entry is a folder that appears whole, and is checked against its hash at every use."""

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
from ftswift.utils.errors import FtswiftError, one_line

logger = logging.getLogger(__name__)

FOLDER_VARIABLE = "FTSWIFT_CACHE"
SUMMARY_FILE, CHECKSUM_FILE = "summary.json", "checksum"
CODE_OUTSIDE_DATA = ("utils/text_files.py", "models/vision/families.py")
"""The modules that shape cached rows or examples, other than through a value that is in the entry's key."""


@dataclass(frozen=True)
class Entry:
    folder: Path
    checksum: str
    summary: dict[str, Any]


def entry(key: Any, build: Callable[[Path], dict[str, Any]]) -> Entry:
    """`build` fills a folder and returns a summary. Of several processes with one key, one builds and the others
    wait. With a key of None it always builds, and the entry is named by what it holds."""
    root = folder()
    try:
        if key is None:
            with tempfile.TemporaryDirectory(prefix="draft-", dir=root) as scratch:
                draft = Path(scratch, "entry")
                return _entry(root / _fill(draft, build), lambda place: shutil.move(draft, place))
        return _entry(root / hash_of(json.dumps([_code_version(), key], default=repr)), lambda to: _fill(to, build))
    except OSError as error:
        if not is_disk_full(error):
            raise
        raise FtswiftError(
            f"The data cache in {root} cannot be written ({one_line(error)}). Make room, or move it with "
            f"{FOLDER_VARIABLE}=FOLDER."
        ) from error


def folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ftswift")
    root = Path(os.environ.get(FOLDER_VARIABLE) or usual).expanduser().absolute() / "data"
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds copies of the user's data
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        return Path(_stand_in(root, error.strerror).name)
    return root


def hash_of(content: str | bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content.encode(errors="surrogatepass") if isinstance(content, str) else content)


def hash_of_file(file: IO[bytes]) -> str:
    hashed = xxhash.xxh3_128()
    with file:
        while block := file.read(2**18):
            hashed.update(block)
    return hashed.hexdigest()


def _entry(place: Path, make: Callable[[Path], object]) -> Entry:
    if found := _intact(place):
        return found

    from filelock import FileLock  # slow to import, and a hit needs none

    with FileLock(f"{place}.lock"):
        if found := _intact(place):
            return found
        for leftover in (place, *place.parent.glob(f"{place.name}.draft-*")):
            shutil.rmtree(leftover, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=f"{place.name}.draft-", dir=place.parent) as scratch:
            make(draft := Path(scratch, "entry"))
            draft.rename(place)
    return _opened(place)


def _fill(draft: Path, build: Callable[[Path], dict[str, Any]]) -> str:
    draft.mkdir()
    (draft / SUMMARY_FILE).write_text(json.dumps(build(draft)), encoding="ascii")
    (draft / CHECKSUM_FILE).write_text(checksum := _checksum(draft), encoding="ascii")
    return checksum


def _intact(place: Path) -> Entry | None:
    try:
        return _opened(place) if (place / CHECKSUM_FILE).read_bytes() == _checksum(place).encode() else None
    except FileNotFoundError:
        return None


def _opened(place: Path) -> Entry:
    return Entry(place, (place / CHECKSUM_FILE).read_text("ascii"), json.loads((place / SUMMARY_FILE).read_bytes()))


def _checksum(place: Path) -> str:
    files = sorted(path for path in place.iterdir() if path.name != CHECKSUM_FILE)
    return hash_of(" ".join(f"{path.name} {hash_of_file(path.open('rb'))}" for path in files))


@cache
def _code_version() -> str:
    """Hashes the code that shapes rows and examples, so that any change to it invalidates old entries."""
    data, package = Path(__file__).parent, Path(__file__).parents[1]
    files = [*sorted(data.rglob("*.py")), *(package / name for name in CODE_OUTSIDE_DATA)]
    return hash_of(b"".join(path.read_bytes() for path in files))


@cache
def _stand_in(root: Path, reason: str | None) -> tempfile.TemporaryDirectory[str]:
    """It is removed as the process ends."""
    logger.warning("%s cannot hold the data cache (%s), so none is kept. Set %s.", root, reason, FOLDER_VARIABLE)
    return tempfile.TemporaryDirectory(prefix="ftswift-")
