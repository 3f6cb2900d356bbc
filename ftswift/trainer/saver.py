"""One atomic save: the Trainer writes aside, and the store publishes and rotates."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ftswift import compat
from ftswift.checkpoint import space
from ftswift.checkpoint.catalog import Saved, list_checkpoints
from ftswift.checkpoint.durable import is_storage_failure
from ftswift.checkpoint.manifest import files_in
from ftswift.checkpoint.names import STATE_FILE
from ftswift.checkpoint.store import CheckpointStore, seal
from ftswift.errors import FtswiftError, one_line
from ftswift.trainer.continuity import Continuity
from ftswift.trainer.divergence import refuse_non_finite_weights

logger = logging.getLogger(__name__)

BEST_FIELDS = ("best_metric", "best_global_step", "best_model_checkpoint")


class SaveFailedError(FtswiftError):
    """Nothing was published, and no older checkpoint was touched."""


class Saver(TrainerCallback):
    def __init__(self, trainer: Any, store: CheckpointStore, continuity: Continuity, size: space.Size) -> None:
        self._trainer, self._store, self._continuity = trainer, store, continuity
        self._needed = size.likely
        self._best_on_disk: dict[str, Any] = {}
        self._published: tuple[Path, list[tuple[str, int, int]]] | None = None
        self._pushed: set[str] = set()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._best_on_disk = {name: getattr(state, name) for name in BEST_FIELDS}

    def save(self, write: Callable[[], None], trial: Any) -> None:
        """`write` is the Trainer's own `_save_checkpoint`."""
        trainer, state = self._trainer, self._trainer.state
        refuse_non_finite_weights(trainer.model, state, trainer.args)
        with self._store.opened():
            try:
                folder = self._write_and_publish(write, trial)
            except Exception as error:
                vars(state).update(self._best_on_disk)  # a best that was not saved cannot be loaded
                if not is_storage_failure(error):
                    raise
                raise SaveFailedError(self._explain(error)) from error
            self._best_on_disk = {name: getattr(state, name) for name in BEST_FIELDS}
            state.last_model_checkpoint = str(folder)
            self._published = folder, _stamps(folder)
            self._needed = sum(size for _, size, _ in self._published[1])
            best = [Path(state.best_model_checkpoint).name] if state.best_model_checkpoint else []
            self._store.rotate(trainer.args.save_total_limit, {*best, *self._being_uploaded()})

    def settle(self) -> None:
        """Takes in what subclasses and `on_save` callbacks wrote, which must not pass for damage, and then pushes."""
        if self._published is None:
            return
        (folder, stamps), self._published = self._published, None
        if folder.is_dir() and _stamps(folder) != stamps and (manifest := Saved.at(folder).manifest):
            seal(folder, manifest)
        if folder.is_dir() and self._trainer.args.push_to_hub:
            self._pushed = self._being_uploaded() | {folder.name}
            self._trainer._push_from_checkpoint(str(folder))

    def _write_and_publish(self, write: Callable[[], None], trial: Any) -> Path:
        trainer, args, state = self._trainer, self._trainer.args, self._trainer.state
        name = f"checkpoint-{state.global_step}"
        with self._store.staging() as staging:
            with compat.meanwhile(args, "output_dir", str(staging)), compat.meanwhile(args, "push_to_hub", False):
                staged = Path(trainer._get_output_dir(trial)) / name
                write()
            if state.best_global_step == state.global_step:
                state.best_model_checkpoint = str(self._store.run / name)
                state.save_to_json(str(staged / STATE_FILE))
            trainer._model_writer().write_arguments(args, staged)
            self._continuity.write(staged)
            metric = args.metric_for_best_model and "eval_" + args.metric_for_best_model.removeprefix("eval_")
            return self._store.publish(
                staged, step=state.global_step, resumable=not args.save_only_model, metric=metric
            )

    def _being_uploaded(self) -> set[str]:
        """The stock Trainer's pushes read from the checkpoints themselves. Ours have links of their own."""
        push = getattr(self._trainer, "push_in_progress", None)
        return self._pushed if push is not None and not push.is_done() else set()

    def _explain(self, error: Exception) -> str:
        run, step = self._store.run, self._trainer.state.global_step
        kept = [saved.folder.name for saved in list_checkpoints(run)]
        free = space.free_bytes(run)
        cause = "the disk is full" if free < self._needed else one_line(error, 160)
        return (
            f"Step {step} could not be saved: {cause}. A checkpoint needs about "
            f"{space.show_size(self._needed)}, and {run} has {space.show_size(free)} free. "
            + (f"Older checkpoints are kept, up to {kept[-1]}." if kept else "The run has no checkpoint.")
        )


def _stamps(folder: Path) -> list[tuple[str, int, int]]:
    found = {name: (folder / name).stat() for name in files_in(folder)}
    return [(name, status.st_size, status.st_mtime_ns) for name, status in found.items()]
