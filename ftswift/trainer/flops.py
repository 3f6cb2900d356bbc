"""Counting a batch's floating-point operations without walking the model each time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn


class FlopCounter:
    """Remembers the Trainer's estimate for one token, which counts all the model's parameters."""

    def __init__(self) -> None:
        self._per_token: int | None = None

    def count(self, model: nn.Module, batch: Any, stock_count: Callable[[Any], int]) -> int:
        """Returns what `stock_count(batch)` would."""
        name = getattr(model, "main_input_name", "input_ids")
        if name not in batch:
            return stock_count(batch)
        if self._per_token is None:
            self._per_token = stock_count({name: torch.empty(1)})
        return self._per_token and self._per_token * batch[name].numel()
