"""Reading a chat's messages: from a terminal with line editing, history and pasting, or from a pipe by line."""

import os
import select
import sys
from collections.abc import Iterator
from importlib.util import find_spec

from ftswift_cli.console import echo

PROMPT = "> "
PASTE_GAP_SECONDS = 0.05
"""Lines that follow each other faster than this were pasted, and not typed."""


def read_messages() -> Iterator[str]:
    """Yields each message until the input ends. In a terminal, lines that are pasted together are one message."""
    if not sys.stdin.isatty():
        yield from (line.strip() for line in sys.stdin)
        return
    if find_spec("readline"):  # Windows has none, and its console edits lines by itself
        import readline

        # The terminal then marks a paste, which waits for Enter and is edited and recalled as a whole.
        readline.parse_and_bind("set enable-bracketed-paste on")
    while (line := _read_line(PROMPT)) is not None:
        lines = [line]
        while _has_waiting_input() and (line := _read_line("")) is not None:
            lines.append(line)
        text = "\n".join(lines).rstrip().lstrip("\n")
        yield text if "\n" in text else text.lstrip()  # pasted code keeps its indentation


def _read_line(prompt: str) -> str | None:
    if not sys.stdout.isatty():  # `input` would write the prompt among the answers
        echo(prompt, end="", file=sys.stderr, flush=True)
        prompt = ""
    try:
        return input(prompt)
    except EOFError:
        return None


def _has_waiting_input() -> bool:
    """Finds the rest of a paste in a terminal that does not mark it."""
    return os.name == "posix" and bool(select.select([sys.stdin], [], [], PASTE_GAP_SECONDS)[0])
