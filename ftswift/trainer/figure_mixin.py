"""The part of `SwiftMixin` that logs extra losses and recorded values."""

from typing import Any

from torch import nn

from ftswift.trainer.figures import Figures
from ftswift.trainer.step_mixin import StepMixin
from ftswift.utils import compat


class FigureMixin(StepMixin):
    def record(self, **values: Any) -> None:
        """Logs each as its mean over the interval and the ranks; during validation, as `eval_<name>`."""
        self._meter.figures.record(values)

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Any:
        with self._meter.figures.watching(model):
            return super().training_step(model, inputs, num_items_in_batch)

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        with self._meter.figures.watching(model):
            return super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        with compat.override_attr(self._meter, "figures", figures := Figures()):
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        for name, mean in figures.pooled(self._backend.ranks).take_means().items():
            output.metrics.setdefault(f"{metric_key_prefix}_{name}", mean)
        return output
