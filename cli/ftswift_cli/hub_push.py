"""`ftswift hub push`."""

from ftswift.arguments.hub_commands import HubPushArguments
from ftswift.publishing.push import push_folder
from ftswift_cli.console import echo, print_json

ARGUMENTS = HubPushArguments


def run(args: HubPushArguments) -> None:
    """Pushes the folder, and prints each repo's URL."""
    results = push_folder(args)
    if args.json:
        print_json(results)
    else:
        echo("\n".join(result["url"] for result in results))
