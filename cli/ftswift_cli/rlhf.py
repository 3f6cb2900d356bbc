"""`ftswift rlhf`, and its short forms such as `ftswift dpo`."""

from ftswift.arguments.rlhf import RlhfArguments
from ftswift.recipes.rlhf import rlhf_main
from ftswift_cli.sft import print_result

ARGUMENTS = RlhfArguments


def run(args: RlhfArguments) -> None:
    """Trains, and prints where the results are and the commands to try next."""
    print_result(rlhf_main(args), args)
