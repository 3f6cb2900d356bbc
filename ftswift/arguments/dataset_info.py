"""Resolving LLaMA-Factory's data set names through its `dataset_info.json`."""

import difflib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ftswift.utils.errors import InputError
from ftswift.utils.json_files import read_json

COLUMN_NAMES = {"prompt": "instruction", "query": "input", "response": "output", "messages": "conversations"}
"""Its names for a row's parts, with the column that each is by default. The others have the same name here."""
KNOWN_TAGS = {
    "role_tag": ("from", "role"),
    "content_tag": ("value", "content"),
    "user_tag": ("human", "user"),
    "assistant_tag": ("gpt", "assistant", "bot", "model"),
    "observation_tag": ("observation", "tool", "function", "tool_response"),
    "function_tag": ("function_call", "tool_call", "function"),
    "system_tag": ("system", "developer"),
}
ENTRY_TYPES = {
    **dict.fromkeys(("columns", "tags"), dict),
    **dict.fromkeys(("file_name", "hf_hub_url", "ms_hub_url", "folder"), str),
}


class DatasetInfo:
    """The data sets of one `dataset_dir`. It gathers the `--columns` that those which were looked up need."""

    def __init__(self, folder: str, *, use_hf: bool, stage: str) -> None:
        self._hub, self._stage = "hf" if use_hf else "ms", stage
        self._file = None if folder == "ONLINE" else Path(folder).expanduser() / "dataset_info.json"
        if self._file and not self._file.is_file():
            raise InputError(f"{self._file} is missing; set dataset_dir to the local folder that has it.")
        self._entries: Mapping[str, Any] = read_json(self._file, "correct it") if self._file else {}
        self._columns: dict[str, str] = {}

    @property
    def columns(self) -> list[str]:
        """The renames for all of them together, or none if every column has its usual name."""
        renames = any(column != target for column, target in self._columns.items())
        return [f"{column}={target}" for column, target in self._columns.items() if renames]

    def locate(self, names: Sequence[str]) -> list[str]:
        """Returns each name's file or hub reference, as `--dataset` takes it."""
        return [self._locate(name, self._file) if self._file else f"{self._hub}:{name}" for name in names]

    def _locate(self, name: str, file: Path) -> str:
        if (entry := self._entries.get(name)) is None:
            nearest = difflib.get_close_matches(name, self._entries, n=1)
            raise InputError(
                f"{file} has no data set {name!r}. " + (f"Did you mean {nearest[0]}?" if nearest else "Add it.")
            )
        where = f"{name!r} in {file}"
        _check_entry(entry, where)
        if entry.get("ranking") and self._stage in ("sft", "pt"):
            raise InputError(f"{where} is preference data; train on it with the stage dpo, kto or rm.")
        for tag, value in (entry.get("tags") or {}).items():
            if value not in KNOWN_TAGS.get(tag, ()):
                raise InputError(f"{where} has the {tag} {value!r}, which is not read; use the usual one in its rows.")
        self._add_columns(entry, where)
        count = f"#{entry['num_samples']}" if entry.get("num_samples") else ""
        for hub in (self._hub, "hf", "ms"):
            if repo := entry.get(f"{hub}_hub_url"):
                address = "/".join(filter(None, (repo, entry.get("folder"))))
                return f"{hub}:{address}:{entry.get('subset') or ''}:{entry.get('split') or ''}".rstrip(":") + count
        if not entry.get("file_name"):
            raise InputError(f"{where} has no file_name, hf_hub_url or ms_hub_url; give one. Scripts are not run.")
        return f"{(file.parent / entry['file_name']).absolute()}{count}"

    def _add_columns(self, entry: Mapping[str, Any], where: str) -> None:
        """Usual names are listed too, so that a spare column that another data set renames cannot replace them."""
        given = {part: column for part, column in (entry.get("columns") or {}).items() if column}
        if entry.get("formatting", "alpaca") != "alpaca":
            parts = {"messages": "conversations"} | given
        elif self._stage == "pt":
            parts = {"text": given.get("prompt", "instruction")}
        else:
            parts = {"prompt": "instruction"} | ({} if entry.get("ranking") else {"response": "output"}) | given
        for part, column in parts.items():
            target = COLUMN_NAMES.get(part, part)
            if self._columns.setdefault(str(column).lower(), target) != target:
                raise InputError(f"{where} reads the column {column!r} as two different parts; rename one.")


def _check_entry(entry: Any, where: str) -> None:
    if not isinstance(entry, Mapping):
        raise InputError(f'{where} is not an object; write it like {{"file_name": "rows.jsonl"}}.')
    for key, kind in ENTRY_TYPES.items():
        if entry.get(key) and not isinstance(entry[key], kind):
            raise InputError(f"{where} has the {key} {entry[key]!r}; give {'text' if kind is str else 'an object'}.")
