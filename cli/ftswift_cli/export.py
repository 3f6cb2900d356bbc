"""`ftswift export`."""

from ftswift.arguments.commands import ExportArguments
from ftswift.export.main import export_main
from ftswift_cli.console import echo

ARGUMENTS = ExportArguments


def run(args: ExportArguments) -> None:
    """Exports the checkpoint, and prints the result's folder."""
    echo(export_main(args))
