"""`ftswift eval`."""

import sys

from ftswift.arguments.eval_commands import EvalArguments
from ftswift.evaluation.main import eval_main
from ftswift.utils.errors import GateError
from ftswift_cli.console import is_first_rank, print_json

ARGUMENTS = EvalArguments


def run(args: EvalArguments) -> None:
    """Evaluates the model, prints its result as JSON, and fails if that misses a threshold."""
    metrics = eval_main(args)
    if is_first_rank():
        print_json(metrics)
        if metrics.get("failures"):
            sys.stdout.flush()
            raise GateError(" ".join(metrics["failures"]))
