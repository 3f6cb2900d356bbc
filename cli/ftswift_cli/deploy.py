"""`ftswift deploy`."""

from ftswift.arguments.serving import DeployArguments
from ftswift.serve.main import deploy_main

ARGUMENTS = DeployArguments


def run(args: DeployArguments) -> None:
    """Serves until a signal ends it."""
    deploy_main(args)
