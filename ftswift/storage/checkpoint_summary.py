"""The summary of each checkpoint that `ftswift checkpoints` and `ftswift report` show."""

import math
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from ftswift.storage.checkpoint_list import SavedCheckpoint, list_checkpoint_folders
from ftswift.storage.file_names import TRAINER_STATE_FILE
from ftswift.storage.holds import hold_checkpoint
from ftswift.storage.lookup import best_checkpoint
from ftswift.utils.disk_space import folder_size
from ftswift.utils.errors import InputError
from ftswift.utils.permissions import UnreadableError


@dataclass(frozen=True, kw_only=True)
class CheckpointSummary:
    """One row of the table of checkpoints."""

    folder: Path
    step: int | None
    time: datetime
    size: int
    metric: tuple[str, float] | None
    best: bool
    state: str
    damaged: bool
    unreadable: bool = False

    def as_dict(self) -> dict[str, Any]:
        """Returns it as JSON values, with the metric's name as `metric` and its value as `score`."""
        name, score = self.metric or (None, math.nan)
        converted = {"folder": str(self.folder), "time": self.time.astimezone().isoformat(), "metric": name}
        return vars(self) | converted | {"score": score if math.isfinite(score) else None}


def summarize_checkpoints(location: str, *, verify: bool) -> list[CheckpointSummary]:
    """Summarizes the checkpoints at `location`, a run's folder or one checkpoint, oldest first."""
    folder = Path(location).expanduser()
    if not folder.is_dir():
        raise InputError(f"{location}: no such folder. Name a run's --output_dir or one of its checkpoints.")
    found = list_checkpoint_folders(folder)
    if not found and (only := SavedCheckpoint.from_folder(folder.resolve())).is_checkpoint:
        found = [only]
    if not found:
        raise InputError(f"{location} holds no checkpoint. Name a run's --output_dir or one of its checkpoints.")
    try:
        best = best_checkpoint(found[0].folder.parent)
    except UnreadableError:
        best = None  # that checkpoint's own row says why
    summaries = []
    for saved in found:
        with hold_checkpoint(saved.folder) as is_there:
            if is_there:  # or else a live run has just rotated it out
                summaries.append(_summarize(saved, saved.folder == best, verify))
    return summaries


def _summarize(saved: SavedCheckpoint, best: bool, verify: bool) -> CheckpointSummary:
    try:
        return _summarize_readable(saved, best, verify)
    except UnreadableError as error:
        return CheckpointSummary(
            folder=saved.folder,
            step=saved.step,
            time=datetime.fromtimestamp(saved.time),
            size=sum(entry["size"] for entry in saved.manifest.files.values()) if saved.manifest else 0,
            metric=None,
            best=best,
            state=f"unreadable: {error.path.name} ({error.reason})",
            damaged=False,
            unreadable=True,
        )


def _summarize_readable(saved: SavedCheckpoint, best: bool, verify: bool) -> CheckpointSummary:
    damage = saved.find_damage(hashes=verify) if saved.is_checkpoint else f"{TRAINER_STATE_FILE} is missing"
    notes = [
        "verified" if verify and saved.manifest else "ok",
        *(["no manifest"] if not saved.manifest else []),
        *(["model only"] if not saved.resumable else []),
    ]
    return CheckpointSummary(
        folder=saved.folder,
        step=saved.step,
        time=datetime.fromtimestamp(saved.time),
        size=folder_size(saved.folder),
        metric=_metric(saved),
        best=best,
        state=f"damaged: {damage}" if damage else ", ".join(notes),
        damaged=damage is not None,
    )


def _metric(saved: SavedCheckpoint) -> tuple[str, float] | None:
    """Returns the validation metric at the checkpoint's step, or else the latest training loss."""
    history: list[dict[str, Any]] = (saved.try_read_state() or {}).get("log_history") or []
    name = (saved.manifest and saved.manifest.metric) or "eval_loss"
    scores = [(name, entry[name]) for entry in history if name in entry and entry.get("step") == saved.step]
    losses = [("loss", entry["loss"]) for entry in history if "loss" in entry]
    return next((pair for pair in reversed(scores or losses) if isinstance(pair[1], int | float)), None)
