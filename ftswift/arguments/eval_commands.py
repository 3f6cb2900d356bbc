"""The arguments of `ftswift eval` and `ftswift report`."""

from typing_extensions import override

from ftswift.arguments.base import Arguments
from ftswift.arguments.data import OverlapOptions, PromptOptions, ReaderOptions
from ftswift.arguments.evaluation import EvalDataOptions, MetricOptions, ReportOptions
from ftswift.arguments.inference import CheckpointOptions, SamplingOptions
from ftswift.arguments.model import LoadOptions, ModelSourceOptions, QuantizationOptions
from ftswift.arguments.shared_checks import check_metrics, check_quantization, check_sampling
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
        PromptOptions,
        SamplingOptions,
    )

    @override
    def check(self) -> None:
        if not self.ckpt_dir and not self.model:
            raise InputError("Name what to score: --ckpt_dir for a run or checkpoint, or --model.")
        if not (self.ckpt_dir or self.val_dataset or self.eval_trajectories):
            raise InputError("--val_dataset is missing; name the rows to score.")
        if not (self.ckpt_dir and self.val_dataset):
            self.reject_if_given(["allow_val_overlap"], "without both --ckpt_dir and --val_dataset")
        check_quantization(self)
        check_sampling(self)
        check_metrics(self, has_rows=bool(self.val_dataset or self.ckpt_dir))


class ReportArguments(Arguments):
    """The arguments of `ftswift report`."""

    option_groups = (ReportOptions,)
    positional = ("runs", "RUN...")

    @override
    def check(self) -> None:
        if not self.runs:
            raise InputError("Name one or more runs' folders: ftswift report RUN...")
