"""Choosing and verifying the checkpoint that `resume_from_checkpoint` names."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ftswift.checkpoint.save.store import CheckpointStore
from ftswift.storage.checkpoint_list import (
    SavedCheckpoint,
    best_checkpoint_name,
    is_same_run,
    list_checkpoint_folders,
    list_checkpoints,
)
from ftswift.storage.file_names import ENGINE_STATE_FILES, OPTIMIZER_FILE
from ftswift.storage.hub_checkpoints import fetch_checkpoint, fetch_model
from ftswift.storage.lookup import contains_model, resolve_model_folder, try_read_record
from ftswift.utils.errors import InputError
from ftswift.utils.hubs import is_repo_reference

logger = logging.getLogger(__name__)

AUTO = "auto"


@dataclass(frozen=True)
class ResumePoint:
    """A verified checkpoint to start from, and how much of it to take."""

    saved: SavedCheckpoint
    only_model: bool
    repo: str | None = None
    """Its name on a hub, if it came from one."""
    rows_corrected: bool = False
    """The run's files are the same, but this release makes other training examples of them."""
    validation_corrected: bool = False

    @property
    def folder(self) -> Path:
        """The checkpoint's folder."""
        return self.saved.folder

    def require_optimizer_state(self) -> None:
        """Refuses a checkpoint that has only weights. Only a run with steps left needs more."""
        if not (self.only_model or self.saved.resumable):
            raise InputError(
                f"{self.folder} has no optimizer state: it was saved with --save_only_model. "
                "Name it, and add --resume_only_model to keep its weights and start the schedule again."
            )

    def find_best(self) -> tuple[Path, str | None] | None:
        """Returns the run's best checkpoint so far and any damage to it, or None if the run has none.

        It lies beside the resumed one, which may itself have been renamed.
        """
        state = self.saved.read_state()
        if (name := best_checkpoint_name(state)) is None:
            return None
        best = self.folder if name == f"checkpoint-{state['global_step']}" else self.folder.absolute().parent / name
        return best, SavedCheckpoint.from_folder(best).find_damage(only_weights=True) if best.is_dir() else "it is gone"

    def require_best(self) -> None:
        """Refuses a run that is to end by loading its best checkpoint, if that could then be impossible."""
        found = self.find_best()
        if found is None and (step := self.saved.read_state().get("best_global_step")):
            found = self.folder.parent / f"checkpoint-{step}", "it is gone"  # an earlier resume lost it
        if found and found[1] and not self.validation_corrected:
            raise InputError(
                f"The best checkpoint so far, {found[0]}, cannot be used: {found[1]}. Put it there, or resume with "
                "--load_best_model_at_end false."
            )


def choose_resume_point(request: str, store: CheckpointStore, *, only_model: bool) -> ResumePoint | None:
    """Resolves `auto`, a checkpoint, a run's folder or a repo. Returns None if `auto` finds nothing."""
    if request == AUTO and only_model:
        raise InputError(
            "With --resume_only_model, auto would start afresh at every retry. Name the checkpoint or run."
        )
    if request == AUTO:
        return _newest_intact(store.run_dir, store) or _parent_of(store.run_dir, store)
    if is_repo_reference(request):
        folder = fetch_model(request) if only_model else fetch_checkpoint(request)
        if damage := (saved := SavedCheckpoint.from_folder(folder)).find_damage(only_weights=only_model):
            raise InputError(
                f"The checkpoint from {request} is damaged: {damage}. Name another, as in {request}/checkpoint-N."
            )
        return ResumePoint(saved, only_model, repo=request)
    folder = warm_start_folder(request) if only_model else existing_resume_folder(request)
    named = SavedCheckpoint.from_folder(folder)
    # A run's folder may hold a final model and a state file of its own, beside its checkpoints.
    if not only_model and (point := _newest_intact(folder, store)):
        return point
    if not (named.is_checkpoint or (only_model and contains_model(folder))):
        raise InputError(f"--resume_from_checkpoint {request} holds no checkpoint. Use auto to start if there is none.")
    if damage := named.find_damage(only_weights=only_model):
        advice = "Name the run's folder, or auto, to fall back on an earlier checkpoint"
        raise InputError(f"{folder} is damaged: {damage}. {'Name another checkpoint' if only_model else advice}.")
    newest = [] if only_model else list_checkpoint_folders(store.run_dir)[-1:]
    if folder.resolve().parent == store.run_dir.resolve() and newest and newest[0].folder.name != folder.resolve().name:
        logger.warning("%s is newer, and auto will take it until this run has saved.", newest[0].folder)
    return ResumePoint(named, only_model)


