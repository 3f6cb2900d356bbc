"""Parses a classifier's rows: a text or a conversation, with its label."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from typing_extensions import override

from ftswift.arguments.task import MULTI_LABEL, REGRESSION, ClassifierHead
from ftswift.data.bad_rows import BadRowError
from ftswift.data.conversation import Conversation
from ftswift.data.formats.preferences import PROMPT_KEYS, parse_number
from ftswift.data.formats.row_parser import RowParser
from ftswift.data.formats.values import MAX_CONVERSATION_BYTES, normalize_name, quoted, to_structure, to_text

LABEL_KEYS = ("label", "labels")


class ClassifiedParser(RowParser):
    """Puts a row's label among its extras: a class's number, a list of them, or the values to regress."""

    own_keys = LABEL_KEYS

    def __init__(self, *args: Any, head: ClassifierHead, need_answers: bool, **kwargs: Any) -> None:
        """The label is this kind of row's answer."""
        super().__init__(*args, need_answers=False, **kwargs)
        self._head, self._needs_label = head, need_answers

    @override
    def header_score(self, names: Iterable[str]) -> int:
        names = list(names)
        return 2 if self.has_question_and_answer(names) else super().header_score(names)

    @override
    def has_question_and_answer(self, names: Iterable[str]) -> bool:
        keys = set(map(self._key, names))
        return bool(keys & set(LABEL_KEYS) and keys & {*PROMPT_KEYS, "text"})

    @override
    def _parse_row(self, row: dict[str, Any], mapped: Collection[str], origin: str) -> Conversation:
        conversation = self._parse(*self._without_own_keys(row, mapped), origin)
        key = next((key for key in LABEL_KEYS if normalize_name(row.get(key)) not in ("none", "", "nan")), None)
        if key is None and self._needs_label:
            raise BadRowError('the row has no "label"; add it, or name your column, as in --columns YOURS=label')
        return replace(conversation, extras={"label": self._parse_label(row[key])} if key else {})

    @override
    def _parse_text(self, row: dict[str, Any]) -> str:
        if not (text := to_text(row["text"], "the text")).strip():
            raise BadRowError("the text is empty; fill it in or remove the row")
        if len(text) > MAX_CONVERSATION_BYTES:
            raise BadRowError(f"the text is past the limit of {MAX_CONVERSATION_BYTES:,} characters; shorten it")
        return text

    def _parse_label(self, value: Any) -> Any:
        head = self._head
        if hasattr(value, "tolist") or (isinstance(value, str) and value.lstrip().startswith("[")):
            value = to_structure(value, '"label"')
        values = list(value) if isinstance(value, list | tuple) else [value]
        if head.problem_type == REGRESSION:
            if len(values) != head.num_labels:
                raise BadRowError(f'"label" has {len(values)} value(s), and --num_labels is {head.num_labels}')
            numbers = [parse_number(each, '"label"') for each in values]
            return numbers if head.num_labels > 1 else numbers[0]
        if head.problem_type == MULTI_LABEL:
            if len(classes := sorted(set(map(self._parse_class, values)))) < len(values):
                raise BadRowError('"label" names a class twice; list the numbers of the row\'s classes, as in [0, 3]')
            return classes
        if len(values) != 1:
            raise BadRowError(f'"label" is a list; for several classes in a row, add --problem_type {MULTI_LABEL}')
        return self._parse_class(values[0])

    def _parse_class(self, value: Any) -> int:
        text = normalize_name(value).removesuffix(".0")
        text = {"false": "0", "true": "1"}.get(text, text)
        if not (text.isascii() and text.isdecimal() and len(text) < 10 and int(text) < self._head.num_labels):
            raise BadRowError(
                f'"label" is {quoted(value)}; number the classes from 0 to {self._head.num_labels - 1}, or check '
                "--num_labels"
            )
        return int(text)
