"""`ftswift hub push`."""

from ftswift.arguments.hub_commands import HubPushArguments
from ftswift.publishing.push import push_folder

ARGUMENTS = HubPushArguments


def run(args: HubPushArguments) -> None:
    print("\n".join(push_folder(args)))
