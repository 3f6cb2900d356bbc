"""`ftswift env`."""

from ftswift.arguments.base import Arguments
from ftswift.data.display import printable
from ftswift.report.environment import describe_environment


class EnvArguments(Arguments):
    """The arguments of `ftswift env`, which has no flags."""

    option_groups = ()


ARGUMENTS = EnvArguments


def run(args: EnvArguments) -> None:
    """Prints this machine's versions, devices, backends and hub logins."""
    for title, facts in describe_environment().items():
        if facts:
            print(title)
        for name, value in facts.items():
            print(f"  {name:22}{printable(value)}")
