"""What a recipe is given to set its objective up with, once the data is ready and before the policy loads."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ftswift.data.collation import PaddingCollator
from ftswift.data.pipeline import PreparedData
from ftswift.models.loading import DTYPES
from ftswift.run.inputs import RunInputs
from ftswift_backends.base import Backend


@dataclass(frozen=True, kw_only=True)
class RunContext:
    """A run that is about to load its model. Every rank has one, and must make the same calls."""

    inputs: RunInputs
    data: PreparedData
    datasets: list[Any]
    """Those of training and validation, before any mixing."""
    backend: Backend
    dtype: str
    training_args: Any
    folder: Path
    run_id: str
    frozen_models: dict[str, Sequence[str]]
    """The hashes of the other models, by role, for the record. A resume starts with the recorded ones."""

    @property
    def collate(self) -> PaddingCollator:
        """The run's collator."""
        return PaddingCollator(self.data.preprocessor.pad_token_id, self.data.preprocessor.vision)

    def autocast(self) -> torch.autocast:
        """Returns the run's autocast, for a model that the Trainer does not hold."""
        return torch.autocast(self.backend.device.type, DTYPES[self.dtype], enabled=self.dtype != "fp32")
