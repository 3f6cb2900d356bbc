"""`ftswift report`."""

import sys

from ftswift.arguments.eval_commands import ReportArguments
from ftswift_cli.console import echo, print_json

ARGUMENTS = ReportArguments


def run(args: ReportArguments) -> None:
    """Writes the report and prints its path, after the first ranking on stderr."""
    from ftswift.report.page import write_page  # matplotlib would slow --help

    report = write_page(args)
    if args.json:
        print_json(report)
        return
    for ranking in report["rankings"][:1]:
        echo(f"By {ranking['metric']}, on {ranking['data']}:", file=sys.stderr)
        for each in ranking["runs"]:
            if each["rank"]:
                echo(f"{each['rank']:3}  {each['metrics'][ranking['metric']]:.4f}  {each['run']}", file=sys.stderr)
    echo(report["path"])
