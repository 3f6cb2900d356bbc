"""Time from starting a process to its first training step, on a small and a large file.

    python benchmarks/make_envs.py --tools trl ms-swift
    python benchmarks/data_start.py rows.jsonl

The given rows are repeated, each with its own number, to the sizes asked for. Each tool starts with an empty cache,
and may use every core. The model has one layer, so that its weights hide neither time nor memory.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import psutil

from make_envs import DEFAULT_ENVS, interpreter
from settings import OURS, PEERS
from tables import describe_machine, format_table
from worker_process import ENVIRONMENT
from workload import Messages, copy_model, copy_rows

COMPARED = ["trl", "ms-swift"]
WARM_UP_ROWS = 64


@dataclass(frozen=True)
class StartResult:
    """The time and peak memory up to a tool's first step."""

    seconds: float
    data_seconds: float = 0.0
    peak_gib: float = 0.0
    stopped: bool = False


def write_rows(rows: list[Messages], count: int, path: Path) -> Path:
    """Repeats the rows up to `count`, numbering each so that no two are equal."""
    with path.open("w", encoding="utf-8") as file:
        for number, (system, first, *rest) in enumerate(islice(cycle(rows), count)):
            numbered = first | {"content": f"{number}. {first['content']}"}
            file.write(json.dumps({"messages": [system, numbered, *rest]}) + "\n")
    return path


def time_start(
    tool: str, python: Path, model: Path, data: Path, patience: float = float("inf"), workers: bool = True
) -> StartResult:
    """Runs a tool up to its first step, or for `patience` seconds. A second start on one file uses the cache."""
    folder, cache = Path(tempfile.mkdtemp(dir=data.parent)), data.with_suffix(f".{tool}")
    options = {} if tool == OURS or not workers else {"dataset_num_proc": len(os.sched_getaffinity(0))}
    job = {
        "tool": tool,
        "model": str(model),
        "data": str(data),
        "output_dir": "out",
        "max_steps": 2,
        "options": options,
    }
    caches = dict.fromkeys(["HF_DATASETS_CACHE", "MODELSCOPE_CACHE", "FTSWIFT_CACHE"], str(cache))
    command = [python, Path(__file__).resolve().with_name("first_step.py"), json.dumps(job), folder / "report"]
    began, peak = time.time(), 0.0
    with (folder / "log").open("w") as log:
        environment = os.environ | ENVIRONMENT | caches
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log, process_group=0)
    try:
        while process.poll() is None:
            if time.time() - began > patience:
                return StartResult(time.time() - began, stopped=True)
            peak = max(peak, process_tree_gib(process.pid))
            time.sleep(0.5)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    if not (folder / "report").exists():
        sys.exit(f"{tool} ended before its first step:\n{(folder / 'log').read_text()[-3000:]}")
    report = json.loads((folder / "report").read_text())
    return StartResult(report["at"] - began, report["data"], max(peak, report["peak_gib"]))


def process_tree_gib(pid: int) -> float:
    """Returns the memory of a process and its workers, counting each shared page once."""
    try:
        parent = psutil.Process(pid)
        return sum(each.memory_full_info().pss for each in (parent, *parent.children(recursive=True))) / 2**30
    except (psutil.NoSuchProcess, psutil.AccessDenied):  # one has just ended
        return 0.0


def table_row(rows: int, name: str, result: StartResult) -> list[str]:
    """Formats one result as table cells."""
    if result.stopped:
        return [f"{rows:,}", name, f"over {result.seconds:.0f} (stopped)", "", ""]
    data = f"{result.data_seconds:.2f}" if result.data_seconds else ""
    return [f"{rows:,}", name, f"{result.seconds:.1f}", data, f"{result.peak_gib:.2f}"]


def main() -> None:
    """Times each tool's start at each data size, and prints the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("data", type=Path, help='JSONL of {"messages": [...]} rows')
    add("--rows", type=int, nargs="+", default=[20_000, 200_000])
    add("--peers", nargs="*", choices=COMPARED, default=COMPARED)
    add("--envs", type=Path, default=DEFAULT_ENVS, help="made by make_envs.py (default: benchmarks/.envs)")
    add("--patience", type=float, default=2.0, help="stop a peer at this multiple of ftswift's time (default: 2)")
    args = parser.parse_args()
    pythons = {OURS: Path(sys.executable)} | {
        tool: interpreter(args.envs.absolute(), PEERS[tool]) for tool in args.peers
    }
    for tool, python in pythons.items():
        if not python.exists():
            parser.error(f"{args.envs} has no environment for {tool}. Run benchmarks/make_envs.py.")

    table = []
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        copy_model(model := scratch / "model", layers=1)
        rows = copy_rows(args.data, scratch / "given.jsonl")
        few = write_rows(rows, WARM_UP_ROWS, scratch / "few.jsonl")
        for tool, python in pythons.items():  # so that no timed start reads its packages from a cold disk
            time_start(tool, python, model, few)
        for count in args.rows:
            data = write_rows(rows, count, scratch / f"{count}.jsonl")
            first, second = (time_start(OURS, pythons[OURS], model, data) for _ in range(2))
            table += [table_row(count, OURS, first), table_row(count, f"{OURS}, second start", second)]
            for tool in args.peers:
                table.append(
                    table_row(count, tool, time_start(tool, pythons[tool], model, data, args.patience * first.seconds))
                )
            print(f"{count:,} rows done", file=sys.stderr)
    print(describe_machine(), end="\n\n")
    print(format_table(["rows", "tool", "s to the first step", "of which data", "peak GiB"], table))


if __name__ == "__main__":
    main()
