"""Detects a row's format from its keys, and parses it into a conversation."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from numbers import Number
from pathlib import Path
from typing import Any

from ftswift.data.bad_rows import BadRowError
from ftswift.data.constants import CHANNEL
from ftswift.data.conversation import Conversation, Message, is_trained
from ftswift.data.formats.attachments import ATTACHMENT_KEYS, add_attachments
from ftswift.data.formats.content import content_text, with_image_tags_taken
from ftswift.data.formats.keys import (
    ANSWER_KEYS,
    DROP_COLUMN,
    KNOWN_KEYS,
    PAIR_EXTRAS,
    PAIRS,
    QUESTION_KEYS,
    TURN_KEYS,
    usual_key,
)
from ftswift.data.formats.messages import (
    TURNS_IN_CELL,
    cell_as_turns,
    parse_exchange,
    parse_nonempty_turn,
    parse_turns,
    reject_audio,
)
from ftswift.data.formats.tools import parse_tools
from ftswift.data.formats.unclear_rows import reject_object_placeholders, reject_preference_data, reject_unused_choices
from ftswift.data.formats.values import (
    MAX_CONVERSATION_BYTES,
    MAX_ROW_CHARACTERS,
    TOO_LARGE,
    is_blank,
    normalize_keys,
    normalize_name,
    quoted,
    to_json_value,
    to_text,
)

# Beside `text`, these make it an input with a target, not a document.
TARGET_HINTS = ("label", "labels", "target", "summary", "intent", "input", *ANSWER_KEYS)
MAX_SPARE_CHARACTERS = 200
COLUMNS_ADVICE = "name them, as in --columns YOURS=question OTHER=answer"


@dataclass(frozen=True)
class RowFormat:
    """A row format names the keys that hold the turns, or the question and the answer. With none, it is plain text."""

    turns: str | None = None
    question: str | None = None
    answer: str | None = None

    @property
    def keys(self) -> tuple[str, ...]:
        """The keys that a row of this format must have."""
        return tuple(filter(None, (self.turns, self.question, self.answer))) or ("text",)

    @property
    def used_keys(self) -> tuple[str, ...]:
        """All keys that this format reads, the optional ones included."""
        if self.question is None:
            other_system = ["system_prompt"] * (self.turns != "messages")
            return (*self.keys, "system", *other_system, "tools", "functions") if self.turns else self.keys
        return (*self.keys, *PAIR_EXTRAS, *(["input"] if self.question == "instruction" else []))

    @property
    def is_complete(self) -> bool:
        """Whether the format is complete, rather than a question or an answer alone."""
        return (self.question is None) == (self.answer is None)

    def __str__(self) -> str:
        return "/".join(self.keys)


PLAIN_TEXT = RowFormat()


class RowParser:
    """Parses the rows of one file. The first complete row sets the format, which the others must not contradict."""

    own_keys: tuple[str, ...] = ()
    """The columns that a subclass reads itself, such as a rejected answer."""
    columns_advice = COLUMNS_ADVICE
    """What to do about a table whose header has no known name."""

    def __init__(
        self,
        columns: Mapping[str, str],
        *,
        need_answers: bool,
        folder: Path | None = None,
        keep_columns: Sequence[str] = (),
        keep_unused: bool = False,
    ) -> None:
        self._keep_unused = keep_unused
        self._kept = {normalize_name(name): name for name in keep_columns}
        self._folder = folder or Path.cwd()
        self.format: RowFormat | None = None
        self.renamed: set[str] = set()
        self.unused: set[str] = set()
        self._columns, self._need_answers = columns, need_answers
        self._has_documents: bool | None = None
        self._last_used: set[str] = set()

    def header_score(self, names: Iterable[str]) -> int:
        """Scores a table's row as its header: 2 for a complete format, 1 for one known column, 0 for none."""
        keys = set(map(self._key, names))
        if keys & {*TURN_KEYS, "rejected"} or _has_pair(keys):
            return 2
        return int(bool(keys & {*QUESTION_KEYS, *ANSWER_KEYS, "input", "text"}))

    def has_question_and_answer(self, names: Iterable[str]) -> bool:
        """Tells whether the column names include both a question and an answer."""
        return _has_pair(set(map(self._key, names)))

    def is_known_column(self, name: str) -> bool:
        """Tells whether a column of this name has a meaning here."""
        return name in KNOWN_KEYS or name in self.own_keys or name in self._columns or name in self._kept

    def parse(self, raw_row: Any, origin: str) -> Conversation:
        """Parses one row, or raises `BadRowError`."""
        if not isinstance(raw_row, Mapping):
            raise BadRowError('the row is not a JSON object, such as {"question": "...", "answer": "..."}')
        row, mapped = self._rename_columns(self._with_usual_keys(normalize_keys(raw_row)))
        conversation = self._parse_row(row, mapped, origin)
        if self._keep_unused:
            return replace(conversation, columns=self._unused_columns(row, mapped))
        if self.unused:
            short = {name: row[name] for name in row if name not in self._kept and _is_short(row[name])}
            conversation = replace(conversation, spare_columns=self._unused_columns(short, mapped))
        return replace(conversation, columns=self._kept_columns(row)) if self._kept else conversation

    def _parse_row(self, row: dict[str, Any], mapped: Collection[str], origin: str) -> Conversation:
        """`mapped` are the keys that `--columns` gave. A subclass calls `_parse` for each conversation in the row."""
        # Only both together: one alone may be a conversation that the model is to judge, or to write.
        if all(isinstance(row.get(key), str) and TURNS_IN_CELL.match(row[key]) for key in ("prompt", "completion")):
            row = row | {key: cell_as_turns(row[key]) for key in ("prompt", "completion")}
        return self._parse(row, mapped, origin)

    def _without_own_keys(self, row: dict[str, Any], mapped: Collection[str]) -> tuple[dict[str, Any], set[str]]:
        return {key: value for key, value in row.items() if key not in self.own_keys}, {*mapped} - {*self.own_keys}

    def _key(self, name: str) -> str:
        return self._columns.get(name) or usual_key(name)

    def _with_usual_keys(self, row: dict[str, Any]) -> dict[str, Any]:
        for name in [name for name in row if not self.is_known_column(name)]:
            if (key := usual_key(name)) != name and is_blank(row.get(key)):
                row[key] = row.pop(name)
        return row

    def _unused_columns(self, row: dict[str, Any], mapped: Collection[str]) -> dict[str, Any]:
        """They only identify the row, so one that JSON cannot hold, such as bytes, is left out."""
        used, columns = {*self._last_used, *self.own_keys, *mapped, *ATTACHMENT_KEYS}, {}
        for name in (name for name in row if name not in used):
            with suppress(BadRowError):
                columns[name] = to_json_value(row[name], name)
        is_ours = list(columns) == ["columns"] and isinstance(columns["columns"], dict)  # as `as_row` nests them
        return columns["columns"] if is_ours else columns

    def _kept_columns(self, row: dict[str, Any]) -> dict[str, Any]:
        """A row that ftswift wrote, as in a run's saved validation set, has them under "columns"."""
        values = normalize_keys(row["columns"]) | row if isinstance(row.get("columns"), Mapping) else row
        if CHANNEL in self._kept:
            values = values | {CHANNEL: to_text(values.get(CHANNEL), "the channel") or None}
        if missing := [name for key, name in self._kept.items() if key not in values]:
            raise BadRowError(
                f'the row has no "{missing[0]}", which this kind of training needs; add it, or name your column for '
                f"it, as in --columns YOURS={missing[0]}"
            )
        return {name: to_json_value(values[key], f'"{name}"') for key, name in self._kept.items()}

    def _parse(self, row: dict[str, Any], mapped: Collection[str], origin: str) -> Conversation:
        reject_audio(row)
        reject_preference_data(
            {key: value for key, value in row.items() if key not in self._kept} if self._kept else row
        )
        row_format = self._resolve_format(row, mapped)
        used = {*row_format.used_keys, *(["input"] if row_format.question and "input" in mapped else [])}
        self._last_used = used
        _check_no_input_dropped(row, row_format, mapped, used | self._kept.keys())
        if len(self.unused) < 20:
            self.unused.update(row.keys() - used - ATTACHMENT_KEYS - self._kept.keys())
        if row_format == PLAIN_TEXT:
            return add_attachments(Conversation((), origin, text=self._parse_text(row)), row, (), self._folder)
        images: list[Any] = []
        messages = (
            parse_turns(row.get(row_format.turns), row_format.turns, images)
            if row_format.turns
            else self._parse_pair(
                row, row_format, images, append_input="input" in used and row_format.question != "input"
            )
        )
        reject_object_placeholders(row, messages)
        if row_format.question:
            asked = "".join(message["content"] for message in messages if message["role"] in ("system", "user"))
            reject_unused_choices(row, used | self._kept.keys(), asked)
        roles = {message["role"] for message in messages}
        messages = _with_system_prompt(messages, row, used)
        if self._is_document(messages):
            document = Conversation((), origin, text=self._parse_text({"text": messages[0]["content"]}))
            return add_attachments(document, row, (), self._folder)
        if self._need_answers and not any(map(is_trained, messages)):
            weighted = " of weight 1" if "assistant" in roles else ""
            raise BadRowError(f"the row has no assistant turn{weighted}, so there is nothing to learn; add the answer")
        if not roles - {"assistant"}:
            raise BadRowError("the row has no user turn; add the question")
        tools = row.get("tools") or (row.get("functions") if any("tool_calls" in m for m in messages) else None)
        conversation = Conversation(tuple(messages), origin, parse_tools(tools) or ())
        if (size := _text_bytes(conversation)) > MAX_CONVERSATION_BYTES:
            raise BadRowError(
                f"the conversation has {size:,} bytes of text, past the limit of {MAX_CONVERSATION_BYTES:,}; split it"
            )
        return add_attachments(conversation, row, images, self._folder)

    def _is_document(self, messages: Sequence[Message]) -> bool:
        """Recognizes ms-swift's pre-training row, a lone answer. Among conversations, that is a bad row."""
        is_lone_answer = [list(message) for message in messages] == [["role", "content"]] and is_trained(messages[0])
        if self._has_documents is None:
            self._has_documents = is_lone_answer
        if self._has_documents and not is_lone_answer:
            raise BadRowError(
                "the row is a conversation, but the file began with a lone answer, as pre-training rows are; give that "
                "one its question, or each kind its own file"
            )
        return self._has_documents

    def _rename_columns(self, row: dict[str, Any]) -> tuple[dict[str, Any], Collection[str]]:
        if not (names := self._columns.keys() & row.keys()):
            return row, ()
        self.renamed |= names
        mapped = {self._columns[name]: row[name] for name in sorted(names) if self._columns[name] != DROP_COLUMN}
        if len(mapped) < sum(self._columns[name] != DROP_COLUMN for name in names):
            raise BadRowError("--columns gives two of the row's columns the same name; keep one")
        return {key: value for key, value in row.items() if key not in names} | mapped, mapped.keys()

    def _resolve_format(self, row: dict[str, Any], mapped: Collection[str]) -> RowFormat:
        found, first = _detect_format(row, mapped), self.format
        if first is None:
            if found is None or (found.question is None and found.answer):
                names = ", ".join(map(quoted, list(row)[:8])) or "none"
                wanted = "question" if found else "question and the answer"
                raise BadRowError(f"the columns ({names}) do not say which is the {wanted}; {COLUMNS_ADVICE}")
            self.format = found if found.is_complete else None
            return found
        if found is None or found in (first, PLAIN_TEXT) or (not found.is_complete and first != PLAIN_TEXT):
            if missing := [key for key in first.keys if key not in row and (self._need_answers or key != first.answer)]:
                raise BadRowError(f'the row has no "{missing[0]}", or an empty one, unlike those before it; add it')
            return first
        if first == PLAIN_TEXT or set(first.keys) & set(found.keys):
            raise BadRowError(f"the row is {found}, but the file began as {first}; give each format its own file")
        return found

    def _parse_text(self, row: dict[str, Any]) -> str:
        if not self._need_answers:
            raise BadRowError("the row is plain text, with no question to answer; add --columns text=question")
        if not (text := to_text(row["text"], "the text")).strip():
            raise BadRowError("the text is empty; fill it in or remove the row")
        if len(text) > MAX_ROW_CHARACTERS:
            raise BadRowError(TOO_LARGE)
        return text

    def _parse_pair(
        self, row: dict[str, Any], row_format: RowFormat, images: list[Any], *, append_input: bool
    ) -> list[Message]:
        question, answer = row[row_format.question or ""], row.get(row_format.answer) if row_format.answer else None
        messages = [] if is_blank(row.get("history")) else parse_turns(row["history"], "history", images)
        if row_format.question in TURN_KEYS or (row_format.question == "prompt" and isinstance(question, list)):
            messages += parse_turns(question, row_format.question or "", images)
            # Only the completion is trained.
            messages = [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]
            if answer is None:
                return messages
            turns = as_turns(answer) or (
                answer if isinstance(answer, list) else [{"role": "assistant", "content": answer}]
            )
            return messages + parse_turns(turns, "completion")
        if append_input:
            parts = to_text(question, "the instruction"), to_text(row.get("input"), "the input")
            question = "\n".join(part for part in parts if part.strip())
        question = with_image_tags_taken(question, images) if isinstance(question, str) else question
        if turns := as_turns(answer):
            return [*messages, parse_nonempty_turn("user", question, "the row"), *parse_turns(turns, "completion")]
        if not self._need_answers and not to_text(answer, "the answer").strip():
            return [*messages, parse_nonempty_turn("user", question, "the row")]
        if row_format.answer is None:
            names = ", ".join(map(quoted, list(row)[:8]))
            raise BadRowError(f"the row has no answer among its columns ({names}); add it, or {COLUMNS_ADVICE}")
        messages += parse_exchange(question, answer, "the row")
        if reasoning := to_text(row.get("reasoning_content"), "the reasoning"):
            messages[-1]["reasoning_content"] = reasoning
        return messages


