"""The part of `SwiftMixin` that lets any engine write and read the files of one plain process."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ftswift.checkpoint.full_state_dict import gather_full_state_dict, loading_full_state_dict
from ftswift.checkpoint.resume import rng
from ftswift.checkpoint.weights import StateDict, load_weights
from ftswift.storage.file_names import OPTIMIZER_FILE, SCHEDULE_FILE
from ftswift.utils import compat
from ftswift_backends.base import Backend, State

if TYPE_CHECKING:
    from transformers import Trainer as _Trainer
else:
    _Trainer = object

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Snapshot:
    weights: StateDict
    optimizer_and_schedule: tuple[State, State] | None


class EngineMixin(_Trainer):
    _backend: Backend
    _snapshot: Snapshot | None = None

    @property
    def _translates(self) -> bool:
        return self._backend.manages_state and self._backend.stock_saves_reason is None

    def get_train_dataloader(self) -> Any:
        return self._backend.host_loader(super().get_train_dataloader())

    def get_resumed_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        return self._backend.host_loader(super().get_resumed_dataloader(*args, **kwargs))

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not self._translates:
            super().save_model(output_dir, _internal_call)
            return
        backend = self._backend
        if not (backend.shards_weights or backend.is_lazy):  # so that, as in the stock Trainer, rank 0 may call alone
            backend = Backend(backend.device, backend.ranks)
        weights = self._snapshot.weights if self._snapshot else gather_full_state_dict(self._bare_model(), backend)
        if self.args.should_save:
            self._save(output_dir, weights)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        """The Trainer would look for the engine's own files."""
        if self._backend.needs_lockstep and self._backend.ranks.size > 1:
            _keep_every_layer(self.model)
        self._backend.wrap(self)
        checkpoint = resume_from_checkpoint
        prepared = super()._prepare_for_training(max_steps, train_dataloader, None if self._translates else checkpoint)
        if checkpoint is not None and self._translates:
            self._load_from_checkpoint(checkpoint, self.model)
            self._load_optimizer_and_scheduler(checkpoint)
            if self.accelerator.scaler is not None:
                self._load_scaler(checkpoint)
        return prepared

    def _prepare_inputs(self, inputs: Any) -> Any:
        inputs = super()._prepare_inputs(inputs)
        self._backend.shard_batch(inputs)
        return inputs

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        norm = self._backend.clip_gradients(self)
        return super()._clip_grad_norm(model) if norm is None else norm

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        norm = super()._get_grad_norm(model, self._backend.clip_gradients(self) if grad_norm is None else grad_norm)
        return self._backend.full_tensor(norm) if isinstance(norm, torch.Tensor) else norm

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._translates:
            super()._save_optimizer_and_scheduler(output_dir)
            return
        states = (self._snapshot and self._snapshot.optimizer_and_schedule) or self._backend.optimizer_state(self)
        for name, state in zip((OPTIMIZER_FILE, SCHEDULE_FILE), states, strict=True) if self.args.should_save else ():
            torch.save(state, Path(output_dir, name))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not self._translates:
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        # Mapped, so that the ranks on a machine share one copy.
        files = (Path(checkpoint, name) for name in (OPTIMIZER_FILE, SCHEDULE_FILE))
        optimizer, schedule = (torch.load(file, map_location="cpu", weights_only=True, mmap=True) for file in files)
        self._backend.load_optimizer_state(self, optimizer, schedule)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        args = self.args
        with rng.from_any_numpy():
            if not (checkpoint and rng.load_if_saved_otherwise(Path(checkpoint), args.world_size, args.device)):
                super()._load_rng_state(checkpoint)

    def _load_weights(self, folder: Path) -> None:
        if not self._backend.manages_state:
            load_weights(self.model, folder)
            return
        with self._backend.loading(self), loading_full_state_dict(self.model, self._backend):
            load_weights(self.model, folder)

    @contextmanager
    def _gathered(self) -> Iterator[StateDict | None]:
        """With all state fetched first, a rank whose write fails leaves no other waiting. Gives the weights."""
        snapshot = None
        if self._translates:
            weights = gather_full_state_dict(self._bare_model(), self._backend)
            snapshot = Snapshot(weights, None if self.args.save_only_model else self._backend.optimizer_state(self))
        with compat.override_attr(self, "_snapshot", snapshot):
            yield snapshot.weights if snapshot else None

    def _bare_model(self) -> nn.Module:
        return self.accelerator.unwrap_model(self.model, keep_torch_compile=False)


def _keep_every_layer(model: nn.Module) -> None:
    dropping = [module for module in model.modules() if vars(module).get("layerdrop")]
    for module in dropping:
        vars(module)["layerdrop"] = 0.0
    if dropping:
        logger.warning("LayerDrop is off: every rank must run the same layers.")
