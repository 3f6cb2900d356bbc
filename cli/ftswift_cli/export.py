"""`ftswift export`."""

from ftswift.arguments.commands import ExportArguments
from ftswift.export.main import export_main

ARGUMENTS = ExportArguments


def run(args: ExportArguments) -> None:
    """Exports the checkpoint, and prints the result's folder."""
    print(export_main(args))
