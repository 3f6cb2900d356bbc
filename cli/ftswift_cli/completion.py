"""`ftswift completion`. The script holds every flag, so pressing Tab starts no Python."""

from dataclasses import dataclass
from importlib import resources

from typing_extensions import override

from ftswift.arguments.base import Arguments
from ftswift.arguments.option import Option, option
from ftswift.utils.errors import InputError
from ftswift_cli.commands import COMMANDS, find_command
from ftswift_cli.console import echo

SHELLS = ("bash", "zsh")


@dataclass(frozen=True, kw_only=True)
class CompletionOptions:
    """Completion."""

    shell: str | None = option(None, "The shell; the flag itself can be left out.", choices=SHELLS)


class CompletionArguments(Arguments):
    """The arguments of `ftswift completion`."""

    option_groups = (CompletionOptions,)
    positional = ("shell", "SHELL")

    @override
    def check(self) -> None:
        if not self.shell:
            raise InputError("Name the shell: ftswift completion bash, or ftswift completion zsh.")


ARGUMENTS = CompletionArguments


def run(args: CompletionArguments) -> None:
    """Prints the completion script for the shell."""
    cases = "".join(f'        {pattern}) echo "{" ".join(words)}" ;;\n' for pattern, words in _completions())
    script = resources.files("ftswift_cli").joinpath(f"completion.{args.shell}").read_text(encoding="utf-8")
    echo(script.replace("        # OFFERS\n", cases), end="")


def _completions() -> list[tuple[str, list[str]]]:
    """Lists the words that may follow each `COMMAND/FLAG`. The flag `-` stands for the position of a flag itself."""
    completions = [
        ("/", list(dict.fromkeys(name.split()[0] for name in COMMANDS))),
        ("/-", ["--help", "--version"]),
        ("hub/", [name.split()[1] for name in COMMANDS if name.startswith("hub ")]),
        ("completion/", list(SHELLS)),
    ]
    for name in COMMANDS:
        command, options = name.replace(" ", "_"), find_command(name).ARGUMENTS.all_options()
        flags = dict.fromkeys(f"--{each.name}" for each in options.values())
        completions.append((f"{command}/-", [*flags, "--config", "--help"]))
        by_values: dict[tuple[str, ...], list[str]] = {}
        for flag, each in options.items():
            by_values.setdefault(_values(each), []).append(f"{command}/--{flag}")
        completions += [("|".join(patterns), list(values)) for values, patterns in by_values.items() if values]
    return completions


def _values(each: Option) -> tuple[str, ...]:
    return ("true", "false") if each.kind is bool else each.choices
