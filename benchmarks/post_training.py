"""What the comparisons of preference training and of GRPO share: their command line, and starting a worker."""

import argparse
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from make_envs import DEFAULT_ENVS, interpreter
from settings import OURS, PEERS, Setting
from worker_process import WorkerProcess


def comparison_parser(description: str | None, tools: Sequence[str], steps: int) -> argparse.ArgumentParser:
    """Returns a parser with the flags that both take."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data_dir", type=Path, default=Path(), help="holds <workload>.jsonl")
    parser.add_argument("--tools", nargs="+", choices=tools, default=tools)
    parser.add_argument("--steps", type=int, default=steps, help=f"timed steps (default: {steps})")
    parser.add_argument("--layers", type=int, help="keep only this many of the model's layers, for a quick trial")
    parser.add_argument("--envs", type=Path, default=DEFAULT_ENVS)
    return parser


def print_times(time_workload: Callable[..., None], args: argparse.Namespace, scratch: Path) -> None:
    """Prints the table of step times, with each workload's rows."""
    print("| workload | tool | s per step | time / ftswift's (range by step) | peak GiB |\n" + "| --- " * 5 + "|")
    for name in args.workloads:
        time_workload(name, args, scratch)


def start_worker(setting: Setting, envs: Path, scratch: Path, **job: Any) -> closing[WorkerProcess]:
    """Starts one tool's training process, on the model in `scratch`."""
    python = Path(sys.executable) if setting.tool == OURS else interpreter(envs.resolve(), PEERS[setting.tool])
    folder = Path(tempfile.mkdtemp(dir=scratch), "worker")
    return closing(WorkerProcess(setting, python=python, model=scratch / "model", folder=folder, **job))
