"""Two workloads whose rows share prefixes as a tree, made from the others."""

import json
from collections.abc import Callable
from pathlib import Path

Messages = list[dict[str, str]]
OPENINGS = ("You work for a high-street bank.", "This is the help desk of a card issuer.")


def one_row_a_turn(rows: list[Messages]) -> list[Messages]:
    """Splits each dialogue into one row for each answer, ending at that answer."""
    return [row[: index + 1] for row in rows for index, message in enumerate(row) if message["role"] == "assistant"]


def several_prompts(rows: list[Messages]) -> list[Messages]:
    """Gives the rows, in turn, long system prompts that differ from their first word."""
    return [
        [system | {"content": f"{OPENINGS[index % len(OPENINGS)]} {system['content']}"}, *rest]
        for index, (system, *rest) in enumerate(rows)
    ]


DERIVED: dict[str, tuple[str, Callable[[list[Messages]], list[Messages]]]] = {
    "turns": ("dialogues", one_row_a_turn),
    "prompts": ("intents", several_prompts),
}
LAST_ANSWER_ONLY = {"turns"}


def source_of(folder: Path, workload: str) -> Path:
    """Returns the data file that a workload is read or derived from."""
    return folder / f"{DERIVED[workload][0] if workload in DERIVED else workload}.jsonl"


def file_of(folder: Path, workload: str, scratch: Path) -> Path:
    """Returns a workload's data file, writing it to `scratch` if it is derived."""
    source = source_of(folder, workload)
    if workload not in DERIVED:
        return source
    rows = [json.loads(line)["messages"] for line in source.read_bytes().splitlines() if line.strip()]
    made = scratch / f"{workload}.jsonl"
    made.write_text("".join(json.dumps({"messages": row}) + "\n" for row in DERIVED[workload][1](rows)))
    return made
