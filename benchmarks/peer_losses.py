"""Train three jobs with ftswift and with ms-swift, on the same rows in the same order, and compare tokens and losses.

ms-swift may label more tokens, such as the line break after an answer. Its batches are given ftswift's labels, once
those have proved to be among its own, so that both train on the same tokens.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from make_envs import DEFAULT_ENVS, interpreter
from settings import PEERS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, ROWS_IN_STEP, IGNORED, TOLERANCE = 3, 2, -100, 1e-3
SYSTEM = ["--system", "You are a helpful assistant."]
TRAINING = (
    f"--max_steps {STEPS} --per_device_train_batch_size 1 --gradient_accumulation_steps {ROWS_IN_STEP} "
    "--torch_dtype float32 --dataset_shuffle false --train_dataloader_shuffle false --report_to none --use_cpu true "
    "--add_version false --check_model false --dataloader_num_workers 0 --save_only_model true --logging_steps 1"
).split()
# Each job's command, the flags that decide its tokens, and its tuner.
JOBS = {
    "LoRA on every answer": ("sft", SYSTEM, ["--adapters", "adapter"]),
    "full training on the last answer": ("sft", [*SYSTEM, "--loss_scale", "last_round"], ["--tuner_type", "full"]),
    "LoRA pre-training": ("pt", [], ["--adapters", "adapter"]),
}


def train_ms_swift(command: str, words: list[str]) -> None:
    """Runs in ms-swift's environment. It reads ftswift's examples from `ours.json`, and writes its own beside them."""
    from swift.pipelines.train.pretrain import SwiftPretrain
    from swift.pipelines.train.sft import SwiftSft

    ours, theirs = json.loads(Path("ours.json").read_text()), []
    pipeline = (SwiftPretrain if command == "pt" else SwiftSft)(
        [*words, "--model_type", "llama", "--template", "chatml"]
    )
    collate = pipeline.template.data_collator

    def with_our_labels(batch: list[dict[str, Any]], **settings: Any) -> Any:
        for row in batch:
            own = ours[len(theirs) % len(ours)]
            theirs.append({"input_ids": list(row["input_ids"]), "labels": list(row["labels"])})
            if own["input_ids"] == row["input_ids"]:
                row["labels"] = [a if a == b else IGNORED for a, b in zip(own["labels"], row["labels"], strict=True)]
        return collate(batch, **settings)

    pipeline.template.data_collator = with_our_labels
    pipeline.main()
    Path("theirs.json").write_text(json.dumps(theirs[: len(ours)]))


def write_inputs(folder: Path, model: str, conversations: Path) -> None:
    """Writes the rows of both commands, and an adapter for both tools to start from."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    lines = conversations.read_text(encoding="utf-8").splitlines()[: STEPS * ROWS_IN_STEP]
    chats = [json.loads(line)["messages"] for line in lines]
    documents = [[{"role": "assistant", "content": "\n".join(turn["content"] for turn in chat)}] for chat in chats]
    for command, rows in (("sft", chats), ("pt", documents)):
        (folder / f"{command}.jsonl").write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
    settings = LoraConfig(r=8, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    get_peft_model(AutoModelForCausalLM.from_pretrained(model), settings).save_pretrained(folder / "adapter")


def compare(folder: Path, python: Path, model: str, number: int, job: tuple[str, list[str], list[str]]) -> bool:
    """Runs one job with both tools, prints the result, and tells whether they agree."""

    def run(*words: Any) -> str:
        done = subprocess.run(words, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        return done.stdout

    def losses(tool: str) -> list[float]:
        state = json.loads((folder / f"{tool}{number}/checkpoint-{STEPS}/trainer_state.json").read_text())
        return [entry["loss"] for entry in state["log_history"] if "loss" in entry]

    (command, labelling, tuner), ftswift = job, [sys.executable, "-m", "ftswift_cli"]
    data = ["--model", model, "--dataset", f"{command}.jsonl", *labelling]
    ours = list(map(json.loads, run(*ftswift, "data", *data, "--tokens").splitlines()))
    (folder / "ours.json").write_text(json.dumps(ours))
    words = [command, *data, *TRAINING, *tuner]
    dropout = ["--lora_dropout", "0"] * ("--adapters" in tuner)  # ms-swift takes the adapter's own
    run(*ftswift, *words, *dropout, "--defaults", "ms-swift", "--output_dir", f"ours{number}")
    run(python, Path(__file__).resolve(), "--as_ms_swift", *words, "--output_dir", f"theirs{number}")
    pairs = list(zip(ours, json.loads((folder / "theirs.json").read_text()), strict=True))
    equal = sum(one["input_ids"] == other["input_ids"] for one, other in pairs)
    labels = [pair for one, other in pairs for pair in zip(one["labels"], other["labels"], strict=False)]
    only_ours, only_theirs = (sum(pair[side] not in (IGNORED, pair[1 - side]) for pair in labels) for side in (0, 1))
    gap = max(abs(one - other) for one, other in zip(losses("ours"), losses("theirs"), strict=True))
    print(f"  equal ids in {equal} of {len(pairs)} rows, {sum(len(row['input_ids']) for row in ours):,} tokens")
    print(f"  labels that only ftswift has: {only_ours}; only ms-swift: {only_theirs}")
    print(f"  losses {losses('ours')} and {losses('theirs')}: at most {gap:.1e} apart")
    return equal == len(pairs) and not only_ours and gap < TOLERANCE


def main() -> None:
    """Runs the jobs, and exits with 1 unless all agree."""
    if sys.argv[1:2] == ["--as_ms_swift"]:
        train_ms_swift(sys.argv[2], sys.argv[3:])
        return
    from huggingface_hub import snapshot_download

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("conversations", type=Path, help='a JSONL file of "messages"')
    parser.add_argument("--envs", type=Path, default=DEFAULT_ENVS, help="default: benchmarks/.envs")
    args, agreed = parser.parse_args(), []
    model = snapshot_download(MODEL, allow_patterns=["config.json", "generation*", "*token*", "model.safetensors"])
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(Path(folder), model, args.conversations)
        for number, (name, job) in enumerate(JOBS.items()):
            print(name, flush=True)
            agreed.append(
                compare(Path(folder), interpreter(args.envs.absolute(), PEERS["ms-swift"]), model, number, job)
            )
    sys.exit(not all(agreed))


if __name__ == "__main__":
    main()
