"""Compare the pause for a checkpoint with the stock Trainer's save followed by a flush to disk.

    python benchmarks/save_pause.py [--folder DIR]

Both train SmolLM2-135M-Instruct in fp32 with AdamW, save after every step and keep two checkpoints. They take turns,
one save at a time, so that both meet the same disk. A pause runs from one step's end to the next one's start.
"""

import argparse
import os
import tempfile
import threading
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model

import ftswift
from tables import describe_machine
from workload import MODEL

WARM_UP_SAVES = 2  # from the third on, each save also deletes one


class TakingTurns(transformers.TrainerCallback):
    """Times the pause for each save. Each trainer has a thread, and only one runs at a time."""

    def __init__(self, flushes: bool) -> None:
        self.turn, self.other = threading.Semaphore(0), self
        self.pauses: list[float] = []
        self._flushes, self._started = flushes, 0.0

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Starts the clock, once earlier writes have reached the disk."""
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
        """Stops the clock, and hands the turn to the other trainer."""
        if state.global_step:
            self.pauses.append(time.perf_counter() - self._started)
            self.other.turn.release()
        self.turn.acquire()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Lets the other trainer finish."""
        self.other.turn.release()


def build(trainer_cls: Any, tuner: str, folder: Path, saves: int, turns: TakingTurns) -> Any:
    """Builds a trainer that saves after every step."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if tuner == "LoRA":
        model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
        # With a hub id there, PEFT asks the hub a question in every save, on both sides.
        model.peft_config["default"].base_model_name_or_path = None
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=WARM_UP_SAVES + saves + 1,
        per_device_train_batch_size=1,
        save_steps=1,
        save_total_limit=2,
        logging_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    row = {"input_ids": list(range(100, 108)), "labels": list(range(100, 108))}
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    trainer = trainer_cls(model, arguments, train_dataset=[row] * 100, processing_class=tokenizer, callbacks=[turns])
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def compare(tuner: str, folder: Path, saves: int) -> str:
    """Runs both trainers in turns, and returns the table's row."""
    ours, stock = TakingTurns(flushes=False), TakingTurns(flushes=True)
    ours.other, stock.other = stock, ours
    trainers = [
        build(ftswift.Trainer, tuner, folder / "ours", saves, ours),
        build(transformers.Trainer, tuner, folder / "stock", saves, stock),
    ]
    threads = [threading.Thread(target=trainer.train, daemon=True) for trainer in trainers]
    for thread in threads:
        thread.start()
    ours.turn.release()
    for thread in threads:
        thread.join()
    mine, theirs = ours.pauses[WARM_UP_SAVES:], stock.pauses[WARM_UP_SAVES:]
    size = sum(path.stat().st_size for path in Path(trainers[0].state.last_model_checkpoint).iterdir())
    cells = [f"{median(each):.3f} ({min(each):.3f} to {max(each):.3f})" for each in (mine, theirs)]
    return f"| {tuner} | {size / 2**20:.0f} | {' | '.join(cells)} | {median(mine) / median(theirs):.2f} |"


def main() -> None:
    """Prints the table for LoRA and full training."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to measure; needs 10 GiB")
    parser.add_argument("--saves", type=int, default=9, help="timed saves (default: 9)")
    args = parser.parse_args()
    transformers.utils.logging.disable_progress_bar()
    print(f"{describe_machine()}. Median seconds (range) of {args.saves} saves.\n")
    print("| training | MiB | ftswift | stock and a flush | ratio |\n| --- | --- | --- | --- | --- |")
    for tuner in ("LoRA", "full"):
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            print(compare(tuner, Path(folder), args.saves), flush=True)


if __name__ == "__main__":
    main()
