"""`ftswift hub push`."""

from ftswift.arguments.hub_commands import HubPushArguments
from ftswift.publishing.push import push_folder
from ftswift_cli.console import echo

ARGUMENTS = HubPushArguments


def run(args: HubPushArguments) -> None:
    """Pushes the folder, and prints each repo's URL."""
    echo("\n".join(push_folder(args)))
