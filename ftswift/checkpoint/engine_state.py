"""Converting between an engine's sharded state and the files that one plain process would write.

Only rank 0 writes a checkpoint, and in one process's format. There is then one rename to make atomic, nothing to
convert later, and no need for a shared disk. The price is that rank's memory, and a slower save for a large model.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from ftswift.checkpoint.full_state_dict import gather_full_state_dict, loading_full_state_dict
from ftswift.checkpoint.weights import StateDict, load_weights
from ftswift.storage.file_names import OPTIMIZER_FILE, SCHEDULE_FILE
from ftswift.utils.trainer_protocol import PublicTrainer
from ftswift_backends.base import Backend, State


class EngineState:
    """Gathers a Trainer's weights and optimizer state from its engine, and loads them back into it."""

    def __init__(self, trainer: PublicTrainer, backend: Backend) -> None:
        self._trainer, self._backend = trainer, backend
        self._gathered_weights: StateDict | None = None
        self._gathered_optimizer: tuple[State, State] | None = None

    @property
    def is_converted(self) -> bool:
        """Whether the engine holds the state in a form of its own, and it can be converted."""
        return self._backend.manages_state and self._backend.stock_saves_reason is None

    def unwrapped_model(self) -> nn.Module:
        """Returns the model without an engine's or `torch.compile`'s wrapper."""
        return self._trainer.accelerator.unwrap_model(self._trainer.model, keep_torch_compile=False)

    @contextmanager
    def gathered(self) -> Iterator[StateDict | None]:
        """Gathers all state before a save's first write, so that a rank whose write fails leaves no other waiting.

        It gives the weights, or None where the Trainer saves them itself.
        """
        try:
            if self.is_converted:
                self._gathered_weights = gather_full_state_dict(self.unwrapped_model(), self._backend)
                self._gathered_optimizer = None if self._trainer.args.save_only_model else self._optimizer_state()
            yield self._gathered_weights
        finally:
            self._gathered_weights = self._gathered_optimizer = None

    def weights(self) -> StateDict:
        """Returns the weights to save, on the main process."""
        if self._gathered_weights is not None:
            return self._gathered_weights
        backend = self._backend
        if not (backend.shards_weights or backend.is_lazy):  # so that, as in the stock Trainer, rank 0 may call alone
            backend = Backend(backend.device, backend.ranks)
        return gather_full_state_dict(self.unwrapped_model(), backend)

    def save_optimizer(self, folder: Path) -> None:
        """Writes the optimizer's and the scheduler's files. Every rank must call it."""
        states = self._gathered_optimizer or self._optimizer_state()
        if self._trainer.args.should_save:
            for name, state in zip((OPTIMIZER_FILE, SCHEDULE_FILE), states, strict=True):
                torch.save(state, folder / name)

    def load_optimizer(self, folder: Path) -> None:
        """Loads those files into the engine. They are memory-mapped, so that the ranks on a machine share one copy."""
        trainer, files = self._trainer, (folder / OPTIMIZER_FILE, folder / SCHEDULE_FILE)
        states = (torch.load(file, map_location="cpu", weights_only=True, mmap=True) for file in files)
        self._backend.load_optimizer_state(trainer.model_wrapped, trainer.optimizer, trainer.lr_scheduler, *states)

    def load_weights(self, folder: Path) -> None:
        """Loads a checkpoint's weights into the model, however the engine holds it."""
        trainer, backend = self._trainer, self._backend
        if not backend.manages_state:
            load_weights(trainer.model, folder)
            return
        with (
            backend.loading_weights(trainer.model_wrapped, trainer.accelerator),
            loading_full_state_dict(trainer.model, backend),
        ):
            load_weights(trainer.model, folder)

    def _optimizer_state(self) -> tuple[State, State]:
        trainer = self._trainer
        return self._backend.optimizer_state(trainer.model_wrapped, trainer.optimizer, trainer.lr_scheduler)
