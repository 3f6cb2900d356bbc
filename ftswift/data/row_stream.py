"""Conversations that are read as training needs them. Every process sees the same ones in the same order."""

import random
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, Self

from ftswift.arguments.dataset_values import InMemoryRows
from ftswift.data import cache
from ftswift.data.bad_rows import BadRows
from ftswift.data.conversation import Conversation
from ftswift.data.conversation_reader import ConversationReader, Findings
from ftswift.data.images.validation import image_fault
from ftswift.data.readers.sources import LocalFile, Source, find_sources, parse_spec
from ftswift.data.rows import Rows, write_rows
from ftswift.utils.errors import InputError

CHECKED_AHEAD = 1000
"""Rows of each data set that are read before the model loads."""


@dataclass(frozen=True)
class RowStream:
    datasets: Sequence[Sequence[Source]]
    reading: ConversationReader

    @classmethod
    def of(cls, specs: Sequence[str], reading: ConversationReader) -> Self:
        for spec in specs:
            if parse_spec(spec)[1] is not None:
                raise InputError(f"--streaming cannot sample {spec}; leave out the #, and limit it with --max_steps.")
        datasets = [find_sources(spec, for_training=True, streaming=True) for spec in specs]
        for source in chain(*datasets):
            is_pipe = isinstance(source, LocalFile) and source.path.exists() and not source.path.is_file()
            if is_pipe or (isinstance(source, InMemoryRows) and isinstance(source.rows, Iterator)):
                raise InputError(
                    f"{source.name} can be read only once, and --streaming reads again to check, repeat and resume. "
                    "Give a file, or an iterable that starts over."
                )
        return cls(datasets, reading)

    def first_rows(self) -> Rows:
        return Rows.joined(self._first_rows(sources) for sources in self.datasets)

    def one_pass(
        self, on_bad_row: Callable[[str, str], None], shuffler: random.Random | None
    ) -> Iterator[Conversation]:
        """When shuffling, a data set's files come in any order, and the data sets take turns."""
        if shuffler is None:
            return self._read(list(chain(*self.datasets)), on_bad_row, Findings())
        readers = [self._read(shuffler.sample(files, len(files)), on_bad_row, Findings()) for files in self.datasets]
        return (row for turn in zip_longest(*readers) for row in turn if row is not None)

    @property
    def reads_only_files(self) -> bool:
        return not any(isinstance(source, InMemoryRows) for source in chain(*self.datasets))

    def sketch(self) -> Any:
        return [
            [None if isinstance(file, InMemoryRows) else file.sketch() for file in files] for files in self.datasets
        ]

    def _first_rows(self, sources: Sequence[Source]) -> Rows:
        def build(folder: Path) -> dict[str, Any]:
            bad, findings = BadRows(skip=self.reading.options.skip_bad_rows), Findings()

            def stop_early(origin: str, cause: str) -> None:
                bad.add(origin, cause)
                if bad.count >= CHECKED_AHEAD:  # the stream may have no end
                    bad.refuse(any_good=bool(findings.good_rows))

            with closing(self._read(sources, stop_early, findings)) as reader:
                rows = list(islice(reader, CHECKED_AHEAD))
            return write_rows(folder, rows, sources, bad, findings)

        return Rows.of(cache.entry(None, build))

    def _read(
        self, sources: Sequence[Source], on_bad_row: Callable[[str, str], None], findings: Findings
    ) -> Generator[Conversation, None, None]:
        for source in sources:
            for row in self.reading.conversations(source, on_bad_row, findings):
                if fault := image_fault(row):
                    findings.good_rows -= 1
                    on_bad_row(row.origin, fault)
                else:
                    yield row
