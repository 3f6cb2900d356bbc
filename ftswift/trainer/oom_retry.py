"""Running a step again in smaller micro-batches, after it ran out of memory."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from torch import Tensor

from ftswift.fast.path import ForwardPass, TunedPath
from ftswift.trainer.metrics import TrainingMetrics
from ftswift.trainer.path_selection import PathSelector
from ftswift.utils.trainer_protocol import PublicTrainer

logger = logging.getLogger(__name__)


class OomRetry:
    """Retries one optimizer step with a lower token budget.

    The whole step runs again, because a failed backward pass has already added part of its gradients.
    """

    def __init__(self, trainer: PublicTrainer, paths: PathSelector, metrics: TrainingMetrics) -> None:
        self._trainer, self._paths, self._metrics = trainer, paths, metrics
        self._running: tuple[TunedPath, ForwardPass] | None = None
        self._finished: list[Callable[[], Tensor]] = []
        self._rewind: Callable[[], None] | None = None

    def run(self, run_batch: Callable[[], Tensor]) -> Tensor:
        """Calls `run_batch`, which makes the forward and backward passes of the step's next batch, until it fits."""
        rewind = self._rewind = self._rewind or self._snapshot()
        repeated: list[Callable[[], Tensor]] = []
        while True:
            try:
                for run_earlier_batch in repeated:
                    run_earlier_batch()
                loss = run_batch()
            except (RuntimeError, MemoryError) as error:
                if not (self._running and _is_out_of_memory(error) and self._lower_budget(*self._running)):
                    raise
            else:
                self._finished.append(run_batch)
                return loss
            rewind()  # out here, where the error no longer holds the failed pass's tensors
            repeated = self._finished

    @contextmanager
    def watching(self, running: tuple[TunedPath, ForwardPass] | None) -> Iterator[None]:
        """Notes which pass is running, so that it is known if the block fails."""
        self._running = running
        yield
        self._running = None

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
        self._paths.lower_budget(budget)
        return True

    def _snapshot(self) -> Callable[[], None]:
        """Returns a function that puts the gradients, metrics and random state back to the start of the step."""
        device, metrics, host_rng = self._trainer.args.device, self._metrics.snapshot(), torch.get_rng_state()
        device_rng = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)

        def rewind() -> None:
            self._running = None
            self._trainer.model.zero_grad()
            self._metrics.restore(metrics)
            torch.set_rng_state(host_rng)
            if device_rng is not None:
                torch.get_device_module(device).set_rng_state(device_rng, device)
            clear_device_cache(garbage_collection=True)

        return rewind


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or should_reduce_batch_size(error)
