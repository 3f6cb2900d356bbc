"""Which keys of a row hold what."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ftswift.data.bad_rows import BadRowError
from ftswift.data.conversation import Conversation, Message, is_trained
from ftswift.data.formats.attachments import ATTACHED_KEYS, BOX_KEYS, IMAGE_KEYS, PLACE_KEYS, attached
from ftswift.data.formats.messages import MEDIA_KEYS, exchange, filled_turn, read_turns, refuse_media
from ftswift.data.formats.tools import read_tools
from ftswift.data.formats.values import (
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    fold,
    folded_keys,
    is_blank,
    plain_json,
    quoted,
    text_of,
)

TURN_KEYS = ("messages", "conversations", "conversation")
PAIRS = (("instruction", "output"), ("query", "response"), ("prompt", "completion"), ("question", "answer"))
QUESTION_KEYS, ANSWER_KEYS = zip(*PAIRS, strict=True)
PAIR_EXTRAS = ("system", "system_prompt", "history", "tools", "reasoning_content")
DROPPED = "_"
TARGETS = (
    *TURN_KEYS,
    *QUESTION_KEYS,
    *ANSWER_KEYS,
    "input",
    "text",
    *PAIR_EXTRAS,
    "images",
    "box",
    *PLACE_KEYS,
    DROPPED,
)
"""What `--columns` may call a column."""
PREFERENCE_KEYS = ("chosen", "rejected", "rejected_response")
KNOWN_KEYS = frozenset({*TARGETS, *PREFERENCE_KEYS, *MEDIA_KEYS, *IMAGE_KEYS} - {DROPPED, *BOX_KEYS, *PLACE_KEYS})
# Beside `text`, these make it an input with a target, not a document.
TARGET_HINTS = ("label", "labels", "target", "summary", "intent", "input", *ANSWER_KEYS)
MAP_THEM = "name them, as in --columns YOURS=question OTHER=answer"
PREFERENCE = (
    "this is preference data, with a chosen and a rejected answer, and sft learns from one answer; to train on the "
    "better one, add --columns {}"
)


@dataclass(frozen=True)
class Shape:
    turns: str | None = None
    question: str | None = None
    answer: str | None = None

    @property
    def keys(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.turns, self.question, self.answer))) or ("text",)

    @property
    def used_keys(self) -> tuple[str, ...]:
        if self.question is None:
            other_system = ["system_prompt"] * (self.turns != "messages")
            return (*self.keys, "system", *other_system, "tools", "functions") if self.turns else self.keys
        return (*self.keys, *PAIR_EXTRAS, *(["input"] if self.question == "instruction" else []))

    @property
    def is_whole(self) -> bool:
        return (self.question is None) == (self.answer is None)

    def __str__(self) -> str:
        return "/".join(self.keys)


TEXT = Shape()


class RowReader:
    """Reads the rows of one file. The first whole row sets the shape, which the others must not contradict."""

    def __init__(
        self,
        columns: Mapping[str, str],
        *,
        need_answers: bool,
        folder: Path | None = None,
        keep_columns: Sequence[str] = (),
    ) -> None:
        self._kept = {fold(name): name for name in keep_columns}
        self._folder = folder or Path.cwd()
        self.shape: Shape | None = None
        self.renamed: set[str] = set()
        self.unused: set[str] = set()
        self._columns, self._need_answers = columns, need_answers

    def header_score(self, names: Iterable[str]) -> int:
        """How well a table's row would do as its header: 0 for not at all."""
        keys = {self._columns.get(name, name) for name in names}
        if keys & {*TURN_KEYS, "rejected"} or _holds_a_pair(keys):
            return 2
        return int(bool(keys & {*QUESTION_KEYS, *ANSWER_KEYS, "input", "text"}))

    def names_a_pair(self, names: Iterable[str]) -> bool:
        return _holds_a_pair({self._columns.get(name, name) for name in names})

    def knows(self, name: str) -> bool:
        return name in KNOWN_KEYS or name in self._columns or name in self._kept

    def conversation(self, given: Any, origin: str) -> Conversation:
        if not isinstance(given, Mapping):
            raise BadRowError('the row is not a JSON object, such as {"question": "...", "answer": "..."}')
        row, mapped = self._renamed(folded_keys(given))
        conversation = self._parse(row, mapped, origin)
        return replace(conversation, columns=self._kept_columns(row)) if self._kept else conversation

    def _kept_columns(self, row: dict[str, Any]) -> dict[str, Any]:
        """A row that ftswift wrote, as in a run's saved validation set, has them under "columns"."""
        values = folded_keys(row["columns"]) | row if isinstance(row.get("columns"), Mapping) else row
        if missing := [name for key, name in self._kept.items() if key not in values]:
            raise BadRowError(
                f'the row has no "{missing[0]}", which this kind of training needs; add it, or name your column for '
                f"it, as in --columns YOURS={missing[0]}"
            )
        return {name: plain_json(values[key], f'"{name}"') for key, name in self._kept.items()}

    def _parse(self, row: dict[str, Any], mapped: Collection[str], origin: str) -> Conversation:
        refuse_media(row)
        _refuse_preferences({key: value for key, value in row.items() if key not in self._kept} if self._kept else row)
        shape = self._shape_of(row, mapped)
        used = {*shape.used_keys, *(["input"] if shape.question and "input" in mapped else [])}
        _refuse_dropping(row, shape, mapped, used | self._kept.keys())
        if len(self.unused) < 20:
            self.unused.update(row.keys() - used - ATTACHED_KEYS - self._kept.keys())
        if shape == TEXT:
            return attached(Conversation((), origin, text=self._document(row)), row, (), self._folder)
        images: list[Any] = []
        messages = (
            read_turns(row.get(shape.turns), shape.turns, images)
            if shape.turns
            else self._pair(row, shape, images, joins="input" in used and shape.question != "input")
        )
        roles = {message["role"] for message in messages}
        system = row.get("system") or (row.get("system_prompt") if "system_prompt" in used else None)
        if "system" not in roles and system is not True and (system := text_of(system, "the system prompt")):
            messages.insert(0, {"role": "system", "content": system})
        if self._need_answers and not any(map(is_trained, messages)):
            weighted = " of weight 1" if "assistant" in roles else ""
            raise BadRowError(f"the row has no assistant turn{weighted}, so there is nothing to learn; add the answer")
        if not roles - {"assistant"}:
            raise BadRowError("the row has no user turn; add the question")
        if sum(len(message["content"] or "") for message in messages) > MAX_ROW_CHARACTERS:
            raise BadRowError(TOO_LARGE)
        tools = row.get("tools") or (row.get("functions") if any("tool_calls" in m for m in messages) else None)
        return attached(Conversation(tuple(messages), origin, read_tools(tools) or ()), row, images, self._folder)

    def _renamed(self, row: dict[str, Any]) -> tuple[dict[str, Any], Collection[str]]:
        if not (names := self._columns.keys() & row.keys()):
            return row, ()
        self.renamed |= names
        mapped = {self._columns[name]: row[name] for name in sorted(names) if self._columns[name] != DROPPED}
        if len(mapped) < sum(self._columns[name] != DROPPED for name in names):
            raise BadRowError("--columns gives two of the row's columns the same name; keep one")
        return {key: value for key, value in row.items() if key not in names} | mapped, mapped.keys()

    def _shape_of(self, row: dict[str, Any], mapped: Collection[str]) -> Shape:
        found, first = _detect(row, mapped), self.shape
        if first is None:
            if found is None or (found.question is None and found.answer):
                names = ", ".join(map(quoted, list(row)[:8])) or "none"
                wanted = "question" if found else "question and the answer"
                raise BadRowError(f"the columns ({names}) do not say which is the {wanted}; {MAP_THEM}")
            self.shape = found if found.is_whole else None
            return found
        if found is None or found in (first, TEXT) or (not found.is_whole and first != TEXT):
            if missing := [key for key in first.keys if key not in row and (self._need_answers or key != first.answer)]:
                raise BadRowError(f'the row has no "{missing[0]}", or an empty one, unlike those before it; add it')
            return first
        if first == TEXT or set(first.keys) & set(found.keys):
            raise BadRowError(f"the row is {found}, but the file began as {first}; give each shape its own file")
        return found

    def _document(self, row: dict[str, Any]) -> str:
        if not self._need_answers:
            raise BadRowError("the row is plain text, with no question to answer; add --columns text=question")
        if not (text := text_of(row["text"], "the text")).strip():
            raise BadRowError("the text is empty; fill it in or remove the row")
        if len(text) > MAX_ROW_CHARACTERS:
            raise BadRowError(TOO_LARGE)
        return text

    def _pair(self, row: dict[str, Any], shape: Shape, images: list[Any], *, joins: bool) -> list[Message]:
        question, answer = row[shape.question or ""], row.get(shape.answer) if shape.answer else None
        messages = [] if is_blank(row.get("history")) else read_turns(row["history"], "history", images)
        if shape.question == "prompt" and isinstance(question, list):  # only the completion is to be learnt
            messages += read_turns(question, "prompt", images)
            messages = [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]
            if answer is None:
                return messages
            turns = answer if isinstance(answer, list) else [{"role": "assistant", "content": answer}]
            return messages + read_turns(turns, "completion")
        if joins:
            parts = text_of(question, "the instruction"), text_of(row.get("input"), "the input")
            question = "\n".join(part for part in parts if part.strip())
        if not self._need_answers and not text_of(answer, "the answer").strip():
            return [*messages, filled_turn("user", question, "the row")]
        if shape.answer is None:
            names = ", ".join(map(quoted, list(row)[:8]))
            raise BadRowError(f"the row has no answer among its columns ({names}); add it, or {MAP_THEM}")
        messages += exchange(question, answer, "the row")
        if reasoning := text_of(row.get("reasoning_content"), "the reasoning"):
            messages[-1]["reasoning_content"] = reasoning
        return messages


