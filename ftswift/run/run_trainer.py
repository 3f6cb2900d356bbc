"""The Trainer of an `sft` run, which takes over what was decided before the model loaded."""

import logging
from collections.abc import Sized
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import transformers

from ftswift.checkpoint.resume.resume_point import ResumePoint
from ftswift.checkpoint.run_folder import RunFolder
from ftswift.checkpoint.save.store import CheckpointStore
from ftswift.data.collation import WholeBatchesCollator
from ftswift.data.example_stream import ExampleStream
from ftswift.data.pipeline import PreparedData
from ftswift.evaluation.during_training import Generating
from ftswift.fast.path import TunedPath
from ftswift.models.source import ModelSource
from ftswift.publishing.publisher import Publisher
from ftswift.storage.file_names import RECORD_FILE, SKIPPED_FILE
from ftswift.storage.run_record import RunRecord
from ftswift.storage.run_rows import write_run_rows
from ftswift.trainer.callbacks.progress import ProgressLogger
from ftswift.trainer.shares import LeadersOrder, SharingCollator
from ftswift.trainer.trainers import Seq2SeqTrainer
from ftswift.utils import compat, disk_space
from ftswift.utils.durable_writes import write_text_atomically
from ftswift.utils.errors import InputError
from ftswift_backends.base import Backend

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PathChoice:
    path: TunedPath | None = None
    waits_for_engine: bool = False
    """Sharded weights can take the self-check only once the engine runs."""
    joins_batches: bool = False

    @property
    def takes_whole_steps(self) -> bool:
        return self.path is not None or self.waits_for_engine


