"""`ftswift export`."""

from ftswift.arguments.commands import ExportArguments
from ftswift.export.main import export_main

ARGUMENTS = ExportArguments


def run(args: ExportArguments) -> None:
    print(export_main(args))
