"""Time from starting a process to its first training step, on the whole model and a small file.

    python benchmarks/make_envs.py
    python benchmarks/start_time.py rows.jsonl

The tools take turns, each with an empty data cache. "imports alone" is a process that imports transformers' Trainer
and PEFT and does nothing else, which every one of them must.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

from data_start import time_start
from make_envs import DEFAULT_ENVS, interpreter
from settings import OURS, PEERS
from tables import describe_machine, format_table, mean_and_range
from workload import copy_model, copy_rows

IMPORTS = "import gc, os; gc.disable(); import peft; from transformers import Trainer; os._exit(0)"


def time_imports() -> float:
    """Times a process that only imports transformers' Trainer and PEFT."""
    began = time.time()
    subprocess.run([sys.executable, "-c", IMPORTS], check=True)
    return time.time() - began


def main() -> None:
    """Times the tools' starts in turns, and prints the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help='JSONL of {"messages": [...]} rows')
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--envs", type=Path, default=DEFAULT_ENVS, help="default: benchmarks/.envs")
    args = parser.parse_args()
    pythons = {OURS: Path(sys.executable)} | {
        tool: interpreter(args.envs.absolute(), peer) for tool, peer in PEERS.items()
    }
    seconds: dict[str, list[float]] = {name: [] for name in (*pythons, "imports alone")}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        copy_model(model := scratch / "model", layers=None)
        copy_rows(args.data, scratch / "rows.jsonl")
        for repeat in range(1 + args.repeats):  # the first warms the disk's cache
            data = Path(shutil.copy(scratch / "rows.jsonl", scratch / f"{repeat}.jsonl"))
            for tool, python in pythons.items():
                seconds[tool].append(time_start(tool, python, model, data, workers=False).seconds)
            seconds["imports alone"].append(time_imports())
    ours = fmean(seconds[OURS][1:])
    rows = [[tool, mean_and_range(times[1:]), f"{ours / fmean(times[1:]):.2f}"] for tool, times in seconds.items()]
    print(describe_machine(), format_table(["tool", "s to the first step", f"{OURS}'s share"], rows), sep="\n\n")


if __name__ == "__main__":
    main()
