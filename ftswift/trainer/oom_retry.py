"""Running a step again in smaller micro-batches, after it ran out of memory."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from torch import Tensor

from ftswift.fast.path import ForwardPass, TunedPath
from ftswift.trainer.labels import TokenStats

logger = logging.getLogger(__name__)


@dataclass
class StepRetry:
    """A failed backward pass leaves part of its gradients among those of the step, so the whole step runs again."""

    trainer: Any
    hits: TokenStats
    host_generator: Tensor
    device_generator: Tensor | None
    running: tuple[TunedPath, ForwardPass] | None = None
    done: list[Callable[[], Tensor]] = field(default_factory=list)

    @classmethod
    def from_here(cls, trainer: Any) -> Self:
        device = trainer.args.device
        on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
        return cls(trainer, copy(trainer._meter.since_log), torch.get_rng_state(), on_device)

    def run(self, batch: Callable[[], Tensor]) -> Tensor:
        """`batch` makes the forward and backward passes of the step's next batch."""
        again: list[Callable[[], Tensor]] = []
        while True:
            try:
                for earlier in again:
                    earlier()
                loss = batch()
            except (RuntimeError, MemoryError) as error:
                if not (self.running and _is_out_of_memory(error) and self._lower_budget(*self.running)):
                    raise
            else:
                self.done.append(batch)
                return loss
            self._rewind()  # out here, where the error no longer holds the pass's tensors
            again = self.done

    @contextmanager
    def watching(self, path: TunedPath, one: ForwardPass) -> Iterator[None]:
        """An error leaves `running` at the pass that failed."""
        self.running = path, one
        yield
        self.running = None

    def _lower_budget(self, path: TunedPath, failed: ForwardPass) -> bool:
        budget = path.smaller_budget(failed)
        if budget is None:
            logger.error(
                "One row of %d tokens does not fit in memory. Lower --max_length, or use --gradient_checkpointing "
                "true, --quantization_bit 4 or a smaller model.",
                failed.micro_batch.tokens,
            )
            return False
        logger.warning(
            "Out of memory with %d tokens in a micro-batch. The step starts again, with a budget of %d from now on.",
            *(failed.micro_batch.tokens, budget),
        )
        self.trainer._set_budget(budget)
        return True

    def _rewind(self) -> None:
        self.running, device = None, self.trainer.args.device
        self.trainer.model.zero_grad()
        self.trainer._meter.since_log = copy(self.hits)
        torch.set_rng_state(self.host_generator)
        if self.device_generator is not None:
            torch.get_device_module(device).set_rng_state(self.device_generator, device)
        clear_device_cache(garbage_collection=True)


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or should_reduce_batch_size(error)
