"""Checks across option groups that several commands share."""

from ftswift.arguments.base import Arguments
from ftswift.arguments.model import QuantizationOptions
from ftswift.arguments.option import option_names
from ftswift.utils.errors import InputError


def check_quantization(args: Arguments) -> None:
    """Rejects the 4-bit flags unless the model is quantized to 4 bits."""
    if args.quantization_bit != 4:
        args.reject_if_given(option_names(QuantizationOptions)[1:], "without --quantization_bit 4")


def check_metrics(args: Arguments, *, has_rows: bool) -> None:
    """Rejects metric flags that would have no effect.

    `has_rows` says whether there is a validation set beside any episodes.
    """
    if not args.eval_trajectories:
        args.reject_if_given(["hist_len"], "without --eval_trajectories")
    if "action" not in args.eval_metrics and not args.eval_trajectories:
        args.reject_if_given(
            ["action_dim", "action_terminator"], "without --eval_metrics action or --eval_trajectories"
        )
    if args.only_vis_eval:
        args.reject_if_given(
            ["eval_metrics", "skip_loss_eval", "val_dataset", "dataset_test_ratio"], "with --only_vis_eval"
        )
    elif not has_rows:
        args.reject_if_given(["eval_metrics", "skip_loss_eval"], "without --val_dataset")


def check_eval_generation(args: Arguments, *, has_rows: bool) -> None:
    """Rejects the flags for generation during training that would have no effect."""
    if not args.predict_with_generate:
        unused = ["eval_metrics", "skip_loss_eval", *["max_new_tokens"] * (not args.eval_trajectories)]
        args.reject_if_given(unused, "without --predict_with_generate")
    elif not (has_rows or args.eval_trajectories):
        raise InputError("--predict_with_generate answers validation rows; add --val_dataset or --dataset_test_ratio.")
    if args.eval_strategy == "no" and (args.predict_with_generate or args.eval_trajectories):
        args.reject_if_given(["predict_with_generate", "eval_trajectories"], "with --eval_strategy no")
    check_metrics(args, has_rows=has_rows)
