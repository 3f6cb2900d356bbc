"""Refuses rows that could be read, but would then train something else than their author meant."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ftswift.data.bad_rows import BadRowError
from ftswift.data.conversation import Message
from ftswift.data.formats.keys import DROP_COLUMN, QUESTION_KEYS, TURN_KEYS
from ftswift.data.formats.messages import parse_turns
from ftswift.data.formats.values import is_blank, normalize_name

PREFERENCE_ERROR = (
    "this is preference data, with a chosen and a rejected answer, which ftswift rlhf trains on; for sft on the "
    "better answer alone, add --columns {}"
)
CHOICE_KEY = re.compile(r"choices|options|(choice|option)[ _]?[a-h1-8]|[a-h]")
OBJECT_PLACEHOLDERS = ("<bbox>", "<ref-object>")


def reject_preference_data(row: Mapping[str, Any]) -> None:
    """Raises for a row that has a rejected answer, or whose answer is marked as a bad one."""
    if keys := [key for key in ("rejected_response", "rejected_messages") if not is_blank(row.get(key))]:
        raise BadRowError(PREFERENCE_ERROR.format(f"{keys[0]}={DROP_COLUMN}"))
    for key in ("label", "kto_tag"):
        zero_is_false = key == "kto_tag" or "completion" in row
        if normalize_name(row.get(key)) in ("false", *["0"] * zero_is_false) and "text" not in row:
            raise BadRowError(
                f"this is preference data, and its {key} marks the answer as a bad one; train with ftswift rlhf "
                f"--rlhf_type kto, remove such rows, or if the {key} means something else, add --columns "
                f"{key}={DROP_COLUMN}"
            )
    if is_blank(row.get("chosen")) or is_blank(row.get("rejected")):
        return
    chosen = [{"role": "assistant", "content": row["chosen"]}]
    if isinstance(row["chosen"], list):
        chosen = parse_turns(row["chosen"], "chosen", [])
    if isinstance(turns := row.get("messages"), list) and parse_turns(turns, "messages", [])[-1:] == chosen[-1:]:
        return  # the file itself says which one to learn
    if any(turn["role"] == "user" for turn in chosen):
        target = "messages"
    else:
        target = "text" if row.keys().isdisjoint((*QUESTION_KEYS, *TURN_KEYS, "input")) else "answer"
    raise BadRowError(PREFERENCE_ERROR.format(f"chosen={target}"))


def reject_unused_choices(row: Mapping[str, Any], used: Collection[str], question: str) -> None:
    """Raises for the choices of a multiple-choice question, unless its text has them too."""
    keys = [key for key in row if key not in used and CHOICE_KEY.fullmatch(key) and not is_blank(row[key])]
    if not (len(keys) > 1 or {"choices", "options"} & set(keys)):
        return
    choices = [choice for key in keys for choice in (row[key] if isinstance(row[key], list) else [row[key]])]
    if not all(str(choice) in question for choice in choices):
        dropped = " ".join(f"'{key}={DROP_COLUMN}'" if " " in key else f"{key}={DROP_COLUMN}" for key in keys)
        raise BadRowError(
            f'the choices in "{keys[0]}" are not in the question, so the model would not see them; write them into '
            f"it, or to train without them, add --columns {dropped}"
        )


def reject_object_placeholders(row: Mapping[str, Any], messages: Sequence[Message]) -> None:
    """Raises for ms-swift's grounding rows. Each model wants boxes in its own notation."""
    if is_blank(row.get("objects")):
        return
    for mark in OBJECT_PLACEHOLDERS:
        if any(mark in (message["content"] or "") for message in messages):
            raise BadRowError(
                f'{mark} would be trained as it stands, since "objects" is not filled in; write each name and box '
                "into the text, in the model's own notation"
            )
