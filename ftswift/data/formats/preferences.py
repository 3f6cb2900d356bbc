"""Parses preference data, in ms-swift's, TRL's and LLaMA-Factory's shapes and as a spreadsheet has it."""

import math
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from typing_extensions import override

from ftswift.data.bad_rows import BadRowError
from ftswift.data.conversation import Conversation, Message, last_round_start
from ftswift.data.formats.attachments import IMAGE_KEYS, VIDEO_KEYS
from ftswift.data.formats.keys import QUESTION_KEYS, TURN_KEYS
from ftswift.data.formats.messages import parse_turns
from ftswift.data.formats.row_parser import RowParser, as_turns
from ftswift.data.formats.values import is_blank, normalize_name, quoted, to_structure, to_text

REJECTED_KEYS = ("rejected_response", "rejected_messages", "rejected_images", "rejected_videos")
PAIR_KEYS = ("chosen", "rejected", *REJECTED_KEYS, "margin")
RATING_KEYS = ("label", "kto_tag")
RATINGS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "good"), True),
    **dict.fromkeys(("false", "0", "0.0", "no", "bad"), False),
}
PROMPT_KEYS = (*TURN_KEYS, *QUESTION_KEYS, "input")
TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")
"""How Anthropic's HH data marks turns within one text."""


class PairParser(RowParser):
    """Parses a row into its chosen conversation, which holds the rejected one."""

    own_keys: tuple[str, ...] = PAIR_KEYS

    @override
    def has_question_and_answer(self, names: Iterable[str]) -> bool:
        keys = list(map(self._key, names))
        return "rejected" in keys or super().has_question_and_answer(keys)

    @override
    def _parse_row(self, row: dict[str, Any], mapped: Collection[str], origin: str) -> Conversation:
        rest, mapped = self._without_own_keys(row, mapped)
        if not (is_blank(row.get("chosen")) and is_blank(row.get("rejected"))):
            chosen, rejected = self._parse_both(row, rest, mapped, origin)
        elif all(is_blank(row.get(key)) for key in REJECTED_KEYS):
            if not self._need_answers:  # a reward model can score one conversation alone
                return self._parse(rest, mapped, origin)
            names = ", ".join(map(quoted, list(row)[:8]))
            raise BadRowError(
                f"the row has no rejected answer among its columns ({names}); name them, as in --columns GOOD=chosen "
                "BAD=rejected. For answers that are each marked good or bad, use --rlhf_type kto"
            )
        else:
            chosen = self._parse(rest, mapped, origin)
            if not is_blank(row.get("rejected_messages")):
                rejected = self._parse_dialogue(_with_rejected_media(rest, row), row["rejected_messages"], origin)
            else:
                rejected = self._parse(_with_rejected_media(rest, row), mapped, origin)
                rejected = _with_last_round(rejected, row.get("rejected_response"))
        for side in (chosen, rejected):
            require_final_answer(side)
        margin = {} if is_blank(row.get("margin")) else {"margin": parse_number(row["margin"], '"margin"')}
        return replace(chosen, rejected=rejected, extras=margin)

    def _parse_both(
        self, row: dict[str, Any], rest: dict[str, Any], mapped: Collection[str], origin: str
    ) -> tuple[Conversation, Conversation]:
        if missing := [key for key in ("chosen", "rejected") if is_blank(row.get(key))]:
            raise BadRowError(f'the row has no "{missing[0]}", or an empty one; fill it in or remove the row')
        chosen, rejected = (_cell_as_turns(row[key]) for key in ("chosen", "rejected"))
        if all(is_blank(rest.get(key)) for key in PROMPT_KEYS) and not (as_turns(chosen) and as_turns(rejected)):
            chosen, rejected = _dialogues_in_texts(to_text(chosen, '"chosen"'), to_text(rejected, '"rejected"'))
        rest = _without_chosen_answer(rest, chosen)
        return (
            self._parse_side(rest, mapped, chosen, origin),
            self._parse_side(_with_rejected_media(rest, row), mapped, rejected, origin),
        )

    def _parse_side(self, row: dict[str, Any], mapped: Collection[str], answer: Any, origin: str) -> Conversation:
        turns = parse_turns(answer, "chosen", []) if isinstance(answer, list) and as_turns(answer) else []
        if turns and turns[0]["role"] in ("system", "user") and not _is_continued_by(row, turns):
            return self._parse_dialogue(row, answer, origin)  # any other prompt only repeats its start
        return self._parse(row | {"answer": answer}, {*mapped, "answer"}, origin)

    def _parse_dialogue(self, row: dict[str, Any], turns: Any, origin: str) -> Conversation:
        kept = {key: value for key, value in row.items() if key not in (*PROMPT_KEYS, *self._answer_keys())}
        return self._parse(kept | {"messages": turns}, {"messages"}, origin)

    def _answer_keys(self) -> tuple[str, ...]:
        return (self.format.answer, "history") if self.format and self.format.answer else ()


