"""Small prompts, rewards and models for the methods that learn from their own samples."""

import json
from pathlib import Path

import tiny
from ftswift import sft_main
from preference_runs import TEMPLATE, pair_rows, write

GENERATIONS = 4


def colourful(completions, **_):
    """The share of an answer's words that are colours, less a little for its length."""
    answers = [completion[0]["content"].split() or [""] for completion in completions]
    return [sum(word in tiny.COLOURS.values() for word in words) / len(words) - 0.01 * len(words) for words in answers]


def first_token(completion_ids, **_):
    return [ids[0] % 7 / 7 for ids in completion_ids]


def prompt_rows(count, seed=0):
    return [{"prompt": row["prompt"], "solution": row["chosen"][0]["content"]} for row in pair_rows(count, seed)]


def write_inputs(folder):
    """A model that ends its answers now and then, an adapter on it, a wider teacher with padding rows, and rows."""
    chats = [{"messages": row["prompt"] + row[side]} for row in pair_rows(8, 5) for side in ("chosen", "rejected")]
    common = ["--dataset", str(write(folder / "chats.jsonl", chats)), "--learning_rate", "0.01", "--report_to", "none"]
    untrained = tiny.save(folder / "untrained", "llama", TEMPLATE)
    full = ["--sft_type", "full", "--max_steps", "30", "--save_only_model", "true"]
    sft_main([*common, *full, "--model", str(untrained), "--output_dir", str(folder / "base")])
    (folder / "base/checkpoint-30").rename(folder / "model")
    sft_main([*common, "--max_steps", "4", "--model", str(folder / "model"), "--output_dir", str(folder / "sft")])
    tiny.save(folder / "teacher", "qwen2", TEMPLATE, hidden_size=48, initializer_range=0.2)
    tiny.save(folder / "padded_teacher", "qwen2", TEMPLATE, vocab_size=tiny.VOCABULARY + 16)
    write(folder / "prompts.jsonl", prompt_rows(7))
    write(folder / "prompts_test.jsonl", prompt_rows(3, seed=1))
    return folder


def flags(inputs, method, *more):
    """A step has 12 completions: for GRPO, of three prompts."""
    words = [
        *("--rlhf_type", method, "--model", inputs / "model", "--report_to", "none", "--max_completion_length", 8),
        *("--batch_size", 12, "--max_steps", 4, "--learning_rate", 0.01, "--logging_steps", 1, "--save_steps", 2),
        *("--save_total_limit", 0, "--log_completions", "true"),
    ]
    if method == "grpo":
        words += ["--dataset", inputs / "prompts.jsonl", "--num_generations", GENERATIONS]
        words += [] if {"--reward_funcs", "--reward_model"} & set(more) else ["--reward_funcs", "online_runs:colourful"]
    else:
        words += ["--dataset", inputs / "chats.jsonl", "--teacher_model", inputs / "teacher"]
    return override([str(word) for word in words], *more)


def override(words, *more):
    """Adds flags, in place of any that are there already."""
    kept, is_replaced = [], False
    for word in words:
        is_replaced = word in more if word.startswith("--") else is_replaced
        kept += [] if is_replaced else [word]
    return [*kept, *map(str, more)]


def completions(run):
    return [json.loads(line) for line in Path(run, "completions.jsonl").read_bytes().splitlines()]
