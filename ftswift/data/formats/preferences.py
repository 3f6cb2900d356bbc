"""Parses preference data, in ms-swift's, TRL's and LLaMA-Factory's shapes and as a spreadsheet has it."""

import math
import os
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from typing_extensions import override

from ftswift.data.bad_rows import BadRowError
from ftswift.data.conversation import Conversation, Message, last_round_start
from ftswift.data.formats.attachments import ATTACHMENT_KEYS, IMAGE_KEYS, VIDEO_KEYS
from ftswift.data.formats.keys import DROP_COLUMN, PAIR_EXTRAS, PREFERENCE_KEYS, QUESTION_KEYS, TURN_KEYS
from ftswift.data.formats.messages import cell_as_turns, parse_turns
from ftswift.data.formats.row_parser import RowParser, as_turns
from ftswift.data.formats.values import is_blank, normalize_name, quoted, to_text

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

    columns_advice = "name them, as in --columns YOURS=prompt BETTER=chosen WORSE=rejected"
    own_keys: tuple[str, ...] = PAIR_KEYS

    @override
    def has_question_and_answer(self, names: Iterable[str]) -> bool:
        keys = list(map(self._key, names))
        return "rejected" in keys or super().has_question_and_answer(keys)

    @override
    def _parse_row(self, row: dict[str, Any], mapped: Collection[str], origin: str) -> Conversation:
        row = with_cells_as_turns(row)
        if _has_value(row, "chosen") and not _has_value(row, "rejected") and "rejected_response" in row:
            row["rejected"] = row.pop("rejected_response")
        rest, mapped = self._without_own_keys(row, mapped)
        if _has_value(row, "chosen") and not (self._need_answers or _has_value(row, "rejected")):
            return self._parse_side(_without_chosen_answer(rest, row["chosen"]), mapped, row["chosen"], origin)
        if _has_value(row, "chosen") or _has_value(row, "rejected"):
            chosen, rejected = self._parse_both(row, rest, mapped, origin)
        elif not any(_has_value(row, key) for key in REJECTED_KEYS):
            if not self._need_answers:  # a reward model can score one conversation alone
                return self._parse(rest, mapped, origin)
            names = ", ".join(map(quoted, list(row)[:8]))
            raise BadRowError(
                f"the row has no rejected answer among its columns ({names}); name them, as in --columns GOOD=chosen "
                "BAD=rejected. For answers that are each marked good or bad, use --rlhf_type kto"
            )
        else:
            chosen = self._parse(rest, mapped, origin)
            with _naming_rejected_side():
                rejected = self._parse_rejected(row, _with_rejected_media(rest, row), mapped, origin)
        for side in (chosen, rejected):
            require_final_answer(side)
        margin = {} if is_blank(row.get("margin")) else {"margin": parse_number(row["margin"], '"margin"')}
        return replace(chosen, rejected=rejected, extras=margin)

    def _parse_rejected(
        self, row: dict[str, Any], rest: dict[str, Any], mapped: Collection[str], origin: str
    ) -> Conversation:
        if _has_value(row, "rejected_messages"):
            return self._parse_dialogue(rest, row["rejected_messages"], origin)
        if _is_whole_conversation(row.get("rejected_response")):
            raise BadRowError(
                '"rejected_response" begins with a question or a system prompt; give it only the answer, or if it is '
                "the whole conversation, add --columns rejected_response=rejected_messages"
            )
        side = self._parse(rest, mapped, origin)
        return _with_last_round(side, row["rejected_response"]) if _has_value(row, "rejected_response") else side

    def _parse_both(
        self, row: dict[str, Any], rest: dict[str, Any], mapped: Collection[str], origin: str
    ) -> tuple[Conversation, Conversation]:
        if missing := [key for key in ("chosen", "rejected") if not _has_value(row, key)]:
            raise BadRowError(f'the row has no "{missing[0]}", or an empty one; fill it in or remove the row')
        chosen, rejected = row["chosen"], row["rejected"]
        if all(is_blank(rest.get(key)) for key in PROMPT_KEYS) and not (as_turns(chosen) and as_turns(rejected)):
            texts = to_text(chosen, '"chosen"'), to_text(rejected, '"rejected"')
            chosen, rejected = _transcripts(*texts) or self._split_at_shared_start(rest, *texts)
        rest = _without_chosen_answer(rest, chosen)
        chosen_side = self._parse_side(rest, mapped, chosen, origin)
        with _naming_rejected_side():
            return chosen_side, self._parse_side(_with_rejected_media(rest, row), mapped, rejected, origin)

    def _split_at_shared_start(self, rest: dict[str, Any], *texts: str) -> list[list[dict[str, str]]]:
        """Finds the prompt in two texts that both begin with it. Two answers may begin alike too, so the row must have
        no other place for a prompt.
        """
        if key := next((key for key in PROMPT_KEYS if key in rest), self.format and self.format.question):
            raise BadRowError(f'the row has no "{key}", or an empty one; fill it in or remove the row')
        for key in sorted(rest.keys() - {*PAIR_EXTRAS, *ATTACHMENT_KEYS, *self._kept}):
            if _may_be_prompt(rest[key]):
                raise BadRowError(
                    f'the row has no "prompt"; if {quoted(key)} is that, add --columns {shlex.quote(f"{key}=prompt")}, '
                    f"or if both texts begin with the prompt, {shlex.quote(f'{key}={DROP_COLUMN}')}"
                )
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

    def _parse_side(self, row: dict[str, Any], mapped: Collection[str], answer: Any, origin: str) -> Conversation:
        if _is_whole_conversation(answer) and not _is_continued_by(row, turns := parse_turns(answer, "chosen", [])):
            _require_prompt_repeated(row, turns)
            return self._parse_dialogue(row, answer, origin)
        return self._parse(row | {"answer": answer}, {*mapped, "answer"}, origin)

    def _parse_dialogue(self, row: dict[str, Any], turns: Any, origin: str) -> Conversation:
        kept = {key: value for key, value in row.items() if key not in (*PROMPT_KEYS, *self._answer_keys())}
        return self._parse(kept | {"messages": turns}, {"messages"}, origin)

    def _answer_keys(self) -> tuple[str, ...]:
        return (self.format.answer, "history") if self.format and self.format.answer else ()


