"""`ftswift hub push`."""

from ftswift.arguments.hub_commands import HubPushArguments
from ftswift.publishing.push import push_folder

ARGUMENTS = HubPushArguments


def run(args: HubPushArguments) -> None:
    """Pushes the folder, and prints each repo's URL."""
    print("\n".join(push_folder(args)))