def as_turns(answer: Any) -> list[Any]:
    """Returns an answer that is written as one turn or several, as preference data has them, and [] for any other."""
    turns = answer if isinstance(answer, list) else [answer]
    return turns if all(isinstance(turn, Mapping) and turn.keys() & {"role", "from"} for turn in turns) else []


def _with_system_prompt(messages: list[Message], row: dict[str, Any], used: Collection[str]) -> list[Message]:
    """Puts the row's system prompt first, unless a turn already says the same."""
    for key in ("system", "system_prompt"):
        if (
            key not in used
            or isinstance(row.get(key), bool)
            or not (system := content_text(row.get(key), "the system prompt"))
        ):
            continue
        if not (others := [message["content"].strip() for message in messages if message["role"] == "system"]):
            messages = [{"role": "system", "content": system}, *messages]
        elif system.strip() not in ("", *others):
            raise BadRowError(
                f'the row has two different system prompts, one of them in "{key}"; keep one, or add --columns '
                f"{key}={DROP_COLUMN}"
            )
    return messages


def _text_bytes(conversation: Conversation) -> int:
    """Measures in UTF-8 all that a template may render: turns, reasoning, calls and tools."""
    parts = [*(part for message in conversation.messages for part in message.values()), *conversation.tools]
    return len("".join(map(str, filter(None, parts))).encode(errors="surrogatepass"))


