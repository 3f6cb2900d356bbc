"""`ftswift hub pull`."""

import sys

from ftswift.arguments.hub_commands import HubPullArguments
from ftswift.publishing.pull_and_sync import pull
from ftswift_cli.console import echo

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
    echo(args.operands[1])
