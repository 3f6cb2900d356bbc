"""Real ranks on loopback, forked from a process that has only imported."""

import faulthandler
import os
import socket
from pathlib import Path

import runs
from ftswift_cli.console import console


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun_variables(rank, size):
    return {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1"}


def run(log, function, *args, codes=(0, 0), variables=torchrun_variables, deepspeed=False):
    """`function(*args)` on a rank for each of the exit `codes`. Returns what each printed."""
    shared = {"MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    logs = [Path(f"{log}.{rank}.log") for rank in range(len(codes))]
    processes = [
        runs.start(_as_rank, shared | variables(rank, len(codes)), deepspeed, function, args, output=output)
        for rank, output in enumerate(logs)
    ]
    ended = tuple(runs.finish(process) for process in processes)
    printed = [output.read_text() for output in logs]
    assert ended == codes, "\n".join(text[-4000:] for text in printed)
    return printed


def _as_rank(variables, deepspeed, function, args):
    os.environ.update({name: str(value) for name, value in variables.items()})
    faulthandler.dump_traceback_later(int(os.environ.get("HANG_SECONDS", 580)), exit=True)  # shows where it hung
    if deepspeed:
        import deepspeed.ops

        deepspeed.ops.__compatible_ops__ = {}  # or it compiles a shared-memory all-reduce for minutes; gloo serves
    with console():
        function(*args)
