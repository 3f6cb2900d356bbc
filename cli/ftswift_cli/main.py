"""Picks the subcommand, and turns failures into one line and an exit code."""

import difflib
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from ftswift.arguments.command_line import help_text, parse_words
from ftswift.data.display import printable
from ftswift.errors import FtswiftError, InputError, RankError, TrainingInterrupted, one_line
from ftswift.hubs import explained
from ftswift_cli.console import console

COMMANDS = {
    "sft": "Fine-tune a model on conversations.",
    "infer": "Ask a model or checkpoint a question, answer a file, or chat.",
    "eval": "Score a model or checkpoint by its loss and its answers.",
    "export": "Merge an adapter into its base model, convert to GGUF, push to a hub.",
    "data": "Show a data file as training will see it.",
    "checkpoints": "List a run's checkpoints, and verify them.",
    "report": "Write one HTML page of one or several runs.",
    "hub push": "Finish a run's pushes, or push a run or model to repos.",
    "hub pull": "Download a repo into a folder.",
    "hub sync": "Copy what differs from one repo or folder to another.",
    "hub status": "Show what a run has pushed, and what is still queued.",
    "demo": "Train a small model for a minute, with its answers before and after.",
}
BAD_INPUT, FAILED, SIGNALLED = 2, 1, 128


def main(argv: Sequence[str] | None = None) -> int:
    with console():
        try:
            _dispatch(list(sys.argv[1:] if argv is None else argv))
            sys.stdout.flush()
        except TrainingInterrupted as stop:
            print(stop, file=sys.stderr)
            return SIGNALLED + stop.signal
        except RankError as error:
            print("error: " + "\n".join(map(printable, str(error).splitlines())), file=sys.stderr)
            return FAILED
        except FtswiftError as error:
            print(f"error: {printable(' '.join(str(error).splitlines()))}", file=sys.stderr)
            return BAD_INPUT if isinstance(error, InputError) else FAILED
        except KeyboardInterrupt:
            print("Interrupted.", file=sys.stderr)
            return SIGNALLED + signal.SIGINT
        except BrokenPipeError:
            # The reader, such as `head`, has had enough. Python would complain again as it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except OSError as error:
            print(f"error: {one_line(error)}. Check the disk's space and permissions.", file=sys.stderr)
            return FAILED
    return 0


def _dispatch(words: list[str]) -> None:
    if words[1:] and words[0].startswith("--local_rank="):  # the deepspeed launcher puts it first
        words = [*words[1:], words[0]]
    name, *flags = words or ["--help"]
    if name == "hub":
        action, *flags = flags or ["--help"]
        name = action if action in ("-h", "--help") else f"hub {action}"
    if name in ("-h", "--help"):
        listing = "\n".join(f"  {command:13}{summary}" for command, summary in COMMANDS.items())
        print(f"usage: ftswift COMMAND [--flag VALUE]...\n\n{listing}\n\nftswift COMMAND --help lists its flags.")
        return
    if name == "--version":
        from importlib.metadata import version

        print(f"ftswift {version('ftswift')}")
        return
    if name not in COMMANDS:
        nearest = difflib.get_close_matches(name, COMMANDS, n=1)
        advice = f"Did you mean {nearest[0]}?" if nearest else f"The commands are {', '.join(COMMANDS)}."
        raise InputError(f"Unknown command {name!r}. {advice}")
    command = import_module(f"ftswift_cli.{name.replace(' ', '_')}")
    if "-h" in flags or "--help" in flags:
        print(help_text(command.ARGUMENTS, f"ftswift {name}", COMMANDS[name]))
    else:
        with explained():
            command.run(command.ARGUMENTS(**parse_words(command.ARGUMENTS, flags)))
