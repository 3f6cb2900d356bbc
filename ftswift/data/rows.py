"""Conversations that were read once and lie in the cache, with a few facts about each in memory."""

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
from ftswift.data.conversation import Conversation
from ftswift.data.conversation_reader import ConversationReader, Findings
from ftswift.data.images.references import DATA_URL_PREFIX
from ftswift.data.readers.sources import LocalFile, Source
from ftswift.utils.errors import InputError

ROWS_FILE, FACTS_FILE = "rows", "facts"
FACTS = np.dtype(
    [(name, "<u8") for name in ("offset", "content", "split_key", "system")]
    + [(name, "?") for name in ("reasons", "is_text", "has_images")]
)
PACKED_FACTS = struct.Struct("<QQQQ???")


@dataclass(frozen=True)
class Rows:
    parts: tuple[tuple[cache.Entry, np.ndarray], ...]
    """Each entry, with the facts of the rows that are taken from it."""

    @classmethod
    def of(cls, entry: cache.Entry) -> Self:
        return cls(((entry, np.fromfile(entry.folder / FACTS_FILE, FACTS)),))

    @classmethod
    def joined(cls, several: Iterable["Rows"]) -> Self:
        return cls(tuple(part for rows in several for part in rows.parts))

    def __len__(self) -> int:
        return sum(len(facts) for _, facts in self.parts)

    def __iter__(self) -> Iterator[Conversation]:
        return map(conversation_from, self.lines())

    def lines(self) -> Iterator[bytes]:
        """Cheaper than conversations to hand to another process."""
        for entry, facts in self.parts:
            with (entry.folder / ROWS_FILE).open("rb") as file:
                for offset in facts["offset"]:
                    file.seek(offset)
                    yield file.readline()

    def metadata(self, name: str) -> np.ndarray:
        return np.concatenate([facts[name] for _, facts in self.parts])

    def where(self, kept: np.ndarray) -> Self:
        masks = np.split(kept, np.cumsum([len(facts) for _, facts in self.parts])[:-1])
        return type(self)(tuple((entry, facts[mask]) for (entry, facts), mask in zip(self.parts, masks, strict=True)))

    def at(self, indices: np.ndarray) -> Self:
        """For the rows of one entry."""
        ((entry, facts),) = self.parts
        return type(self)(((entry, facts[indices]),))

    @property
    def key(self) -> Any:
        return [
            (entry.checksum, cache.hash_of(facts.tobytes()), entry.summary.get("image_stamps"))
            for entry, facts in self.parts
        ]

    def default_system_prompt(self, default: str | None) -> tuple[str | None, float]:
        """The system prompt for a question that has none, and the share of the rows that have it: the one that all
        have, else `default`, else the commonest. Having none counts as one."""
        systems = self.metadata("system")
        _, firsts, counts = np.unique(systems, return_index=True, return_counts=True)
        first = firsts[counts == counts.max()].min()
        system = next(iter(self.where(np.arange(len(self)) == first))).system
        system = default if default and len(firsts) > 1 else system or default
        return system, float((systems == _system_hash(system)).mean())

    @property
    def files(self) -> list[str]:
        """For each entry, a hash of the bytes that it was read from."""
        return [entry.summary["files"] for entry, _ in self.parts]

    @property
    def skipped(self) -> list[BadRow]:
        return [row for entry, _ in self.parts for row in entry.summary["skipped"]]

    @property
    def renamed(self) -> set[str]:
        return {name for entry, _ in self.parts for name in entry.summary["renamed"]}

    @property
    def descriptions(self) -> list[str]:
        return [entry.summary["description"] for entry, _ in self.parts]


def read_rows(sources: Sequence[Source], reading: ConversationReader) -> Rows:
    key = _key(sources, reading)

    def build(folder: Path) -> dict[str, Any]:
        bad, findings = BadRows(skip=reading.options.skip_bad_rows), Findings()
        rows = (row for source in sources for row in reading.conversations(source, bad.add, findings))
        summary = write_rows(folder, rows, sources, bad, findings)
        if _key(sources, reading) != key:
            raise InputError(f"{_name(sources)} changed while it was read. Start again once it is written.")
        if key is not None:
            summary["files"] = cache.hash_of(repr([(sheet, content) for *_, sheet, content in key[1]]))
        return summary

    return Rows.of(cache.entry(key, build))


def write_rows(
    folder: Path, conversations: Iterable[Conversation], sources: Sequence[Source], bad: BadRows, findings: Findings
) -> dict[str, Any]:
    """Returns the entry's summary. `bad` and `findings` fill as the conversations are read."""
    offset, contents = 0, xxhash.xxh3_128()
    with (folder / ROWS_FILE).open("wb") as rows, (folder / FACTS_FILE).open("wb") as facts:
        for row in conversations:
            content = _encoded(row)
            identity = content_of(row) if row.extras or row.columns else xxhash.xxh3_64_intdigest(content)
            split_key = content_of(_portable(row)) if row.images or row.system is not None else identity
            contents.update(content)
            kinds = row.has_reasoning, row.text is not None, bool(row.images)
            facts.write(PACKED_FACTS.pack(offset, identity, split_key, _system_hash(row.system), *kinds))
            offset += rows.write(b"[%b,%b]\n" % (content, json.dumps(row.origin).encode()))
    bad.refuse(any_good=findings.good_rows > 0)
    shapes = ", ".join(sorted(findings.shapes)) or "questions"
    unused = f"; not used: {', '.join(sorted(findings.unused))}" if findings.unused else ""
    description = f"{findings.good_rows:,} rows of {shapes} in {_name(sources)}{unused}"
    summary = {"skipped": bad.listed, "renamed": sorted(findings.renamed), "description": description}
    return summary | {"files": contents.hexdigest()}  # rows from Python or a pipe have no other bytes


def content_of(row: Conversation) -> int:
    """A hash of all that training sees of it. Stored runs depend on it."""
    return xxhash.xxh3_64_intdigest(_encoded(replace(row, extras={}, columns={})))


def conversation_from(line: bytes) -> Conversation:
    return Conversation.from_row(*json.loads(line))


def _encoded(row: Conversation) -> bytes:
    return json.dumps(row.as_row(), ensure_ascii=False).encode(errors="surrogatepass")


def _portable(row: Conversation) -> Conversation:
    """Without what changes with `--system`, or when the images' folder moves."""
    images = tuple(image if image.startswith(DATA_URL_PREFIX) else PurePath(image).name for image in row.images)
    return replace(row, messages=row.messages[row.system is not None :], images=images)


def _system_hash(system: str | None) -> int:
    return xxhash.xxh3_64_intdigest((system or "").encode(errors="surrogatepass"))


def _name(sources: Sequence[Source]) -> str:
    names = [source.name for source in sources]
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _key(sources: Sequence[Source], reading: ConversationReader) -> Any:
    """None for a pipe or Python's rows, which may be readable only once."""
    files = [source for source in sources if isinstance(source, LocalFile) and source.path.is_file()]
    if len(files) < len(sources):
        return None
    return reading, [(file.name, file.folder, file.sheet, cache.hash_of_file(file.open())) for file in files]
