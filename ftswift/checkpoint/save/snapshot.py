"""What a save writes besides the Trainer's small files: the state of one step, gathered or in shards."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ftswift.checkpoint.engine_state import EngineState
from ftswift.checkpoint.save.finite_weights import check_weights_are_finite
from ftswift.checkpoint.save.policy import SavePolicy
from ftswift.checkpoint.state_tree import map_leaves, split_shards
from ftswift.checkpoint.weights import StateDict
from ftswift.models.stored_format import is_converted_when_stored, plan_stored_tensors, untied_state_dict
from ftswift.models.unloaded_weights import index_unloaded_weights
from ftswift.models.weight_writer import write_safetensors
from ftswift.storage.file_names import MODEL_SHARDS, OPTIMIZER_FILE, OPTIMIZER_SHARDS, SCHEDULE_FILE
from ftswift.storage.manifest import FileHashes, hash_files
from ftswift.storage.shard_files import write_chunks, write_index
from ftswift.utils.trainer_protocol import PublicTrainer
from ftswift_backends.base import Backend, State
from ftswift_backends.ranks import Ranks
from ftswift_backends.shards import LocalShard

STOCK_FILE_BYTES = 50 * 10**9


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """The weights and optimizer state of one save, which the main process writes in one process's format."""

    for_trainer: StateDict | None
    """The weights for the Trainer's own `_save`: None for the live ones, and empty if `write` has them."""
    optimizer: tuple[State, State] | None
    """The optimizer's state and the scheduler's."""
    write_weights: Callable[[Path], None] | None = None

    def write(self, folder: Path, ranks: Ranks) -> FileHashes:
        """Writes into a staged checkpoint, and returns any hashes that it took. Every rank must call it."""
        ranks.on_main_process(partial(self._write_on_main_process, folder))
        return {}

    def _write_on_main_process(self, folder: Path) -> None:
        if self.write_weights is not None:
            self.write_weights(folder)
        for name, state in zip((OPTIMIZER_FILE, SCHEDULE_FILE), self.optimizer or (), strict=False):
            torch.save(state, folder / name)


@dataclass(frozen=True, kw_only=True)
class ShardedSnapshot(Snapshot):
    """One rank's part of that state. `optimizer` has only what is not a tensor of a weight's size."""

    shards: dict[str, dict[str, LocalShard]]
    """By the checkpoint's subfolder, then by name."""
    converts_weights: bool
    """Whether `save_pretrained` would rename or reshape any weight."""

    def write(self, folder: Path, ranks: Ranks) -> FileHashes:
        """Writes and hashes this rank's files. The main process adds the indexes, and gets every rank's hashes."""
        hashes: FileHashes = {}
        for subfolder, shards in self.shards.items():
            with ranks.together():
                chunks = write_chunks(shards, folder / subfolder, ranks.rank)
                hashes |= hash_files(folder, sorted({f"{subfolder}/{each.relative_path}" for each in chunks.values()}))
            more = {"converted": self.converts_weights} if subfolder == MODEL_SHARDS else {}
            ranks.on_main_process(
                partial(write_index, shards, ranks.gather_to_main(chunks), folder / subfolder, **more)
            )
        super().write(folder, ranks)
        return {name: entry for of_rank in ranks.gather_to_main(hashes) for name, entry in of_rank.items()}


