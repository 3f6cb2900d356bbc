"""Stores conversations in the cache, with a small record of metadata for each in memory.

Rows are cached as JSON, and only tokens as Arrow, whose single schema would change tools and their arguments.
"""

import json
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any, Self

import numpy as np
import xxhash

from ftswift.data import cache
from ftswift.data.bad_rows import BadRow, BadRows
from ftswift.data.conversation import Conversation, last_round_start, stored_parts
from ftswift.data.conversation_reader import ConversationReader, ReadStats
from ftswift.data.images.references import DATA_URL_PREFIX
from ftswift.data.readers.sources import LocalFile, Source
from ftswift.utils.errors import InputError

ROWS_FILE, METADATA_FILE = "rows", "metadata"
METADATA_DTYPE = np.dtype(
    [(name, "<u8") for name in ("offset", "hash", "split_key", "system")]
    + [(name, "?") for name in ("has_reasoning", "is_text", "has_images")]
)
METADATA_STRUCT = struct.Struct("<QQQQ???")


@dataclass(frozen=True)
class Rows:
    """An ordered selection of cached conversations. Sampling and splitting only choose among their offsets."""

    parts: tuple[tuple[cache.CacheEntry, np.ndarray], ...]
    """Each cache entry, with the metadata of the rows that are taken from it."""
    shows_spare_columns: bool = False
    """Whether iterating puts those among a row's `columns`, to be written with it. `lines` are for tokenizing."""

    @classmethod
    def from_entry(cls, entry: cache.CacheEntry) -> Self:
        """Opens all the rows of a cache entry."""
        return cls(((entry, np.fromfile(entry.folder / METADATA_FILE, METADATA_DTYPE)),))

    @classmethod
    def concat(cls, selections: Iterable["Rows"]) -> Self:
        """Concatenates several selections of rows."""
        return cls(tuple(part for rows in selections for part in rows.parts))

    def __len__(self) -> int:
        return sum(len(metadata) for _, metadata in self.parts)

    def __iter__(self) -> Iterator[Conversation]:
        rows = map(parse_cached_row, self.lines())
        return (replace(it, columns=it.spare_columns | it.columns) for it in rows) if self.shows_spare_columns else rows

    def lines(self) -> Iterator[bytes]:
        """Yields the rows as JSON lines, which are cheaper than conversations to send to another process."""
        for entry, metadata in self.parts:
            with (entry.folder / ROWS_FILE).open("rb") as file:
                for offset in metadata["offset"]:
                    file.seek(offset)
                    yield file.readline()

    def metadata(self, name: str) -> np.ndarray:
        """Returns one metadata field of every row, as an array."""
        return np.concatenate([metadata[name] for _, metadata in self.parts])

    def where(self, kept: np.ndarray) -> Self:
        """Returns the rows for which a boolean mask is true."""
        masks = np.split(kept, np.cumsum([len(metadata) for _, metadata in self.parts])[:-1])
        return type(self)(
            tuple((entry, metadata[mask]) for (entry, metadata), mask in zip(self.parts, masks, strict=True))
        )

    def take(self, indices: np.ndarray) -> Self:
        """Returns the rows at these indices. All rows must come from one cache entry."""
        ((entry, metadata),) = self.parts
        return type(self)(((entry, metadata[indices]),))

    @property
    def key(self) -> Any:
        """A value that identifies these rows and their image files, for use in a cache key."""
        return [
            (entry.checksum, cache.hash_content(metadata.tobytes()), entry.summary.get("image_stamps"))
            for entry, metadata in self.parts
        ]

    def default_system_prompt(self, default: str | None) -> tuple[str | None, float]:
        """Returns the system prompt to use at inference, and the fraction of the rows that have it.

        It is the one that all rows have, else `default`, else the most common. Having none counts as a prompt.
        """
        systems = self.metadata("system")
        _, first_indices, counts = np.unique(systems, return_index=True, return_counts=True)
        first = first_indices[counts == counts.max()].min()
        system = next(iter(self.where(np.arange(len(self)) == first))).system
        system = default if default and len(first_indices) > 1 else system or default
        return system, float((systems == _system_hash(system)).mean())

    @property
    def files(self) -> list[str]:
        """A hash of the bytes that each cache entry was read from."""
        return [entry.summary["files"] for entry, _ in self.parts]

    @property
    def skipped(self) -> list[BadRow]:
        """The bad rows that were skipped in reading."""
        return [row for entry, _ in self.parts for row in entry.summary["skipped"]]

    @property
    def renamed(self) -> set[str]:
        """The columns that `--columns` renamed in at least one row."""
        return {name for entry, _ in self.parts for name in entry.summary["renamed"]}

    @property
    def descriptions(self) -> list[str]:
        """One phrase for each cache entry that says what was read, for the log."""
        return [entry.summary["description"] for entry, _ in self.parts]


