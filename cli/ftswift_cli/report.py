"""`ftswift report`."""

from ftswift.arguments.eval_commands import ReportArguments

ARGUMENTS = ReportArguments


def run(args: ReportArguments) -> None:
    """Writes the report, and prints its path."""
    from ftswift.report.page import write_report  # matplotlib would slow --help

    print(write_report(args.runs, args.output))
