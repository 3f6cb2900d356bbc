"""The arguments of `ftswift eval` and `ftswift report`."""

from typing_extensions import override

from ftswift.arguments.base import Arguments
from ftswift.arguments.data import OverlapOptions, PromptOptions, ReaderOptions
from ftswift.arguments.evaluation import BASE_MODEL, ComparisonOptions, EvalDataOptions, MetricOptions, ReportOptions
from ftswift.arguments.hub import JsonOptions
from ftswift.arguments.inference import CheckpointOptions, SamplingOptions
from ftswift.arguments.model import LoadOptions, ModelSourceOptions, QuantizationOptions
from ftswift.arguments.shared_checks import check_metrics, check_quantization
from ftswift.arguments.vision import PixelOptions
from ftswift.utils.errors import InputError


class EvalArguments(Arguments):
    """The arguments of `eval_main`: `EvalArguments(ckpt_dir=..., val_dataset=[...], eval_metrics=["rouge"])`."""

    option_groups = (
        CheckpointOptions,
        ModelSourceOptions,
        LoadOptions,
        QuantizationOptions,
        EvalDataOptions,
        OverlapOptions,
        PixelOptions,
        ReaderOptions,
        MetricOptions,
        ComparisonOptions,
        PromptOptions,
        SamplingOptions,
    )

    @override
    def check(self) -> None:
        if not self.ckpt_dir and not self.model:
            raise InputError("Name what to score: --ckpt_dir for a run or checkpoint, or --model.")
        if not (self.ckpt_dir or self.val_dataset or self.eval_trajectories):
            raise InputError("--val_dataset is missing; name the rows to score.")
        if self.baseline is None:
            self.reject_if_given(["bootstrap_samples", *["fail_if_worse"] * self.fail_if_worse], "without --baseline")
        elif self.baseline == BASE_MODEL and not self.ckpt_dir:
            raise InputError(f"--baseline {BASE_MODEL} is what a checkpoint was trained from; add --ckpt_dir.")
        if "classification" not in self.eval_metrics:
            self.reject_if_given(["eval_labels"], "without --eval_metrics classification")
        if self.skip_loss_eval or self.only_vis_eval:
            self.reject_if_given(["fast_path"], "when no loss is computed")
        if not ((self.ckpt_dir or self.baseline) and self.val_dataset):
            self.reject_if_given(["allow_val_overlap"], "without both --ckpt_dir and --val_dataset")
        check_quantization(self)
        check_metrics(self, has_rows=bool(self.val_dataset or self.ckpt_dir))


class ReportArguments(Arguments):
    """The arguments of `ftswift report`."""

    option_groups = (ReportOptions, JsonOptions)
    positional = ("runs", "RUN...")

    @override
    def check(self) -> None:
        if not self.runs:
            raise InputError("Name one or more runs' folders: ftswift report RUN...")