def _is_short(value: Any) -> bool:
    return len(value) <= MAX_SPARE_CHARACTERS if isinstance(value, str) else isinstance(value, Number | date)


def _has_pair(keys: set[str]) -> bool:
    return bool(keys & {*QUESTION_KEYS, "input"} and keys & set(ANSWER_KEYS))


def _check_no_input_dropped(
    row: dict[str, Any], row_format: RowFormat, mapped: Collection[str], used: Collection[str]
) -> None:
    """Raises for an unused column that is probably part of the question or answer. Other spare columns are notes."""
    if ignored := set(mapped) - {*used, *ATTACHMENT_KEYS}:
        raise BadRowError(f"--columns makes a column {min(ignored)!r}, which a row of {row_format} has no use for")
    if row_format.question is None or row_format.question in mapped:
        return
    for key in ("input", "context", *(question for question, answer in PAIRS if answer in used or answer not in row)):
        if key not in used and not is_blank(row.get(key)) and row[key] != row[row_format.question]:
            raise BadRowError(
                f'"{key}" beside "{row_format.question}" may be part of the question; add --columns {key}=input to '
                f"join it on, or {key}={DROP_COLUMN} to drop it"
            )


def _detect_format(row: dict[str, Any], mapped: Collection[str]) -> RowFormat | None:
    """Finds a row's format. Columns that the user named win over those that merely have a known name."""

    def present(keys: Iterable[str]) -> list[str]:
        return [key for key in keys if key in mapped] or [key for key in keys if key in row]

    if "text" in mapped:
        return PLAIN_TEXT
    turn_keys = present(TURN_KEYS)
    if turn_keys and not any(key in mapped for key in (*QUESTION_KEYS, *ANSWER_KEYS)):
        with_turns = [key for key in turn_keys if not isinstance(row[key], str | None) or "[" in (row[key] or "")]
        if with_turns or not present(ANSWER_KEYS):
            return RowFormat(turns=(with_turns or turn_keys)[0])
    answers = present(ANSWER_KEYS)
    is_completion = any(key in mapped for key in answers)  # of the turns, as with --columns chosen=answer
    questions = present(QUESTION_KEYS) or present(["input"]) or turn_keys[:1] * is_completion
    if not questions and "text" in row:
        if hints := [key for key in TARGET_HINTS if key in row]:
            raise BadRowError(
                f'"text" beside "{hints[0]}" may be a question or a document; add --columns text=question '
                f"{hints[0]}=answer, or --columns text=text to pre-train on it"
            )
        return PLAIN_TEXT
    pairs = [pair for pair in PAIRS if pair[0] in questions and pair[1] in answers]
    pairs = pairs or [(question, answer) for question in questions for answer in answers]
    if len(pairs) > 1:
        raise BadRowError(
            f"both {'/'.join(pairs[0])} and {'/'.join(pairs[1])} could be the question and the answer; choose, as in "
            f"--columns {pairs[0][0]}={pairs[0][0]} {pairs[0][1]}={pairs[0][1]}"
        )
    if pairs:
        return RowFormat(None, *pairs[0])
    return RowFormat(None, next(iter(questions), None), next(iter(answers), None)) if questions or answers else None
