"""Conversations that were read once and lie in the cache, with a few facts about each in memory."""

import json
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash

from ftswift.data import cache
from ftswift.data.bad_rows import BadRow, BadRows
from ftswift.data.conversation import Conversation
from ftswift.data.reading import Findings, Reading
from ftswift.data.sources import LocalFile, Source
from ftswift.errors import InputError

ROWS_FILE, FACTS_FILE = "rows", "facts"
FACTS = np.dtype(
    [("offset", "<u8"), ("content", "<u8"), ("system", "<u8"), ("reasons", "?"), ("is_text", "?"), ("has_images", "?")]
)
PACKED_FACTS = struct.Struct("<QQQ???")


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

    def fact(self, name: str) -> np.ndarray:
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

    @property
    def shared_system(self) -> str | None:
        systems = self.fact("system")
        return next(iter(self)).system if (systems == systems[0]).all() else None

    @property
    def skipped(self) -> list[BadRow]:
        return [row for entry, _ in self.parts for row in entry.summary["skipped"]]

    @property
    def renamed(self) -> set[str]:
        return {name for entry, _ in self.parts for name in entry.summary["renamed"]}

    @property
    def descriptions(self) -> list[str]:
        return [entry.summary["description"] for entry, _ in self.parts]


def read_rows(sources: Sequence[Source], reading: Reading) -> Rows:
    key = _key(sources, reading)

    def build(folder: Path) -> dict[str, Any]:
        bad, findings = BadRows(skip=reading.options.skip_bad_rows), Findings()
        rows = (row for source in sources for row in reading.conversations(source, bad.add, findings))
        summary = write_rows(folder, rows, sources, bad, findings)
        if _key(sources, reading) != key:
            raise InputError(f"{_name(sources)} changed while it was read. Start again once it is written.")
        return summary

    return Rows.of(cache.entry(key, build))


def write_rows(
    folder: Path, conversations: Iterable[Conversation], sources: Sequence[Source], bad: BadRows, findings: Findings
) -> dict[str, Any]:
    """Returns the entry's summary. `bad` and `findings` fill as the conversations are read."""
    offset = 0
    with (folder / ROWS_FILE).open("wb") as rows, (folder / FACTS_FILE).open("wb") as facts:
        for row in conversations:
            content = _encoded(row)
            system = xxhash.xxh3_64_intdigest((row.system or "").encode(errors="surrogatepass"))
            identity = xxhash.xxh3_64_intdigest(_encoded(replace(row, extras={})) if row.extras else content)
            kinds = row.has_reasoning, row.text is not None, bool(row.images)
            facts.write(PACKED_FACTS.pack(offset, identity, system, *kinds))
            offset += rows.write(b"[%b,%b]\n" % (content, json.dumps(row.origin).encode()))
    bad.refuse(any_good=findings.good_rows > 0)
    shapes = ", ".join(sorted(findings.shapes)) or "questions"
    unused = f"; not used: {', '.join(sorted(findings.unused))}" if findings.unused else ""
    description = f"{findings.good_rows:,} rows of {shapes} in {_name(sources)}{unused}"
    return {"skipped": bad.listed, "renamed": sorted(findings.renamed), "description": description}


def conversation_from(line: bytes) -> Conversation:
    return Conversation.from_row(*json.loads(line))


def _encoded(row: Conversation) -> bytes:
    return json.dumps(row.as_row(), ensure_ascii=False).encode(errors="surrogatepass")


def _name(sources: Sequence[Source]) -> str:
    names = [source.name for source in sources]
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _key(sources: Sequence[Source], reading: Reading) -> Any:
    """None for a pipe or Python's rows, which may be readable only once."""
    files = [source for source in sources if isinstance(source, LocalFile) and source.path.is_file()]
    if len(files) < len(sources):
        return None
    return reading, [(file.name, file.folder, file.sheet, cache.hash_of_file(file.open())) for file in files]
