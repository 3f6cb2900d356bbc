"""From the words of a command line to keywords, and from option groups to help."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from ftswift.arguments.option import Option, options_of
from ftswift.errors import InputError

if TYPE_CHECKING:
    from ftswift.arguments.base import Arguments

METAVARS = {bool: "BOOL", int: "N", float: "X", str: "TEXT", tuple: "NAME", dict: "JSON"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. --help lists the flags.")


def parse_words(arguments: "type[Arguments]", words: Sequence[str]) -> dict[str, Any]:
    canonical = [_canonical(arguments, word) for word in words]
    if arguments._positional and words and not words[0].startswith("--"):
        canonical.insert(0, f"--{arguments._positional}")
    values, stray = _parser(arguments, "ftswift").parse_known_args(canonical)
    if stray:
        raise InputError(f"{stray[0]!r} belongs to no flag. Flags start with --, and a value with spaces needs quotes.")
    return vars(values)


def help_text(arguments: "type[Arguments]", command: str, description: str) -> str:
    parser = _parser(arguments, command)
    parser.description = description
    parser.usage = f"{command} {'FILE... ' if arguments._positional else ''}[--flag VALUE]..."
    parser.epilog = "Hyphens work in place of underscores. A BOOL is true or false, or stands alone for true."
    return parser.format_help()


def describe(option: Option) -> str:
    parts = [option.help]
    if option.choices:
        parts.append(f"One of {', '.join(option.choices)}.")
    if option.default not in (None, ()):
        default = " ".join(option.default) if option.kind is tuple else str(option.default)
        parts.append(f"Default: {default.lower() if option.kind is bool else default}.")
    if option.aliases:
        parts.append(f"Also {', '.join(f'--{alias}' for alias in option.aliases)}.")
    return " ".join(parts)


def _canonical(arguments: "type[Arguments]", word: str) -> str:
    flag, equals, value = word.partition("=")
    if not flag.startswith("--") or " " in flag or flag == "--config":
        return word
    return f"--{arguments._option(flag[2:]).name}{equals}{value}"


def _parser(arguments: "type[Arguments]", command: str) -> argparse.ArgumentParser:
    parser = _Parser(prog=command, add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument(
        "--config", metavar="FILE", help="A YAML or JSON file of these flags; the command line overrides it."
    )
    for group in arguments._groups:
        section = parser.add_argument_group(group.__doc__.splitlines()[0].rstrip(".") if group.__doc__ else None)
        for option in options_of(group):
            shapes: dict[type, dict[str, Any]] = {
                bool: {"nargs": "?", "const": "true"},
                tuple: {"nargs": "+", "action": "extend"},
            }
            section.add_argument(
                f"--{option.name}",
                metavar=METAVARS[option.kind],
                help=describe(option).replace("%", "%%"),
                **shapes.get(option.kind, {}),
            )
    return parser