def read_rows(sources: Sequence[Source], reader: ConversationReader) -> Rows:
    """Reads the sources into the cache, unless it has them already."""
    key = _cache_key(sources, reader)

    def build(folder: Path) -> dict[str, Any]:
        bad, stats = BadRows(skip=reader.options.skip_bad_rows), ReadStats()
        rows = (row for source in sources for row in reader.conversations(source, bad.add, stats))
        summary = write_rows(folder, rows, sources, bad, stats)
        if _cache_key(sources, reader) != key:
            raise InputError(f"{_describe_sources(sources)} changed while it was read. Start again once it is written.")
        if key is not None:
            summary["files"] = cache.hash_content(repr([(sheet, content) for *_, sheet, content in key[1]]))
        return summary

    return Rows.from_entry(cache.get_or_build(key, build))


def write_rows(
    folder: Path, conversations: Iterable[Conversation], sources: Sequence[Source], bad: BadRows, stats: ReadStats
) -> dict[str, Any]:
    """Writes conversations into a cache entry and returns its summary.

    `bad` and `stats` fill as the conversations are read.
    """
    offset, hasher = 0, xxhash.xxh3_128()
    with (folder / ROWS_FILE).open("wb") as rows, (folder / METADATA_FILE).open("wb") as metadata:
        for row in conversations:
            content = _to_json(row)
            row_hash = hash_row(row) if row.extras or row.columns else xxhash.xxh3_64_intdigest(content)
            is_portable = not row.images and row.system is None and not _shares_prompt(row)
            split_key = row_hash if is_portable else hash_row(_portable(row))
            hasher.update(content)
            flags = row.has_reasoning, row.text is not None, bool(row.all_images)
            metadata.write(METADATA_STRUCT.pack(offset, row_hash, split_key, _system_hash(row.system), *flags))
            notes = json.dumps([row.origin, row.spare_columns])
            offset += rows.write(b"[%b,%b]\n" % (content, notes.encode()))
    bad.raise_unless_skipped(any_good=stats.good_rows > 0)
    formats = ", ".join(sorted(stats.formats)) or "questions"
    unused = f"; not used: {', '.join(sorted(stats.unused))}" if stats.unused else ""
    description = f"{stats.good_rows:,} rows of {formats} in {_describe_sources(sources)}{unused}"
    summary = {"skipped": bad.listed, "renamed": sorted(stats.renamed), "description": description}
    return summary | {"files": hasher.hexdigest()}  # rows from Python or a pipe have no other bytes


def hash_row(row: Conversation) -> int:
    """Hashes a row's messages, tools and images: its identity when splits are compared. Stored runs depend on it."""
    return xxhash.xxh3_64_intdigest(_to_json(replace(row, extras={}, columns={})))


def parse_cached_row(line: bytes) -> Conversation:
    """Parses one line of a rows file."""
    content, (origin, spare_columns) = json.loads(line)
    row = Conversation.from_row(content, origin)
    return replace(row, spare_columns=spare_columns) if spare_columns else row


def _to_json(row: Conversation) -> bytes:
    return json.dumps(row.as_row(), ensure_ascii=False).encode(errors="surrogatepass")


def _portable(row: Conversation) -> Conversation:
    """Strips what changes with `--system`, or when the images' folder moves."""

    def without_folder(part: str) -> str:
        return part if part.startswith(DATA_URL_PREFIX) else PurePath(part).name

    images = tuple(" ".join(map(without_folder, stored_parts(reference))) for reference in row.images)
    end = last_round_start(row.messages) if _shares_prompt(row) else None
    return replace(row, messages=row.messages[row.system is not None : end], images=images, rejected=None)


def _shares_prompt(row: Conversation) -> bool:
    """Preference data has several rows for one prompt, which must all fall on one side of a split."""
    return row.rejected is not None or isinstance(row.extras.get("label"), bool)


def _system_hash(system: str | None) -> int:
    return xxhash.xxh3_64_intdigest((system or "").encode(errors="surrogatepass"))


def _describe_sources(sources: Sequence[Source]) -> str:
    names = [source.name for source in sources]
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _cache_key(sources: Sequence[Source], reader: ConversationReader) -> Any:
    """Returns the cache key, or None for a pipe or in-memory rows, which may be readable only once."""
    files = [source for source in sources if isinstance(source, LocalFile) and source.path.is_file()]
    if len(files) < len(sources):
        return None
    return reader, [(file.name, file.folder, file.sheet, cache.hash_file(file.open())) for file in files]
