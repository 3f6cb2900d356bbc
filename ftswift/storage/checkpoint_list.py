"""Listing a run's checkpoints in the order in which they were saved, and checking each for damage."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path, PureWindowsPath
from typing import Any, Self

from ftswift.storage import structure_check
from ftswift.storage.file_names import (
    CHECKPOINT_NAME,
    LOG_FILE,
    MANIFEST_FILE,
    RECORD_FILE,
    RESUME_FILES,
    RESUME_STATE_FILE,
    TRAINER_STATE_FILE,
    is_weights_file,
)
from ftswift.storage.manifest import DamageError, Manifest
from ftswift.utils.errors import InputError
from ftswift.utils.json_files import read_json
from ftswift.utils.permissions import UnreadableError, reading


@dataclass(frozen=True)
class SavedCheckpoint:
    """A checkpoint folder on disk, with its manifest if ftswift wrote it."""

    folder: Path
    manifest: Manifest | None = None
    manifest_damage: str | None = None
    """Set when ftswift wrote this checkpoint and its manifest is gone or damaged."""
    unreadable: UnreadableError | None = None
    """Set when the folder or its manifest cannot be read, so that nothing is known of it."""

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        """Reads the folder's manifest, if it should have one. A damaged or unreadable one is recorded, not raised."""
        try:
            with reading(folder):
                is_ours = any((folder / name).exists() for name in (MANIFEST_FILE, RESUME_STATE_FILE))
            return cls(folder, Manifest.read(folder) if is_ours else None)
        except DamageError as damage:
            return cls(folder, manifest_damage=str(damage))
        except UnreadableError as error:
            return cls(folder, unreadable=error)

    @property
    def is_checkpoint(self) -> bool:
        """Says whether the folder is a finished save.

        The stock Trainer writes its state file last, so a save that was cut short has none. A folder that cannot be
        read counts, or a resume would pass over it.
        """
        return (
            bool(self.manifest or self.manifest_damage or self.unreadable)
            or (self.folder / TRAINER_STATE_FILE).is_file()
        )

    @property
    def step(self) -> int | None:
        """Returns the global step, from the manifest or else the folder's name."""
        named = CHECKPOINT_NAME.fullmatch(self.folder.name)
        return self.manifest.step if self.manifest else int(named[1]) if named else None

    @property
    def time(self) -> float:
        """Returns when it was saved, in seconds since the epoch."""
        if self.manifest:
            return datetime.fromisoformat(self.manifest.saved_at).timestamp()
        return self.folder.stat().st_mtime

    @property
    def resumable(self) -> bool:
        """Says whether it has the optimizer state that a resume needs."""
        if self.manifest:
            return self.manifest.resumable
        return any((self.folder / name).exists() for name in RESUME_FILES)

    def read_state(self) -> dict[str, Any]:
        """Reads `trainer_state.json`."""
        return read_json(self.folder / TRAINER_STATE_FILE)

    def try_read_state(self) -> dict[str, Any] | None:
        """Reads `trainer_state.json`, or returns None if it is missing or damaged."""
        try:
            return self.read_state()
        except UnreadableError:
            raise
        except InputError:
            return None  # `find_damage` reports it

    def has_intact_file(self, name: str) -> bool:
        """Says whether the manifest lists this file, and its hash still matches."""
        if self.manifest is None or name not in self.manifest.files:
            return False
        try:
            self.manifest.check(self.folder, [name], hashes=True)
        except DamageError:
            return False
        return True

    def find_damage(self, *, hashes: bool = True, only_weights: bool = False) -> str | None:
        """Describes the checkpoint's first damage, or returns None.

        Without `hashes`, only names and sizes are compared. A file that cannot be read is not damaged, and raises
        `UnreadableError`.
        """
        if self.unreadable:
            raise self.unreadable
        try:
            if self.manifest:
                names = [n for n in self.manifest.files if not only_weights or is_weights_file(n)]
                self.manifest.check(self.folder, names, hashes=hashes)
            elif self.manifest_damage and not only_weights:
                return self.manifest_damage
            else:
                structure_check.check(self.folder, contents=hashes, only_weights=only_weights)
        except DamageError as damage:
            return str(damage)
        return None


