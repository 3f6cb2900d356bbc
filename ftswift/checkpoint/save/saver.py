"""One atomic save: stage the Trainer's files, write the snapshot, publish the folder, rotate, push.

Training waits for the staging. The rest reads nothing that training changes, so it can run in the background.
"""

import errno
import logging
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import SaveStrategy
from typing_extensions import override

from ftswift.checkpoint.resume.state import ResumeState
from ftswift.checkpoint.save.background import run_in_background
from ftswift.checkpoint.save.snapshot import Snapshot, Snapshotter
from ftswift.checkpoint.save.state_json import TrainerStateWriter
from ftswift.checkpoint.save.store import CheckpointStore, FileStamp, file_stamps, write_manifest
from ftswift.storage.checkpoint_list import SavedCheckpoint, list_checkpoints
from ftswift.storage.file_names import RANK0_RNG_FILE, RESUME_STATE_FILE, RNG_FILE, TRAINER_STATE_FILE
from ftswift.storage.manifest import FileHashes, list_checkpoint_files
from ftswift.utils import compat, disk_space
from ftswift.utils.durable_writes import is_storage_failure
from ftswift.utils.errors import FtswiftError, one_line
from ftswift.utils.trainer_protocol import PublicTrainer
from ftswift_backends.ranks import Ranks

logger = logging.getLogger(__name__)

BEST_FIELDS = ("best_metric", "best_global_step", "best_model_checkpoint")


class SaveFailedError(FtswiftError):
    """A checkpoint could not be written. Nothing was published, and no older checkpoint was touched."""


@dataclass(frozen=True, kw_only=True)
class _Staged:
    """A save whose small files are written, with all that the rest of it needs."""

    folder: Path
    step: int
    best: dict[str, Any]
    snapshot: Snapshot | None
    cleanup: ExitStack


