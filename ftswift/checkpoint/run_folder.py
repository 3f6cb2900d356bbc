"""Choosing a run's folder, and touching it only once nothing else can be refused."""

import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from ftswift.arguments.trainer import SaveOptions
from ftswift.checkpoint.finding import CHECKPOINT_NAME, Checkpoint, find_checkpoint, finished_checkpoints, holds_model
from ftswift.checkpoint.record import RECORD_FILE
from ftswift.errors import InputError

LOG_FILE = "logging.jsonl"
HELD_OUT_FILE = "val_dataset.jsonl"
LOSS_CURVE = "images/loss.png"
RESUME_FILES = ("optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json")


@dataclass(frozen=True)
class RunFolder:
    path: Path
    resumes_from: Checkpoint | None
    replaced: tuple[Path, ...] = ()

    def create(self) -> None:
        for entry in self.replaced:
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            else:
                entry.unlink()
        self.path.mkdir(parents=True, exist_ok=True)


def plan_run_folder(options: SaveOptions, model: str, inputs: Iterable[Path]) -> RunFolder:
    """`inputs` are the files and folders that the run reads, which it must not replace."""
    resumed = _resumable(options.resume_from_checkpoint) if options.resume_from_checkpoint else None
    if options.output_dir is not None:
        path = writable_folder(options.output_dir, "--output_dir")
    else:
        path = resumed.folder.resolve().parent if resumed else writable_folder(_next_version(model), "--output_dir")
    if resumed and path.resolve() == resumed.folder.resolve().parent:
        newest = next(reversed(finished_checkpoints(path)), resumed.folder)
        if newest.resolve() != resumed.folder.resolve():
            raise InputError(
                f"{newest} comes after the checkpoint to resume, and would pass for the result. "
                "Resume that one, or give a new --output_dir."
            )
        return RunFolder(path, resumed)
    if holds_model(path):
        raise InputError(f"--output_dir {path} holds a model's config, which would hide the run; choose another.")
    if not _holds_run(path):
        if (path / HELD_OUT_FILE).exists():
            raise InputError(f"{path / HELD_OUT_FILE} has a name that runs use; choose another --output_dir.")
        return RunFolder(path, resumed)
    if resumed:
        raise InputError(f"--output_dir {path} holds another run than the one to resume; leave the flag out.")
    if not options.overwrite_output_dir:
        raise InputError(
            f"--output_dir {path} already holds a run. Choose another folder, continue it with "
            f"--resume_from_checkpoint {path}, or replace it with --overwrite_output_dir."
        )
    replaced = _run_entries(path)
    for needed in inputs:
        if any(needed.resolve().is_relative_to(entry.resolve()) for entry in replaced):
            raise InputError(f"--overwrite_output_dir would delete {needed}, which this run reads; copy it elsewhere.")
    return RunFolder(path, None, replaced)


def writable_folder(location: str | Path, flag: str) -> Path:
    if re.match(r"\w+://", str(location)) or not str(location).strip():
        raise InputError(f"{flag} {str(location)!r} is not a local path. Write to a folder, or mount the bucket.")
    path = Path(location).expanduser()
    existing = next(place for place in (path, *path.absolute().parents) if os.path.lexists(place))
    if not existing.is_dir():
        raise InputError(f"{flag} {location}: {existing} is not a folder. Choose another.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"{flag} {location}: {existing} cannot be written to. Choose another folder.")
    return path


def _resumable(location: str) -> Checkpoint:
    checkpoint = find_checkpoint(location, flag="--resume_from_checkpoint", prefer_best=False)
    # The Trainer would go on without these in silence, to another result.
    if missing := [name for name in RESUME_FILES if not (checkpoint.folder / name).is_file()]:
        raise InputError(
            f"{checkpoint.folder} cannot be resumed: it has no {missing[0]}. "
            "Name a checkpoint that was saved without --save_only_model."
        )
    return checkpoint


def _next_version(model: str) -> Path:
    parent = Path("output") / (Path(model.rpartition(":")[2]).resolve().name or "model")
    taken = [int(match[1]) for run in parent.glob("v*") if (match := re.match(r"v(\d+)-", run.name))]
    return parent / f"v{max(taken, default=-1) + 1}-{datetime.now():%Y%m%d-%H%M%S}"


def _checkpoint_folders(path: Path) -> list[Path]:
    return [entry for entry in path.glob("checkpoint-*") if CHECKPOINT_NAME.fullmatch(entry.name)]


def _holds_run(path: Path) -> bool:
    return (path / RECORD_FILE).exists() or (path / LOG_FILE).exists() or bool(_checkpoint_folders(path))


def _run_entries(path: Path) -> tuple[Path, ...]:
    files = [path / name for name in (RECORD_FILE, LOG_FILE, HELD_OUT_FILE, LOSS_CURVE)]
    return (
        *_checkpoint_folders(path),
        *filter(Path.exists, files),
        *path.glob("runs/*/events.out.tfevents.*"),
    )
