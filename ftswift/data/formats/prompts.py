"""Parses rows that are prompts for the model to complete, and keeps their other columns for the rewards."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from typing_extensions import override

from ftswift.data.bad_rows import BadRowError
from ftswift.data.conversation import Conversation, get_answer, last_round_start
from ftswift.data.formats.keys import QUESTION_KEYS, TURN_KEYS
from ftswift.data.formats.row_parser import RowParser
from ftswift.data.formats.values import normalize_name, to_json_value

PROBLEM, SOLUTION = "problem", "solution"


class PromptParser(RowParser):
    """Ends a row at its last question. An answer that follows becomes its `solution`, unless it has one."""

    own_keys = (SOLUTION, "label")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.update(need_answers=False, keep_unused=True)
        super().__init__(*args, **kwargs)

    @override
    def header_score(self, names: Any) -> int:
        names = list(names)
        return super().header_score(names) + len({PROBLEM, SOLUTION}.intersection(map(self._key, names)))

    @override
    def parse(self, raw_row: Any, origin: str) -> Conversation:
        row = super().parse(raw_row, origin)
        self.unused.clear()  # the rewards get them
        spelled = {normalize_name(name): str(name).strip() for name in raw_row} | {SOLUTION: SOLUTION}
        columns = row.columns | row.extras
        saved = columns.pop("columns") if isinstance(columns.get("columns"), dict) else {}  # a run's own rows
        return replace(row, extras={}, columns=saved | {spelled.get(name, name): it for name, it in columns.items()})

    @override
    def _with_usual_keys(self, row: dict[str, Any]) -> dict[str, Any]:
        if PROBLEM in row and not row.keys() & {*QUESTION_KEYS, *TURN_KEYS} and not self._columns:
            row["question"] = row.pop(PROBLEM)
        return super()._with_usual_keys(row)

    @override
    def _parse_row(self, row: dict[str, Any], mapped: Collection[str], origin: str) -> Conversation:
        conversation = self._parse(*self._without_own_keys(row, mapped), origin)
        messages = conversation.messages
        if not (end := last_round_start(messages)):
            raise BadRowError("the row has no question to complete; add one")
        kept = {key: to_json_value(row[key], f'"{key}"') for key in self.own_keys if key in row}
        if messages[-1]["role"] == "tool":  # the model goes on from the tool's reply
            end = len(messages)
        elif answer := messages[end:] and get_answer(messages[-1]).strip():
            own_name = self.format.answer if self.format else None
            kept = dict.fromkeys(filter(None, (SOLUTION, own_name)), answer) | kept
        return replace(conversation, messages=messages[:end], extras=conversation.extras | kept)
