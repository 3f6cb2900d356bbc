"""How memory and step time change with the vocabulary, the batch and the length of a run.

    python benchmarks/scaling.py

The models are random Llamas under LoRA, and the rows random tokens of random lengths, half of them labelled. Each
measurement has a process of its own, on Linux.
"""

import gc
import multiprocessing
import random
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, TrainerCallback, TrainingArguments

from ftswift import Trainer
from ftswift.data.collation import PaddingCollator
from gate import peak_gib
from tables import describe_machine, format_table

VOCABULARIES = (32_000, 64_000, 128_000, 256_000)
BATCHES = (8, 16, 40, 80)
LONG_RUN, STRETCH = 2000, 400


def resident_mib() -> float:
    """Returns this process's resident memory."""
    return psutil.Process().memory_info().rss / 2**20


class Watch(TrainerCallback):
    """Records the time and resident memory after each step."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.resident: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """Resets the process's peak memory, and records the starting point."""
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
        self.on_step_end()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        """Records the time and memory."""
        self.times.append(time.perf_counter())
        self.resident.append(resident_mib())


def train(*, vocabulary: int, width: int, layers: int, batch: int, steps: int, longest: int) -> dict[str, Any]:
    """Trains a random Llama, and returns its step times, its resident memory and the peak that training added."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 32,
    )
    model = get_peft_model(LlamaForCausalLM(config), LoraConfig(r=8, target_modules="all-linear"))
    rng, rows = random.Random(0), []
    for _ in range(min(batch * steps, 4000)):
        ids = rng.choices(range(vocabulary), k=rng.randint(longest // 2, longest))
        rows.append({"input_ids": ids, "labels": [-100] * (len(ids) // 2) + ids[len(ids) // 2 :]})
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder, per_device_train_batch_size=batch, max_steps=steps, logging_steps=5, disable_tqdm=True, use_cpu=True
        )
        trainer = Trainer(model, arguments, PaddingCollator(0), rows, callbacks=[watch := Watch()])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    seconds = [after - before for before, after in pairwise(watch.times)]
    return {"seconds": seconds, "resident": watch.resident[1:], "added": peak_gib() * 1024 - watch.resident[0]}


def in_new_process(function: Callable[..., Any], **keywords: Any) -> Any:
    """Calls a function in a fresh process, so that it starts with no peak memory of ours."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, kwds=keywords)


def by_vocabulary() -> str:
    """Returns the table of memory and step time by vocabulary size."""
    rows = []
    for size in VOCABULARIES:
        run = in_new_process(train, vocabulary=size, width=256, layers=2, batch=8, steps=3, longest=256)
        rows.append([f"{size:,}", f"{run['added']:.0f}", f"{median(run['seconds']):.2f}"])
    return format_table(["vocabulary", "MiB that training adds to the model", "s a step"], rows)


def by_batch() -> str:
    """Returns the table of step time and memory by batch size."""
    seconds: dict[int, list[float]] = {batch: [] for batch in BATCHES}
    added = {}
    for batch in (*BATCHES, *reversed(BATCHES)):  # there and back, so that a drift cancels
        run = in_new_process(
            train, vocabulary=8000, width=256, layers=4, batch=batch, steps=1 + 160 // batch, longest=256
        )
        seconds[batch] += run["seconds"][1:]
        added[batch] = run["added"]
    step = {batch: median(times) for batch, times in seconds.items()}
    rows = [[str(n), f"{step[n]:.2f}", f"{step[n] / step[BATCHES[0]]:.1f}", f"{added[n]:.0f}"] for n in BATCHES]
    return format_table(["rows a step", "s a step", "times the first", "MiB that training adds"], rows)


def by_step() -> str:
    """Returns the table of step time and memory over a long run."""
    run = in_new_process(train, vocabulary=1000, width=64, layers=2, batch=8, steps=LONG_RUN, longest=64)
    rows = [
        [
            f"{start + 1} to {start + STRETCH}",
            f"{1000 * median(run['seconds'][start : start + STRETCH]):.1f}",
            f"{max(run['resident'][start : start + STRETCH]):.0f}",
        ]
        for start in range(0, LONG_RUN, STRETCH)
    ]
    return format_table(["steps", "ms a step (median)", "resident MiB"], rows)


if __name__ == "__main__":
    print(describe_machine())
    for table in (by_vocabulary, by_batch, by_step):
        print(f"\n{table()}", flush=True)
