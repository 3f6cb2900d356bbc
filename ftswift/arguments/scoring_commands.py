"""The arguments of `ftswift eval` and `ftswift report`."""

from ftswift.arguments.base import Arguments
from ftswift.arguments.data import OverlapOptions, PromptOptions, ReadingOptions
from ftswift.arguments.inference import CheckpointOptions, SamplingOptions
from ftswift.arguments.model import LoadOptions, QuantizationOptions, SourceOptions
from ftswift.arguments.rules import check_quantization, check_sampling, check_scoring
from ftswift.arguments.scoring import ReportOptions, ScoredRowsOptions, ScoringOptions
from ftswift.arguments.vision import PixelOptions
from ftswift.utils.errors import InputError


class EvalArguments(Arguments):
    """What `eval_main` takes: `EvalArguments(ckpt_dir=..., val_dataset=[...], eval_metrics=["rouge"])`."""

    _groups = (
        CheckpointOptions,
        SourceOptions,
        LoadOptions,
        QuantizationOptions,
        ScoredRowsOptions,
        OverlapOptions,
        PixelOptions,
        ReadingOptions,
        ScoringOptions,
        PromptOptions,
        SamplingOptions,
    )

    def _check(self) -> None:
        if not self.ckpt_dir and not self.model:
            raise InputError("Name what to score: --ckpt_dir for a run or checkpoint, or --model.")
        if not (self.ckpt_dir or self.val_dataset or self.eval_trajectories):
            raise InputError("--val_dataset is missing; name the rows to score.")
        if not (self.ckpt_dir and self.val_dataset):
            self.reject_if_given(["allow_val_overlap"], "without both --ckpt_dir and --val_dataset")
        check_quantization(self)
        check_sampling(self)
        check_scoring(self, has_rows=bool(self.val_dataset or self.ckpt_dir))


class ReportArguments(Arguments):
    _groups = (ReportOptions,)
    _positional = ("runs", "RUN...")

    def _check(self) -> None:
        if not self.runs:
            raise InputError("Name one or more runs' folders: ftswift report RUN...")
