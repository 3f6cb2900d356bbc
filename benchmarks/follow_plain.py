"""Compare `ftswift sft`'s first steps with plain transformers + PEFT on the same rows.

    python benchmarks/follow_plain.py FILE

The plain side is a loop of its own, one row at a time with stock AdamW, and labels its rows by itself.
Prints both losses for each step, and the largest relative difference in any tensor of gradients.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback, set_seed

from ftswift import SftArguments, sft_main
from settings import ROWS_PER_STEP
from workload import MODEL, encode_step

LEARNING_RATE = 1e-3
Gradients = dict[str, torch.Tensor]


def copy_gradients(model: torch.nn.Module) -> Gradients:
    """Returns a copy of each trainable parameter's gradient."""
    return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.requires_grad}


class Recorder(TrainerCallback):
    """Records each step's gradients."""

    def __init__(self) -> None:
        self.gradients: list[Gradients] = []

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        """Copies the gradients before the update."""
        self.gradients.append(copy_gradients(model))


def tuned_steps(data: Path, steps: int) -> list[tuple[float, Gradients]]:
    """Returns each step's loss and gradients under `ftswift sft`."""
    recorder = Recorder()
    with tempfile.TemporaryDirectory() as folder:
        arguments = SftArguments(
            model=f"hf:{MODEL}",
            dataset=data,
            output_dir=folder,
            dtype="fp32",
            batch_size=ROWS_PER_STEP,
            max_steps=steps,
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            train_sampler_random=False,
            logging_steps=1,
        )
        history = sft_main(arguments, callbacks=[recorder])["log_history"]
    return list(zip([entry["loss"] for entry in history if "loss" in entry], recorder.gradients, strict=True))


def plain_steps(data: Path, steps: int) -> list[tuple[float, Gradients]]:
    """Returns each step's loss and gradients under plain transformers and PEFT."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    set_seed(42)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=32, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0.1)
    conversations = [json.loads(line)["messages"] for line in data.read_bytes().splitlines()]
    results = []
    for step in range(steps):
        rows, total = encode_step(tokenizer, conversations, step), 0.0
        count = sum(len(answer) for row in rows for answer in row.answers)
        for row in rows:
            labels = [
                token if any(position in span for span in row.answers) else -100
                for position, token in enumerate(row.tokens)
            ]
            loss = model(torch.tensor([row.tokens]), labels=torch.tensor([labels]), num_items_in_batch=count).loss
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        results.append((total, copy_gradients(model)))
        optimizer.step()
        optimizer.zero_grad()
    return results


def main() -> None:
    """Runs both sides and prints the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help='a JSONL file of {"messages": [...]} rows')
    parser.add_argument("--steps", type=int, default=4, help="default: 4")
    args = parser.parse_args()
    print("| step | ftswift's loss | plain loss | largest gradient difference |\n| --- | --- | --- | --- |")
    pairs = zip(tuned_steps(args.data, args.steps), plain_steps(args.data, args.steps), strict=True)
    for step, ((loss, ours), (plain_loss, plain)) in enumerate(pairs, start=1):
        worst = max(
            (ours[name] - expected).norm() / expected.norm() for name, expected in plain.items() if expected.any()
        )
        print(f"| {step} | {loss:.6f} | {plain_loss:.6f} | {worst:.1e} |")


if __name__ == "__main__":
    main()
