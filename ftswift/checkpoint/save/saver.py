"""One atomic save: the Trainer writes to a staging folder, then the store publishes it and rotates old checkpoints.

Saves are synchronous. Hashing overlaps the flush, so a thread would gain little, and `on_save` callbacks can rely on
the checkpoint.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import TrainerCallback
from transformers.trainer_utils import SaveStrategy
from typing_extensions import override

from ftswift.checkpoint.engine_state import EngineState
from ftswift.checkpoint.resume.state import ResumeState
from ftswift.checkpoint.save.finite_weights import check_weights_are_finite
from ftswift.checkpoint.save.store import CheckpointStore, FileStamp, file_stamps, write_manifest
from ftswift.storage.checkpoint_list import SavedCheckpoint, list_checkpoints
from ftswift.storage.file_names import RANK0_RNG_FILE, RESUME_STATE_FILE, RNG_FILE, TRAINER_STATE_FILE
from ftswift.storage.manifest import list_checkpoint_files
from ftswift.utils import compat, disk_space
from ftswift.utils.durable_writes import is_storage_failure
from ftswift.utils.errors import FtswiftError, one_line
from ftswift.utils.trainer_protocol import PublicTrainer
from ftswift_backends.ranks import Ranks

BEST_FIELDS = ("best_metric", "best_global_step", "best_model_checkpoint")


class SaveFailedError(FtswiftError):
    """A checkpoint could not be written. Nothing was published, and no older checkpoint was touched."""


class AtomicSaver(TrainerCallback):
    """Saves the checkpoints of one call of `train`, so that each appears whole or not at all."""

    def __init__(
        self,
        trainer: PublicTrainer,
        ranks: Ranks,
        store: CheckpointStore,
        engine_state: EngineState,
        resume_state: ResumeState,
        size: disk_space.CheckpointSize,
        write_arguments: Callable[[Path], None],
        push_checkpoint: Callable[[str], None],
    ) -> None:
        self._trainer, self._ranks, self._store = trainer, ranks, store
        self._engine_state, self._resume_state = engine_state, resume_state
        self._write_arguments, self._push_checkpoint = write_arguments, push_checkpoint
        self._checkpoint_bytes = size.likely
        self._best_on_disk: dict[str, Any] = {}
        self._published: tuple[Path, set[FileStamp]] | None = None
        self._pushed: set[str] = set()

    @override
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._best_on_disk = {name: getattr(state, name) for name in BEST_FIELDS}

    def save(self, stock_save: Callable[[], None], output_dir: Callable[[], Path]) -> None:
        """Saves with the Trainer's own `_save_checkpoint`, which writes under `output_dir()`, then rotates.

        Every rank calls it, and it succeeds or fails on all.
        """
        trainer, state, ranks = self._trainer, self._trainer.state, self._ranks
        with self._engine_state.gathered() as gathered:
            trained = (weight for weight in trainer.model.parameters() if weight.requires_grad)
            weights = trained if gathered is None else gathered.values()
            ranks.on_main_process(partial(check_weights_are_finite, weights, state, trainer.args))
            try:
                folder = self._write_and_publish(stock_save, output_dir)
            except Exception as error:
                vars(state).update(self._best_on_disk)  # a best checkpoint that was not saved cannot be loaded
                if not is_storage_failure(error):
                    raise
                raise SaveFailedError(ranks.on_main_process(partial(self._explain, error))) from error
        self._best_on_disk = {name: getattr(state, name) for name in BEST_FIELDS}
        state.last_model_checkpoint = str(folder)
        if ranks.is_main_process:
            self._published = folder, file_stamps(folder)
            self._checkpoint_bytes = sum(size for _, size, _ in self._published[1])
            best = [Path(state.best_model_checkpoint).name] if state.best_model_checkpoint else []
            with self._store.open():
                self._store.rotate(trainer.args.save_total_limit, {*best, *self._being_uploaded()})

    def finish_save(self) -> None:
        """Adds to the manifest what subclasses and `on_save` callbacks wrote, lest it pass for damage. Then pushes."""
        if self._published is None:
            return
        (folder, stamps), self._published = self._published, None
        if not folder.is_dir():
            return
        if file_stamps(folder) != stamps and (manifest := SavedCheckpoint.from_folder(folder).manifest):
            write_manifest(folder, manifest)
        if self._trainer.args.push_to_hub:
            self._pushed = self._being_uploaded() | {folder.name}
            self._push_checkpoint(str(folder))

    def _write_and_publish(self, stock_save: Callable[[], None], output_dir: Callable[[], Path]) -> Path:
        """The other ranks write in folders of their own, and send what they wrote to the main process."""
        state, ranks = self._trainer.state, self._ranks
        resume_json, name = self._resume_state.to_json(), f"checkpoint-{state.global_step}"
        with ranks.together(), ExitStack() as stack:
            with ranks.together():
                if ranks.is_main_process:
                    stack.enter_context(self._store.open())
                staging = stack.enter_context(self._store.staging() if ranks.is_main_process else TemporaryDirectory())
            with ranks.together(), self._redirected_to(str(staging)):
                staged = output_dir() / name
                stock_save()
                sent = () if ranks.is_main_process else list_checkpoint_files(staged)
                own_files = {file: (staged / file).read_bytes() for file in sent}
            if state.best_global_step == state.global_step:
                state.best_model_checkpoint = str(self._store.run_dir / name)
            files = {file: content for of_rank in ranks.gather_to_main(own_files) for file, content in of_rank.items()}
            files[RESUME_STATE_FILE] = resume_json.encode()
            return ranks.on_main_process(partial(self._publish, staged, files))

    @contextmanager
    def _redirected_to(self, folder: str) -> Iterator[None]:
        """Changes `args.output_dir` itself, so that a subclass's own files are staged too."""
        changes = {"output_dir": folder, "push_to_hub": False}
        if self._ranks.size > 1:  # without a strategy the Trainer holds no barrier, which a failed rank would miss
            changes["save_strategy"] = SaveStrategy.NO
        with ExitStack() as stack:
            for name, value in changes.items():
                stack.enter_context(compat.override_attr(self._trainer.args, name, value))
            yield

    def _publish(self, staged: Path, more_files: dict[str, bytes]) -> Path:
        args, state = self._trainer.args, self._trainer.state
        if (staged / RANK0_RNG_FILE).is_file():  # for a single process to find
            more_files[RNG_FILE] = (staged / RANK0_RNG_FILE).read_bytes()
        for name, content in more_files.items():
            if not (staged / name).exists():
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                (staged / name).write_bytes(content)
        if state.best_global_step == state.global_step:
            state.save_to_json(str(staged / TRAINER_STATE_FILE))
        self._write_arguments(staged)
        metric = args.metric_for_best_model and "eval_" + args.metric_for_best_model.removeprefix("eval_")
        return self._store.publish(staged, step=state.global_step, resumable=not args.save_only_model, metric=metric)

    def _being_uploaded(self) -> set[str]:
        """The stock Trainer's pushes read from the checkpoints themselves. Ours have hard links of their own."""
        push = getattr(self._trainer, "push_in_progress", None)
        return self._pushed if push is not None and not push.is_done() else set()

    def _explain(self, error: Exception) -> str:
        run_dir, step = self._store.run_dir, self._trainer.state.global_step
        kept = [saved.folder.name for saved in list_checkpoints(run_dir)]
        free, needed = disk_space.free_bytes(run_dir), self._checkpoint_bytes
        cause = "the disk is full" if free < needed else getattr(error, "strerror", None) or one_line(error, 160)
        return (
            f"Step {step} could not be saved: {cause}. A checkpoint needs about "
            f"{disk_space.format_size(needed)}, and {run_dir} has {disk_space.format_size(free)} free. "
            + (f"Older checkpoints are kept, up to {kept[-1]}." if kept else "The run has no checkpoint.")
        )
