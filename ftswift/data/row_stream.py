"""Streams conversations as training needs them. Every process sees the same ones in the same order."""

import random
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, Self

from ftswift.arguments.dataset_values import InMemoryRows
from ftswift.data import cache
from ftswift.data.bad_rows import BadRows
from ftswift.data.conversation import Conversation
from ftswift.data.conversation_reader import ConversationReader, ReadStats
from ftswift.data.images.validation import find_image_error
from ftswift.data.readers.sources import LocalFile, Source, find_sources, parse_spec
from ftswift.data.rows import Rows, write_rows
from ftswift.utils.errors import InputError

CHECKED_AHEAD = 1000
"""How many rows of each data set are checked before the model loads."""


@dataclass(frozen=True)
class RowStream:
    """A row stream reads the sources of several data sets from their start, as often as it is asked."""

    datasets: Sequence[Sequence[Source]]
    reader: ConversationReader
    limits: Sequence[int | None]
    """The N of each `FILE#N`, which in a stream takes its first rows."""

    @classmethod
    def from_specs(cls, specs: Sequence[str], reader: ConversationReader) -> Self:
        """Finds the sources that `--dataset` names, and rejects those that cannot be streamed."""
        datasets = [find_sources(spec, for_training=True, streaming=True) for spec in specs]
        for source in chain(*datasets):
            is_pipe = isinstance(source, LocalFile) and source.path.exists() and not source.path.is_file()
            if is_pipe or (isinstance(source, InMemoryRows) and isinstance(source.rows, Iterator)):
                raise InputError(
                    f"{source.name} can be read only once, and --streaming reads again to check, repeat and resume. "
                    "Give a file, or an iterable that starts over."
                )
        return cls(datasets, reader, [parse_spec(spec)[1] for spec in specs])

    def first_rows(self) -> Rows:
        """Reads and caches the first rows of each data set."""
        return Rows.concat(map(self._first_rows, self.datasets, self.limits))

    def one_pass(self, on_bad_row: Callable[[str, str], None], rng: random.Random | None) -> Iterator[Conversation]:
        """Yields every row once.

        With an `rng`, each data set's files are shuffled and the data sets are interleaved.
        """
        iterators = [self._read_dataset(dataset, on_bad_row, rng) for dataset in range(len(self.datasets))]
        if rng is None:
            return chain(*iterators)
        return (row for turn in zip_longest(*iterators) for row in turn if row is not None)

    def mixed_pass(
        self, on_bad_row: Callable[[str, str], None], shares: Sequence[float], rng: random.Random, *, shuffles: bool
    ) -> Iterator[Conversation]:
        """Draws each row's data set by `shares`, until all have been read through. One that ends early starts over."""
        read = partial(self._read_dataset, on_bad_row=on_bad_row, rng=rng if shuffles else None)
        iterators = [read(dataset) for dataset in range(len(shares))]
        unfinished = {dataset for dataset, share in enumerate(shares) if share}
        while True:
            (dataset,) = rng.choices(range(len(shares)), shares)
            if (row := next(iterators[dataset], None)) is None:
                unfinished.discard(dataset)
                if not unfinished:
                    return
                iterators[dataset] = read(dataset)
                row = next(iterators[dataset], None)
            if row is not None:
                yield row

    @property
    def reads_only_files(self) -> bool:
        """Whether every source is a file, and none is a Python iterable."""
        return not any(isinstance(source, InMemoryRows) for source in chain(*self.datasets))

    def fingerprint(self) -> Any:
        """Returns a cheap fingerprint of each file, by which a resume notices changed data."""
        return [
            [None if isinstance(file, InMemoryRows) else file.fingerprint() for file in files]
            for files in self.datasets
        ]

    def _read_dataset(
        self, dataset: int, on_bad_row: Callable[[str, str], None], rng: random.Random | None
    ) -> Iterator[Conversation]:
        files, limit = self.datasets[dataset], self.limits[dataset]
        files = files if rng is None or limit else rng.sample(files, len(files))
        return islice(self._read(files, on_bad_row, ReadStats()), limit)

    def _first_rows(self, sources: Sequence[Source], limit: int | None) -> Rows:
        def build(folder: Path) -> dict[str, Any]:
            bad, stats = BadRows(skip=self.reader.options.skip_bad_rows), ReadStats()

            def stop_early(origin: str, cause: str) -> None:
                bad.add(origin, cause)
                if bad.count >= CHECKED_AHEAD:  # the stream may have no end
                    bad.raise_unless_skipped(any_good=bool(stats.good_rows))

            with closing(self._read(sources, stop_early, stats)) as conversations:
                rows = list(islice(conversations, min(limit or CHECKED_AHEAD, CHECKED_AHEAD)))
            return write_rows(folder, rows, sources, bad, stats)

        return Rows.from_entry(cache.get_or_build(None, build))

    def _read(
        self, sources: Sequence[Source], on_bad_row: Callable[[str, str], None], stats: ReadStats
    ) -> Generator[Conversation, None, None]:
        for source in sources:
            for row in self.reader.conversations(source, on_bad_row, stats):
                if cause := find_image_error(row):
                    stats.good_rows -= 1
                    on_bad_row(row.origin, cause)
                else:
                    yield row
