"""`ftswift export`."""

from ftswift.arguments.commands import ExportArguments, RowExportArguments
from ftswift.export.main import export_main
from ftswift.run.row_export import export_rows
from ftswift_cli.console import echo

ARGUMENTS = ExportArguments


def run(args: ExportArguments | RowExportArguments) -> None:
    """Exports the checkpoint or the rows, and prints the result's folder."""
    echo(export_rows(args) if isinstance(args, RowExportArguments) else export_main(args))
