"""Writes the generated parts of docs/ from the option classes. Run it after changing a flag.

python scripts/write_docs.py
"""

import re
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path

from ftswift.arguments.accepted import find_acceptance
from ftswift.arguments.base import Arguments
from ftswift.arguments.command_line import METAVARS, describe, sections, usage
from ftswift.arguments.unsupported import find_unsupported_reason
from ftswift_cli.commands import COMMANDS, UNSUPPORTED_COMMANDS, find_command

HERE = Path(__file__).resolve().parent
DOCS = HERE.parent / "docs"
MARK = "<!-- scripts/write_docs.py writes the rest of this page. -->\n"
CODE = rf"ftswift (?:{'|'.join(COMMANDS)})\b(?: --\w+ true)?|--\w+(?: [a-z0-9]+_\w+)?"


def pages() -> dict[Path, str]:
    """Returns each generated page's text as it should be. The part before the mark is written by hand."""
    generated = {DOCS / "flags.md": _flag_reference(), DOCS / "ms-swift.md": _ms_swift_tables()}
    return {
        page: page.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "".join(f"\n{block}\n" for block in blocks)
        for page, blocks in generated.items()
    }


def ms_swift_flags() -> dict[str, dict[str, list[str]]]:
    """Returns ms-swift's flag names, by command and version."""
    lists = tomllib.loads((HERE / "ms_swift_flags.toml").read_text(encoding="utf-8"))
    return {command: {version: names.split() for version, names in each.items()} for command, each in lists.items()}


def _flag_reference() -> Iterator[str]:
    links = {f"[`{name}`](#{name.replace(' ', '-')})": summary for name, summary in COMMANDS.items()}
    yield _table(["command", "job"], links.items())
    for name in COMMANDS:
        arguments = find_command(name).ARGUMENTS
        yield f"## {name}"
        yield f"```text\nusage: {usage(arguments, f'ftswift {name}')}\n```"
        if name == "train":
            yield "[LLaMA-Factory's keys](llama-factory.md), and after them any of [`sft`](#sft)'s flags."
            continue
        if name == "pt":
            yield "[`sft`](#sft)'s flags, with `--template_type default-generation` and `--train_on all` by default."
            continue
        titled = sections(arguments)
        if name == "rlhf":
            yield "[`sft`](#sft)'s flags, without those of classification and of scoring by generation, and these."
            shared = sections(find_command("sft").ARGUMENTS)
            titled = {title: options for title, options in titled.items() if title not in shared}
        for title, options in titled.items():
            if len(titled) > 1:
                yield f"### {title}"
            rows = [(f"`--{each.name} {METAVARS[each.kind]}`", _markdown(describe(each))) for each in options]
            yield _table(["flag", "meaning"], rows)


def _ms_swift_tables() -> Iterator[str]:
    yield "## Commands that are not offered"
    rows = [(_codes(n for n in names.split() if "_" not in n), why) for why, names in UNSUPPORTED_COMMANDS.items()]
    yield _table(["command", "why, or what to do"], [(names, _sentence(why)) for names, why in rows])
    for command, versions in ms_swift_flags().items():
        yield from _command_tables(command, find_command(command).ARGUMENTS, sorted(set().union(*versions.values())))


def _command_tables(command: str, arguments: type[Arguments], theirs: list[str]) -> Iterator[str]:
    ours = arguments.all_options()
    declined: dict[str, list[str]] = {reason: [] for reason in arguments.unsupported_flags}
    for name in theirs:
        if name not in ours and not find_acceptance(name, None, arguments.accepted_flags):
            if (reason := find_unsupported_reason(name, arguments.unsupported_flags)) is None:
                raise LookupError(
                    f"{command} neither takes nor explains --{name}; see ftswift/arguments/unsupported.py"
                )
            declined[reason].append(f"--{name}")
    yield f"## `{command}`: the same name"
    yield _codes(f"--{name}" for name in theirs if name in ours and ours[name].name == name)
    yield f"## `{command}`: renamed, and both names work"
    renamed = [(f"`--{name}`", f"`--{ours[name].name}`") for name in theirs if name in ours and ours[name].name != name]
    yield _table(["ms-swift", "ftswift"], renamed)
    yield f"## `{command}`: accepted without effect"
    rows = [
        (_codes(f"--{entry.replace('=', ' ').split('|')[0]}" for entry in entries.split()), _sentence(instead))
        for instead, entries in arguments.accepted_flags.items()
    ]
    yield _table(["ms-swift", "what happens instead"], rows)
    yield f"## `{command}`: not offered, or not with other values"
    rows = [(_codes(names), _sentence(reason)) for reason, names in declined.items() if names]
    yield _table(["ms-swift", "why, or what to do"], rows)


def _table(header: list[str], rows: Iterable[Iterable[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def _codes(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _sentence(reason: str) -> str:
    return _markdown(reason if reason.startswith(("ftswift", "sft")) else reason[0].upper() + reason[1:]) + "."


def _markdown(text: str) -> str:
    return re.sub(CODE, r"`\g<0>`", re.sub(r"[<*|]", r"\\\g<0>", text))


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