def _holds_a_pair(keys: set[str]) -> bool:
    return bool(keys & {*QUESTION_KEYS, "input"} and keys & set(ANSWER_KEYS))


def _refuse_dropping(row: dict[str, Any], shape: Shape, mapped: Collection[str], used: Collection[str]) -> None:
    """Most spare columns are notes. These would be part of the question or answer."""
    if ignored := set(mapped) - {*used, *ATTACHED_KEYS}:
        raise BadRowError(f"--columns makes a column {min(ignored)!r}, which a row of {shape} has no use for")
    if shape.question is None or shape.question in mapped:
        return
    for key in ("input", "context", *(question for question, answer in PAIRS if answer in used or answer not in row)):
        if key not in used and not is_blank(row.get(key)) and row[key] != row[shape.question]:
            raise BadRowError(
                f'"{key}" beside "{shape.question}" may be part of the question; add --columns {key}=input to join '
                f"it on, or {key}={DROPPED} to drop it"
            )


def _detect(row: dict[str, Any], mapped: Collection[str]) -> Shape | None:
    """Columns that the user named win over those that merely have a known name."""

    def present(keys: Iterable[str]) -> list[str]:
        return [key for key in keys if key in mapped] or [key for key in keys if key in row]

    if "text" in mapped:
        return TEXT
    lists = present(TURN_KEYS)
    if lists and not any(key in mapped for key in (*QUESTION_KEYS, *ANSWER_KEYS)):
        holding_turns = [key for key in lists if not isinstance(row[key], str | None) or "[" in (row[key] or "")]
        if holding_turns or not present(ANSWER_KEYS):
            return Shape(turns=(holding_turns or lists)[0])
    questions, answers = present(QUESTION_KEYS) or present(["input"]), present(ANSWER_KEYS)
    if not questions and "text" in row:
        if hints := [key for key in TARGET_HINTS if key in row]:
            raise BadRowError(
                f'"text" beside "{hints[0]}" may be a question or a document; add --columns text=question '
                f"{hints[0]}=answer, or --columns text=text to pre-train on it"
            )
        return TEXT
    pairs = [pair for pair in PAIRS if pair[0] in questions and pair[1] in answers]
    pairs = pairs or [(question, answer) for question in questions for answer in answers]
    if len(pairs) > 1:
        raise BadRowError(
            f"both {'/'.join(pairs[0])} and {'/'.join(pairs[1])} could be the question and the answer; choose, as in "
            f"--columns {pairs[0][0]}={pairs[0][0]} {pairs[0][1]}={pairs[0][1]}"
        )
    if pairs:
        return Shape(None, *pairs[0])
    return Shape(None, next(iter(questions), None), next(iter(answers), None)) if questions or answers else None


def _refuse_preferences(row: dict[str, Any]) -> None:
    if not is_blank(row.get("rejected_response")):
        raise BadRowError(PREFERENCE.format(f"rejected_response={DROPPED}"))
    if fold(row.get("label")) in ("false", *["0"] * ("completion" in row)) and "text" not in row:
        raise BadRowError(
            "this is preference data, and its label marks the answer as a bad one; remove such rows, or if the label "
            f"means something else, add --columns label={DROPPED}"
        )
    if not (is_blank(row.get("chosen")) or is_blank(row.get("rejected"))):
        turns = row.get("messages")
        if isinstance(turns, list) and turns and read_turns(turns, "messages")[-1:] == _last_turn(row["chosen"]):
            return  # the file itself says which one to learn
        whole = isinstance(row["chosen"], list) and len(row["chosen"]) > 1
        raise BadRowError(PREFERENCE.format("chosen=messages" if whole else "chosen=answer"))


def _last_turn(chosen: Any) -> list[Message]:
    return read_turns(chosen, "chosen")[-1:] if isinstance(chosen, list) else [{"role": "assistant", "content": chosen}]
