"""`ResumeState`: what the Trainer forgets to save, restore or compare, so that a resumed run is the same run."""

import json
import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import EarlyStoppingCallback, TrainerCallback, TrainerState
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import TrainOutput

from ftswift.checkpoint.dataloader_workers import protect_workers
from ftswift.checkpoint.engine_state import EngineState
from ftswift.checkpoint.resume import rng, trainer_checks
from ftswift.checkpoint.resume.resume_point import ResumePoint, is_finished
from ftswift.checkpoint.save.store import CheckpointStore
from ftswift.checkpoint.weights import reject_unsafe_pickles
from ftswift.storage.checkpoint_list import best_checkpoint_name
from ftswift.storage.file_names import LOG_FILE, RESUME_STATE_FILE, TRAINER_STATE_FILE
from ftswift.storage.lookup import try_read_record
from ftswift.storage.training_log import complete_log
from ftswift.utils.errors import InputError
from ftswift.utils.json_files import read_json
from ftswift.utils.trainer_protocol import PublicTrainer, Stateful
from ftswift_backends.base import Backend

logger = logging.getLogger(__name__)


class ResumeState(TrainerCallback):
    """Reads and writes `ftswift_state.json` for one call of `train`, and refuses a checkpoint of another run."""

    def __init__(
        self,
        trainer: PublicTrainer,
        backend: Backend,
        engine_state: EngineState,
        store: CheckpointStore,
        point: ResumePoint | None,
        load_rng_state: Callable[[str], None],
        objective: Stateful | None,
        components: Sequence[Stateful],
    ) -> None:
        self._trainer, self._backend, self._engine_state, self._store = trainer, backend, engine_state, store
        self._point, self._load_rng_state = point, load_rng_state
        self._objective, self._components = objective, components
        self._settings = trainer_checks.run_settings(trainer.args, trainer.train_dataset, objective)
        self._frozen_sample: dict[str, list[float]] = {}
        self._saved: dict[str, Any] = {}
        self._epoch_rng: dict[str, Any] | None = None
        self._is_mid_epoch = False
        self.checkpoint = point.folder if point and not point.only_model else None
        """The checkpoint that is resumed. None for a new run, and for one that takes only weights."""
        self.is_finished = False
        self.stream_position: tuple[int, int] | None = None
        """Epochs and batches to skip in data without a length. The Trainer would count as if in the first epoch."""
        if point is not None:
            if point.saved.has_intact_file(RESUME_STATE_FILE):
                self._saved = read_json(point.folder / RESUME_STATE_FILE, "delete it to go on without it")
            if point.only_model:
                self.load_model(point.folder)
            else:
                self._check_same_run(point)
                if objective is not None and "objective" in self._saved:
                    objective.load_state_dict(self._saved["objective"])

    @property
    def finds_norms_by_class(self) -> bool:
        """False for a run that began under the stock Trainer: it keeps its groups, where an oddly named norm decays."""
        return self.checkpoint is None or bool(self._saved.get("norms_by_class"))

    def to_json(self) -> str:
        """Returns the text of `ftswift_state.json`. Every rank must call it."""
        model, epoch_rngs = self._trainer.model, self._backend.ranks.all_gather(self._epoch_rng)
        content = {
            "settings": self._settings,
            "norms_by_class": self.finds_norms_by_class,
            "active_adapters": list(model.active_adapters) if isinstance(model, PeftModel) else [],
            "frozen_sample": self._frozen_sample,
            **{key: value for component in self._components for key, value in component.state_dict().items()},
            **({} if self._objective is None else {"objective": self._objective.state_dict()}),
            "epoch_rng": epoch_rngs[0],
            **({"other_epoch_rngs": epoch_rngs[1:]} if len(epoch_rngs) > 1 else {}),
        }
        return json.dumps(content, default=_refuse_non_json) + "\n"

    def load_model(self, folder: Path) -> None:
        """Loads a checkpoint's weights, if they were trained on this base model."""
        trainer_checks.check_same_base(self._saved.get("frozen_sample", {}), self._trainer.model, self._backend, folder)
        self._engine_state.load_weights(folder)

    def load_optimizer(self, folder: Path, load: Callable[[], None]) -> None:
        """Calls `load`, and refuses optimizer state that would override this run's settings."""
        optimizer, scheduler = self._trainer.optimizer, self._trainer.lr_scheduler
        wanted = trainer_checks.optimizer_settings(optimizer)
        with reject_unsafe_pickles(folder):
            try:
                load()
                self._load_rng_state(str(folder))  # so that a bad file is refused before the first step
            except (ValueError, KeyError) as error:
                reason = "its state is for another run, with other trainable parameters or another optimizer"
                raise trainer_checks.resume_error(folder, reason) from error
        trainer_checks.check_same_optimizer(trainer_checks.optimizer_settings(optimizer), wanted, folder)
        if isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):
            # The saved learning rate is for the saved run's length and warm-up.
            scheduler.last_epoch -= 1
            scheduler.step()

    def reopen_finished_run(self) -> TrainOutput:
        """Leaves the trainer as the end of the saved run did, without training."""
        assert self.checkpoint is not None
        trainer = self._trainer
        self.load_model(self.checkpoint)
        trainer.state = TrainerState.load_from_json(str(self.checkpoint / TRAINER_STATE_FILE))
        trainer.state.last_model_checkpoint = str(self.checkpoint)
        self._restore_best(trainer.state)
        if self._backend.ranks.is_main_process and (log := self._store.run_dir / LOG_FILE).is_file():
            complete_log(log, trainer.state.log_history)
        logger.info("%s ends a finished run, so there is nothing to train.", self.checkpoint)
        return TrainOutput(trainer.state.global_step, 0.0, {"train_runtime": 0.0})

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any, **_: Any) -> None:
        """Restores what the Trainer has not."""
        trainer = self._trainer
        protect_workers(train_dataloader, args.seed)
        state.last_model_checkpoint = str(self.checkpoint) if self.checkpoint else None
        self._frozen_sample = trainer_checks.sample_frozen_weights(trainer.model, self._backend)
        if self._objective is not None:
            json.dumps(self._objective.state_dict(), default=_refuse_non_json)  # now, and not at the first save
        if self._point and self._point.only_model:
            if trainer.model_init is not None:  # `train` has made the model anew
                self.load_model(self._point.folder)
            trainer.optimizer.state.clear()
            logger.info("Starting from the weights of %s.", self._point.folder)
        if self.checkpoint is None:
            return
        logger.info("Resuming from %s, at step %d of %d.", self.checkpoint, state.global_step, state.max_steps)
        self._restore_best(state)
        self._restore_callbacks(state)
        if self._point and self._point.validation_corrected:  # the next validation sets a score to beat
            state.best_metric = None
        for component in self._components:
            component.load_state_dict(self._saved)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Replays the random state of a resumed epoch's start. The Trainer then restores the saved step's own.

        So any sampler that draws from the global generators finds its order again, with no sampler of ours, and a run
        draws the same numbers as under the stock Trainer.
        """
        if self.checkpoint and self._epoch_rng is None:
            if not self._is_mid_epoch:
                self._load_rng_state(str(self.checkpoint))
            elif self._saved.get("epoch_rng"):
                by_rank = [self._saved["epoch_rng"], *self._saved.get("other_epoch_rngs", ())]
                rng.set_host_rng_state(by_rank[self._backend.ranks.rank % len(by_rank)])
        self._epoch_rng = rng.get_host_rng_state()

    def _check_same_run(self, point: ResumePoint) -> None:
        trainer, state = self._trainer, point.saved.read_state()
        if unknown := state.keys() - vars(TrainerState()).keys():
            reason = f"its state has {min(unknown)}, from another transformers version"
            raise trainer_checks.resume_error(point.folder, reason)
        settings = self._saved.get("settings", {})
        if point.rows_corrected:
            settings = {name: value for name, value in settings.items() if not name.startswith("training_rows")}
            if "objective" in self._settings:  # the corrected rows may have weights
                settings["objective"] = self._settings["objective"]
        trainer_checks.check_same_settings(settings, self._settings, point.folder)
        if try_read_record(point.folder) is None:  # a run with a record reports its changed flags itself
            for change in trainer_checks.describe_loss_changes(settings, self._settings):
                logger.warning("Changed since the run began: %s.", change)
        _, epoch_steps, *_, total = trainer.set_initial_training_values(trainer.args, trainer.get_train_dataloader())
        step = state["global_step"]
        # All that a stock checkpoint tells of its data and batch size is how far through them it was.
        if self._settings["training_rows"] and not self._saved and abs(state["epoch"] * epoch_steps - step) >= 1:
            before = round(step / state["epoch"])
            reason = f"an epoch has {epoch_steps} steps, and had about {before}, so the data or batch size differ"
            raise trainer_checks.resume_error(point.folder, reason)
        self._is_mid_epoch = bool(step % epoch_steps) and not trainer.args.ignore_data_skip
        if self._settings["training_rows"] is None and self._is_mid_epoch:
            epochs = math.ceil(state["epoch"]) - 1
            batches = (state["epoch"] - epochs) * state["max_steps"] * trainer.args.gradient_accumulation_steps
            self.stream_position = epochs, round(batches)
        stoppers = [cb for cb in trainer.callback_handler.callbacks if isinstance(cb, EarlyStoppingCallback)]
        self.is_finished = is_finished(state, total, stoppers[0].early_stopping_patience if stoppers else None)
        if not self.is_finished:
            point.require_optimizer_state()
            if trainer.args.load_best_model_at_end:
                self._backend.ranks.on_main_process(point.require_best)
        if not self.is_finished and total != state["max_steps"]:
            logger.warning("The run now has %d steps, not %d; its schedule follows suit.", total, state["max_steps"])

    def _restore_best(self, state: Any) -> None:
        state.best_model_checkpoint = self._backend.ranks.on_main_process(self._find_best)

    def _find_best(self) -> str | None:
        """A run that goes on in another folder gets a copy of its best checkpoint."""
        assert self._point is not None
        if (found := self._point.find_best()) is None:
            return None
        best, damage = found
        if damage:
            logger.warning("The best checkpoint so far, %s, cannot be used: %s.", best, damage)
            return None
        name = str(best_checkpoint_name(self._point.saved.read_state()))
        in_run = self._store.run_dir / name
        if in_run.resolve() != best.resolve():
            self._store.copy_in(best, name)
        logger.info("The best checkpoint so far is %s.", in_run)
        return str(in_run)

    def _restore_callbacks(self, state: Any) -> None:
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                # The Trainer fails at its next save on a callback that the saved run did not have.
                stored = state.stateful_callbacks.setdefault(type(callback).__name__, callback.state())
                if isinstance(callback, EarlyStoppingCallback) and isinstance(stored, dict):
                    callback.early_stopping_patience_counter = stored["attributes"]["early_stopping_patience_counter"]


def _refuse_non_json(value: Any) -> None:
    raise InputError(
        f"The objective's state_dict holds a {type(value).__name__}, which cannot be saved. Return numbers, text, "
        "lists and dicts; for a tensor, use tolist()."
    )
