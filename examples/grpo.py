"""GRPO on a task with a checkable answer: name the thing that has a colour.

    python examples/grpo.py [--model MODEL] [--output_dir DIR] [--max_steps N]

The model is shown no answers, only rewarded for its own. Guessing among a prompt's things scores a third.
"""

import argparse
import logging
import random
import re
from pathlib import Path
from typing import Any

THINGS = ("cup", "hat", "car", "pen", "box", "bag", "door", "chair", "shirt", "ball")
COLOURS = ("red", "blue", "green", "black", "white", "pink", "yellow", "brown")
SETTINGS = {
    **{"num_generations": 8, "per_device_train_batch_size": 32, "max_completion_length": 8, "beta": 0.0},
    **{
        "learning_rate": 3e-4,
        "lr_scheduler_type": "constant",
        "warmup_steps": 0,
        "weight_decay": 0.0,
        "adam_beta2": 0.95,
    },
    **{
        "eval_on_start": True,
        "eval_strategy": "steps",
        "eval_steps": 10,
        "num_generations_eval": 1,
        "logging_steps": 1,
    },
}
STEPS = 30


def make_rows(count: int, seed: int) -> list[dict[str, Any]]:
    rng, rows = random.Random(seed), []
    for _ in range(count):
        facts = list(zip(rng.sample(THINGS, 3), rng.sample(COLOURS, 3), strict=True))
        thing, colour = rng.choice(facts)
        question = " ".join(f"The {name} is {its}." for name, its in facts) + f" Which thing is {colour}?"
        turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
        rows.append({"messages": turns, "solution": thing})
    return rows


TRAIN, TEST = make_rows(400, seed=0), make_rows(96, seed=1)


def names_it(completions: list[list[dict[str, str]]], solution: list[str], **_: Any) -> list[float]:
    """A reward function, as TRL calls one: 1 if the first thing that an answer names is the right one."""
    named = [re.findall(rf"\b({'|'.join(THINGS)})\b", turns[0]["content"].lower()) for turns in completions]
    return [float(things[:1] == [right]) for things, right in zip(named, solution, strict=True)]


def greedy_accuracy(**model: Any) -> float:
    from ftswift import load_generator

    generator = load_generator(**model, max_new_tokens=SETTINGS["max_completion_length"], temperature=0)
    answers = [[{"content": text}] for text in generator.generate([row["messages"] for row in TEST])]
    return sum(names_it(answers, [row["solution"] for row in TEST])) / len(TEST)


def main(words: list[str] | None = None) -> tuple[float, float]:
    from ftswift import RlhfArguments, rlhf_main

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output_dir", type=Path, default=Path("output/grpo"))
    parser.add_argument("--max_steps", type=int, default=STEPS)
    args = parser.parse_args(words)

    before = greedy_accuracy(model=args.model)
    data = {"dataset": [TRAIN], "val_dataset": [TEST], "reward_funcs": [names_it], "log_completions": True}
    result = rlhf_main(RlhfArguments(rlhf_type="grpo", **vars(args), **data, **SETTINGS))
    after = greedy_accuracy(ckpt_dir=result["last_model_checkpoint"])
    print(f"Held-out accuracy: {before:.3f} before, {after:.3f} after.")
    return before, after


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ftswift").setLevel(logging.INFO)
    main()
