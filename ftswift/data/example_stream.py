"""Streams examples endlessly, and tokenizes rows as training consumes them."""

import base64
import logging
import random
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import count, islice, pairwise, starmap
from typing import Any

from torch.utils.data import IterableDataset

from ftswift.data.bad_rows import BadRows
from ftswift.data.conversation import Conversation
from ftswift.data.row_stream import RowStream
from ftswift.data.rows import hash_row
from ftswift.data.templates.encoder import Example
from ftswift.data.templates.label_masking import ExampleBuilder, count_dropped

logger = logging.getLogger(__name__)

BATCH_ROWS = 64
IN_VALIDATION_SET = "not trained on, because they are validation rows"
BUILD_AGAIN = 255
"""The count of a row with that many examples or more, and of a bad row, which a resume must list again."""


@dataclass(frozen=True)
class _Deferred:
    """Stands for a row's example that was built before a resume, and is built again only if it is trained on."""

    row: Conversation
    index: int


class ExampleStream(IterableDataset[Example]):
    """An endless data set of examples, whose order depends only on the seed.

    The position in the stream follows from `global_step`, and all ranks see the same order. One pass runs into the
    next, so no step is short. Its saved state only spares a resume the tokenizing: knowing how many examples each row
    gave, it finds its position by reading alone.
    """

    def __init__(
        self,
        rows: RowStream,
        builder: ExampleBuilder,
        *,
        shares: Sequence[float],
        seed: int | None,
        buffer_size: int,
        skip_bad_rows: bool,
        held_out: Set[int],
    ) -> None:
        """Without a seed, the rows keep their order. `held_out` are the hashes of rows never to train on."""
        self._rows, self._builder, self._seed, self._buffer_size = rows, builder, seed, buffer_size
        self._shares, self._skip_bad_rows, self._held_out = shares, skip_bad_rows, held_out
        self._counts = bytearray()
        """The number of examples from each row read so far, through all passes."""
        self._start = 0
        self.join_with_next: Callable[[Example, Example], Example] | None = None
        """Gives each example a partner that is made from the next one, as KTO needs."""
        self.skipped: dict[str, str] = {}
        """The cause of each bad row met so far, by its origin."""
        self.dropped = 0
        """Rows left out for their length so far, in the first pass."""

    def __iter__(self) -> Iterator[Example]:
        return starmap(self.join_with_next, pairwise(self._examples())) if self.join_with_next else self._examples()

    def _examples(self) -> Iterator[Example]:
        start, self._start = self._start, 0
        for item in islice(self._items(), start, None):
            if isinstance(item, _Deferred):
                yield from self._builder.build([item.row]).examples[item.index : item.index + 1]
            else:
                yield item

    def skip(self, examples: int) -> None:
        """Makes the next iteration begin after that many examples."""
        self._start = examples

    def state_dict(self) -> dict[str, Any]:
        """Returns each row's number of examples, compressed, since nearly all are 1."""
        counts = base64.b64encode(zlib.compress(bytes(self._counts))).decode()
        return {"stream": {"example_counts": counts, "dropped": self.dropped}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores that state. Without it, a resume tokenizes the rows that it skips."""
        if saved := state.get("stream"):
            self._counts = bytearray(zlib.decompress(base64.b64decode(saved["example_counts"])))
            self.dropped = saved["dropped"]

    def _items(self) -> Iterator[Example | _Deferred]:
        positions = count()
        for epoch in count():
            rng, shuffles = random.Random(f"{self._seed} {epoch}"), self._seed is not None
            if self._shares:
                rows = self._rows.mixed_pass(self._on_bad_row, self._shares, rng, shuffles=shuffles)
            else:
                rows = self._rows.one_pass(self._on_bad_row, rng if shuffles else None)
            items = self._one_pass(zip(rows, positions, strict=False), is_first=epoch == 0)
            yield from self._shuffled(items, rng) if shuffles else items

    def _one_pass(self, rows: Iterator[tuple[Conversation, int]], *, is_first: bool) -> Iterator[Example | _Deferred]:
        """`rows` come with their positions. The log counts only those that no earlier process has read."""
        adjustments: Counter[str] = Counter()
        new_rows = examples = 0
        while batch := list(islice(rows, BATCH_ROWS)):
            known = [(row, self._counts[position]) for row, position in batch if position < len(self._counts)]
            built, counts, adjusted = self._build([row for row, _ in batch[len(known) :]])
            self._counts.extend(counts)
            items = [*(item for row, size in known for item in self._recall(row, size)), *built]
            new_rows, examples = new_rows + len(counts), examples + len(items)
            new_kinds = adjusted.keys() - adjustments.keys()
            adjustments.update(adjusted)
            if is_first:
                self.dropped += count_dropped(adjusted)
            if new_kinds and examples and is_first:  # the pass may never end
                self._builder.report(adjustments, rows=new_rows, examples=examples, name="the stream so far")
            yield from items
        if is_first or not examples:
            self._builder.report(adjustments, rows=new_rows, examples=examples, name="the whole stream")

    def _recall(self, row: Conversation, examples: int) -> Sequence[Example | _Deferred]:
        if examples == BUILD_AGAIN:
            return self._build([row])[0]
        return [_Deferred(row, index) for index in range(examples)]

    def _build(self, rows: Sequence[Conversation]) -> tuple[list[Example], list[int], Counter[str]]:
        """Returns the rows' examples, the count to keep for each row, and what was cut or left out."""
        kept = [index for index, row in enumerate(rows) if not (self._held_out and hash_row(row) in self._held_out)]
        result = self._builder.build([rows[index] for index in kept])
        result.adjustments.update([IN_VALIDATION_SET] * (len(rows) - len(kept)))
        for origin, cause in result.bad_rows:
            self._on_bad_row(origin, cause)
        counts = [0] * len(rows)
        for number, index in enumerate(kept):
            counts[index] = min(result.counts.get(number, BUILD_AGAIN), BUILD_AGAIN)
        return result.examples, counts, result.adjustments

    def _shuffled(self, items: Iterator[Example | _Deferred], rng: random.Random) -> Iterator[Example | _Deferred]:
        buffer = list(islice(items, self._buffer_size))
        for item in items:
            index = rng.randrange(len(buffer))
            yield buffer[index]
            buffer[index] = item
        rng.shuffle(buffer)
        yield from buffer

    def _on_bad_row(self, origin: str, cause: str) -> None:
        if not self._skip_bad_rows:
            bad = BadRows(skip=False)
            bad.add(origin, cause)
            bad.raise_unless_skipped(any_good=True)
        if origin not in self.skipped:
            self.skipped[origin] = cause
            if str(len(self.skipped)).rstrip("0") == "1":  # the first, the tenth, the hundredth
                logger.warning("Bad rows skipped in the stream so far: %d. %s: %s.", len(self.skipped), origin, cause)