class Snapshotter:
    """Takes the snapshots of one call of `train`."""

    def __init__(self, trainer: PublicTrainer, backend: Backend, engine_state: EngineState, policy: SavePolicy) -> None:
        self._trainer, self._backend, self._engine_state, self._policy = trainer, backend, engine_state, policy
        self._buffers = HostBuffers()

    def take(self, *, detached: bool) -> Snapshot | None:
        """Returns this step's state, or None if the Trainer can write it itself. Every rank must call it.

        A `detached` snapshot stays as it is while training goes on. Weights that are not finite raise.
        """
        if self._policy.sharded:
            return self._take_shards(detached)
        trainer, ranks, is_gathered = self._trainer, self._backend.ranks, self._engine_state.is_converted
        weights = self._engine_state.weights(on_every_rank=True) if is_gathered else None
        trained = (weight for weight in trainer.model.parameters() if weight.requires_grad)
        checked = trained if weights is None else weights.values()
        ranks.on_main_process(partial(check_weights_are_finite, checked, trainer.state, trainer.args))
        if not (is_gathered or detached):
            return None
        optimizer = None if trainer.args.save_only_model else self._engine_state.optimizer_state()
        if not (detached and ranks.is_main_process):
            return Snapshot(for_trainer=weights, optimizer=optimizer)

        model = self._engine_state.unwrapped_model()
        live = untied_state_dict(model) if self._policy.writes_weights else {}
        if weights is None:
            own, optimizer = self._buffers.copy((live, optimizer))
        else:  # what was gathered is a copy already
            own = {name: weights[name] for name in live}
            optimizer = map_leaves(optimizer, lambda leaf: leaf if isinstance(leaf, Tensor) else copy.deepcopy(leaf))
        if not own:
            return Snapshot(for_trainer=weights, optimizer=optimizer)
        return Snapshot(for_trainer={}, optimizer=optimizer, write_weights=partial(_write_weights, model, own))

    def release(self) -> None:
        """Frees the host memory that is kept between snapshots."""
        self._buffers = HostBuffers()

    def _take_shards(self, detached: bool) -> Snapshot:
        trainer, backend = self._trainer, self._backend
        live = untied_state_dict(self._engine_state.unwrapped_model())
        weights = {name: backend.shard_to_save(tensor) for name, tensor in live.items()}
        with backend.ranks.together():
            trained = (weights[name].values for name, tensor in live.items() if tensor.requires_grad)
            check_weights_are_finite(trained, trainer.state, trainer.args)
        shards, optimizer = {MODEL_SHARDS: weights}, None
        if not trainer.args.save_only_model:
            optimizer_state, scheduler_state = self._engine_state.optimizer_state(sharded=True)
            optimizer_state, shards[OPTIMIZER_SHARDS] = split_shards(optimizer_state)
            optimizer = optimizer_state, scheduler_state
        if detached:
            shards, optimizer = self._buffers.copy((shards, optimizer))
        return ShardedSnapshot(
            for_trainer={}, optimizer=optimizer, shards=shards, converts_weights=self._converts_weights
        )

    @cached_property
    def _converts_weights(self) -> bool:
        return is_converted_when_stored(self._engine_state.unwrapped_model())


class HostBuffers:
    """Copies state to host memory. Each copy reuses the last one's memory, since new pages cost more than the copy."""

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []

    def copy(self, state: Any) -> Any:
        """Returns a deep copy of nested state, which the next call overwrites."""
        earlier, self._buffers = iter(self._buffers), []
        return map_leaves(state, partial(self._copy_leaf, earlier))

    def _copy_leaf(self, earlier: Iterator[Tensor], leaf: Any) -> Any:
        if isinstance(leaf, LocalShard):
            return replace(leaf, values=self._copy_leaf(earlier, leaf.values))
        if not isinstance(leaf, Tensor):
            return copy.deepcopy(leaf)
        if type(leaf) not in (Tensor, nn.Parameter) or leaf.is_sparse:
            return leaf.detach().to("cpu", copy=True)
        buffer = next(earlier, None)
        if buffer is None or (buffer.shape, buffer.dtype) != (leaf.shape, leaf.dtype):
            buffer = torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu")
        self._buffers.append(buffer)
        return buffer.copy_(leaf.detach())


def _write_weights(model: nn.Module, weights: StateDict, folder: Path) -> None:
    write_safetensors(plan_stored_tensors(model, weights, weights.__getitem__), folder, STOCK_FILE_BYTES)
    index_unloaded_weights(folder)
