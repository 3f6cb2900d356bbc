"""`ftswift hub sync`."""

import sys
from dataclasses import asdict

from ftswift.arguments.hub_commands import HubSyncArguments
from ftswift.publishing.pull_and_sync import sync
from ftswift_cli.console import echo, print_json

ARGUMENTS = HubSyncArguments


def run(args: HubSyncArguments) -> None:
    """Copies what differs, and prints each file that is added, updated or deleted."""
    changes = sync(args)
    listed = {"add": changes.added, "update": changes.updated, "delete": changes.extra if args.delete else []}
    if args.json:
        print_json(asdict(changes))
    elif lines := [f"{action:7}{name}" for action, names in listed.items() for name in names]:
        echo("\n".join(lines))
    counts = ", ".join(f"{len(names)} to {action}" for action, names in listed.items())
    kept = f" Files that only the destination has: {len(changes.extra)}."
    ending = "Dry run, so nothing was changed" if args.dry_run else "Done"
    echo(f"{ending}: {counts}.{kept if changes.extra and not args.delete else ''}", file=sys.stderr)
