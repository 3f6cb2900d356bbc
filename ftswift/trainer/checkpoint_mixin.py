"""The part of `SwiftMixin` that saves and resumes."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ftswift.arguments.trainer import SwiftOptions
from ftswift.checkpoint.resume.broadcast import broadcast_checkpoint
from ftswift.checkpoint.resume.resume_point import AUTO, ResumePoint, choose_resume_point, is_engines_own
from ftswift.checkpoint.resume.state import Continuity
from ftswift.checkpoint.save.saver import Saver
from ftswift.checkpoint.save.schedule import SaveSchedule
from ftswift.checkpoint.save.stop_signals import StopSignals
from ftswift.checkpoint.save.store import CheckpointStore
from ftswift.checkpoint.save.writer import CheckpointWriter, ModelWriter
from ftswift.distributed.engines import main_process_logging
from ftswift.storage.checkpoint_list import SavedCheckpoint, is_same_run, list_checkpoints
from ftswift.trainer.dataloader_workers import protect_workers
from ftswift.trainer.engine_mixin import EngineMixin
from ftswift.utils import compat, disk_space
from ftswift.utils.errors import FtswiftError, InputError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Keepers:
    """What looks after the checkpoints of one call of `train`."""

    continuity: Continuity
    saver: Saver
    schedule: SaveSchedule


class CheckpointMixin(EngineMixin):
    _options: SwiftOptions
    _writer: CheckpointWriter
    _keepers: _Keepers | None = None
    """None until training begins, and when the engine leaves the saving to the stock Trainer."""
    _writer_in_training: ModelWriter | None = None
    _always_saves_last_step = False

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any) -> Any:
        """`resume_from_checkpoint` is a checkpoint, a run's folder, True for `output_dir`, or "auto"."""
        backend, store, signals = self._backend, self._store_for(trial), StopSignals()
        if backend.manages_state and backend.ranks.on_main_process(
            partial(is_engines_own, resume_from_checkpoint, store.run_dir)
        ):
            backend.stock_saves_reason = "the checkpoint to resume is in the engine's own format"
        if backend.stock_saves_reason:
            self._leave_saving_to_the_trainer(resume_from_checkpoint, store)
            return super().train(resume_from_checkpoint, trial, *args, **kwargs)
        with (
            main_process_logging(backend.ranks),
            self._opened(store, resume_from_checkpoint) as point,
            compat.override_attr(self, "_writer_in_training", None),
        ):
            continuity = Continuity(self, store, point)
            if continuity.finished:
                output = continuity.reopen_finished_run()
                self._load_best_if_asked()
                return output
            self._keepers = keepers = self._make_keepers(store, continuity, signals)
            resumed = continuity.resumed
            with (
                signals.listening(),
                self._with_callbacks(continuity, keepers.saver, keepers.schedule),
                compat.override_attr(self.args, "eval_on_start", False) if resumed else nullcontext(),
            ):
                output = super().train(str(resumed) if resumed else None, trial, *args, **kwargs)
            keepers.schedule.stop_if_asked()
            signals.raise_again()
            return output

    def init_hf_repo(self, *args: Any, **kwargs: Any) -> None:
        """Without `PushToHubMixin` the pushes are the stock Trainer's, whose new repos would be public."""
        with compat.override_attr(self.args, "hub_private_repo", self.args.hub_private_repo is not False):
            super().init_hf_repo(*args, **kwargs)

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        loader = super().get_eval_dataloader(*args, **kwargs)
        protect_workers(loader, self.args.seed)
        return self._backend.host_loader(loader)

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        place = super()._init_training_state(*args, **kwargs)
        return (self._keepers.continuity.place_in_stream or place) if self._keepers else place

    def _maybe_log_save_evaluate(
        self, tr_loss: Tensor, grad_norm: Any, model: nn.Module, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        if self._keepers is None:
            super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *args, **kwargs)
            return
        schedule = self._keepers.schedule
        schedule.postpone_if_early()
        with schedule.surviving_a_failed_save():
            super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, *args, **kwargs)
            if schedule.owes_a_save():
                self._save_checkpoint(model, trial)
                self.control: Any = self.callback_handler.on_save(self.args, self.state, self.control)
        self._keepers.saver.settle()
        schedule.stop_if_asked()

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        write = partial(super()._save_checkpoint, model, trial)
        if self._keepers is None:
            write()
        else:
            self._keepers.saver.save(write, trial)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        folder = Path(output_dir or self.args.output_dir)
        tokenizer = self.data_collator if self.processing_class is None else self.processing_class
        self._model_writer().write(self.args, folder, state_dict, tokenizer, partial(super()._save, output_dir))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        if self._keepers is None:
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        elif model is not None or not self._translates:  # an engine takes them once it has the model
            self._keepers.continuity.load_model(Path(resume_from_checkpoint))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        load = partial(super()._load_optimizer_and_scheduler, checkpoint)
        if self._keepers is None or checkpoint is None:
            load()
        else:
            self._keepers.continuity.load_optimizer(Path(checkpoint), load)

    def _load_best_model(self) -> None:
        if self._backend.stock_saves_reason:
            super()._load_best_model()
            return
        best, ranks = Path(self.state.best_model_checkpoint), self._backend.ranks
        if fault := ranks.on_main_process(
            lambda: SavedCheckpoint.from_folder(best).find_damage(only_weights=True) if best.is_dir() else "it is gone"
        ):
            raise FtswiftError(f"The best checkpoint, {best}, cannot be loaded: {fault}. The last one is kept.")
        with broadcast_checkpoint(best, ranks, Path(self.args.output_dir), "best", only_weights=True) as folder:
            self._load_weights(folder)

    def _finalize_training(self, trial: Any, num_train_samples: int, start_time: float) -> Any:
        if self._keepers is None:
            return super()._finalize_training(trial, num_train_samples, start_time)
        self._require_the_best()
        # With a limit of 1, the Trainer would now delete the newest checkpoint.
        with compat.override_attr(self.args, "save_total_limit", None):
            return super()._finalize_training(trial, num_train_samples, start_time)

    def _store_for(self, trial: Any) -> CheckpointStore:
        return CheckpointStore(Path(self._get_output_dir(trial)))

    @contextmanager
    def _opened(self, store: CheckpointStore, request: Any) -> Iterator[ResumePoint | None]:
        """Only the leader takes the run's folder and chooses the checkpoint. Each rank gets one that it can read."""
        ranks = self._backend.ranks
        with ExitStack() as stack:
            with ranks.together():
                if ranks.is_main_process:
                    stack.enter_context(store.open())
            point = ranks.on_main_process(partial(self._resume_point, request, store))
            ranks.on_main_process(partial(_begin, store, point))
            if point:
                carried = broadcast_checkpoint(
                    point.folder, ranks, store.run_dir, "resumed", only_weights=point.only_model
                )
                point = replace(point, saved=replace(point.saved, folder=stack.enter_context(carried)))
            yield point

    def _resume_point(self, request: Any, store: CheckpointStore) -> ResumePoint | None:
        only_model, earlier = self._options.resume_only_model, list_checkpoints(store.run_dir)
        if not request:
            if only_model:
                raise InputError("resume_only_model has no effect without train(resume_from_checkpoint=...).")
            return None
        point = choose_resume_point(str(store.run_dir if request is True else request), store, only_model=only_model)
        is_from_elsewhere = point and point.folder.absolute().parent.resolve() != store.run_dir.resolve()
        # A run that came back from a hub or a copy may find its own checkpoints here.
        if point and is_from_elsewhere and earlier and not only_model and not is_same_run(earlier[-1], point.saved):
            raise InputError(
                f"output_dir {store.run_dir} holds another run than {point.folder}. Choose another folder."
            )
        return point

    def _make_keepers(self, store: CheckpointStore, continuity: Continuity, signals: StopSignals) -> _Keepers:
        self._writer_in_training = writer = self._model_writer()
        size = writer.size(
            self.args, self.processing_class, own_optimizer=bool(self.optimizer or self._options.galore_config)
        )
        minutes = self._options.save_minutes
        saves = self._always_saves_last_step or self.args.save_strategy != "no" or minutes is not None
        if saves:
            self._backend.ranks.on_main_process(partial(disk_space.require_space_for_checkpoint, store.run_dir, size))
        schedule = SaveSchedule(self, store.run_dir, size, signals, minutes=minutes, last_step=saves)
        return _Keepers(continuity, Saver(self, store, continuity, size), schedule)

    def _model_writer(self) -> ModelWriter:
        """Kept while training: what it works out from the model would add to every pause."""
        model = self._bare_model()
        writer = self._writer_in_training
        if writer is None or writer.model is not model:
            writer = self._writer.for_model(model, Path(self.args.output_dir))
        if self.is_in_train and self._keepers is not None:
            self._writer_in_training = writer
        return writer

    @contextmanager
    def _with_callbacks(self, *callbacks: Any) -> Iterator[None]:
        for callback in callbacks:
            self.add_callback(callback)
        try:
            yield
        finally:
            for callback in callbacks:
                self.pop_callback(callback)

    def _require_the_best(self) -> None:
        state = self.state
        if self.args.load_best_model_at_end and state.best_global_step and not state.best_model_checkpoint:
            raise FtswiftError(
                f"The best checkpoint, of step {state.best_global_step}, is gone or damaged. The last one is kept."
            )

    def _load_best_if_asked(self) -> None:
        self._require_the_best()
        if self.args.load_best_model_at_end and self.state.best_model_checkpoint:
            self._load_best_model()

    def _leave_saving_to_the_trainer(self, request: Any, store: CheckpointStore) -> None:
        options, reason = self._options, self._backend.stock_saves_reason
        self._keepers = None
        if request == AUTO or options.save_minutes or options.resume_only_model:
            raise InputError(f'"auto", save_minutes and resume_only_model are not offered where {reason}.')
        if self.is_world_process_zero():
            logger.warning("Checkpoints are the stock Trainer's, and not atomic, because %s.", reason)
            for name in [] if request else store.begin(None):
                store.set_aside(name)


def _begin(store: CheckpointStore, point: ResumePoint | None) -> None:
    if kept := store.begin(point.folder if point and not point.only_model else None):
        logger.info("%s holds an earlier run. Of its checkpoints, %s will be kept.", store.run_dir, " and ".join(kept))
