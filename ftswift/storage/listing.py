"""What `ftswift checkpoints` shows."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from ftswift.storage.catalog import Saved, list_saved
from ftswift.storage.file_names import STATE_FILE
from ftswift.storage.lookup import best_checkpoint
from ftswift.utils.disk_space import bytes_in
from ftswift.utils.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Entry:
    step: int | None
    time: datetime
    size: int
    metric: tuple[str, float] | None
    best: bool
    state: str
    damaged: bool


def describe_run(location: str, *, verify: bool) -> list[Entry]:
    """Oldest first. `location` is a run's folder, or one checkpoint."""
    folder = Path(location).expanduser()
    if not folder.is_dir():
        raise InputError(f"{location}: no such folder. Name a run's --output_dir or one of its checkpoints.")
    found = list_saved(folder)
    if not found and (only := Saved.at(folder.resolve())).is_checkpoint:
        found = [only]
    if not found:
        raise InputError(f"{location} holds no checkpoint. Name a run's --output_dir or one of its checkpoints.")
    best = best_checkpoint(found[0].folder.parent)
    return [_entry(saved, saved.folder == best, verify) for saved in found]


def _entry(saved: Saved, best: bool, verify: bool) -> Entry:
    fault = saved.fault(hashes=verify) if saved.is_checkpoint else f"{STATE_FILE} is missing"
    notes = [
        "verified" if verify and saved.manifest else "ok",
        *(["no manifest"] if not saved.manifest else []),
        *(["model only"] if not saved.resumable else []),
    ]
    return Entry(
        step=saved.step,
        time=datetime.fromtimestamp(saved.time),
        size=bytes_in(saved.folder),
        metric=_metric(saved),
        best=best,
        state=f"damaged: {fault}" if fault else ", ".join(notes),
        damaged=fault is not None,
    )


def _metric(saved: Saved) -> tuple[str, float] | None:
    """Its step's validation score, or else the latest training loss."""
    history: list[dict[str, Any]] = (saved.readable_state() or {}).get("log_history") or []
    name = (saved.manifest and saved.manifest.metric) or "eval_loss"
    scores = [(name, entry[name]) for entry in history if name in entry and entry.get("step") == saved.step]
    losses = [("loss", entry["loss"]) for entry in history if "loss" in entry]
    return next((pair for pair in reversed(scores or losses) if isinstance(pair[1], int | float)), None)
