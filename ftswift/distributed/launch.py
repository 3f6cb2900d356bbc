"""Launching a command as several ranks."""

import os
from collections.abc import Sequence
from typing import Any

from ftswift.arguments.base import Arguments
from ftswift.arguments.command_line import to_typed_command_line
from ftswift.arguments.dataset_values import InMemoryRows
from ftswift.arguments.functions import NamedFunction
from ftswift.utils.errors import InputError
from ftswift_backends.launcher import launch
from ftswift_backends.placement import Job

RANK_MODULE = "ftswift_cli.rank"
# Every user of a machine can read its command lines.
TOKEN_VARIABLE = "FTSWIFT_RANK_HUB_TOKEN"


def launch_ranks(job: Job, command: str, args: Arguments, callbacks: Sequence[Any] = ()) -> dict[str, Any]:
    """Runs `ftswift COMMAND` on each of the job's ranks, and returns the result.

    The ranks start `ftswift_cli.rank` even when Python calls this: a rank must print its log, which is the CLI's job.
    """
    values = [item for value in args.to_dict().values() if isinstance(value, tuple) for item in value]
    if callbacks or any(isinstance(value, InMemoryRows) for value in values):
        what = "Callbacks" if callbacks else "Rows from Python"
        raise InputError(f"{what} cannot pass to other processes. Start your own program with torchrun instead.")
    if any(isinstance(value, NamedFunction) for value in values):
        raise InputError("A function cannot pass to other processes. Name it as module:function.")
    token = getattr(args, "hub_token", None)
    return launch(job, RANK_MODULE, [command, *to_typed_command_line(args)], {TOKEN_VARIABLE: token} if token else {})


def rank_argv(words: Sequence[str]) -> list[str]:
    """Returns a launched rank's arguments, with the hub token that came through its environment."""
    token = os.environ.pop(TOKEN_VARIABLE, None)
    return [*words, f"--hub_token={token}"] if token else list(words)
