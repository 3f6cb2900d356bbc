"""One atomic save: the Trainer writes aside, and the store publishes and rotates."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import SaveStrategy

from ftswift.checkpoint.resume.state import Continuity
from ftswift.checkpoint.save.store import CheckpointStore, FileStamp, file_stamps, write_manifest
from ftswift.storage.checkpoint_list import SavedCheckpoint, list_checkpoints
from ftswift.storage.file_names import RANK0_RNG_FILE, RESUME_STATE_FILE, RNG_FILE, TRAINER_STATE_FILE
from ftswift.storage.manifest import list_checkpoint_files
from ftswift.trainer.callbacks.divergence import check_weights_are_finite
from ftswift.utils import compat, disk_space
from ftswift.utils.durable_writes import is_storage_failure
from ftswift.utils.errors import FtswiftError, one_line
from ftswift_backends.ranks import Ranks

BEST_FIELDS = ("best_metric", "best_global_step", "best_model_checkpoint")


class SaveFailedError(FtswiftError):
    """Nothing was published, and no older checkpoint was touched."""


class Saver(TrainerCallback):
    def __init__(
        self, trainer: Any, store: CheckpointStore, continuity: Continuity, size: disk_space.CheckpointSize
    ) -> None:
        self._trainer, self._store, self._continuity = trainer, store, continuity
        self._ranks: Ranks = trainer._backend.ranks
        self._needed = size.likely
        self._best_on_disk: dict[str, Any] = {}
        self._published: tuple[Path, set[FileStamp]] | None = None
        self._pushed: set[str] = set()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._best_on_disk = {name: getattr(state, name) for name in BEST_FIELDS}

    def save(self, write: Callable[[], None], trial: Any) -> None:
        """`write` is the Trainer's own `_save_checkpoint`. All ranks call this, and it succeeds or fails on all."""
        trainer, state, ranks = self._trainer, self._trainer.state, self._ranks
        with trainer._gathered() as gathered:
            trained = (weight for weight in trainer.model.parameters() if weight.requires_grad)
            weights = trained if gathered is None else gathered.values()
            ranks.on_main_process(partial(check_weights_are_finite, weights, state, trainer.args))
            try:
                folder = self._write_and_publish(write, trial)
            except Exception as error:
                vars(state).update(self._best_on_disk)  # a best that was not saved cannot be loaded
                if not is_storage_failure(error):
                    raise
                raise SaveFailedError(ranks.on_main_process(partial(self._explain, error))) from error
        self._best_on_disk = {name: getattr(state, name) for name in BEST_FIELDS}
        state.last_model_checkpoint = str(folder)
        if ranks.is_main_process:
            self._published = folder, file_stamps(folder)
            self._needed = sum(size for _, size, _ in self._published[1])
            best = [Path(state.best_model_checkpoint).name] if state.best_model_checkpoint else []
            with self._store.open():
                self._store.rotate(trainer.args.save_total_limit, {*best, *self._being_uploaded()})

    def settle(self) -> None:
        """Takes in what subclasses and `on_save` callbacks wrote, which must not pass for damage, and then pushes."""
        if self._published is None:
            return
        (folder, published), self._published = self._published, None
        if (
            folder.is_dir()
            and file_stamps(folder) != published
            and (manifest := SavedCheckpoint.from_folder(folder).manifest)
        ):
            write_manifest(folder, manifest)
        if folder.is_dir() and self._trainer.args.push_to_hub:
            self._pushed = self._being_uploaded() | {folder.name}
            self._trainer._push_from_checkpoint(str(folder))

    def _write_and_publish(self, write: Callable[[], None], trial: Any) -> Path:
        """The other ranks write in folders of their own, and hand what they wrote to the leader."""
        trainer, state, ranks = self._trainer, self._trainer.state, self._ranks
        continuation, name = self._continuity.describe(), f"checkpoint-{state.global_step}"
        with ranks.together(), ExitStack() as stack:
            with ranks.together():
                if ranks.is_main_process:
                    stack.enter_context(self._store.open())
                staging = stack.enter_context(self._store.staging() if ranks.is_main_process else TemporaryDirectory())
            with ranks.together(), self._redirected(str(staging)):
                staged = Path(trainer._get_output_dir(trial)) / name
                write()
                own = (
                    {}
                    if ranks.is_main_process
                    else {file: (staged / file).read_bytes() for file in list_checkpoint_files(staged)}
                )
            if state.best_global_step == state.global_step:
                state.best_model_checkpoint = str(self._store.run_dir / name)
            parts = {file: content for part in ranks.gather_to_main(own) for file, content in part.items()}
            return ranks.on_main_process(
                partial(self._publish, staged, parts | {RESUME_STATE_FILE: continuation.encode()})
            )

    @contextmanager
    def _redirected(self, folder: str) -> Iterator[None]:
        """Without a strategy the Trainer holds no barrier, at which a rank whose write had failed would be missed."""
        args, stand_ins = self._trainer.args, {"output_dir": folder, "push_to_hub": False}
        with ExitStack() as stack:
            for name, value in (
                stand_ins | ({"save_strategy": SaveStrategy.NO} if self._ranks.size > 1 else {})
            ).items():
                stack.enter_context(compat.override_attr(args, name, value))
            yield

    def _publish(self, staged: Path, more_files: dict[str, bytes]) -> Path:
        trainer, args, state = self._trainer, self._trainer.args, self._trainer.state
        if (staged / RANK0_RNG_FILE).is_file():  # for one process to find
            more_files[RNG_FILE] = (staged / RANK0_RNG_FILE).read_bytes()
        for name, content in more_files.items():
            if not (staged / name).exists():
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                (staged / name).write_bytes(content)
        if state.best_global_step == state.global_step:
            state.save_to_json(str(staged / TRAINER_STATE_FILE))
        trainer._model_writer().write_arguments(args, staged)
        metric = args.metric_for_best_model and "eval_" + args.metric_for_best_model.removeprefix("eval_")
        return self._store.publish(staged, step=state.global_step, resumable=not args.save_only_model, metric=metric)

    def _being_uploaded(self) -> set[str]:
        """The stock Trainer's pushes read from the checkpoints themselves. Ours have links of their own."""
        push = getattr(self._trainer, "push_in_progress", None)
        return self._pushed if push is not None and not push.is_done() else set()

    def _explain(self, error: Exception) -> str:
        run, step = self._store.run_dir, self._trainer.state.global_step
        kept = [saved.folder.name for saved in list_checkpoints(run)]
        free = disk_space.free_bytes(run)
        cause = "the disk is full" if free < self._needed else one_line(error, 160)
        return (
            f"Step {step} could not be saved: {cause}. A checkpoint needs about "
            f"{disk_space.format_size(self._needed)}, and {run} has {disk_space.format_size(free)} free. "
            + (f"Older checkpoints are kept, up to {kept[-1]}." if kept else "The run has no checkpoint.")
        )
