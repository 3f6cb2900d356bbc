"""The entry point: it picks the subcommand, and turns a failure into one line and an exit code."""

import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ftswift.arguments.command_line import help_text
from ftswift.utils.errors import FtswiftError, GateError, InputError, RankError, TrainingInterrupted, one_line
from ftswift.utils.hubs import translate_hub_errors
from ftswift_cli.commands import COMMANDS, find_command, parse_arguments, split_command
from ftswift_cli.console import console, discard, echo, pipe_safe_stdout

FAILED, BAD_INPUT, GATE_MISSED, SIGNALLED = 1, 2, 3, 128


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line and returns its exit code.

    That is 1 for a failure, 2 for bad input, 3 for a score that misses its threshold, and 128 + N for signal N.
    """
    with console():
        try:
            words = list(sys.argv[1:] if argv is None else argv)
            with _stop_on_broken_pipe() if words[:1] in (["data"], ["infer"]) else pipe_safe_stdout():
                _dispatch(words)
        except TrainingInterrupted as stop:
            echo(stop, file=sys.stderr)
            return SIGNALLED + stop.signal
        except GateError as missed:
            echo(f"failed: {missed}", file=sys.stderr)
            return GATE_MISSED
        except RankError as error:
            echo(f"error: {error}", file=sys.stderr)
            return FAILED
        except FtswiftError as error:
            echo(f"error: {' '.join(str(error).splitlines())}", file=sys.stderr)
            return BAD_INPUT if isinstance(error, InputError) else FAILED
        except KeyboardInterrupt:
            echo("Interrupted.", file=sys.stderr)
            return SIGNALLED + signal.SIGINT
        except OSError as error:
            echo(
                f"error: Reading or writing failed ({one_line(error)}). Check the disk's space and permissions.",
                file=sys.stderr,
            )
            return FAILED
    return 0


@contextmanager
def _stop_on_broken_pipe() -> Iterator[None]:
    """Ends the block quietly when stdout's reader, such as `head`, leaves: for a command whose result is its output."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        discard(sys.stdout)


def _dispatch(words: list[str]) -> None:
    name, flags = split_command(words)
    if name in ("-h", "--help"):
        listing = "\n".join(f"  {command:13}{summary}" for command, summary in COMMANDS.items())
        echo(f"usage: ftswift COMMAND [--flag VALUE]...\n\n{listing}\n\nftswift COMMAND --help lists its flags.")
        return
    if name == "--version":
        from importlib.metadata import version

        echo(f"ftswift {version('ftswift')}")
        return
    command = find_command(name)
    if "-h" in flags or "--help" in flags:
        echo(help_text(command.ARGUMENTS, f"ftswift {name}", COMMANDS[name]))
    else:
        args = parse_arguments(name, flags)
        if name in ("sft", "rlhf"):  # a LLaMA-Factory job's stage decides between the two
            command = find_command("train")
        with args.flags_as_typed(), translate_hub_errors():
            command.run(args)
