"""Reads the conversations of one data source, one at a time."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ftswift.arguments.data import ReaderOptions
from ftswift.arguments.dataset_values import InMemoryRows
from ftswift.arguments.task import Task
from ftswift.data.bad_rows import BadRowError
from ftswift.data.constants import CHANNEL
from ftswift.data.conversation import Conversation
from ftswift.data.formats.class_labels import ClassifiedParser
from ftswift.data.formats.keys import COLUMN_TARGETS
from ftswift.data.formats.preferences import PairParser, RatedParser
from ftswift.data.formats.prompts import PromptParser
from ftswift.data.formats.row_parser import RowParser
from ftswift.data.formats.values import normalize_name, without_nulls
from ftswift.data.readers.file_type import read_file_rows
from ftswift.data.readers.sources import LocalFile, Source
from ftswift.utils.errors import InputError

logger = logging.getLogger(__name__)

PARSERS: dict[str, Any] = {
    "conversations": RowParser,
    "pairs": PairParser,
    "rated": RatedParser,
    "classified": ClassifiedParser,
    "prompts": PromptParser,
}
NAME_PLACEHOLDERS = {"model_name": "{{NAME}}", "model_author": "{{AUTHOR}}"}


@dataclass
class ReadStats:
    """Records how the files were understood: their row formats, and the columns renamed or left unused."""

    good_rows: int = 0
    formats: set[str] = field(default_factory=set)
    renamed: set[str] = field(default_factory=set)
    """The columns that `--columns` renamed, the placeholders that a name replaced, and the channel if kept."""
    unused: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class ConversationReader:
    """A reader turns a source's rows into conversations, under the flags that say how to read them."""

    options: ReaderOptions
    system: str | None = None
    need_answers: bool = True
    keep_columns: tuple[str, ...] = ()
    """Columns, named as after `--columns`, that every row must have and that stay with it."""
    keep_unused: bool = False
    """Whether a row instead keeps every column that its format has no use for, such as an id."""
    task: Task = Task()  # noqa: RUF009 - it is frozen

    @property
    def columns(self) -> dict[str, str]:
        """The renames of `--columns`, from the user's name to ours, both normalized."""
        columns = {
            normalize_name(old): normalize_name(new)
            for old, _, new in (pair.rpartition("=") for pair in self.options.columns)
        }
        targets = dict.fromkeys(
            [*COLUMN_TARGETS, *PARSERS[self.task.rows].own_keys, *map(normalize_name, self.keep_columns)]
        )
        for old, new in columns.items():
            if new not in targets:
                raise InputError(f"--columns calls {old!r} {new!r}. After the = comes one of {', '.join(targets)}.")
        return columns

    def conversations(
        self, source: Source, on_bad_row: Callable[[str, str], None], stats: ReadStats
    ) -> Iterator[Conversation]:
        """Yields the source's good rows, passes each bad one's origin and cause to `on_bad_row`, and fills `stats`."""
        folder = source.folder if isinstance(source, LocalFile) else Path.cwd()
        parser = PARSERS[self.task.rows](
            self.columns,
            need_answers=self.need_answers,
            folder=folder,
            keep_columns=self.keep_columns,
            keep_unused=self.keep_unused,
            **({"head": self.task.head} if self.task.rows == "classified" else {}),
        )
        origin = None
        try:
            for origin, row in self._rows(source, parser):
                try:
                    if isinstance(row, BadRowError):
                        raise row
                    conversation = parser.parse(row, origin)
                except BadRowError as error:
                    on_bad_row(origin, str(error))
                else:
                    stats.good_rows += 1
                    if conversation.columns.get(CHANNEL):
                        stats.renamed.add(CHANNEL)
                    yield self._with_names(conversation, row, stats).with_default_system(self.system)
        finally:
            stats.formats |= {str(parser.format)} if parser.format else set()
            stats.renamed |= parser.renamed
            stats.unused |= parser.unused
        if origin is None:
            raise InputError(f"{source.name} is empty: it has no rows. Add some, such as a question and an answer.")

    def check_columns_found(self, renamed: set[str]) -> None:
        """Raises if `--columns` names a column that is not among those `renamed` in any row."""
        if missing := self.columns.keys() - renamed:
            raise InputError(f"--columns names {min(missing)!r}, which no row has. Yours comes first: YOURS=question.")
        for flag, placeholder in NAME_PLACEHOLDERS.items():
            if getattr(self.options, flag) and placeholder not in renamed:
                logger.warning("--%s has no effect: no row has %s.", flag, placeholder)
        if CHANNEL in self.keep_columns and CHANNEL not in renamed:
            logger.warning('No row has a "channel" to log a loss for. --columns YOURS=channel names its column.')

    def _with_names(self, conversation: Conversation, row: Any, stats: ReadStats) -> Conversation:
        """Fills in the placeholders of self-cognition rows."""
        if conversation.rejected is not None:
            conversation = replace(conversation, rejected=self._with_names(conversation.rejected, row, stats))
        for flag, placeholder in NAME_PLACEHOLDERS.items():
            names, messages = getattr(self.options, flag), conversation.messages
            if names and any(placeholder in (message["content"] or "") for message in messages):
                name = names[0] if row.get("tag") == "zh" else names[-1]
                filled = (
                    it | {"content": it["content"] and it["content"].replace(placeholder, name)} for it in messages
                )
                conversation = replace(conversation, messages=tuple(filled))
                stats.renamed.add(placeholder)
        return conversation

    def _rows(self, source: Source, parser: RowParser) -> Iterator[tuple[str, Any]]:
        if isinstance(source, InMemoryRows):
            from_arrow = any(kind.__module__.startswith("datasets.") for kind in type(source.rows).__mro__)
            for number, row in enumerate(source.rows, start=1):
                if from_arrow:
                    row = {key: without_nulls(value) for key, value in row.items()}
                yield f"{source.name}, row {number}", row
        else:
            with source.open() as file:
                yield from read_file_rows(file, source.name, parser, encoding=self.options.encoding, sheet=source.sheet)
