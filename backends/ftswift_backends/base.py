"""What the trainer and the tuned path ask of an engine."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch


class Backend(Protocol):
    @property
    def device(self) -> torch.device: ...

    @property
    def saturating_tokens(self) -> int:
        """The micro-batch size past which the device gains no speed."""

    def preferred_dtype(self) -> torch.dtype:
        """What `--dtype auto` computes in."""

    def dtype_warning(self, dtype: torch.dtype) -> str | None:
        """Why training in `dtype` is a poor choice here, if it is."""

    def free_memory(self) -> int:
        """Bytes that this process can still take on the device."""

    def peak_memory(self) -> int:
        """The most bytes reserved on the device so far; on a CPU, the process's peak."""

    def configure(self, training_arguments: Any) -> None:
        """Adjust `TrainingArguments` that ftswift built, before a Trainer sees them."""

    def is_single_process(self, trainer: Any) -> bool:
        """Whether one unwrapped model sees the whole step."""

    def saves_alone(self, trainer: Any) -> bool:
        """Whether this process holds and writes the whole of a checkpoint."""

    def accumulating(self, trainer: Any, model: torch.nn.Module, *, last: bool) -> AbstractContextManager[Any]:
        """Surrounds one micro-batch's forward and backward pass."""
