"""The Trainer of a run, with the defaults that suit ftswift's own data and flags."""

import logging
from collections.abc import Sized
from contextlib import ExitStack
from typing import Any

from ftswift.data.collation import DropLastCollator
from ftswift.data.example_stream import ExampleStream
from ftswift.data.repeated_prompts import RepeatedPrompts
from ftswift.trainer.run_setup import RunSetup
from ftswift.trainer.samplers import ShardingCollator
from ftswift.trainer.trainers import Seq2SeqTrainer
from ftswift.utils import compat

logger = logging.getLogger(__name__)


class RunTrainer(Seq2SeqTrainer):
    """Shards each step over the ranks by tokens, and adjusts a few of the stock Trainer's defaults."""

    def __init__(self, *args: Any, run_setup: RunSetup, batch_size: int, **kwargs: Any) -> None:
        """`batch_size` is the user's. Where a step is loaded as one batch, `args` hold the step's instead."""
        assert run_setup.backend is not None and run_setup.path_choice is not None
        self._ranks, self._user_batch_size = run_setup.backend.ranks, batch_size
        self._loads_whole_steps = run_setup.path_choice.loads_whole_steps
        super().__init__(*args, run_setup=run_setup, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        """Allows `save_only_model` with the best model under DeepSpeed: the Trainer could not load it, but we can."""
        with compat.override_attr(self.args, "save_only_model", False):
            super().create_accelerator_and_postprocess()

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """Keeps warm-up shorter than the run: it begins at a learning rate of 0, so one step would learn nothing."""
        asked = self.args.get_warmup_steps(num_training_steps)
        steps = min(asked, num_training_steps - 1)
        if steps < asked and self.args.warmup_steps >= 1:
            logger.warning("Warm-up takes %d steps, not %d: the run has only %d.", steps, asked, num_training_steps)
        with compat.override_attr(self.args, "warmup_steps", steps):
            return super().create_scheduler(num_training_steps, optimizer)

    def get_train_dataloader(self) -> Any:
        """Returns a loader in which every rank draws each batch's items, and collates its own share of them.

        accelerate would deal out equal numbers of rows, and repeat some to fill the last step.
        """
        ranks, batch_size, collator = self._ranks, self.args.train_batch_size, self.data_collator
        with ExitStack() as stack:
            if ranks.size > 1:
                share, keeps_order = (
                    None if self._loads_whole_steps else batch_size,
                    isinstance(self.train_dataset, RepeatedPrompts),
                )
                collator = ShardingCollator(collator, ranks.rank, ranks.size, share, keeps_order)
                stack.enter_context(compat.loading_global_batches(self, batch_size * ranks.size))
            if self._would_drop_full_batches(batch_size * ranks.size):
                collator = DropLastCollator(collator, self._user_batch_size * ranks.size)
                stack.enter_context(compat.override_attr(self.args, "dataloader_drop_last", False))
            stack.enter_context(compat.override_attr(self, "data_collator", collator))
            return super().get_train_dataloader()

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Has a stream skip by itself, so that the skipped rows are neither tokenized nor collated."""
        if not isinstance(self.train_dataset, ExampleStream):
            return super().get_resumed_dataloader(dataloader, num_batches)
        self.train_dataset.skip(num_batches * self.args.train_batch_size * self._ranks.size)
        return dataloader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """Returns a loader of every validation row, also under `--dataloader_drop_last`."""
        with compat.override_attr(self.args, "dataloader_drop_last", False):
            return super().get_eval_dataloader(eval_dataset)

    def _would_drop_full_batches(self, loaded_at_once: int) -> bool:
        dataset = self.train_dataset
        dropped = len(dataset) % loaded_at_once if self.args.dataloader_drop_last and isinstance(dataset, Sized) else 0
        return dropped >= self._user_batch_size * self._ranks.size
