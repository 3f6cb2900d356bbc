"""Compare the pause for a checkpoint with the stock Trainer's save followed by a flush to disk.

    python benchmarks/save_pause.py [--model ID] [--tuners LoRA full] [--folder DIR]
    python benchmarks/save_pause.py --history 3000

Each trainer has a process of its own, one after the other. It trains the model's architecture in fp32 with AdamW, saves
after every step and keeps two checkpoints. A pause runs from one step's end to the next one's start, and begins once
the last save has reached the disk. --history instead logs and keeps every step of a tiny model, to show how the pause
changes as a run grows.
"""

import argparse
import multiprocessing
import os
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model

import ftswift
from tables import describe_machine
from workload import MODEL

TRAINERS = ("background", "foreground", "stock")
WARM_UP_SAVES = 2  # from the third on, each save also deletes one
HISTORY_WINDOW = 50


class PauseTimer(transformers.TrainerCallback):
    """Times the pause for each save."""

    def __init__(self, flushes: bool) -> None:
        self.pauses: list[float] = []
        self._flushes, self._started = flushes, 0.0

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Starts the clock, once earlier writes have reached the disk."""
        for thread in threading.enumerate():
            if thread.name == "ftswift-save":
                thread.join()
        os.sync()
        self._started = time.perf_counter()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Flushes the stock Trainer's checkpoint to disk."""
        folder = Path(args.output_dir, f"checkpoint-{state.global_step}")
        for path in [*folder.iterdir(), folder, folder.parent] if self._flushes else []:
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Stops the clock."""
        if state.global_step:
            self.pauses.append(time.perf_counter() - self._started)


def time_pauses(name: str, model: Any, tokenizer: Any, folder: Path, **settings: Any) -> tuple[list[float], int]:
    """Trains with a save after every step. Returns the pauses, and a checkpoint's bytes."""
    timer, row = PauseTimer(flushes=name == "stock"), {"input_ids": list(range(100, 108))}
    common = {"per_device_train_batch_size": 1, "save_steps": 1, "disable_tqdm": True, "use_cpu": True}
    with tempfile.TemporaryDirectory(dir=folder) as run:
        options = {"swift_options": ftswift.SwiftOptions(async_save=name == "background")}
        trainer = (transformers.Trainer if name == "stock" else ftswift.Trainer)(
            model,
            transformers.TrainingArguments(run, **common, **settings),
            train_dataset=[row | {"labels": row["input_ids"]}] * 100,
            processing_class=tokenizer,
            callbacks=[timer],
            **({} if name == "stock" else options),
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        last = Path(run, f"checkpoint-{trainer.state.global_step}")
        return timer.pauses, sum(path.stat().st_size for path in last.iterdir())


def time_model(name: str, model_id: str, tuner: str, folder: Path, saves: int) -> tuple[list[float], int]:
    """Times one trainer on a model with random weights."""
    transformers.utils.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(model_id)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    if tuner == "LoRA":
        model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
        # With a hub id there, PEFT asks the hub a question in every save, on both sides.
        model.peft_config["default"].base_model_name_or_path = None
    settings = {"max_steps": WARM_UP_SAVES + saves + 1, "save_total_limit": 2, "logging_strategy": "no"}
    return time_pauses(name, model, transformers.AutoTokenizer.from_pretrained(model_id), folder, **settings)


def compare(model_id: str, tuner: str, folder: Path, saves: int) -> str:
    """Runs each trainer, and returns the table's row."""
    pauses = {}
    for name in TRAINERS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            pauses[name], size = process.submit(time_model, name, model_id, tuner, folder, saves).result()
    timed = {name: each[WARM_UP_SAVES:] for name, each in pauses.items()}
    cells = [f"{median(each):.2f} ({min(each):.2f} to {max(each):.2f})" for each in timed.values()]
    cells += [f"{median(timed[name]) / median(timed['stock']):.2f}" for name in TRAINERS[:2]]
    return f"| {tuner} | {size / 2**20:.0f} | {' | '.join(cells)} | {pauses['background'][0]:.2f} |"


def show_history(steps: int, folder: Path) -> None:
    """Prints a foreground save's pause at a tenth of the run, and at its end."""
    transformers.utils.logging.disable_progress_bar()
    sizes = {"vocab_size": 200, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))
    pauses, _ = time_pauses("foreground", model, None, folder, max_steps=steps + 1, logging_steps=1)
    for end in (steps // 10, steps):
        print(f"step {end}: {median(pauses[max(end - HISTORY_WINDOW, 0) : end]):.3f} s")


def main() -> None:
    """Prints the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="needs 28 bytes of memory for each parameter")
    parser.add_argument("--tuners", nargs="+", choices=["LoRA", "full"], default=["LoRA", "full"])
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to measure; holds three checkpoints")
    parser.add_argument("--saves", type=int, default=5, help="timed saves (default: 5)")
    parser.add_argument("--history", type=int, metavar="STEPS")
    args = parser.parse_args()
    if args.history:
        show_history(args.history, args.folder)
        return
    print(f"{describe_machine()}. {args.model}. Median seconds (range) of {args.saves} saves.\n")
    print(
        "| training | MiB | background | foreground | stock and a flush | background ratio | foreground ratio | first |"
    )
    print("| --- " * 8 + "|")
    for tuner in args.tuners:
        print(compare(args.model, tuner, args.folder, args.saves), flush=True)


if __name__ == "__main__":
    main()
