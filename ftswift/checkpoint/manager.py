"""`CheckpointManager`: everything that a Trainer does with checkpoints, from resuming to rotation."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ftswift.arguments.trainer import SwiftOptions
from ftswift.checkpoint.engine_state import EngineState
from ftswift.checkpoint.resume.broadcast import broadcast_checkpoint
from ftswift.checkpoint.resume.resume_point import AUTO, ResumePoint, choose_trainer_resume_point, is_in_engine_format
from ftswift.checkpoint.resume.state import ResumeState
from ftswift.checkpoint.run_folder import RunFolder
from ftswift.checkpoint.save.final_model import write_final_model
from ftswift.checkpoint.save.policy import SaveMemory, SavePolicy, choose_save_policy, reads_checkpoints
from ftswift.checkpoint.save.saver import AtomicSaver
from ftswift.checkpoint.save.schedule import SaveSchedule
from ftswift.checkpoint.save.snapshot import Snapshot, Snapshotter
from ftswift.checkpoint.save.stop_signals import StopSignals
from ftswift.checkpoint.save.store import CheckpointStore
from ftswift.checkpoint.save.writer import CheckpointWriter, ModelWriter
from ftswift.checkpoint.weights import StateDict
from ftswift.data.images.processor import VisionProcessor
from ftswift.distributed.engines import main_process_logging
from ftswift.models.source import ModelSource
from ftswift.storage.checkpoint_list import SavedCheckpoint
from ftswift.storage.run_record import RunRecord
from ftswift.utils import compat, disk_space
from ftswift.utils.errors import FtswiftError, InputError, one_line
from ftswift.utils.trainer_protocol import PublicTrainer, Stateful
from ftswift_backends.base import Backend

logger = logging.getLogger(__name__)


class TrainerHooks(NamedTuple):
    """The Trainer's private methods that the manager calls."""

    output_dir: Callable[[Any], str]
    load_rng_state: Callable[[str], None]
    load_best_model: Callable[[], None]
    push_checkpoint: Callable[[str], None]


@dataclass(frozen=True, kw_only=True)
class RunCheckpoints:
    """What a run knows of its checkpoints before its Trainer exists."""

    folder: RunFolder
    """Already open, with the checkpoint to resume chosen and verified."""
    source: ModelSource
    vision: VisionProcessor | None
    current_record: Callable[[], RunRecord]
    has_user_callbacks: bool


class _Session(NamedTuple):
    """The collaborators of one call of `train`."""

    resume: ResumeState
    saver: AtomicSaver
    schedule: SaveSchedule
    policy: SavePolicy


