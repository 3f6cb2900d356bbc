"""Small preference data, and the runs of `ftswift rlhf` that TRL's trainers and other engines must repeat."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tiny
from ftswift import rlhf_main, sft_main

# Nothing follows the last answer's end, so that TRL labels the same tokens as we do.
TEMPLATE = (
    "<s>{% for m in messages %}{{ '\n' * (not loop.first) }}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}{{ '\n<|im_start|>assistant\n' }}{% endif %}"
)


def pair_rows(count, seed=0):
    """In TRL's shape. The chosen answer names colours, and the rejected one things."""
    rng = random.Random(seed)

    def words(choices, most):
        return " ".join(rng.choice(list(choices)) for _ in range(rng.randint(1, most)))

    return [
        {
            "prompt": tiny.chat(f"{number} {words(tiny.COLOURS, 12)}?", system=tiny.SYSTEM),
            "chosen": [{"role": "assistant", "content": words(tiny.COLOURS.values(), 6)}],
            "rejected": [{"role": "assistant", "content": words(tiny.COLOURS, 6)}],
        }
        for number in range(count)
    ]


def rated_rows(count, seed=0):
    return [
        {"prompt": row["prompt"], "completion": row["chosen" if number % 3 else "rejected"], "label": bool(number % 3)}
        for number, row in enumerate(pair_rows(count, seed))
    ]


def write(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def write_inputs(folder):
    """A model, an adapter that SFT has trained on it, and rows: seven are a step of six and one that idles a rank."""
    tiny.save(folder / "model", "llama", TEMPLATE)
    chats = [{"messages": row["prompt"] + row[side]} for row in pair_rows(8, seed=5) for side in ("chosen", "rejected")]
    flags = ["--model", folder / "model", "--dataset", write(folder / "sft.jsonl", chats), "--learning_rate", 0.01]
    sft_main([*map(str, flags), "--output_dir", str(folder / "sft"), "--max_steps", "4", "--report_to", "none"])
    for name, rows in {"pairs": pair_rows, "rated": rated_rows}.items():
        write(folder / f"{name}.jsonl", rows(7))
        write(folder / f"{name}_test.jsonl", rows(5, seed=1))
    return folder


def flags(inputs, method, *more):
    data = inputs / ("rated" if method == "kto" else "pairs")
    words = [
        *("--rlhf_type", method, "--model", inputs / "model", "--dataset", f"{data}.jsonl", "--report_to", "none"),
        *("--val_dataset", f"{data}_test.jsonl", "--batch_size", 6, "--max_steps", 4, "--learning_rate", 0.01),
        *("--logging_steps", 1, "--save_steps", 2, "--save_total_limit", 0, "--eval_batch_size", 6, *more),
    ]
    return [str(word) for word in words]


def train(words, output, *more, callbacks=()):
    return rlhf_main([*words, "--output_dir", str(output), *map(str, more)], callbacks=callbacks)


def train_all(runs):
    for words in runs:
        rlhf_main(words)


def run_in_trl(program, cases, folder):
    """Returns each case's logs and gradients. FTSWIFT_TRL names a `pip install --no-deps --target` folder of TRL."""
    if not (trl := os.environ.get("FTSWIFT_TRL")):
        assert not os.environ.get("CI"), "FTSWIFT_TRL is not set"
        pytest.skip("FTSWIFT_TRL is not set")
    subprocess.run(
        [sys.executable, Path(__file__).with_name(program), folder / "trl.pt"],
        input=json.dumps(cases).encode(),
        env=os.environ | {"PYTHONPATH": trl, "HF_HUB_OFFLINE": "1"},
        check=True,
    )
    return torch.load(folder / "trl.pt")


def logged(run):
    """What a log says of training, without what depends on the process."""
    entries = tiny.read_lines(Path(run, "logging.jsonl").read_text())
    kept = ("loss", "grad_norm", "reward", "logps/", "nll_loss", "kl", "acc", "frac_", "completions/", "clip_ratio/")
    return [
        {name: value for name, value in entry.items() if name.removeprefix("eval_").startswith(kept)}
        for entry in entries
        if "train_loss" not in entry
    ]