class RunTrainer(Seq2SeqTrainer):
    _always_saves_last_step = True
    generating: Generating | None = None

    def __init__(self, *args: Any, backend: Backend, choice: PathChoice, batch_rows: int, **kwargs: Any) -> None:
        """The path is chosen before the Trainer is made, because it may replace a rank's `batch_rows` by a step's."""
        self._backend, self._choice, self._batch_rows = backend, choice, batch_rows
        super().__init__(*args, **kwargs)
        if not choice.waits_for_engine:
            self._router.adopt(choice.path)

    def create_accelerator_and_postprocess(self) -> None:
        """The Trainer refuses this with the best model under DeepSpeed, since it could not load it. We can."""
        with compat.override_attr(self.args, "save_only_model", False):
            super().create_accelerator_and_postprocess()

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if self._choice.waits_for_engine and self._choice.joins_batches and not self._router.has_path(inputs):
            raise InputError(
                "Without the tuned path, a rank would run its whole share of a step as one batch. "
                "Add --fast_path false, which keeps to --batch_size."
            )
        stream, record = self.train_dataset, self._writer.record
        if isinstance(stream, ExampleStream) and record and stream.dropped > record.dropped_rows:
            self._change_record(dropped_rows=stream.dropped)
        return super().training_step(model, inputs, num_items_in_batch)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """Warm-up never takes a whole run: it begins at a rate of 0, so a run of one step would learn nothing."""
        asked = self.args.get_warmup_steps(num_training_steps)
        steps = min(asked, num_training_steps - 1)
        if steps < asked and self.args.warmup_steps >= 1:
            logger.warning("Warm-up takes %d steps, not %d: the run has only %d.", steps, asked, num_training_steps)
        with compat.override_attr(self.args, "warmup_steps", steps):
            return super().create_scheduler(num_training_steps, optimizer)

    def adopt(self, record: RunRecord, source: ModelSource, folder: RunFolder, publisher: Publisher | None) -> None:
        self._writer = replace(self._writer, record=record, source=source, vision=self.data_collator.vision)
        self._folder, self._publisher = folder, publisher
        self.args.push_to_hub = publisher is not None

    def train_with_progress(self) -> None:
        folder, progress = self._folder, ProgressLogger()
        with self._backend.ranks.together():
            if folder.replaced:
                size = self._model_writer().size(self.args, self.processing_class)
                disk_space.require_space_for_checkpoint(folder.path, size, reclaimed=folder.replaced_bytes)
                folder.remove_replaced()
        for stock in (transformers.ProgressCallback, transformers.PrinterCallback):
            self.remove_callback(stock)
        self.add_callback(progress)
        logger.info("Training in %s, %d rows a step.", folder.path, self.get_total_train_batch_size(self.args))
        try:
            self.train()
        finally:
            progress.close()

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> dict[str, float]:
        """The Trainer calls this again for each of several files, under a longer prefix."""
        if self.generating is None or metric_key_prefix != "eval":
            return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix, **kwargs)
        scores = self.generating.evaluate(self)
        if not self.generating.takes_loss:
            self._announce_scores(scores)
            return scores
        with compat.override_attr(self, "_further_scores", {metric_key_prefix: scores}):
            return super().evaluate(eval_dataset, ignore_keys, metric_key_prefix, **kwargs)

    def _push_result(self) -> None:
        """`run_ending` does, after the run's curve and card are on disk."""

    def get_train_dataloader(self) -> Any:
        ranks, rows, collator = self._backend.ranks, self._train_batch_size, self.data_collator
        with ExitStack() as stack:
            if ranks.size > 1:  # accelerate would deal out equal rows, and repeat some to fill the last step
                batch_rows = None if self._choice.takes_whole_steps else rows
                collator = SharingCollator(collator, ranks.rank, ranks.size, batch_rows)
                stack.enter_context(compat.override_attr(self, "_train_batch_size", rows * ranks.size))
                stack.enter_context(compat.override_attr(self.args, "per_device_train_batch_size", rows * ranks.size))
                stack.enter_context(compat.loading_as_one_process(self.accelerator))
            if self._would_drop_whole_batches(rows * ranks.size):
                collator = WholeBatchesCollator(collator, self._batch_rows * ranks.size)
                stack.enter_context(compat.override_attr(self.args, "dataloader_drop_last", False))
            stack.enter_context(compat.override_attr(self, "data_collator", collator))
            return super().get_train_dataloader()

    def _would_drop_whole_batches(self, loaded_rows: int) -> bool:
        data = self.train_dataset
        dropped = len(data) % loaded_rows if self.args.dataloader_drop_last and isinstance(data, Sized) else 0
        return dropped >= self._batch_rows * self._backend.ranks.size

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        sampler, ranks = super()._get_train_sampler(train_dataset), self._backend.ranks
        draws_globally = sampler is not None and self.args.train_sampling_strategy == "group_by_length"
        return LeadersOrder(sampler, ranks) if draws_globally and ranks.size > 1 else sampler

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Every validation row counts, also under --dataloader_drop_last."""
        with compat.override_attr(self.args, "dataloader_drop_last", False):
            return super().get_eval_dataloader(eval_dataset)

    def _set_budget(self, budget: int) -> None:
        super()._set_budget(budget)
        self._change_record(token_budget=budget)

    def _change_record(self, **changes: Any) -> None:
        assert self._writer.record is not None
        record = replace(self._writer.record, **changes)
        self._writer, self._writer_in_training = replace(self._writer, record=record), None

    def _open_backend(self) -> Backend:
        return self._backend

    def _store_for(self, trial: Any) -> CheckpointStore:
        return self._folder.store

    def _resume_point(self, request: Any, store: CheckpointStore) -> ResumePoint | None:
        return self._folder.resumes_from


class RunFiles(transformers.TrainerCallback):
    """Writes the run's own files once training has begun, so that a refused resume changes nothing."""

    def __init__(self, record: RunRecord, data: PreparedData) -> None:
        self._record, self._data = record, data

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            run = Path(args.output_dir)
            write_run_rows(run, self._record, self._data.held_out_lines(), self._data.rows.trained)
            write_text_atomically(run / RECORD_FILE, self._record.to_json())
        self.on_save(args, state, control)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """A stream's list of skipped rows grows."""
        if state.is_world_process_zero and (text := self._data.skipped_text()):
            write_text_atomically(Path(args.output_dir) / SKIPPED_FILE, text)
