"""Early stopping for a run with several validation sets. The class's name is a key in `trainer_state.json`."""

from typing import Any

from transformers import EarlyStoppingCallback
from typing_extensions import override


class EarlyStopping(EarlyStoppingCallback):
    """Counts only the evaluation that has the metric: with several files, each is reported apart."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Skips the stock warning, which does not apply: a run's folder names its best checkpoint."""

    @override
    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **kwargs: Any) -> None:
        if f"eval_{args.metric_for_best_model}" in metrics:
            super().on_evaluate(args, state, control, metrics, **kwargs)
