"""Compare LoRA, LoRA+, QLoRA, GaLore and full training on SmolLM2-135M-Instruct.

    python benchmarks/methods.py FILE

Each is `sft` in a process of its own, on the same rows, 8 a step, with an eighth of the file held out. Each method
takes turns with a LoRA run, one step at a time, so that drift in the machine's speed affects both alike.
QLoRA needs the `quant` extra.
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

from transformers import TrainerCallback

from ftswift import sft_main
from settings import ROWS_PER_STEP
from tables import describe_machine, format_table
from workload import MODEL

METHODS = {
    "LoRA": "--learning_rate 1e-4",
    "LoRA+": "--learning_rate 1e-4 --lora_lr_ratio 16",
    "QLoRA": "--learning_rate 1e-4 --quantization_bit 4",
    "GaLore": "--learning_rate 1e-4 --sft_type full --use_galore",
    "full": "--learning_rate 1e-4 --sft_type full",
}
HEADER = ["method", "loss before", "after", "s a step", "times LoRA's", "first step, s", "peak GiB", "optimizer MiB"]


@dataclass(frozen=True)
class Result:
    """One method's validation losses, step times and memory."""

    loss_before: float
    loss_after: float
    seconds: list[float]
    peak_gib: float
    optimizer_mib: float


class Turns(TrainerCallback):
    """Times each step, and lets only one process compute at a time."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._started = pipe, 0.0
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        """Waits for this process's turn."""
        self._pipe.send(None)
        self._pipe.recv()
        self._started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        """Records the step's time."""
        self.seconds.append(time.perf_counter() - self._started)


def train(flags: str, data: Path, steps: int, pipe: Connection) -> None:
    """Trains with one method's flags, and sends its `Result` through the pipe."""
    turns = Turns(pipe)
    with tempfile.TemporaryDirectory() as folder:
        shared = f"--use_hf --batch_size {ROWS_PER_STEP} --max_steps {steps} --dataset_test_ratio 0.125 --eval_on_start"
        words = ["--model", MODEL, "--dataset", str(data), "--output_dir", folder, "--report_to", "none"]
        run = sft_main([*words, *shared.split(), *flags.split()], callbacks=[turns])
        state = Path(run["last_model_checkpoint"], "optimizer.pt").stat().st_size / 2**20
    first, *_, last = (entry["eval_loss"] for entry in run["log_history"] if "eval_loss" in entry)
    pipe.send(Result(first, last, turns.seconds, run["perf"]["peak_memory_gib"], state))


def train_in_turns(names: list[str], data: Path, steps: int) -> list[Result]:
    """Trains several methods in alternating steps, and returns their results."""
    context, pipes, processes = get_context("spawn"), [], []
    with ExitStack() as running:
        for name in names:
            ours, theirs = context.Pipe()
            pipes.append(ours)
            processes.append(context.Process(target=train, args=(METHODS[name], data, steps, theirs), daemon=True))
            processes[-1].start()
            running.callback(processes[-1].kill)  # on SIGTERM it would wait for its turn, to finish the step
            theirs.close()
            ours.recv()
        for _ in range(steps):
            replies = []
            for pipe in pipes:
                pipe.send(None)
                replies.append(pipe.recv())
        for process in processes:
            process.join()
    return replies


def table_row(name: str, result: Result, lora: Result) -> list[str]:
    """Formats a method's result, with its step time relative to LoRA's."""
    step = median(result.seconds)
    return [
        name,
        f"{result.loss_before:.3f}",
        f"{result.loss_after:.3f}",
        f"{step:.2f}",
        f"{step / median(lora.seconds):.2f}",
        f"{result.seconds[0]:.2f}",
        f"{result.peak_gib:.2f}",
        f"{result.optimizer_mib:.0f}",
    ]


def main() -> None:
    """Compares each method with LoRA, and prints the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help='a JSONL file of {"messages": [...]} rows')
    parser.add_argument("--steps", type=int, default=12, help="default: 12")
    args = parser.parse_args()
    pairs = {name: train_in_turns(["LoRA", name], args.data, args.steps) for name in METHODS if name != "LoRA"}
    first_lora, _ = next(iter(pairs.values()))
    rows = [table_row("LoRA", first_lora, first_lora)]
    rows += [table_row(name, result, lora) for name, (lora, result) in pairs.items()]
    print(f"{describe_machine()}.\n")
    print(format_table(HEADER, rows))


if __name__ == "__main__":
    main()
