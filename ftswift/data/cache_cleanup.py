"""Lists what the data cache holds, and removes entries: the least recently used past a limit, or all.

`FTSWIFT_CACHE` may name a folder with other things in it, so only names and files that ftswift writes are touched.
"""

import logging
import os
import re
import shutil
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ftswift.data.cache_holds import unless_in_use
from ftswift.utils.disk_space import folder_size, parse_size
from ftswift.utils.errors import InputError, one_line

logger = logging.getLogger(__name__)

LIMIT_VARIABLE, DEFAULT_LIMIT = "FTSWIFT_CACHE_SIZE", "20GiB"
MAX_UNUSED_DAYS = 30
SUMMARY_FILE, CHECKSUM_FILE = "summary.json", "checksum"
ENTRY_FILES = ("rows", "metadata", "examples.arrow", "counts", "skipped_rows.jsonl", SUMMARY_FILE, CHECKSUM_FILE)
"""All that an entry may have. The last two mark it as ours, so they are deleted last."""
OUR_NAME = re.compile(r"(?P<entry>[0-9a-f]{32})(?P<suffix>\.lock|\.draft-\w{8})?")


@dataclass(frozen=True)
class StoredEntry:
    """What is on disk under one entry's name: its folder, its builder's lock, and drafts."""

    folder: Path
    paths: list[Path]
    size: int
    last_used: float


def size_limit() -> int:
    """Returns the cache's limit in bytes."""
    text = os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT
    if (limit := 0 if text == "0" else parse_size(text)) is None:
        raise InputError(f"{LIMIT_VARIABLE} is {text!r}; write it like 20GiB or 500MB.")
    return limit


def list_entries(root: Path) -> list[StoredEntry]:
    """Returns the cache's entries, the least recently used first."""
    by_name: dict[str, list[Path]] = defaultdict(list)
    for path in root.glob("*"):
        if (named := OUR_NAME.fullmatch(path.name)) and _is_ours(path, named["suffix"]):
            by_name[named["entry"]].append(path)
    entries = []
    for name, paths in by_name.items():
        with suppress(FileNotFoundError):  # another process has just finished or removed it
            size, last_used = sum(map(folder_size, paths)), max(path.stat().st_mtime for path in paths)
            entries.append(StoredEntry(root / name, paths, size, last_used))
    return sorted(entries, key=lambda entry: entry.last_used)


def remove_entry(entry: StoredEntry) -> bool:
    """Removes an entry unless it is in use, and says whether it did. A file that someone added to it stays."""
    with unless_in_use(entry.folder) as is_free:
        for path in filter(Path.exists, entry.paths if is_free else ()):  # some may have gone since the listing
            if path == entry.folder:
                for name in ENTRY_FILES:
                    (path / name).unlink(missing_ok=True)
                if not any(path.iterdir()):
                    path.rmdir()
            elif path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        return is_free


def trim(root: Path, limit: int) -> None:
    """Removes entries, oldest first, until the rest fit `limit` and none has long been unused. A failure only warns."""
    try:
        entries = list_entries(root)
        size, stale_before = sum(entry.size for entry in entries), time.time() - MAX_UNUSED_DAYS * 24 * 3600
        for entry in entries:
            if (size > limit or entry.last_used < stale_before) and remove_entry(entry):
                size -= entry.size
    except OSError as error:
        logger.warning(
            "The data cache in %s cannot be trimmed (%s). Delete it when no run uses it.", root, one_line(error)
        )


def _is_ours(path: Path, suffix: str | None) -> bool:
    if path.is_symlink():
        return False
    try:
        if suffix == ".lock":
            return path.is_file() and not path.stat().st_size
        names = {child.name for child in path.iterdir()}
    except (FileNotFoundError, NotADirectoryError):
        return False
    return names <= {"entry"} if suffix else {SUMMARY_FILE, CHECKSUM_FILE} <= names
