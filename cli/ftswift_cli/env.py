"""`ftswift env`."""

from ftswift.arguments.base import Arguments
from ftswift.data.display import printable
from ftswift.report.environment import describe_environment


class EnvArguments(Arguments):
    option_groups = ()


ARGUMENTS = EnvArguments


def run(args: EnvArguments) -> None:
    for title, facts in describe_environment().items():
        if facts:
            print(title)
        for name, value in facts.items():
            print(f"  {name:22}{printable(value)}")
