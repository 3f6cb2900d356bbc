"""Examples without end, tokenized as training takes them."""

import logging
import random
from collections import Counter
from collections.abc import Iterator, Set
from itertools import count, islice

from torch.utils.data import IterableDataset

from ftswift.data.bad_rows import BadRows
from ftswift.data.row_stream import RowStream
from ftswift.data.rows import content_of
from ftswift.data.templates.encoder import Example
from ftswift.data.templates.label_masking import ExampleBuilder, count_dropped

logger = logging.getLogger(__name__)

BATCH_ROWS = 64
HELD_OUT = "not trained on, because they are validation rows"


class ExampleStream(IterableDataset[Example]):
    """The order depends on the seed alone, so a resumed run finds its place by counting, and all ranks agree.
    One pass runs into the next, so no step is short."""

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
        """Without a seed, the rows keep their order. `held_out` are the contents of rows never to train on."""
        self._rows, self._labeller, self._seed, self._buffer_size = rows, builder, seed, buffer_size
        self._skip_bad_rows, self._held_out = skip_bad_rows, held_out
        self.skipped: dict[str, str] = {}
        """The causes, by origin, of those met so far."""
        self.dropped = 0
        """Rows left out for their length so far, in the first pass."""

    def __iter__(self) -> Iterator[Example]:
        for number in count():
            shuffler = None if self._seed is None else random.Random(f"{self._seed} {number}")
            examples = self._one_pass(shuffler, is_first=number == 0)
            yield from examples if shuffler is None else self._shuffled(examples, shuffler)

    def _one_pass(self, shuffler: random.Random | None, *, is_first: bool) -> Iterator[Example]:
        conversations, rows, examples = self._rows.one_pass(self._on_bad_row, shuffler), 0, 0
        losses: Counter[str] = Counter()
        while batch := list(islice(conversations, BATCH_ROWS)):
            kept = [row for row in batch if content_of(row) not in self._held_out] if self._held_out else batch
            result = self._labeller.label(kept)
            result.losses.update([HELD_OUT] * (len(batch) - len(kept)))
            for origin, cause in result.bad_rows:
                self._on_bad_row(origin, cause)
            rows, examples = rows + len(batch), examples + len(result.examples)
            news = result.losses.keys() - losses.keys()
            losses.update(result.losses)
            if is_first:
                self.dropped = count_dropped(losses)
            if news and examples and is_first:  # the pass may never end
                self._labeller.report(losses, rows=rows, examples=examples, name="the stream so far")
            yield from result.examples
        if is_first or not examples:
            self._labeller.report(losses, rows=rows, examples=examples, name="the whole stream")

    def _shuffled(self, examples: Iterator[Example], shuffler: random.Random) -> Iterator[Example]:
        buffer = list(islice(examples, self._buffer_size))
        for example in examples:
            place = shuffler.randrange(len(buffer))
            yield buffer[place]
            buffer[place] = example
        shuffler.shuffle(buffer)
        yield from buffer

    def _on_bad_row(self, origin: str, cause: str) -> None:
        if not self._skip_bad_rows:
            bad = BadRows(skip=False)
            bad.add(origin, cause)
            bad.refuse(any_good=True)
        if origin not in self.skipped:
            self.skipped[origin] = cause
            if str(len(self.skipped)).rstrip("0") == "1":  # the first, the tenth, the hundredth
                logger.warning("Bad rows skipped in the stream so far: %d. %s: %s.", len(self.skipped), origin, cause)