class RatedParser(PairParser):
    """Parses KTO's rows: an answer with a label that says whether it is good. A pair counts as one of each."""

    columns_advice = "name them, as in --columns YOURS=prompt OTHER=completion RATING=label"
    own_keys = (*PAIR_KEYS, *RATING_KEYS)

    @override
    def _parse_row(self, row: dict[str, Any], mapped: Collection[str], origin: str) -> Conversation:
        if any(_has_value(row, key) for key in ("rejected", *REJECTED_KEYS)):
            return super()._parse_row(row, mapped, origin)
        key = next((key for key in RATING_KEYS if normalize_name(row.get(key)) not in ("none", "")), None)
        if key is None:
            raise BadRowError(
                'the row has no "label" to say whether its answer is good; add true or false, or name your column, as '
                "in --columns YOURS=label"
            )
        if (is_good := RATINGS.get(normalize_name(row[key]))) is None:
            raise BadRowError(f'"{key}" is {quoted(row[key])}; write true for a good answer, and false for a bad one')
        conversation = self._parse(*self._without_own_keys(with_cells_as_turns(row), mapped), origin)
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


def with_cells_as_turns(row: Mapping[str, Any]) -> dict[str, Any]:
    """Parses each cell that may hold turns."""
    keys = (*TURN_KEYS, "prompt", "completion", *PREFERENCE_KEYS)
    return {key: cell_as_turns(value) if key in keys else value for key, value in row.items()}


