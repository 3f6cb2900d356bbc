"""The memory that `--dry_run` estimates, against the peak of the same command without it.

    python benchmarks/plan_check.py instructions.jsonl dialogues.jsonl intents.jsonl

Other flags go to `ftswift sft`.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from settings import ROWS_PER_STEP
from tables import describe_machine, format_table
from workload import MODEL

UNITS = {"K": 2**-20, "M": 2**-10, "G": 1}


def sft(*flags: object) -> str:
    """Runs `ftswift sft` with these flags, and returns its stdout."""
    command = [sys.executable, "-m", "ftswift_cli", "sft", "--model", f"hf:{MODEL}", *map(str, flags)]
    ended = subprocess.run(command, capture_output=True, text=True)
    if ended.returncode:
        sys.exit(ended.stderr)
    return ended.stdout


def main() -> None:
    """Prints the estimate and the measured peak for each data file."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--steps", type=int, default=4)
    args, more = parser.parse_known_args()
    rows = []
    for data in args.data:
        with tempfile.TemporaryDirectory() as folder:
            flags = ["--dataset", data, "--output_dir", folder, "--max_steps", args.steps, "--logging_steps", 1]
            flags += ["--batch_size", ROWS_PER_STEP, "--train_sampler_random", "false", *more]
            parts = re.search(r"Memory:.*\((.*)\)", sft(*flags, "--dry_run"))[1]
            estimate = sum(float(size) * UNITS[unit] for size, unit in re.findall(r"([\d.]+) (\w)iB", parts))
            sft(*flags)
            log = map(json.loads, Path(folder, "logging.jsonl").read_text().splitlines())
            peak = max(entry.get("memory(GiB)", 0) for entry in log)
        rows.append([data.stem, f"{estimate:.2f}", f"{peak:.2f}", f"{estimate / peak - 1:+.0%}"])
    print(describe_machine(), format_table(["workload", "estimated GiB", "measured", "error"], rows), sep="\n\n")


if __name__ == "__main__":
    main()
