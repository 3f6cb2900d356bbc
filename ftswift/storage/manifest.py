"""`ftswift_manifest.json`: a checkpoint's files with their hashes, and its position among the run's saves."""

import json
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Self

import xxhash

from ftswift.storage.file_names import MANIFEST_FILE, MODEL_SHARDS
from ftswift.utils.errors import InputError
from ftswift.utils.permissions import reading, require_readable

SINGLE_VERSION, SHARDED_VERSION = 1, 2
HASH = "xxh3_128"
READ_SIZE = 2**20

FileHashes = dict[str, dict[str, Any]]
"""Each file's size and hash, by its relative path."""


class DamageError(Exception):
    """A checkpoint's file differs from what was written. The message names it, and continues "checkpoint-N: "."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The contents of `ftswift_manifest.json`. The field names are its keys; see docs/checkpoint-format.md."""

    step: int
    sequence: int
    saved_at: str
    resumable: bool
    metric: str | None
    unnumbered: dict[str, int] = field(default_factory=dict)
    """The checkpoints beside this one that had no manifest, oldest first, each with the sequence that it followed."""
    kept: Sequence[str] = ()
    """The best and last checkpoints of the folder's earlier runs, which do not rotate."""
    files: FileHashes = field(default_factory=dict)

    def to_json(self) -> str:
        """Returns the file's text, with its version and checksum."""
        is_sharded = any(name.startswith(f"{MODEL_SHARDS}/") for name in self.files)
        content = {"format_version": SHARDED_VERSION if is_sharded else SINGLE_VERSION, **asdict(self)}
        if not self.kept:
            del content["kept"]
        return json.dumps({**content, "checksum": _checksum(content)}, indent=2) + "\n"

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Reads a checkpoint's manifest, or raises `DamageError` or `UnreadableError`."""
        try:
            with reading(folder / MANIFEST_FILE):
                text = (folder / MANIFEST_FILE).read_bytes()
        except OSError as error:
            raise DamageError(f"{MANIFEST_FILE} is missing") from error
        try:
            content = json.loads(text)
            intact = content.pop("checksum") == _checksum(content)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamageError(f"{MANIFEST_FILE} is not a valid manifest") from error
        if not intact:
            raise DamageError(f"{MANIFEST_FILE} has changed")
        if content.pop("format_version") > SHARDED_VERSION:
            raise InputError(f"{folder} was written by a newer ftswift; upgrade to open it.")
        if any(PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts for name in content["files"]):
            raise DamageError(f"{MANIFEST_FILE} names a file outside the checkpoint")
        return cls(**content)

    @classmethod
    def read_if_intact(cls, folder: Path) -> Self | None:
        """Reads a folder's manifest, or returns None if it is missing or damaged."""
        try:
            return cls.read(folder)
        except DamageError:
            return None

    def check(self, folder: Path, names: Iterable[str], *, hashes: bool) -> None:
        """Raises `DamageError` if one of these files is missing or has another size, or with `hashes` another hash.

        One that cannot be read raises `UnreadableError`.
        """
        names = list(names)
        for name in names:
            require_readable(folder / name)
            if not (folder / name).is_file():
                raise DamageError(f"{name} is missing")
            if (size := (folder / name).stat().st_size) != self.files[name]["size"]:
                raise DamageError(f"{name} has {size} bytes, not {self.files[name]['size']}")
        try:
            with reading(folder):
                found = hash_files(folder, names if hashes else [])
        except FileNotFoundError as error:
            raise DamageError(f"{Path(error.filename).name} is missing") from error
        if changed := [name for name, entry in found.items() if entry != self.files[name]]:
            raise DamageError(f"{changed[0]} has changed")


def list_checkpoint_files(folder: Path) -> list[str]:
    """Returns the relative paths of all files in the folder, except the manifest."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return sorted(name for name in names if name != MANIFEST_FILE)


def hash_files(folder: Path, names: list[str]) -> FileHashes:
    """Returns each file's size and hash, as the manifest stores them."""
    with ThreadPoolExecutor(4) as pool:
        return dict(zip(names, pool.map(_hash_file, (folder / name for name in names)), strict=True))


def _hash_file(path: Path) -> dict[str, Any]:
    hashed, size, buffer = xxhash.xxh3_128(), 0, memoryview(bytearray(READ_SIZE))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            hashed.update(buffer[:count])
            size += count
    return {"size": size, HASH: hashed.hexdigest()}


def _checksum(content: dict[str, Any]) -> str:
    """The same in every format version, so that damage is never mistaken for a newer one."""
    return xxhash.xxh3_128_hexdigest(json.dumps(content, separators=(",", ":")).encode())
