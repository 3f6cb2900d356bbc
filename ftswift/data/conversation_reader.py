"""From a source to its conversations, one at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ftswift.arguments.data import ReaderOptions
from ftswift.arguments.dataset_values import InMemoryRows
from ftswift.data.bad_rows import BadRowError
from ftswift.data.conversation import Conversation
from ftswift.data.formats.row_shapes import TARGETS, RowReader
from ftswift.data.formats.values import fold, without_nulls
from ftswift.data.readers.file_type import file_rows
from ftswift.data.readers.sources import LocalFile, Source
from ftswift.utils.errors import InputError


@dataclass
class Findings:
    """How the files were understood."""

    good_rows: int = 0
    shapes: set[str] = field(default_factory=set)
    renamed: set[str] = field(default_factory=set)
    unused: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class ConversationReader:
    options: ReaderOptions
    system: str | None = None
    need_answers: bool = True
    keep_columns: tuple[str, ...] = ()
    """Columns, named as after `--columns`, that every row must have and that stay with it."""

    @property
    def columns(self) -> dict[str, str]:
        columns = {fold(old): fold(new) for old, _, new in (pair.rpartition("=") for pair in self.options.columns)}
        targets = dict.fromkeys([*TARGETS, *map(fold, self.keep_columns)])
        for old, new in columns.items():
            if new not in targets:
                raise InputError(f"--columns calls {old!r} {new!r}. After the = comes one of {', '.join(targets)}.")
        return columns

    def conversations(
        self, source: Source, on_bad_row: Callable[[str, str], None], findings: Findings
    ) -> Iterator[Conversation]:
        folder = source.folder if isinstance(source, LocalFile) else Path.cwd()
        reader = RowReader(self.columns, need_answers=self.need_answers, folder=folder, keep_columns=self.keep_columns)
        origin = None
        try:
            for origin, row in self._rows(source, reader):
                try:
                    if isinstance(row, BadRowError):
                        raise row
                    conversation = reader.conversation(row, origin)
                except BadRowError as fault:
                    on_bad_row(origin, str(fault))
                else:
                    findings.good_rows += 1
                    yield conversation.with_default_system(self.system)
        finally:
            findings.shapes |= {str(reader.shape)} if reader.shape else set()
            findings.renamed |= reader.renamed
            findings.unused |= reader.unused
        if origin is None:
            raise InputError(f"{source.name} is empty: it has no rows. Add some, such as a question and an answer.")

    def refuse_unused_columns(self, renamed: set[str]) -> None:
        if missing := self.columns.keys() - renamed:
            raise InputError(f"--columns names {min(missing)!r}, which no row has. Yours comes first: YOURS=question.")

    def _rows(self, source: Source, reader: RowReader) -> Iterator[tuple[str, Any]]:
        if isinstance(source, InMemoryRows):
            from_arrow = any(kind.__module__.startswith("datasets.") for kind in type(source.rows).__mro__)
            for number, row in enumerate(source.rows, start=1):
                if from_arrow:
                    row = {key: without_nulls(value) for key, value in row.items()}
                yield f"{source.name}, row {number}", row
        else:
            with source.open() as file:
                yield from file_rows(file, source.name, reader, encoding=self.options.encoding, sheet=source.sheet)