def _has_value(row: Mapping[str, Any], key: str) -> bool:
    """An answer may be `[]`, `null` or false, which in any other column mean that it is empty."""
    if key in PREFERENCE_KEYS and isinstance(row.get(key), str | bool):
        return bool(str(row[key]).strip())
    return not is_blank(row.get(key))


@contextmanager
def _naming_rejected_side() -> Iterator[None]:
    try:
        yield
    except BadRowError as error:
        raise BadRowError(f"on the rejected side, {error}") from error


def _is_whole_conversation(answer: Any) -> bool:
    turns = parse_turns(answer, "chosen", []) if isinstance(answer, list) and as_turns(answer) else []
    return bool(turns) and turns[0]["role"] in ("system", "user")


def _may_be_prompt(value: Any) -> bool:
    """Tells turns and sentences from an id or a tag. Chinese and Japanese have no spaces."""
    if isinstance(value, str):
        return len(value.split()) > 1 or not value.isascii()
    return bool(as_turns(value))


def _with_rejected_media(rest: dict[str, Any], row: Mapping[str, Any]) -> dict[str, Any]:
    for keys in (IMAGE_KEYS, VIDEO_KEYS):
        if not is_blank(media := row.get(f"rejected_{keys[0]}")):
            rest = {key: value for key, value in rest.items() if key not in keys} | {keys[0]: media}
    return rest


def _with_last_round(conversation: Conversation, answer: Any) -> Conversation:
    """Puts `answer` in place of all that follows the last question."""
    turns = as_turns(answer) or [{"role": "assistant", "content": to_text(answer, '"rejected_response"')}]
    prompt = conversation.messages[: last_round_start(conversation.messages)]
    return replace(conversation, messages=(*prompt, *parse_turns(turns, "rejected_response")))


def _prompt_turns(row: Mapping[str, Any]) -> tuple[str, list[Message]]:
    key = next((key for key in (*TURN_KEYS, "prompt") if isinstance(row.get(key), list)), "")
    return key, parse_turns(row[key], key, []) if key else []


def _is_continued_by(row: Mapping[str, Any], turns: list[Message]) -> bool:
    """Tells whether the row's prompt is turns that these follow, as a system prompt alone may be."""
    key, prompt = _prompt_turns(row)
    return key == "prompt" and bool(prompt) and turns[0] != prompt[0] and prompt[-1]["role"] != turns[0]["role"]


def _require_prompt_repeated(row: Mapping[str, Any], turns: list[Message]) -> None:
    """A whole conversation stands in for the row's prompt, which must not lose a system prompt by that."""
    key, prompt = _prompt_turns(row)
    if prompt and prompt[0]["role"] == "system" and prompt[0] != turns[0]:
        raise BadRowError(
            f'the answer is a whole conversation, without the system prompt of "{key}"; give it only the answer, or '
            f"add --columns {key}={DROP_COLUMN}"
        )


def _without_chosen_answer(row: dict[str, Any], chosen: Any) -> dict[str, Any]:
    """Some files repeat the chosen answer at the end of their turns."""
    key, prompt = _prompt_turns(row)
    answer = parse_turns(as_turns(chosen) or [{"role": "assistant", "content": chosen}], "chosen", [])
    if not prompt or prompt[-1]["role"] != "assistant" or answer[0]["role"] != "assistant":
        return row
    if prompt[-1] != answer[-1]:
        raise BadRowError(f'"{key}" ends with an answer that is not the chosen one; end it with the question')
    return row | {key: row[key][:-1]}


def _transcripts(*texts: str) -> list[list[dict[str, str]]]:
    """Returns the turns of texts that all have speakers' marks, and [] for any others."""
    texts = tuple(f"\n\n{text.lstrip()}" for text in texts)
    parts = [TRANSCRIPT_TURN.split(text)[1:] for text in texts] if all(map(TRANSCRIPT_TURN.match, texts)) else []
    return [[{"role": role, "content": text} for role, text in zip(it[::2], it[1::2], strict=True)] for it in parts]