def list_checkpoint_folders(run: Path) -> list[SavedCheckpoint]:
    """Returns every folder that is named like a checkpoint, finished or not, oldest first."""
    while True:
        named = [path for path in run.glob("checkpoint-*") if CHECKPOINT_NAME.fullmatch(path.name)]
        try:
            return sort_by_save_order([SavedCheckpoint.from_folder(path) for path in named if _is_folder(path)])
        except FileNotFoundError:
            if all(map(os.path.lexists, named)):
                raise
            # A live run has just rotated one out, so it has also saved one that is not in this listing.


def _is_folder(path: Path) -> bool:
    """Says whether the path is a folder, and raises if it is gone."""
    path.lstat()
    return path.is_dir()


def list_checkpoints(run: Path) -> list[SavedCheckpoint]:
    """Returns the run's finished checkpoints, oldest first."""
    return [saved for saved in list_checkpoint_folders(run) if saved.is_checkpoint]


def is_run_folder(folder: Path) -> bool:
    """Says whether the folder has a run's record, log or checkpoints."""
    return (folder / RECORD_FILE).exists() or (folder / LOG_FILE).exists() or bool(list_checkpoints(folder))


def contains_run(folder: Path) -> bool:
    """Says whether the folder holds a run or a part of one, such as a single checkpoint or an export."""
    return (folder / TRAINER_STATE_FILE).exists() or is_run_folder(folder)


def enclosing_checkpoint(path: Path) -> Path | None:
    """Returns the checkpoint that `path` is or lies in, if any. A name that a run may later save under counts too."""
    for folder in (path := path.resolve(), *path.parents):
        if CHECKPOINT_NAME.fullmatch(folder.name) and (
            SavedCheckpoint.from_folder(folder).is_checkpoint or contains_run(folder.parent)
        ):
            return folder
    return None


def sort_by_save_order(found: Sequence[SavedCheckpoint]) -> list[SavedCheckpoint]:
    """Sorts checkpoints from oldest to newest, by their manifests' sequence numbers.

    One without a manifest goes where the newest manifest recorded it, or else by its modification time.
    """
    numbered = sorted(
        ((saved.manifest, saved) for saved in found if saved.manifest),
        key=lambda pair: (pair[0].sequence, pair[1].time),
    )
    recorded = numbered[-1][0].unnumbered if numbered else {}
    others = [saved for saved in found if not saved.manifest]
    times = {saved.folder: saved.time for saved in others}
    # Times that all lie within a second come from a copy or a mount, and say nothing.
    times_are_reliable = bool(times) and max(times.values()) - min(times.values()) >= 1

    def sort_key(saved: SavedCheckpoint) -> tuple[float, ...]:
        if saved.manifest:
            return saved.manifest.sequence, 0, saved.time
        if saved.folder.name in recorded:
            return recorded[saved.folder.name], 1, list(recorded).index(saved.folder.name)
        time = times[saved.folder]
        follows = max((manifest.sequence for manifest, other in numbered if other.time <= time), default=0)
        return follows, 2, time if times_are_reliable else 0, saved.step or 0

    return sorted(found, key=sort_key)


def is_same_run(one: SavedCheckpoint, other: SavedCheckpoint) -> bool:
    """Says whether two checkpoints come from one run, by the losses that both have logged."""
    logs = [(saved.try_read_state() or {}).get("log_history") or [] for saved in (one, other)]
    return all(ours.get("loss") == theirs.get("loss") for ours, theirs in zip(*logs, strict=False))


def best_checkpoint_name(state: dict[str, Any]) -> str | None:
    """Returns the folder name of the best checkpoint in a Trainer's state.

    The path is dropped, so that a run can be moved, even from Windows.
    """
    best = state.get("best_model_checkpoint")
    return PureWindowsPath(best).name if best else None
