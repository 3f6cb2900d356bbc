"""Time a LoRA step on the tuned path against the stock Trainer's, on a CUDA device, with no network.

    python benchmarks/gpu.py [--tiny]

The model is a random Llama of 1.2 billion weights in bf16. The rows are random tokens, with the lengths, labels and
shared prefixes of the three workloads. The settings take turns, and each turn's first two steps are warm-up.
"""

import argparse
import random
import tempfile
import time
from statistics import median
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model

import ftswift
from ftswift.data.collation import PaddingCollator
from tables import describe_machine, format_table

SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
TINY_SHAPE = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 512}
# Mean tokens in a row, those that are labelled, and the shared prefix.
WORKLOADS = {"instructions": (163, 79, 24), "dialogues": (296, 138, 24), "intents": (595, 7, 567)}
STEP_ROWS, WARM_UP = 8, 2
SETTINGS = {
    "ftswift": (ftswift.Trainer, STEP_ROWS),
    "stock, 8 rows padded": (transformers.Trainer, STEP_ROWS),
    "stock, 1 row x 8": (transformers.Trainer, 1),
}


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []
        self._started = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = self._now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(self._now() - self._started)

    def _now(self) -> float:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter()


def random_rows(count: int, vocabulary: int, length: int, labelled: int, shared: int) -> list[dict[str, list[int]]]:
    rng = random.Random(0)
    prefix, rows = rng.choices(range(vocabulary), k=shared), []
    for _ in range(count):
        size = rng.uniform(0.3, 1.7)
        prompt = prefix + rng.choices(range(vocabulary), k=round((length - labelled - shared) * size))
        answer = rng.choices(range(vocabulary), k=round(labelled * size))
        rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    return rows


def take_turn(model: Any, rows: list[Any], kind: type, batch_rows: int) -> tuple[list[float], float, float]:
    """Each timed step's seconds, the first loss, and the peak GiB on the device. At rate 0 the model stays as it is."""
    clock, on_gpu = Clock(), torch.cuda.is_available()
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=batch_rows,
            gradient_accumulation_steps=STEP_ROWS // batch_rows,
            **{"num_train_epochs": 1, "learning_rate": 0.0, "train_sampling_strategy": "sequential", "bf16": on_gpu},
            **{"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "dataloader_pin_memory": on_gpu},
        )
        trainer = kind(model, arguments, PaddingCollator(0), rows, callbacks=[clock])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    peak = torch.cuda.max_memory_allocated() / 2**30 if on_gpu else float("nan")
    return clock.seconds[WARM_UP:], trainer.state.log_history[0]["loss"], peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a small model, to try the script on any device")
    parser.add_argument("--steps", type=int, default=8, help="timed steps in a turn; default: 8")
    parser.add_argument("--turns", type=int, default=2, help="default: 2")
    args = parser.parse_args()
    if not (args.tiny or torch.cuda.is_available()):
        parser.error("this host has no CUDA device")
    shape, on_gpu = TINY_SHAPE if args.tiny else SHAPE, torch.cuda.is_available()
    heads = shape["hidden_size"] // 64
    config = transformers.LlamaConfig(
        **shape, num_attention_heads=heads, num_key_value_heads=max(heads // 4, 1), tie_word_embeddings=True
    )
    with torch.device("cuda" if on_gpu else "cpu"):
        base = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if on_gpu else torch.float32)
    model, table = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")), []
    for workload, sizes in WORKLOADS.items():
        rows = random_rows(STEP_ROWS * (args.steps + WARM_UP), config.vocab_size, *sizes)
        turns = [{name: take_turn(model, rows, *how) for name, how in SETTINGS.items()} for _ in range(args.turns)]
        step = {name: median(second for turn in turns for second in turn[name][0]) for name in SETTINGS}
        for name, (_, loss, peak) in turns[-1].items():
            figures = f"{step[name]:.3f}", f"{step[name] / step['ftswift']:.2f}", f"{peak:.2f}", f"{loss:.4f}"
            table.append([workload, name, *figures])
    print(f"{torch.cuda.get_device_name() if on_gpu else 'No GPU'}; {describe_machine()}; torch {torch.__version__}.\n")
    print(format_table(["workload", "setting", "s a step", "times ftswift's", "peak GiB", "first loss"], table))


if __name__ == "__main__":
    main()
