"""`ftswift report`."""

from ftswift.arguments.eval_commands import ReportArguments
from ftswift_cli.console import echo

ARGUMENTS = ReportArguments


def run(args: ReportArguments) -> None:
    """Writes the report, and prints its path."""
    from ftswift.report.page import write_report  # matplotlib would slow --help

    echo(write_report(args.runs, args.output))
