"""`ftswift hub pull`."""

import sys
from dataclasses import asdict

from ftswift.arguments.hub_commands import HubPullArguments
from ftswift.publishing.pull_and_sync import pull
from ftswift_cli.console import echo, print_json

ARGUMENTS = HubPullArguments


def run(args: HubPullArguments) -> None:
    """Downloads the repo, and prints its folder."""
    changes = pull(args)
    echo(f"Files downloaded: {len(changes.copied)}.", file=sys.stderr)
    if changes.extra:
        echo(
            f"Files here that the repo lacks: {len(changes.extra)}. hub sync --delete removes those that came from it.",
            file=sys.stderr,
        )
    if args.json:
        print_json(asdict(changes))
    else:
        echo(args.operands[1])
