"""`ftswift sft`."""

import shlex
from pathlib import Path

from ftswift.arguments.commands import SftArguments
from ftswift.recipes.sft import sft_main
from ftswift.storage.file_names import LOSS_CURVE
from ftswift.storage.run_record import RunRecord, has_validation_rows
from ftswift_cli.console import is_first_rank

ARGUMENTS = SftArguments


def run(args: SftArguments) -> None:
    """Trains, and prints where the results are and the commands to try next."""
    result = sft_main(args)
    if not is_first_rank():
        return
    if args.dry_run:
        print(result["plan"])
        return
    print(f"Checkpoint: {result['last_model_checkpoint']}")
    if result["best_model_checkpoint"]:
        print(f"Best:       {result['best_model_checkpoint']} (score {result['best_metric']:.4f})")
    print(f"Loss curve: {Path(result['output_dir']) / LOSS_CURVE}")
    for url in result["hub_urls"]:
        print(f"Pushed to:  {url}")
    run_flags = f"--ckpt_dir {shlex.quote(result['output_dir'])}" + " --trust_remote_code" * args.trust_remote_code
    print(f"Next:\n  ftswift infer {run_flags}")
    record = RunRecord.read(Path(result["last_model_checkpoint"]))  # a resume need not repeat the run's flags
    flags = record.flags if record else args.to_dict()
    if has_validation_rows(flags):
        print(f"  ftswift infer {run_flags} --load_dataset_config true")
        print(f"  ftswift eval {run_flags}")
    if flags["sft_type"] == "lora":
        print(f"  ftswift export {run_flags} --merge_lora true")
