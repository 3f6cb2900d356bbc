"""When an `sft` run stops, and that it saves when it does."""

from typing import Any

from transformers import EarlyStoppingCallback, TrainerCallback


class EarlyStopping(EarlyStoppingCallback):
    """Counts only the evaluation that has the metric: with several files, each is reported apart."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """The stock warning does not apply: a run's folder names its best checkpoint."""

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **kwargs: Any) -> None:
        if f"eval_{args.metric_for_best_model}" in metrics:
            super().on_evaluate(args, state, control, metrics, **kwargs)


class SaveWhatMatters(TrainerCallback):
    """The last step and each new best are saved, whatever the interval."""

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_training_stop and args.save_strategy != "epoch":
            control.should_save = True

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **_: Any) -> None:
        score = metrics.get(f"eval_{args.metric_for_best_model}")
        if score is None or not state.global_step:
            return
        best = state.best_metric
        improved = best is None or (score > best if args.greater_is_better else score < best)
        if control.should_training_stop or (improved and args.save_strategy != "no"):
            control.should_save = True
