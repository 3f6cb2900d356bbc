"""`ftswift eval`."""

from ftswift.arguments.eval_commands import EvalArguments
from ftswift.evaluation.main import eval_main
from ftswift_cli.console import is_first_rank, print_json

ARGUMENTS = EvalArguments


def run(args: EvalArguments) -> None:
    """Evaluates the model, and prints its metrics as JSON."""
    metrics = eval_main(args)
    if is_first_rank():
        print_json(metrics)
