"""Taking weights and optimizer state out of an engine and loading them back, in a form that no engine owns.

That form is one process's, whole on rank 0 or in flat ranges on each rank. So any engine resumes any other's.
"""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ftswift.checkpoint.full_state_dict import gather_full_state_dict, loading_full_state_dict
from ftswift.checkpoint.state_tree import join_shards, map_leaves
from ftswift.checkpoint.weights import StateDict, load_weight_shards, load_weights
from ftswift.models.vision.parts import ModelParts
from ftswift.storage.file_names import OPTIMIZER_FILE, OPTIMIZER_SHARDS, SCHEDULE_FILE
from ftswift.storage.lookup import is_sharded
from ftswift.storage.shard_files import ShardFolder
from ftswift.utils.trainer_protocol import PublicTrainer
from ftswift_backends.base import Backend, State


class EngineState:
    """Gathers a Trainer's weights and optimizer state from its engine, and loads them back into it."""

    def __init__(self, trainer: PublicTrainer, backend: Backend) -> None:
        self._trainer, self._backend = trainer, backend

    @property
    def is_converted(self) -> bool:
        """Whether the engine holds the state in a form of its own, and it can be converted."""
        return self._backend.manages_state and self._backend.stock_saves_reason is None

    def unwrapped_model(self) -> nn.Module:
        """Returns the model without an engine's or `torch.compile`'s wrapper."""
        return self._trainer.accelerator.unwrap_model(self._trainer.model, keep_torch_compile=False)

    def weights(self, *, on_every_rank: bool = False) -> StateDict:
        """Returns the weights to save, on the main process.

        As in the stock Trainer, rank 0 may call alone where it has them all. ZeRO's fp32 masters take every rank.
        """
        backend = self._backend
        if not (on_every_rank or backend.shards_weights or backend.is_lazy):
            backend = Backend(backend.device, backend.ranks)
        return gather_full_state_dict(self.unwrapped_model(), backend)

    def optimizer_state(self, *, sharded: bool = False) -> tuple[State, State]:
        """Returns the optimizer's and the scheduler's state, as `Backend.optimizer_state` does.

        Where no engine holds the state, its tensors are the live ones.
        """
        trainer, backend = self._trainer, self._backend
        if backend.manages_state:
            wrapped = trainer.model_wrapped
            return backend.optimizer_state(wrapped, trainer.optimizer, trainer.lr_scheduler, sharded=sharded)

        def to_shard(leaf: Any) -> Any:
            return backend.shard_to_save(leaf) if sharded and type(leaf) is Tensor and leaf.ndim else leaf

        return map_leaves(trainer.optimizer.state_dict(), to_shard), trainer.lr_scheduler.state_dict()

    def save_optimizer(self, folder: Path) -> None:
        """Writes the optimizer's and the scheduler's files. Every rank must call it."""
        states = self.optimizer_state()
        if self._trainer.args.should_save:
            for name, state in zip((OPTIMIZER_FILE, SCHEDULE_FILE), states, strict=True):
                torch.save(state, folder / name)

    def needs_own_loading(self, folder: Path) -> bool:
        """Tells whether the Trainer's own code could not load this checkpoint's optimizer state."""
        if self.is_converted or is_sharded(folder):
            return True
        if ModelParts.of(self.unwrapped_model()) == ModelParts() or not (folder / OPTIMIZER_FILE).is_file():
            return False
        saved = torch.load(folder / OPTIMIZER_FILE, map_location="cpu", weights_only=True, mmap=True)
        return _without_idle_parameters(saved, self._trainer.optimizer.param_groups) is not None

    def load_optimizer(self, folder: Path) -> None:
        """Loads those files into the engine. They are memory-mapped, so that the ranks on a machine share one copy."""
        trainer, backend, files = self._trainer, self._backend, (folder / OPTIMIZER_FILE, folder / SCHEDULE_FILE)
        state, schedule = (torch.load(file, map_location="cpu", weights_only=True, mmap=True) for file in files)
        if is_sharded(folder):
            stored = ShardFolder.open(folder / OPTIMIZER_SHARDS)
            holds_parts = backend.manages_state and not backend.is_lazy
            state = join_shards(state, stored if holds_parts else {name: it.read() for name, it in stored.items()})
        state = _without_idle_parameters(state, backend.parameter_groups(trainer.optimizer)) or state
        with backend.ranks.together():
            if backend.manages_state:
                backend.load_optimizer_state(
                    trainer.model_wrapped, trainer.optimizer, trainer.lr_scheduler, state, schedule
                )
            else:
                trainer.optimizer.load_state_dict(state)
                trainer.lr_scheduler.load_state_dict(schedule)

    def load_weights(self, folder: Path) -> None:
        """Loads a checkpoint's weights into the model, however the engine holds it."""
        trainer, backend = self._trainer, self._backend
        with backend.loading_weights(trainer.model_wrapped, trainer.accelerator):
            if is_sharded(folder):
                with backend.ranks.together():
                    load_weight_shards(self.unwrapped_model(), folder, backend)
                backend.share_loaded_shards(trainer.model_wrapped)
            else:
                with loading_full_state_dict(trainer.model, backend) if backend.manages_state else nullcontext():
                    load_weights(trainer.model, folder)


def _without_idle_parameters(saved: State, groups: list[dict[str, Any]]) -> State | None:
    """Returns the state without the parameters that never had a gradient, if just those are now frozen.

    A vision tower that was left trainable in a run on text alone is such a part.
    """
    saved_groups, sizes = saved.get("param_groups", []), [len(group["params"]) for group in groups]
    active = [group | {"params": [at for at in group["params"] if at in saved["state"]]} for group in saved_groups]
    if active == saved_groups or [len(group["params"]) for group in active] != sizes:
        return None
    return saved | {"param_groups": active}
