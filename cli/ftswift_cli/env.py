"""`ftswift env`."""

from ftswift.arguments.base import Arguments
from ftswift.report.environment import describe_environment
from ftswift_cli.console import echo


class EnvArguments(Arguments):
    """The arguments of `ftswift env`, which has no flags."""

    option_groups = ()


ARGUMENTS = EnvArguments


def run(args: EnvArguments) -> None:
    """Prints this machine's versions, devices, backends and hub logins."""
    for title, facts in describe_environment().items():
        if facts:
            echo(title)
        for name, value in facts.items():
            echo(f"  {name:22}{value}")