class CheckpointManager:
    """Makes a Trainer's saves atomic and its resumes exact, under any engine.

    Each method that takes a `stock_` callable falls back on it before training, and where the engine's state cannot be
    put in one process's format.
    """

    def __init__(
        self,
        trainer: PublicTrainer,
        hooks: TrainerHooks,
        backend: Backend,
        options: SwiftOptions,
        writer: CheckpointWriter,
        *,
        objective: Stateful | None,
        components: Sequence[Stateful],
        run: RunCheckpoints | None,
    ) -> None:
        self._trainer, self._hooks, self._backend, self._options = trainer, hooks, backend, options
        self._objective, self._components, self._run = objective, components, run
        self._writer = (
            replace(writer, record=run.current_record(), source=run.source, vision=run.vision) if run else writer
        )
        self.engine_state = EngineState(trainer, backend)
        self._session: _Session | None = None
        self._cached_writer: ModelWriter | None = None
        self._is_after_step = False

    @property
    def converts_engine_state(self) -> bool:
        """Whether weights and optimizer state go through `engine_state`, and not through the Trainer's own code."""
        return self.engine_state.is_converted

    @property
    def supplies_state(self) -> bool:
        """Whether a save must take its weights from `weights_to_save`, and leave the optimizer to `save_optimizer`."""
        return self.converts_engine_state or self._snapshot is not None

    @property
    def stream_position(self) -> tuple[int, int] | None:
        """The epochs and batches to skip when a run over data without a length resumes."""
        return self._session.resume.stream_position if self._session else None

    @property
    def finds_norms_by_class(self) -> bool:
        """Whether norm layers are exempt from weight decay by their class, as well as by their name."""
        return self._session is None or self._session.resume.finds_norms_by_class

    def run_training(self, request: Any, trial: Any, stock_train: Callable[[Any], Any]) -> Any:
        """Locks the run's folder, finds the checkpoint that `request` names, and calls `stock_train` with it."""
        backend, trainer = self._backend, self._trainer
        store = self._run.folder.store if self._run else CheckpointStore(Path(self._hooks.output_dir(trial)))
        if backend.manages_state and backend.ranks.on_main_process(
            partial(is_in_engine_format, request, store.run_dir)
        ):
            backend.stock_saves_reason = "the checkpoint to resume is in the engine's own format"
        if backend.stock_saves_reason:
            self._leave_saving_to_the_trainer(request, store)
            return stock_train(request)
        with main_process_logging(backend.ranks), self._open(store, request) as point, ExitStack() as stack:
            resume = ResumeState(
                trainer,
                backend,
                self.engine_state,
                store,
                point,
                self._hooks.load_rng_state,
                self._objective,
                self._components,
            )
            if resume.is_finished:
                output = resume.reopen_finished_run()
                self._require_best_checkpoint()
                if trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint:
                    self._hooks.load_best_model()
                self._write_final_model(store)
                return output
            # Kept while training: what it works out from the model would add to every save's pause.
            stack.enter_context(compat.override_attr(self, "_cached_writer", self._model_writer()))
            signals = StopSignals()
            self._session = session = self._new_session(store, resume, signals)
            with (
                signals.listening(),
                self._with_callbacks(session.resume, session.saver, session.schedule),
                self._finishing_background_save(session.saver),
                compat.override_attr(trainer.args, "eval_on_start", False) if resume.checkpoint else nullcontext(),
            ):
                output = stock_train(str(resume.checkpoint) if resume.checkpoint else None)
            session.schedule.stop_if_signalled()
            signals.raise_again()
            self._write_final_model(store)
            return output

    # Saving

    def after_step(self, stock_log_save_evaluate: Callable[[], None], save_checkpoint: Callable[[], None]) -> None:
        """Lets the Trainer log, validate and save, adds any save that it does not know of, and stops on a signal."""
        if self._session is None:
            stock_log_save_evaluate()
            return
        trainer, schedule = self._trainer, self._session.schedule
        schedule.collect_background_save(wait=False)
        schedule.postpone_until_epoch_end()
        with schedule.surviving_a_failed_save(), compat.override_attr(self, "_is_after_step", True):
            stock_log_save_evaluate()
            if schedule.needs_extra_save():
                save_checkpoint()
                trainer.control = trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
        self._session.saver.finish_save()
        schedule.stop_if_signalled()

    def save_checkpoint(self, stock_save: Callable[[], None], trial: Any) -> None:
        """Saves a checkpoint atomically, then rotates the old ones out.

        A run's last save is in the foreground, and so is one that a user's code asks for itself.
        """
        if (session := self._session) is None:
            stock_save()
            return
        session.schedule.collect_background_save(wait=True)
        in_background = session.policy.in_background and self._is_after_step and not session.schedule.is_last_chance()
        session.saver.save(stock_save, lambda: Path(self._hooks.output_dir(trial)), in_background=in_background)

    def weights_to_save(self, folder: Path) -> StateDict | None:
        """Returns the weights for the Trainer's `_save` to write in `folder`, or None for the live ones."""
        snapshot = self._snapshot
        if snapshot and (snapshot.for_trainer != {} or folder.name == f"checkpoint-{self._trainer.state.global_step}"):
            return snapshot.for_trainer
        return self.engine_state.weights()

    def save_optimizer(self, folder: Path) -> None:
        """Writes the optimizer's and the scheduler's files, unless a checkpoint's snapshot is about to."""
        if self._snapshot is None:
            self.engine_state.save_optimizer(folder)

    def write_model(
        self, folder: Path, state: StateDict | None, stock_save: Callable[[StateDict | None], None]
    ) -> None:
        """Writes the model with its tokenizer and auxiliary files, so that stock libraries load it."""
        trainer = self._trainer
        tokenizer = trainer.data_collator if trainer.processing_class is None else trainer.processing_class
        self._model_writer().write(trainer.args, folder, state, tokenizer, stock_save)

    @contextmanager
    def finalizing(self) -> Iterator[None]:
        """Surrounds the end of training, where under a limit of 1 the Trainer would delete the newest checkpoint."""
        if self._session is not None:
            self._session.schedule.collect_background_save(wait=True)
            self._require_best_checkpoint()
        with compat.override_attr(self._trainer.args, "save_total_limit", None) if self._session else nullcontext():
            yield

    # Loading

    def load_model(self, folder: Path, stock_load: Callable[[], None], *, engine_started: bool) -> None:
        """Loads a resumed checkpoint's weights. An engine that holds them takes them only once it has started."""
        if self._session is None:
            stock_load()
        elif engine_started or not self.converts_engine_state:
            self._session.resume.load_model(folder)

    def load_optimizer(self, checkpoint: str | None, stock_load: Callable[[], None]) -> None:
        """Loads a resumed checkpoint's optimizer and scheduler, and refuses those of another run."""

        def load() -> None:
            if checkpoint is not None and self.engine_state.needs_own_loading(Path(checkpoint)):
                self.engine_state.load_optimizer(Path(checkpoint))
            else:
                stock_load()

        if self._session is None or checkpoint is None:
            load()
        else:
            self._session.resume.load_optimizer(Path(checkpoint), load)

    def load_best_model(self, stock_load: Callable[[], None]) -> None:
        """Verifies the best checkpoint, and loads its weights on every rank."""
        if self._backend.stock_saves_reason:
            stock_load()
            return
        trainer, ranks = self._trainer, self._backend.ranks
        best = Path(trainer.state.best_model_checkpoint)
        if damage := ranks.on_main_process(
            lambda: SavedCheckpoint.from_folder(best).find_damage(only_weights=True) if best.is_dir() else "it is gone"
        ):
            raise FtswiftError(f"The best checkpoint, {best}, cannot be loaded: {damage}. The last one is kept.")
        with broadcast_checkpoint(best, ranks, Path(trainer.args.output_dir), "best", only_weights=True) as folder:
            self.engine_state.load_weights(folder)

    @property
    def _snapshot(self) -> Snapshot | None:
        return self._session.saver.snapshot if self._session else None

    @contextmanager
    def _open(self, store: CheckpointStore, request: Any) -> Iterator[ResumePoint | None]:
        """Only the main process locks the folder and chooses the checkpoint. Each rank gets one that it can read."""
        ranks = self._backend.ranks
        with ExitStack() as stack:
            with ranks.together():
                if ranks.is_main_process:
                    stack.enter_context(store.open())
            point = ranks.on_main_process(partial(self._choose_resume_point, request, store))
            if point:
                copy = broadcast_checkpoint(
                    point.folder, ranks, store.run_dir, "resumed", only_weights=point.only_model
                )
                point = replace(point, saved=replace(point.saved, folder=stack.enter_context(copy)))
            yield point

    def _choose_resume_point(self, request: Any, store: CheckpointStore) -> ResumePoint | None:
        if self._run is not None:
            point = self._run.folder.resumes_from
        else:
            point = choose_trainer_resume_point(request, store, only_model=self._options.resume_only_model)
        if kept := store.begin(point.folder if point and not point.only_model else None):
            logger.info(
                "%s holds an earlier run. Of its checkpoints, %s will be kept.", store.run_dir, " and ".join(kept)
            )
        return point

    def _new_session(self, store: CheckpointStore, resume: ResumeState, signals: StopSignals) -> _Session:
        trainer, options, ranks = self._trainer, self._options, self._backend.ranks
        has_own_optimizer = bool(trainer.optimizer or options.galore_config)
        size = self._model_writer().size(trainer.args, trainer.processing_class, own_optimizer=has_own_optimizer)
        saves = self._run is not None or trainer.args.save_strategy != "no" or options.save_minutes is not None
        model, run = self.engine_state.unwrapped_model(), self._run
        policy = choose_save_policy(
            model,
            options,
            self._backend,
            store,
            SaveMemory.estimate(model, self._backend, only_model=trainer.args.save_only_model),
            # Some trackers have a callback only in the main process.
            needs_foreground=ranks.broadcast(
                run is None or run.has_user_callbacks or reads_checkpoints(trainer.callback_handler.callbacks)
            ),
        )
        if policy.sharded:
            size = replace(size, final_model=size.weights)
        if saves:
            ranks.on_main_process(partial(disk_space.require_space_for_checkpoint, store.run_dir, size))
        snapshotter = Snapshotter(trainer, self._backend, self.engine_state, policy)
        saver = AtomicSaver(
            trainer, ranks, store, snapshotter, resume, size, self._write_arguments, self._hooks.push_checkpoint
        )
        schedule = SaveSchedule(
            trainer, ranks, store.run_dir, size, signals, saver, minutes=options.save_minutes, last_step=saves
        )
        return _Session(resume, saver, schedule, policy)

    @contextmanager
    def _finishing_background_save(self, saver: AtomicSaver) -> Iterator[None]:
        """Lets a save in flight complete, also when training has failed: it is the step to resume from."""
        try:
            yield
        finally:
            if (step := saver.step_in_flight) is not None:
                logger.info("Waiting for the save of step %d.", step)
            if failure := saver.close():
                logger.warning("Step %d could not be saved: %s.", step, one_line(failure))

    def _write_final_model(self, store: CheckpointStore) -> None:
        """A run does this itself, since it may find that it has finished before it has a Trainer."""
        args, state = self._trainer.args, self._trainer.state
        last = state.last_model_checkpoint
        is_final = last and Path(last).name == f"checkpoint-{state.global_step}"
        result = (args.load_best_model_at_end and state.best_model_checkpoint) or (is_final and last)
        if self._run is None and result:
            self._backend.ranks.on_main_process(partial(write_final_model, store, Path(result)))

    def _model_writer(self) -> ModelWriter:
        model, writer = self.engine_state.unwrapped_model(), self._cached_writer
        if writer is None or writer.model is not model:
            writer = self._writer.for_model(model, Path(self._trainer.args.output_dir))
            self._cached_writer = writer if self._cached_writer else None
        return writer

    def _write_arguments(self, folder: Path) -> None:
        self._model_writer().write_arguments(
            self._trainer.args, folder, self._run.current_record() if self._run else None
        )

    @contextmanager
    def _with_callbacks(self, *callbacks: Any) -> Iterator[None]:
        for callback in callbacks:
            self._trainer.add_callback(callback)
        try:
            yield
        finally:
            for callback in callbacks:
                self._trainer.pop_callback(callback)

    def _require_best_checkpoint(self) -> None:
        state = self._trainer.state
        if self._trainer.args.load_best_model_at_end and state.best_global_step and not state.best_model_checkpoint:
            raise FtswiftError(
                f"The best checkpoint, of step {state.best_global_step}, is gone or damaged. The last one is kept."
            )

    def _leave_saving_to_the_trainer(self, request: Any, store: CheckpointStore) -> None:
        options, reason = self._options, self._backend.stock_saves_reason
        self._session = None
        if request == AUTO or options.save_minutes or options.resume_only_model:
            raise InputError(f'"auto", save_minutes and resume_only_model are not offered where {reason}.')
        if options.async_save or options.checkpoint_format == "sharded":
            raise InputError(f"async_save and sharded checkpoints are not offered where {reason}.")
        if self._trainer.args.process_index == 0:
            logger.warning("Checkpoints are the stock Trainer's, and not atomic, because %s.", reason)
            for name in [] if request else store.begin(None):
                store.set_aside(name)