class AtomicSaver(TrainerCallback):
    """Saves the checkpoints of one call of `train`, so that each appears whole or not at all.

    Every rank makes each call, and a save succeeds or fails on all.
    """

    def __init__(
        self,
        trainer: PublicTrainer,
        ranks: Ranks,
        store: CheckpointStore,
        snapshotter: Snapshotter,
        resume_state: ResumeState,
        size: disk_space.CheckpointSize,
        write_arguments: Callable[[Path], None],
        push_checkpoint: Callable[[str], None],
    ) -> None:
        self._trainer, self._ranks, self._store = trainer, ranks, store
        self._snapshotter, self._resume_state = snapshotter, resume_state
        self._write_arguments, self._push_checkpoint = write_arguments, push_checkpoint
        self._state_writer, self._checkpoint_bytes = TrainerStateWriter(), size.likely
        self._best_on_disk: dict[str, Any] = {}
        self._published: tuple[Path, set[FileStamp]] | None = None
        self._pushed: set[str] = set()
        self._background_ranks = ranks
        self._in_flight: _Staged | None = None
        self._outcome: futures.Future[Path] | None = None
        self.snapshot: Snapshot | None = None
        """Set while the Trainer writes, if the weights and optimizer state are not for it to take."""

    @override
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._best_on_disk = _best_fields(state)

    @property
    def step_in_flight(self) -> int | None:
        """The step of a background save whose outcome has not been collected."""
        return self._in_flight.step if self._in_flight else None

    def save(self, stock_save: Callable[[], None], output_dir: Callable[[], Path], *, in_background: bool) -> None:
        """Saves with the Trainer's own `_save_checkpoint`, which writes under `output_dir()`, then rotates.

        No save may be in flight. One `in_background` is only staged, and `finish_save` starts the rest.
        """
        if in_background:  # now, while no rank can have failed
            self._background_ranks = self._ranks.for_background_thread()
        snapshot = self._snapshotter.take(detached=in_background)
        with self._explaining_failure(self._trainer.state.global_step):
            staged = self._stage(snapshot, stock_save, output_dir)
            if in_background:
                self._in_flight = staged
            else:
                self._record(staged, self._publish(staged, self._ranks))

    def finish_save(self) -> None:
        """Goes on with a save once subclasses and `on_save` callbacks have added their files."""
        if self._in_flight is None:
            self._seal_and_push()
        elif self._outcome is None:
            self._outcome = run_in_background(partial(self._publish_and_push, self._in_flight, self._background_ranks))

    def collect(self, *, wait: bool) -> None:
        """Takes the outcome of a background save, if it has one on all ranks or with `wait`. A failure raises."""
        if (staged := self._in_flight) is None:
            return
        self.finish_save()
        outcome = self._outcome
        assert outcome is not None
        if wait:
            futures.wait([outcome])
        elif not all(self._ranks.all_gather(outcome.done())):
            return
        self._in_flight = self._outcome = None
        with self._explaining_failure(staged.step):
            self._record(staged, outcome.result())

    def close(self) -> BaseException | None:
        """Waits for a save that an error in training has left in flight, and returns its failure, if any.

        It needs only the other ranks' background threads, since their main threads may be stuck.
        """
        failure = None
        if self._in_flight is not None:
            self.finish_save()
            assert self._outcome is not None
            if (failure := self._outcome.exception()) is None:
                self._record(self._in_flight, self._outcome.result())
            self._in_flight = self._outcome = None
        self._snapshotter.release()
        return failure

    # In the foreground

    def _stage(
        self, snapshot: Snapshot | None, stock_save: Callable[[], None], output_dir: Callable[[], Path]
    ) -> _Staged:
        """The other ranks write the Trainer's files in folders of their own, and send them to the main process."""
        state, ranks = self._trainer.state, self._ranks
        resume_json, name = self._resume_state.to_json(), f"checkpoint-{state.global_step}"
        with ExitStack() as stack:
            with ranks.together():
                if ranks.is_main_process:
                    stack.enter_context(self._store.open())
                staging = stack.enter_context(self._store.staging() if ranks.is_main_process else TemporaryDirectory())
            with ranks.together(), self._redirected_to(str(staging), snapshot):
                folder = output_dir() / name
                stock_save()
                sent = () if ranks.is_main_process else list_checkpoint_files(folder)
                own_files = {file: (folder / file).read_bytes() for file in sent}
            if state.best_global_step == state.global_step:
                state.best_model_checkpoint = str(self._store.run_dir / name)
            files = {file: content for of_rank in ranks.gather_to_main(own_files) for file, content in of_rank.items()}
            files[RESUME_STATE_FILE] = resume_json.encode()
            ranks.on_main_process(partial(self._add_files, folder, files))
            return _Staged(
                folder=self._store.staging_folder / folder.relative_to(str(staging)),
                step=state.global_step,
                best=_best_fields(state),
                snapshot=snapshot,
                cleanup=stack.pop_all(),
            )

    @contextmanager
    def _redirected_to(self, folder: str, snapshot: Snapshot | None) -> Iterator[None]:
        """Changes `args.output_dir` itself, so that a subclass's own files are staged too."""
        changes = {"output_dir": folder, "push_to_hub": False}
        if self._ranks.size > 1:  # without a strategy the Trainer holds no barrier, which a failed rank would miss
            changes["save_strategy"] = SaveStrategy.NO
        with ExitStack() as stack:
            for name, value in changes.items():
                stack.enter_context(compat.override_attr(self._trainer.args, name, value))
            stack.enter_context(self._state_writer.used_by(self._trainer.state))
            stack.enter_context(compat.override_attr(self, "snapshot", snapshot))
            yield

    def _add_files(self, folder: Path, more_files: dict[str, bytes]) -> None:
        state = self._trainer.state
        if (folder / RANK0_RNG_FILE).is_file():  # for a single process to find
            more_files[RNG_FILE] = (folder / RANK0_RNG_FILE).read_bytes()
        for name, content in more_files.items():
            if not (folder / name).exists():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
        if state.best_global_step == state.global_step:
            self._state_writer.write(state, folder / TRAINER_STATE_FILE)
        self._write_arguments(folder)

    def _record(self, staged: _Staged, folder: Path) -> None:
        self._best_on_disk = staged.best
        self._trainer.state.last_model_checkpoint = str(folder)

    @contextmanager
    def _explaining_failure(self, step: int) -> Iterator[None]:
        state = self._trainer.state
        try:
            yield
        except Exception as error:
            if (state.best_global_step or 0) <= step:  # a best checkpoint that was not saved cannot be loaded
                vars(state).update(self._best_on_disk)
            if not is_storage_failure(error):
                raise
            raise SaveFailedError(self._ranks.on_main_process(partial(self._explain, error, step))) from error

    def _explain(self, error: Exception, step: int) -> str:
        run_dir = self._store.run_dir
        kept = [saved.folder.name for saved in list_checkpoints(run_dir)]
        free, needed = disk_space.free_bytes(run_dir), self._checkpoint_bytes
        is_full = free < needed or (isinstance(error, OSError) and error.errno == errno.ENOSPC)
        cause = "the disk is full" if is_full else getattr(error, "strerror", None) or one_line(error, 160)
        return (
            f"Step {step} could not be saved: {cause}. A checkpoint needs about "
            f"{disk_space.format_size(needed)}, and {run_dir} has {disk_space.format_size(free)} free. "
            + (f"Older checkpoints are kept, up to {kept[-1]}." if kept else "The run has no checkpoint.")
        )

    # In either thread

    def _publish_and_push(self, staged: _Staged, ranks: Ranks) -> Path:
        folder = self._publish(staged, ranks)
        with ranks.together():
            self._seal_and_push()
        return folder

    def _publish(self, staged: _Staged, ranks: Ranks) -> Path:
        # Each step in the block fails on all ranks or on none, so only the clean-up can leave one behind.
        with ranks.together(), staged.cleanup:
            hashes = staged.snapshot.write(staged.folder, ranks) if staged.snapshot else {}
            folder = ranks.on_main_process(partial(self._move_into_run, staged, hashes))
        ranks.on_main_process(partial(self._rotate, folder, staged.best["best_model_checkpoint"]))
        return folder

    def _rotate(self, folder: Path, best: str | None) -> None:
        with _warning_only(folder, "older ones could not be rotated"):
            self._published = folder, file_stamps(folder)
            self._checkpoint_bytes = sum(size for _, size, _ in self._published[1])
            protected = self._being_uploaded() | ({Path(best).name} if best else set())
            with self._store.open():
                self._store.rotate(self._trainer.args.save_total_limit, protected)

    def _move_into_run(self, staged: _Staged, hashes: FileHashes) -> Path:
        args = self._trainer.args
        metric = args.metric_for_best_model and "eval_" + args.metric_for_best_model.removeprefix("eval_")
        return self._store.publish(
            staged.folder, step=staged.step, resumable=not args.save_only_model, metric=metric, hashes=hashes
        )

    def _seal_and_push(self) -> None:
        """Adds to the manifest what was written since the rename, lest it pass for damage. Then pushes."""
        if self._published is None:
            return
        (folder, stamps), self._published = self._published, None
        if not folder.is_dir():
            return
        with _warning_only(folder, "the files that were added to it could not be listed in its manifest"):
            if (now := file_stamps(folder)) != stamps and (manifest := SavedCheckpoint.from_folder(folder).manifest):
                unchanged = {name: manifest.files[name] for name, *_ in now & stamps if name in manifest.files}
                write_manifest(folder, manifest, unchanged)
        if self._trainer.args.push_to_hub:
            self._pushed = self._being_uploaded() | {folder.name}
            with _warning_only(folder, "it could not be pushed"):
                self._push_checkpoint(str(folder))

    def _being_uploaded(self) -> set[str]:
        """The stock Trainer's pushes read from the checkpoints themselves. Ours have hard links of their own."""
        push = getattr(self._trainer, "push_in_progress", None)
        return self._pushed if push is not None and not push.is_done() else set()


@contextmanager
def _warning_only(checkpoint: Path, problem: str) -> Iterator[None]:
    """Once a checkpoint is renamed into the run it counts as saved, whatever the disk does next."""
    try:
        yield
    except Exception as error:
        if not is_storage_failure(error):
            raise
        logger.warning("%s is saved, but %s: %s.", checkpoint, problem, one_line(error))


def _best_fields(state: Any) -> dict[str, Any]:
    return {name: getattr(state, name) for name in BEST_FIELDS}
