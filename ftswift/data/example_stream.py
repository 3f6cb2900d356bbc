"""Streams examples endlessly, and tokenizes rows as training consumes them."""

import logging
import random
from collections import Counter
from collections.abc import Iterator, Set
from itertools import count, islice

from torch.utils.data import IterableDataset

from ftswift.data.bad_rows import BadRows
from ftswift.data.row_stream import RowStream
from ftswift.data.rows import hash_row
from ftswift.data.templates.encoder import Example
from ftswift.data.templates.label_masking import ExampleBuilder, count_dropped

logger = logging.getLogger(__name__)

BATCH_ROWS = 64
IN_VALIDATION_SET = "not trained on, because they are validation rows"


class ExampleStream(IterableDataset[Example]):
    """An endless data set of examples, whose order depends only on the seed.

    It needs no saved state: the position in the stream follows from `global_step`, and all ranks see the same order.
    One pass runs into the next, so no step is short.
    """

    def __init__(
        self,
        rows: RowStream,
        builder: ExampleBuilder,
        *,
        seed: int | None,
        buffer_size: int,
        skip_bad_rows: bool,
        held_out: Set[int],
    ) -> None:
        """Without a seed, the rows keep their order. `held_out` are the hashes of rows never to train on."""
        self._rows, self._labeller, self._seed, self._buffer_size = rows, builder, seed, buffer_size
        self._skip_bad_rows, self._held_out = skip_bad_rows, held_out
        self.skipped: dict[str, str] = {}
        """The cause of each bad row met so far, by its origin."""
        self.dropped = 0
        """Rows left out for their length so far, in the first pass."""

    def __iter__(self) -> Iterator[Example]:
        for epoch in count():
            rng = None if self._seed is None else random.Random(f"{self._seed} {epoch}")
            examples = self._one_pass(rng, is_first=epoch == 0)
            yield from examples if rng is None else self._shuffled(examples, rng)

    def _one_pass(self, rng: random.Random | None, *, is_first: bool) -> Iterator[Example]:
        conversations, rows, examples = self._rows.one_pass(self._on_bad_row, rng), 0, 0
        adjustments: Counter[str] = Counter()
        while batch := list(islice(conversations, BATCH_ROWS)):
            kept = [row for row in batch if hash_row(row) not in self._held_out] if self._held_out else batch
            result = self._labeller.build(kept)
            result.adjustments.update([IN_VALIDATION_SET] * (len(batch) - len(kept)))
            for origin, cause in result.bad_rows:
                self._on_bad_row(origin, cause)
            rows, examples = rows + len(batch), examples + len(result.examples)
            new_kinds = result.adjustments.keys() - adjustments.keys()
            adjustments.update(result.adjustments)
            if is_first:
                self.dropped = count_dropped(adjustments)
            if new_kinds and examples and is_first:  # the pass may never end
                self._labeller.report(adjustments, rows=rows, examples=examples, name="the stream so far")
            yield from result.examples
        if is_first or not examples:
            self._labeller.report(adjustments, rows=rows, examples=examples, name="the whole stream")

    def _shuffled(self, examples: Iterator[Example], rng: random.Random) -> Iterator[Example]:
        buffer = list(islice(examples, self._buffer_size))
        for example in examples:
            index = rng.randrange(len(buffer))
            yield buffer[index]
            buffer[index] = example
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
