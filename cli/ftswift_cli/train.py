"""`ftswift train`: `sft` or `rlhf` from a LLaMA-Factory job, which `commands.parse_arguments` translates."""

from ftswift.arguments.commands import SftArguments
from ftswift.arguments.rlhf import RlhfArguments
from ftswift_cli import rlhf, sft

ARGUMENTS = SftArguments


def run(args: SftArguments | RlhfArguments) -> None:
    """Runs the job's stage."""
    if isinstance(args, RlhfArguments):
        rlhf.run(args)
    else:
        sft.run(args)
