"""Parses a classifier's rows: a text or a conversation, with its label."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from typing_extensions import override

from ftswift.arguments.task import MULTI_LABEL, REGRESSION, ClassifierHead
from ftswift.data.bad_rows import BadRowError
from ftswift.data.conversation import Conversation
from ftswift.data.formats.keys import DROP_COLUMN, QUESTION_KEYS
from ftswift.data.formats.preferences import PROMPT_KEYS, parse_number, with_cells_as_turns
from ftswift.data.formats.row_parser import TARGET_HINTS, RowParser
from ftswift.data.formats.values import MAX_CONVERSATION_BYTES, is_blank, normalize_name, quoted, to_structure, to_text

LABEL_KEYS = ("label", "labels")


class ClassifiedParser(RowParser):
    """Puts a row's label among its extras: a class's number, a list of them, or the values to regress."""

    columns_advice = "name them, as in --columns YOURS=text OTHER=label"
    own_keys = LABEL_KEYS

    def __init__(self, *args: Any, head: ClassifierHead, need_answers: bool, **kwargs: Any) -> None:
        """The label is this kind of row's answer."""
        super().__init__(*args, need_answers=False, **kwargs)
        self._head, self._needs_label = head, need_answers

    @override
    def header_score(self, names: Iterable[str]) -> int:
        names = list(names)
        has_label = any(self._key(name) in LABEL_KEYS for name in names)
        return 2 if self.has_question_and_answer(names) else max(super().header_score(names), has_label)

    @override
    def has_question_and_answer(self, names: Iterable[str]) -> bool:
        keys = set(map(self._key, names))
        return bool(keys & set(LABEL_KEYS) and keys & {*PROMPT_KEYS, "text"})

    @override
    def _parse_row(self, row: dict[str, Any], mapped: Collection[str], origin: str) -> Conversation:
        _require_one_input(row, mapped)
        key = next((key for key in LABEL_KEYS if normalize_name(row.get(key)) not in ("none", "", "nan")), None)
        if key is None and self._needs_label:
            raise BadRowError('the row has no "label"; add it, or name your column, as in --columns YOURS=label')
        rest, mapped = self._without_own_keys(with_cells_as_turns(row), mapped)
        if rest.keys().isdisjoint(PROMPT_KEYS):  # to sft, such a column would be the text's answer
            self.unused.update(hints := (rest.keys() & TARGET_HINTS) - mapped)
            rest = {name: value for name, value in rest.items() if name not in hints}
        conversation = self._parse(rest, mapped, origin)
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
            return self._parse_classes(values)
        if len(values) != 1:
            raise BadRowError(f'"label" is a list; for several classes in a row, add --problem_type {MULTI_LABEL}')
        return self._parse_class(values[0])

    def _parse_classes(self, values: Sequence[Any]) -> list[int]:
        classes = list(map(self._parse_class, values))
        if len(set(classes)) < len(classes):
            problem = "names a class twice"
        elif classes == [1, 0] and self._head.num_labels == 2:
            problem = "may be a 0 or 1 for each class"
        else:
            return sorted(classes)
        raise BadRowError(f'"label" {problem}; list the numbers of the row\'s classes in rising order, as in [0, 1]')

    def _parse_class(self, value: Any) -> int:
        text = normalize_name(value).removesuffix(".0")
        text = {"false": "0", "true": "1"}.get(text, text)
        if not (text.isascii() and text.isdecimal() and len(text) < 10 and int(text) < self._head.num_labels):
            raise BadRowError(
                f'"label" is {quoted(value)}; number the classes from 0 to {self._head.num_labels - 1}, or check '
                "--num_labels"
            )
        return int(text)


def _require_one_input(row: Mapping[str, Any], mapped: Collection[str]) -> None:
    """Raises unless the columns say what to classify, with none of it left out."""
    if row.keys().isdisjoint((*PROMPT_KEYS, "text")):
        names = ", ".join(map(quoted, list(row)[:8]))
        raise BadRowError(f"the columns ({names}) do not say which is the text; name it, as in --columns YOURS=text")
    others = [key for key in (*QUESTION_KEYS, "input", "text_pair") if not is_blank(row.get(key))]
    if others and not is_blank(row.get("text")) and {"text", *others}.isdisjoint(mapped):
        first, second = ("text", others[0]) if others[0] in ("input", "text_pair") else (others[0], "text")
        raise BadRowError(
            f'"{first}" and "{second}" may both be what is classified; add --columns {first}=question {second}=input '
            f"to join them, or drop one, as in {second}={DROP_COLUMN}"
        )
