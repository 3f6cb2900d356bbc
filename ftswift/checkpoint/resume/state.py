"""Making a resumed run the same run: what the Trainer forgets to save, restore or compare."""

import json
import logging
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from peft import PeftModel
from transformers import EarlyStoppingCallback, TrainerCallback, TrainerState
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import TrainOutput

from ftswift.checkpoint.resume import rng, trainer_checks
from ftswift.checkpoint.resume.resume_point import ResumePoint, is_finished
from ftswift.checkpoint.save.store import CheckpointStore
from ftswift.checkpoint.weights import reject_unsafe_pickles
from ftswift.storage.checkpoint_list import SavedCheckpoint, best_checkpoint_name
from ftswift.storage.file_names import LOG_FILE, RESUME_STATE_FILE, TRAINER_STATE_FILE
from ftswift.storage.lookup import try_read_record
from ftswift.trainer.callbacks.jsonl_logger import write_log
from ftswift.trainer.dataloader_workers import protect_workers
from ftswift.trainer.figures import Figures
from ftswift.trainer.labels import TokenStats
from ftswift.utils import compat
from ftswift.utils.errors import one_line
from ftswift.utils.json_files import read_json

logger = logging.getLogger(__name__)


class Continuity(TrainerCallback):
    """Serves one call of `train`."""

    def __init__(self, trainer: Any, store: CheckpointStore, point: ResumePoint | None) -> None:
        self._trainer, self._store, self._point = trainer, store, point
        self._ranks = trainer._backend.ranks
        self.resumed = point.folder if point and not point.only_model else None
        self._settings = trainer_checks.run_settings(trainer)
        self._frozen: dict[str, list[float]] = {}
        self._saved: dict[str, Any] = {}
        self._epoch_rng: dict[str, Any] | None = None
        self._mid_epoch = False
        self.finished = False
        self.place_in_stream: tuple[int, int] | None = None
        """Passes and batches to skip in data without a length. The Trainer would count as if in the first pass."""
        if point is not None:
            if point.saved.has_intact_file(RESUME_STATE_FILE):
                self._saved = read_json(point.folder / RESUME_STATE_FILE, "delete it to go on without it")
            if point.only_model:
                self.load_model(point.folder)
            else:
                self._compare_runs(point)

    @property
    def finds_norms_by_class(self) -> bool:
        """A run that began under the stock Trainer keeps its groups, in which an oddly named norm decays."""
        return self.resumed is None or bool(self._saved.get("norms_by_class"))

    def describe(self) -> str:
        """The text of the continuation file. Every rank must call it."""
        trainer, ranks = self._trainer, self._ranks
        loss, last_logged = compat.unlogged_loss(trainer)
        losses, epoch_rngs = zip(*ranks.all_gather((loss, self._epoch_rng)), strict=True)
        hits, is_adapted = trainer._meter.since_log.pooled(ranks), isinstance(trainer.model, PeftModel)
        unlogged = {"loss": fmean(losses), "after_step": last_logged, "correct": hits.correct, "of": hits.scored}
        content = {
            "settings": self._settings,
            "norms_by_class": self.finds_norms_by_class,
            "active_adapters": list(trainer.model.active_adapters) if is_adapted else [],
            "frozen_sample": self._frozen,
            "token_budget": trainer._router.budget,
            "unlogged": unlogged,
            "figures": vars(trainer._meter.figures.pooled(ranks)),
            "epoch_rng": epoch_rngs[0],
            **({"other_epoch_rngs": epoch_rngs[1:]} if ranks.size > 1 else {}),
        }
        return json.dumps(content) + "\n"

    def load_model(self, folder: Path) -> None:
        trainer = self._trainer
        trainer_checks.refuse_other_base(self._saved.get("frozen_sample", {}), trainer.model, trainer._backend, folder)
        trainer._load_weights(folder)

    def load_optimizer(self, folder: Path, load: Callable[[], None]) -> None:
        optimizer, schedule = self._trainer.optimizer, self._trainer.lr_scheduler
        wanted = trainer_checks.optimizer_settings(optimizer)
        with reject_unsafe_pickles(folder):
            try:
                load()
                self._trainer._load_rng_state(str(folder))  # so that a bad file is refused before the first step
            except (ValueError, KeyError) as error:
                raise trainer_checks.refusal(
                    folder, f"its state is for another run ({one_line(error, 120)})"
                ) from error
        trainer_checks.refuse_other_optimizer(trainer_checks.optimizer_settings(optimizer), wanted, folder)
        if isinstance(schedule, torch.optim.lr_scheduler.LambdaLR):
            # The saved rate is for the saved run's length and warm-up.
            schedule.last_epoch -= 1
            schedule.step()

    def reopen_finished_run(self) -> TrainOutput:
        """Leaves the trainer as the end of that run did."""
        assert self.resumed is not None
        trainer = self._trainer
        self.load_model(self.resumed)
        trainer.state = TrainerState.load_from_json(str(self.resumed / TRAINER_STATE_FILE))
        trainer.state.last_model_checkpoint = str(self.resumed)
        self._find_best(trainer.state, self.resumed)
        log = self._store.run_dir / LOG_FILE
        if (
            self._ranks.is_main_process
            and log.is_file()
            and log.read_bytes().count(b"\n") < len(trainer.state.log_history)
        ):
            write_log(log, trainer.state.log_history)
        logger.info("%s ends a finished run, so there is nothing to train.", self.resumed)
        return TrainOutput(trainer.state.global_step, 0.0, {"train_runtime": 0.0})

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any, **_: Any) -> None:
        trainer = self._trainer
        protect_workers(train_dataloader, args.seed)
        state.last_model_checkpoint = str(self.resumed) if self.resumed else None
        self._frozen = trainer_checks.frozen_sample(trainer.model, trainer._backend)
        if self._point and self._point.only_model:
            if trainer.model_init is not None:  # `train` has made the model anew
                self.load_model(self._point.folder)
            trainer.optimizer.state.clear()
            logger.info("Starting from the weights of %s.", self._point.folder)
        if self.resumed is None:
            return
        logger.info("Resuming from %s, at step %d of %d.", self.resumed, state.global_step, state.max_steps)
        self._find_best(state, self.resumed)
        self._restore_callbacks(state)
        if self._point and self._point.validation_corrected:  # the next validation sets a score to beat
            state.best_metric = None
        trainer._router.reuse_budget(self._saved.get("token_budget"))
        if unlogged := self._saved.get("unlogged"):
            compat.restore_unlogged_loss(trainer, unlogged["loss"], unlogged["after_step"])
            if self._ranks.is_main_process:
                trainer._meter.since_log = TokenStats(correct=unlogged["correct"], scored=unlogged["of"])
                trainer._meter.figures = Figures(**self._saved.get("figures", {}))

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """A sampler may draw the epoch's order from the global generators. To find its place in an epoch, a
        resumed run gives it their state at that epoch's start; the Trainer then restores the step's own."""
        if self.resumed and self._epoch_rng is None:
            if not self._mid_epoch:
                self._trainer._load_rng_state(str(self.resumed))
            elif self._saved.get("epoch_rng"):
                by_rank = [self._saved["epoch_rng"], *self._saved.get("other_epoch_rngs", ())]
                rng.set_host_rng_state(by_rank[self._ranks.rank % len(by_rank)])
        self._epoch_rng = rng.get_host_rng_state()

    def _compare_runs(self, point: ResumePoint) -> None:
        trainer, state = self._trainer, point.saved.read_state()
        if unknown := state.keys() - vars(TrainerState()).keys():
            raise trainer_checks.refusal(
                point.folder, f"its state has {min(unknown)}, from another transformers version"
            )
        settings = self._saved.get("settings", {})
        if point.rows_corrected:
            settings = {name: value for name, value in settings.items() if not name.startswith("training_rows")}
        trainer_checks.refuse_other_settings(settings, self._settings, point.folder)
        if try_read_record(point.folder) is None:  # `sft` names its own
            for change in trainer_checks.changes_of_loss(settings, self._settings):
                logger.warning("Changed since the run began: %s.", change)
        _, epoch_steps, *_, total = trainer.set_initial_training_values(trainer.args, trainer.get_train_dataloader())
        step = state["global_step"]
        # All that a stock checkpoint tells of its data and batch size is how far through them it was.
        if self._settings["training_rows"] and not self._saved and abs(state["epoch"] * epoch_steps - step) >= 1:
            were = round(step / state["epoch"])
            difference = f"an epoch has {epoch_steps} steps, and had about {were}, so the data or batch size differ"
            raise trainer_checks.refusal(point.folder, difference)
        self._mid_epoch = bool(step % epoch_steps) and not trainer.args.ignore_data_skip
        if self._settings["training_rows"] is None and self._mid_epoch:
            passes = math.ceil(state["epoch"]) - 1
            batches = (state["epoch"] - passes) * state["max_steps"] * trainer.args.gradient_accumulation_steps
            self.place_in_stream = passes, round(batches)
        stoppers = [cb for cb in trainer.callback_handler.callbacks if isinstance(cb, EarlyStoppingCallback)]
        self.finished = is_finished(state, total, stoppers[0].early_stopping_patience if stoppers else None)
        if not self.finished:
            point.require_state()
        if not self.finished and total != state["max_steps"]:
            logger.warning("The run now has %d steps, not %d; its schedule follows suit.", total, state["max_steps"])

    def _find_best(self, state: Any, resumed: Path) -> None:
        state.best_model_checkpoint = self._ranks.on_main_process(partial(self._bring_best, state.global_step, resumed))

    def _bring_best(self, step: int, resumed: Path) -> str | None:
        """It is beside the checkpoint, wherever that is now. A run that goes on in another folder gets a copy."""
        if (name := best_checkpoint_name(read_json(resumed / TRAINER_STATE_FILE))) is None:
            return None
        best = resumed if name == f"checkpoint-{step}" else resumed.absolute().parent / name  # it may be renamed
        if fault := SavedCheckpoint.from_folder(best).find_damage(only_weights=True) if best.is_dir() else "it is gone":
            logger.warning("The best checkpoint so far, %s, cannot be used: %s.", best, fault)
            return None
        here = self._store.run_dir / name
        if here.resolve() != best.resolve():
            self._store.copy_in(best, name)
        logger.info("The best checkpoint so far is %s.", here)
        return str(here)

    def _restore_callbacks(self, state: Any) -> None:
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                # The Trainer fails at its next save on a callback that the saved run did not have.
                stored = state.stateful_callbacks.setdefault(type(callback).__name__, callback.state())
                if isinstance(callback, EarlyStoppingCallback) and isinstance(stored, dict):
                    callback.early_stopping_patience_counter = stored["attributes"]["early_stopping_patience_counter"]
