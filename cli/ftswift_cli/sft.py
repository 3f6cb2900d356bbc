"""`ftswift sft`."""

import shlex
from pathlib import Path
from typing import Any

from ftswift.arguments.commands import SftArguments
from ftswift.arguments.task import Task
from ftswift.arguments.train import TrainArguments
from ftswift.recipes.sft import sft_main
from ftswift.storage.file_names import LOSS_CURVE
from ftswift.storage.run_record import RunRecord, has_validation_rows
from ftswift_cli.console import echo, is_first_rank

ARGUMENTS = SftArguments


def run(args: SftArguments) -> None:
    """Trains, and prints where the results are and the commands to try next."""
    print_result(sft_main(args), args)


def print_result(result: dict[str, Any], args: TrainArguments) -> None:
    """Prints a run's results, or its plan."""
    if not is_first_rank():
        return
    if args.dry_run:
        echo(result["plan"])
        return
    echo(f"Checkpoint: {result['last_model_checkpoint']}")
    if result["best_model_checkpoint"]:
        echo(f"Best:       {result['best_model_checkpoint']} (score {result['best_metric']:.4f})")
    if result["final_model"]:
        echo(f"Model:      {result['final_model']}")
    echo(f"Loss curve: {Path(result['output_dir']) / LOSS_CURVE}")
    for url in result["hub_urls"]:
        echo(f"Pushed to:  {url}")
    run_flags = f"--ckpt_dir {shlex.quote(result['output_dir'])}" + " --trust_remote_code" * args.trust_remote_code
    record = RunRecord.read(Path(result["last_model_checkpoint"]))  # a resume need not repeat the run's flags
    flags = record.flags if record else args.to_dict()
    is_classifier = Task.of(flags).head is not None
    echo(f"Next:\n  ftswift infer {run_flags}" + " --val_dataset FILE" * is_classifier)
    if has_validation_rows(flags):
        echo(f"  ftswift infer {run_flags} --load_dataset_config true")
        echo(f"  ftswift eval {run_flags}")
    if flags["sft_type"] == "lora":
        echo(f"  ftswift export {run_flags} --merge_lora true")
