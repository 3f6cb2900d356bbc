"""Compare LoRA, LoRA+, QLoRA, GaLore and full training on SmolLM2-135M-Instruct.

    python benchmarks/methods.py FILE

Each is `sft` in a process of its own, on the same rows, 8 a step, with an eighth of the file held out. The processes
take turns, one step at a time, so that a machine's slow minutes hit them all. That needs about 14 GiB.
"""

import argparse
import tempfile
import time
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

from transformers import TrainerCallback

from ftswift import sft_main
from settings import ROWS_PER_STEP
from tables import describe_machine
from workload import MODEL

METHODS = {
    "LoRA": "--learning_rate 1e-4",
    "LoRA+": "--learning_rate 1e-4 --lora_lr_ratio 16",
    "QLoRA": "--learning_rate 1e-4 --quantization_bit 4",
    "GaLore": "--learning_rate 1e-4 --sft_type full --use_galore",
    "full": "--learning_rate 1e-4 --sft_type full",
}


class Turns(TrainerCallback):
    """Between `on_step_begin`s, only this process works."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._started = pipe, 0.0
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._pipe.send(None)
        self._pipe.recv()
        self._started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.perf_counter() - self._started)


def train(flags: str, data: Path, steps: int, pipe: Connection) -> None:
    turns = Turns(pipe)
    with tempfile.TemporaryDirectory() as folder:
        shared = f"--use_hf --batch_size {ROWS_PER_STEP} --max_steps {steps} --dataset_test_ratio 0.125 --eval_on_start"
        words = ["--model", MODEL, "--dataset", str(data), "--output_dir", folder, "--report_to", "none"]
        run = sft_main([*words, *shared.split(), *flags.split()], callbacks=[turns])
        state = Path(run["last_model_checkpoint"], "optimizer.pt").stat().st_size / 2**20
    first, *_, last = (entry["eval_loss"] for entry in run["log_history"] if "eval_loss" in entry)
    timing = f"{median(turns.seconds):.2f} | {turns.seconds[0]:.2f}"
    pipe.send(f"{first:.3f} | {last:.3f} | {timing} | {run['perf']['peak_memory_gib']:.2f} | {state:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help='a JSONL file of {"messages": [...]} rows')
    parser.add_argument("--steps", type=int, default=20, help="default: 20")
    args, context, pipes = parser.parse_args(), get_context("spawn"), {}
    for name, flags in METHODS.items():
        pipes[name], theirs = context.Pipe()
        context.Process(target=train, args=(flags, args.data, args.steps, theirs), daemon=True).start()
        theirs.close()
        pipes[name].recv()
    results = {}
    for _ in range(args.steps):
        for name, pipe in pipes.items():
            pipe.send(None)
            results[name] = pipe.recv()
    print(f"{describe_machine()}.\n")
    print(
        "| method | held-out loss before | after | median step, s | first step, s | peak GiB | optimizer state, MiB |"
    )
    print("| --- " * 7 + "|")
    for name, cells in results.items():
        print(f"| {name} | {cells} |")


if __name__ == "__main__":
    main()
