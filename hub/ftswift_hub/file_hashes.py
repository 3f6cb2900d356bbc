"""Hashing local files, to compare them with what a hub lists."""

import hashlib
import io
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash
from typing_extensions import override

from ftswift_hub.base import RemoteFile

READ_SIZE = 2**20


class LocalFile:
    """A local file and its hashes. `on_read` gets the position while it is hashed."""

    def __init__(self, path: Path, on_read: Callable[[int], None] = lambda position: None) -> None:
        self.path, self._on_read = path, on_read
        self.size = path.stat().st_size

    @cached_property
    def sha256(self) -> str:
        """Returns the SHA-256 in hex, computed once."""
        return self._digest(hashlib.sha256())

    def matches(self, remote: RemoteFile | None) -> bool:
        """Says whether the hub's file has the same size and hash."""
        if remote is None or remote.size != self.size:
            return False
        if remote.sha256 or not remote.git_id:
            return remote.sha256 == self.sha256
        return remote.git_id == self.git_id("sha256" if len(remote.git_id) == 64 else "sha1")

    def xxh3_128(self) -> str:
        """Returns the XXH3-128 in hex, as a checkpoint's manifest stores it."""
        return self._digest(xxhash.xxh3_128())

    def git_id(self, kind: str) -> str:
        """Returns git's blob id, with the hash `kind`: sha1 or sha256."""
        return self._digest(hashlib.new(kind, b"blob %d\0" % self.size))

    def _digest(self, hashed: Any) -> str:
        with self.path.open("rb") as file:
            while block := file.read(READ_SIZE):
                hashed.update(block)
                self._on_read(file.tell())
        return hashed.hexdigest()


class WatchedFile(io.BufferedReader):
    """An open file that reports its position to `on_read` as a client reads it."""

    def __init__(self, path: Path, on_read: Callable[[int], None]) -> None:
        super().__init__(io.FileIO(path))
        self.on_read = on_read

    @override
    def read(self, size: int | None = -1, /) -> bytes:
        block = super().read(size)
        self.on_read(self.tell())
        return block
