"""Parses rows that are prompts for the model to complete, and keeps their other columns for the rewards."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from typing_extensions import override

from ftswift.data.bad_rows import BadRowError
from ftswift.data.conversation import Conversation, get_answer, last_round_start
from ftswift.data.formats.keys import ANSWER_KEYS, QUESTION_KEYS, TURN_KEYS
from ftswift.data.formats.messages import cell_as_turns
from ftswift.data.formats.row_parser import RowParser, as_turns
from ftswift.data.formats.values import normalize_name, to_json_value

PROBLEM, PROMPT, SOLUTION = "problem", "prompt", "solution"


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
        spelled = {normalize_name(name): str(name).strip() for name in raw_row} | {PROMPT: PROMPT, SOLUTION: SOLUTION}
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
        row = row | {key: cell_as_turns(row[key]) for key in row.keys() & {PROMPT, "completion"}}
        for_rewards = {*self.own_keys, *_only_for_rewards(row, mapped)}
        for_model = {key: value for key, value in row.items() if key not in for_rewards}
        conversation = self._parse(for_model, {*mapped} - for_rewards, origin)
        messages = conversation.messages
        if not (end := last_round_start(messages)):
            raise BadRowError("the row has no question to complete; add one")
        kept = {key: to_json_value(row[key], f'"{key}"') for key in row if key in for_rewards}
        if isinstance(row.get(PROMPT), str):  # which decides how TRL calls a reward
            kept[PROMPT] = row[PROMPT]
        if messages[-1]["role"] == "tool":  # the model goes on from the tool's reply
            end = len(messages)
        elif answer := messages[end:] and get_answer(messages[-1]).strip():
            kept.setdefault(SOLUTION, answer)
            if name := self.format and self.format.answer:
                kept.setdefault(name, row[name] if isinstance(row.get(name), int | float) else answer)
        return replace(conversation, messages=messages[:end], extras=conversation.extras | kept)


def _only_for_rewards(row: dict[str, Any], mapped: Collection[str]) -> list[str]:
    """Returns the columns that are named like a turn, and are none.

    Those are an answer that is a list or an object, and what a `prompt` of whole turns was made from.
    """
    keys = [key for key in ANSWER_KEYS if isinstance(row.get(key), list | dict) and not as_turns(row[key])]
    if isinstance(row.get(PROMPT), list) and not {*mapped} & {*QUESTION_KEYS, "input"} - {PROMPT}:
        keys += [key for key in (*QUESTION_KEYS, "input", "context") if key != PROMPT]
    return keys