def choose_trainer_resume_point(request: object, store: CheckpointStore, *, only_model: bool) -> ResumePoint | None:
    """Resolves the argument of a user's own `train(resume_from_checkpoint=...)`, where True means `output_dir`."""
    run_dir, earlier = store.run_dir, list_checkpoints(store.run_dir)
    if not request:
        if only_model:
            raise InputError("resume_only_model has no effect without train(resume_from_checkpoint=...).")
        return None
    point = choose_resume_point(str(run_dir if request is True else request), store, only_model=only_model)
    is_from_elsewhere = point and point.folder.absolute().parent.resolve() != run_dir.resolve()
    # A run that came back from a hub or a copy may find its own checkpoints here.
    if point and is_from_elsewhere and earlier and not only_model and not is_same_run(earlier[-1], point.saved):
        raise InputError(f"output_dir {run_dir} holds another run than {point.folder}. Choose another folder.")
    return point


def existing_resume_folder(request: str) -> Path:
    """Returns the local folder that `--resume_from_checkpoint` names, which must exist."""
    if not (folder := Path(request).expanduser()).is_dir():
        raise InputError(f"--resume_from_checkpoint {request}: no such folder. Name a checkpoint, a run, or auto.")
    return folder


def warm_start_folder(request: str) -> Path:
    """Returns the local folder that a warm start takes its weights from: of a run, its best or last checkpoint."""
    if not (folder := Path(request).expanduser()).is_dir():
        raise InputError(f"There is no folder {request} to start from. Name a checkpoint, a run, or hf:owner/name.")
    return resolve_model_folder(folder)


def is_in_engine_format(request: object, run: Path) -> bool:
    """Tells whether `train` was asked to resume what the stock Trainer saved under DeepSpeed or FSDP."""
    if not request:
        return False
    named = run if request is True or request == AUTO else Path(str(request))
    folder = next((saved.folder for saved in reversed(list_checkpoint_folders(named))), named)
    return not (folder / OPTIMIZER_FILE).exists() and any((folder / name).exists() for name in ENGINE_STATE_FILES)


def is_finished(state: dict[str, Any], total_steps: int, patience: int | None) -> bool:
    """Tells whether a saved `trainer_state.json` leaves nothing to do, for this length and early stopping."""
    callbacks = [stored for stored in (state.get("stateful_callbacks") or {}).values() if isinstance(stored, dict)]
    waited = max(
        (each.get("attributes", {}).get("early_stopping_patience_counter", 0) for each in callbacks), default=0
    )
    return state["global_step"] >= total_steps or (patience is not None and waited >= patience)


def _parent_of(run: Path, store: CheckpointStore) -> ResumePoint | None:
    """A warm start that has saved nothing yet starts again from the same weights."""
    if (record := try_read_record(run)) is None or record.parent is None:
        return None
    if not (is_repo_reference(record.parent) or Path(record.parent).expanduser().is_dir()):
        raise InputError(
            f"The run in {run} began from {record.parent}, which is gone, and has saved nothing since. Restore it, "
            "or start again in another --output_dir."
        )
    return choose_resume_point(record.parent, store, only_model=True)


def _own_saves(run: Path) -> list[SavedCheckpoint]:
    """Lists the run's checkpoints, without those of the run before if a warm start has taken the folder over."""
    record = try_read_record(run)
    if record is None or record.parent is None:
        return list_checkpoint_folders(run)
    return [
        saved
        for saved in list_checkpoint_folders(run)
        if (try_read_record(saved.folder) or record).run_id == record.run_id
    ]


def _newest_intact(run: Path, store: CheckpointStore) -> ResumePoint | None:
    skipped: list[tuple[SavedCheckpoint, str]] = []
    point = None
    for saved in reversed(_own_saves(run)):
        if damage := saved.find_damage() if saved.is_checkpoint else "its save was cut short":
            skipped.append((saved, damage))
        else:
            point = ResumePoint(saved, only_model=False)
            break
    if point is None and any(saved.is_checkpoint for saved, _ in skipped):
        damages = "; ".join(f"{saved.folder.name}: {damage}" for saved, damage in skipped)
        raise InputError(
            f"No checkpoint in {run} is whole ({damages}). Restore one from a copy, keep whole weights with "
            "--resume_only_model, or delete them to start again."
        )
    for saved, damage in skipped:
        logger.warning("Skipping %s: %s.", saved.folder, damage)
    if run.resolve() == store.run_dir.resolve():
        store.damaged.update(saved.folder.name for saved, _ in skipped)
    return point
