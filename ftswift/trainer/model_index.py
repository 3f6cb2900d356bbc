"""What the Trainer would walk through the whole model for, at every step.

Each walk through an adapted model takes milliseconds, and a small model's step on a GPU waits for every one."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


class ModelIndex:
    """Made when training begins. It is not for an engine that replaces parameters as it runs."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._modules = model, list(model.modules())
        self.parameters = list(model.parameters())

    @contextmanager
    def staying_in_training(self) -> Iterator[None]:
        """`model.train()` does nothing in this block, if every module is in that mode already."""
        model = self._model
        if "train" in vars(model) or not all(module.training for module in self._modules):
            yield
            return
        vars(model)["train"] = lambda mode=True: model if mode else type(model).train(model, mode)
        try:
            yield
        finally:
            del vars(model)["train"]
