"""The arguments of `ftswift eval` and `ftswift report`, and the scoring flags' rules."""

from ftswift.arguments.base import Arguments
from ftswift.arguments.data import PromptOptions, ReadingOptions
from ftswift.arguments.inference import CheckpointOptions, SamplingOptions
from ftswift.arguments.model import LoadOptions, QuantizationOptions, SourceOptions
from ftswift.arguments.option import options_of
from ftswift.arguments.scoring import ReportOptions, ScoredRowsOptions, ScoringOptions
from ftswift.arguments.vision import PixelOptions
from ftswift.errors import InputError


def check_scoring(args: Arguments, *, has_rows: bool) -> None:
    """`has_rows` says whether there are validation rows beside any episodes."""
    if not args.eval_trajectories:
        args._refuse_given(["hist_len"], "without --eval_trajectories")
    if "action" not in args.eval_metrics and not args.eval_trajectories:
        args._refuse_given(["action_dim", "action_terminator"], "without --eval_metrics action or --eval_trajectories")
    if args.only_vis_eval:
        args._refuse_given(
            ["eval_metrics", "skip_loss_eval", "val_dataset", "dataset_test_ratio"], "with --only_vis_eval"
        )
    elif not has_rows:
        args._refuse_given(["eval_metrics", "skip_loss_eval"], "without --val_dataset")


def check_generating(args: Arguments, *, has_rows: bool) -> None:
    """The same flags in `sft`."""
    if not args.predict_with_generate:
        unused = ["eval_metrics", "skip_loss_eval", *["max_new_tokens"] * (not args.eval_trajectories)]
        args._refuse_given(unused, "without --predict_with_generate")
    elif not (has_rows or args.eval_trajectories):
        raise InputError("--predict_with_generate answers validation rows; add --val_dataset or --dataset_test_ratio.")
    if args.eval_strategy == "no" and (args.predict_with_generate or args.eval_trajectories):
        args._refuse_given(["predict_with_generate", "eval_trajectories"], "with --eval_strategy no")
    check_scoring(args, has_rows=has_rows)


class EvalArguments(Arguments):
    """What `eval_main` takes: `EvalArguments(ckpt_dir=..., val_dataset=[...], eval_metrics=["rouge"])`."""

    _groups = (
        CheckpointOptions,
        SourceOptions,
        LoadOptions,
        QuantizationOptions,
        ScoredRowsOptions,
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
        if self.quantization_bit != 4:
            self._refuse_given([o.name for o in options_of(QuantizationOptions)][1:], "without --quantization_bit 4")
        if self.temperature == 0:
            self._refuse_given(["top_k", "top_p"], "unless --temperature is above 0")
        check_scoring(self, has_rows=bool(self.val_dataset or self.ckpt_dir))


class ReportArguments(Arguments):
    _groups = (ReportOptions,)
    _positional = ("runs", "RUN...")

    def _check(self) -> None:
        if not self.runs:
            raise InputError("Name one or more runs' folders: ftswift report RUN...")
