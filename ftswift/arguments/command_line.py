"""Parsing a command line into keywords, and writing `--help`.

argparse is built from our own option groups, and not from `TrainingArguments`, so that help needs no torch and a rename
in transformers breaks no user.
"""

import argparse
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeVar

from ftswift.arguments.base import Arguments
from ftswift.arguments.option import FALSE_WORDS, TRUE_WORDS, Option, list_options
from ftswift.arguments.spelling import respelled_errors
from ftswift.utils.errors import InputError

CommandArguments = TypeVar("CommandArguments", bound=Arguments)

CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
METAVARS = {bool: "BOOL", int: "N", float: "X", str: "TEXT", tuple: "NAME", dict: "JSON"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. --help lists the flags.")


def as_arguments(kind: type[CommandArguments], given: CommandArguments | Sequence[str]) -> CommandArguments:
    """Returns `given` itself, or the arguments that it spells as a command line's words."""
    return kind(**parse_command_line(kind, given)) if isinstance(given, Sequence) else given


def parse_command_line(arguments: type[Arguments], words: Sequence[str]) -> dict[str, Any]:
    """Returns the keywords that a command line's words give, each under the name that was typed."""
    if words and not arguments.positional and is_config_file(words[0]):
        words = ["--config", *words]
    words, others = _take_other_flags(arguments, words)
    repeats_adapters = sum(word.partition("=")[0] == "--adapters" for word in words) > 1
    if repeats_adapters and arguments.find_option("adapters").kind is not tuple:
        raise InputError("--adapters is given twice, and one adapter is used at a time; keep one.")
    canonical = [_canonical(arguments, word) for word in words]
    spellings = {
        name.partition("=")[0][2:]: typed.partition("=")[0][2:]
        for name, typed in zip(canonical, words, strict=True)
        if name != typed
    }
    if arguments.positional and (start := _positional_start(arguments, canonical)) is not None:
        canonical.insert(start, f"--{arguments.positional[0]}")
    with respelled_errors(spellings):
        values, stray = _parser(arguments, "ftswift").parse_known_args(canonical)
    if stray and any(
        word.startswith(("--hub_token", "--api_key")) for word in canonical
    ):  # the stray word may be the token
        raise InputError("A word belongs to no flag. Flags start with --, and a value with spaces needs quotes.")
    if stray:
        raise InputError(f"{stray[0]!r} belongs to no flag. Flags start with --, and a value with spaces needs quotes.")
    return {spellings.get(name, name): value for name, value in vars(values).items()} | others


def is_config_file(word: str) -> bool:
    """Tells whether a command's first word names a YAML or JSON file of flags."""
    return word.lower().endswith(CONFIG_SUFFIXES) and not _is_flag(word)


def help_text(arguments: type[Arguments], command: str, description: str) -> str:
    """Returns a command's `--help` page."""
    parser = _parser(arguments, command)
    parser.description = description
    parser.usage = usage(arguments, command)
    parser.epilog = "Hyphens work in place of underscores. A BOOL is true or false, or stands alone for true."
    return parser.format_help()


def usage(arguments: type[Arguments], command: str) -> str:
    """Returns a command's usage line."""
    operands = [arguments.positional[1]] if arguments.positional else []
    return " ".join([command, *operands, *["[--flag VALUE]..."] * bool(arguments.option_groups)])


def sections(arguments: type[Arguments]) -> dict[str, list[Option]]:
    """Returns the options by their heading in `--help`. Groups whose docstrings begin alike share one."""
    by_title: dict[str, list[Option]] = {}
    for group in arguments.option_groups:
        by_title.setdefault((group.__doc__ or "").splitlines()[0].rstrip("."), []).extend(list_options(group))
    return by_title


def describe(option: Option) -> str:
    """Returns an option's help, with its choices, default and aliases."""
    parts = [option.help]
    if option.choices:
        parts.append(f"One of {', '.join(option.choices)}.")
    if option.default not in (None, ()):
        default = " ".join(option.default) if option.kind is tuple else str(option.default)
        parts.append(f"Default: {default.lower() if option.kind is bool else default}.")
    if option.aliases:
        parts.append(f"Also {', '.join(f'--{alias}' for alias in option.aliases)}.")
    return " ".join(parts)


def to_command_line(arguments: Arguments, **changes: Any) -> list[str]:
    """Returns the words that give these arguments again, without secrets. A change to None leaves a flag out."""
    given = arguments.given_values()
    return _as_words(given | changes)


def to_typed_command_line(arguments: Arguments) -> list[str]:
    """Does the same in the user's own spellings, and with the flags that were set aside, for ranks that will log."""
    given = arguments.given_values()
    typed = {name: key for name, key in arguments.spellings.items() if key.replace("-", "_") in arguments.all_options()}
    return _as_words(arguments.set_aside | {typed.get(name, name): value for name, value in given.items()})


def _as_words(values: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in values.items():
        if value is None or value == ():
            continue
        texts = [v if isinstance(v, str) else json.dumps(v) for v in (value if isinstance(value, tuple) else [value])]
        if any(text.startswith("-") for text in texts):
            words += [f"--{name}={text}" for text in texts]
        else:
            words += [f"--{name}", *texts]
    return words


def _positional_start(arguments: type[Arguments], words: Sequence[str]) -> int | None:
    """Finds the positional argument: first, or after booleans only, as in `checkpoints --verify out`."""
    booleans = {f"--{option.name}" for option in arguments.all_options().values() if option.kind is bool}
    for index, word in enumerate(words):
        is_a_value = index > 0 and words[index - 1] in booleans and word.lower() in TRUE_WORDS + FALSE_WORDS
        if word.partition("=")[0] not in booleans and not is_a_value:
            return None if word.startswith("--") else index
    return None


def _take_other_flags(arguments: type[Arguments], words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Separates the flags that are not ours, with their values. `Arguments` accepts or refuses them all at once."""
    ours: list[str] = []
    others: dict[str, list[str]] = {}
    known, current = {*arguments.all_options(), "config"}, ours
    for word in words:
        flag, equals, value = word.partition("=")
        if _is_flag(flag) and flag[2:].replace("-", "_") not in known:
            current = others[flag[2:]] = [value] * bool(equals)
            continue
        current = ours if _is_flag(flag) else current
        current.append(word)
    return ours, {key: " ".join(values) if values else "true" for key, values in others.items()}


def _is_flag(word: str) -> bool:
    return word.startswith("--") and " " not in word


def _canonical(arguments: type[Arguments], word: str) -> str:
    flag, equals, value = word.partition("=")
    if not _is_flag(flag) or flag == "--config":
        return word
    return f"--{arguments.find_option(flag[2:]).name}{equals}{value}"


def _parser(arguments: type[Arguments], command: str) -> argparse.ArgumentParser:
    parser = _Parser(prog=command, add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument(
        "--config", metavar="FILE", help="A YAML or JSON file of these flags; the command line overrides it."
    )
    for title, options in sections(arguments).items():
        section = parser.add_argument_group(title)
        for option in options:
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