class RatedParser(PairParser):
    """Parses KTO's rows: an answer with a label that says whether it is good. A pair counts as one of each."""

    own_keys = (*PAIR_KEYS, *RATING_KEYS)

    @override
    def _parse_row(self, row: dict[str, Any], mapped: Collection[str], origin: str) -> Conversation:
        if not all(is_blank(row.get(key)) for key in ("rejected", *REJECTED_KEYS)):
            return super()._parse_row(row, mapped, origin)
        key = next((key for key in RATING_KEYS if normalize_name(row.get(key)) not in ("none", "")), None)
        if key is None:
            raise BadRowError(
                'the row has no "label" to say whether its answer is good; add true or false, or name your column, as '
                "in --columns YOURS=label"
            )
        if (is_good := RATINGS.get(normalize_name(row[key]))) is None:
            raise BadRowError(f'"{key}" is {quoted(row[key])}; write true for a good answer, and false for a bad one')
        conversation = self._parse(*self._without_own_keys(row, mapped), origin)
        require_final_answer(conversation)
        return replace(conversation, extras={"label": is_good})


def require_final_answer(conversation: Conversation) -> None:
    """Raises unless the conversation ends with an answer that can be scored."""
    last = conversation.messages[-1] if conversation.messages else {}
    if last.get("role") != "assistant" or last.get("weight") == 0:
        raise BadRowError("the row does not end with an answer to a question; add it, or remove what follows it")
    if any(message.get("weight", 0) != 0 for message in conversation.messages):
        raise BadRowError("a turn has a weight other than 0 or 1, which preference losses have no place for; remove it")


def parse_number(value: Any, what: str) -> float:
    """Parses a finite number, which a spreadsheet may write with a decimal comma."""
    try:
        number = float(re.sub(r"^([-+]?\d+),(\d{1,2}|\d{4,})$", r"\1.\2", to_text(value, what).strip()))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise BadRowError(f"{what} is {quoted(value)}; write a number, such as 0.5")
    return number


def _cell_as_turns(value: Any) -> Any:
    """A table's cell holds turns as JSON. Any other text stays text."""
    looks_like_turns = isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']""", value)
    return to_structure(value, "the answer") if looks_like_turns or hasattr(value, "tolist") else value


def _with_rejected_media(rest: dict[str, Any], row: Mapping[str, Any]) -> dict[str, Any]:
    for keys in (IMAGE_KEYS, VIDEO_KEYS):
        if not is_blank(media := row.get(f"rejected_{keys[0]}")):
            rest = {key: value for key, value in rest.items() if key not in keys} | {keys[0]: media}
    return rest


def _with_last_round(conversation: Conversation, answer: Any) -> Conversation:
    """Puts `answer` in place of all that follows the last question."""
    if is_blank(answer):
        return conversation
    turns = as_turns(answer := _cell_as_turns(answer)) or [
        {"role": "assistant", "content": to_text(answer, '"rejected_response"')}
    ]
    prompt = conversation.messages[: last_round_start(conversation.messages)]
    return replace(conversation, messages=(*prompt, *parse_turns(turns, "rejected_response")))


def _prompt_turns(row: Mapping[str, Any]) -> tuple[str, list[Message]]:
    key = next((key for key in (*TURN_KEYS, "prompt") if isinstance(row.get(key), list)), "")
    return key, parse_turns(row[key], key, []) if key else []


def _is_continued_by(row: Mapping[str, Any], turns: list[Message]) -> bool:
    """Tells whether the row's prompt is turns that these follow, as a system prompt alone may be."""
    key, prompt = _prompt_turns(row)
    return key == "prompt" and bool(prompt) and turns[0] != prompt[0] and prompt[-1]["role"] != turns[0]["role"]


def _without_chosen_answer(row: dict[str, Any], chosen: Any) -> dict[str, Any]:
    """Some files repeat the chosen answer at the end of their turns."""
    key, prompt = _prompt_turns(row)
    answer = parse_turns(as_turns(chosen) or [{"role": "assistant", "content": chosen}], "chosen", [])
    if not prompt or prompt[-1]["role"] != "assistant" or answer[0]["role"] != "assistant":
        return row
    if prompt[-1] != answer[-1]:
        raise BadRowError(f'"{key}" ends with an answer that is not the chosen one; end it with the question')
    return row | {key: row[key][:-1]}


def _dialogues_in_texts(*texts: str) -> list[list[dict[str, str]]]:
    """Finds the prompt in two texts that both begin with it."""
    if all(TRANSCRIPT_TURN.match(f"\n\n{text.lstrip()}") for text in texts):
        parts = (TRANSCRIPT_TURN.split(f"\n\n{text.lstrip()}")[1:] for text in texts)
        return [[{"role": role, "content": text} for role, text in zip(it[::2], it[1::2], strict=True)] for it in parts]
    prompt = os.path.commonprefix(texts)  # noqa: RUF071 - these are no paths
    prompt = prompt[: max(map(prompt.rfind, " \n\t")) + 1]  # whole words only
    if not prompt.strip():
        raise BadRowError(
            'the row has no "prompt", and its two texts do not begin alike; add it, or name your column, as in '
            "--columns YOURS=prompt"
        )
    return [
        [{"role": "user", "content": prompt.rstrip()}, {"role": "assistant", "content": text[len(prompt) :]}]
        for text in texts
    ]
