"""Time LoRA and QLoRA steps on a CUDA device, through each tool's own trainer, with no network.

    python benchmarks/gpu.py --data_dir DIR --tokenizer FOLDER [--sizes 0.6B] [--workloads dialogues] [--longest_row]

The models have random weights in Qwen3's shapes. The rows are real, 16 a step, and the tokenizer must have a ChatML
template that keeps every turn as it is, as SmolLM2's does. "long" is the dialogues, joined into rows of 8,192 tokens.
Each tool runs in a process of its own under this Python, which needs trl, liger-kernel, unsloth and bitsandbytes.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice, product
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers

from floor import time_floor
from gpu_worker import STEP_ROWS, TOOLS, WARM_UP_STEPS
from tables import describe_machine, format_table
from worker_process import ENVIRONMENT
from workload import Messages, Row, copy_rows, count_tokens, encode_row

QWEN3 = {"vocab_size": 151936, "head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 2**18}
SHAPES = {
    "0.6B": {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16},
    "8B": {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32},
    "tiny": {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 8},
}
TUNERS = {"0.6B": ["LoRA"], "8B": ["LoRA", "QLoRA"], "tiny": ["LoRA"]}
WORKLOADS = ["dialogues", "instructions", "intents", "long"]
LONG_ROW, LONG_STEPS = 8192, 2
SMALL_CARD_BYTES = 24 * 2**30
TRIED_LENGTHS = [2048 * n for n in (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)]


def random_model(size: str, tokenizer: Any, folder: Path) -> Any:
    """Builds a Qwen3 of this size with random weights, and saves it to `folder`."""
    smaller = {"vocab_size": len(tokenizer), "head_dim": 8} if size == "tiny" else {}
    tokens = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    config = transformers.Qwen3Config(**QWEN3 | SHAPES[size] | smaller | tokens, tie_word_embeddings=size != "8B")
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def join_dialogues(dialogues: list[Messages], tokenizer: Any, tokens: int, count: int) -> list[Messages]:
    """Joins complete dialogues into `count` rows, each just under `tokens` long."""
    sized = cycle([(each[1:], len(tokenizer.apply_chat_template(each, return_dict=False))) for each in dialogues])
    rows = []
    for _ in range(count):
        row, length = dialogues[0][:1], 0
        system = len(tokenizer.apply_chat_template(row, return_dict=False))
        for turns, size in sized:
            if length + size > tokens:
                break
            row, length = row + turns, length + size - system
        rows.append(row)
    return rows


def write_workload(path: Path, conversations: list[Messages], tokenizer: Any) -> list[Row]:
    """Writes the rows as messages for ftswift, and beside them as tokens and labels for the other tools."""
    rows = [encode_row(tokenizer, messages) for messages in conversations]
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in conversations))
    path.with_suffix(".tokens").write_text(json.dumps([{"input_ids": r.tokens, "labels": r.labels} for r in rows]))
    return rows


def run_worker(folder: Path, **job: Any) -> list[dict[str, Any]]:
    """Runs one tool in its own process, and returns a result for each data file that it finished."""
    (results := folder / "results.jsonl").write_text("")
    job |= {"results": str(results), "started": time.time(), "output_dir": tempfile.mkdtemp(dir=folder)}
    environment = os.environ | {name: value for name, value in ENVIRONMENT.items() if name != "CUDA_VISIBLE_DEVICES"}
    command = [sys.executable, Path(__file__).with_name("gpu_worker.py").resolve(), json.dumps(job)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    notes = {line for line in done.stderr.splitlines() if "Tuned path" in line}
    # Printed at once, so that an interrupted run keeps what it measured.
    print(
        f"{job['tool']}:",
        *notes,
        results.read_text(),
        done.stderr[-3000:] if done.returncode else "",
        file=sys.stderr,
        flush=True,
    )
    return [json.loads(line) for line in results.read_text().splitlines()]


def floor_seconds(model: Any, rows: list[Row]) -> float:
    """Times the frozen weights' matrix products for the mean timed step."""
    steps = [
        count_tokens(rows[first_row : first_row + STEP_ROWS])
        for first_row in range(WARM_UP_STEPS * STEP_ROWS, len(rows), STEP_ROWS)
    ]
    tokens = {kind: round(fmean(step[kind] for step in steps)) for kind in ("distinct", "labels")}
    return min(time_floor(model, distinct_tokens=tokens["distinct"], label_tokens=tokens["labels"]) for _ in range(3))


def compare(size: str, files: dict[Path, list[Row]], args: Any, tokenizer: Any, folder: Path) -> list[list[str]]:
    """Runs every tool and tuner on one model size, and returns the table's rows."""
    model = random_model(size, tokenizer, folder / size)
    floors = {file: floor_seconds(model, rows) for file, rows in files.items()}
    del model
    torch.cuda.empty_cache()
    table = []
    for tuner in (each for each in TUNERS[size] if each in args.tuners):
        job = {"model": str(folder / size), "quantized": tuner == "QLoRA", "data": list(map(str, files))}
        results = {tool: run_worker(folder, tool=tool, **job) for tool in args.tools}
        for (index, file), tool in product(enumerate(files), args.tools):
            ours, theirs = (results[name][index : index + 1] for name in (args.tools[0], tool))
            cells = _result_cells(theirs[0], ours[0], floors[file]) if ours and theirs else ["**failed**", *[""] * 6]
            table.append([f"{size} {tuner}", file.stem, tool, *cells])
    return table


def _result_cells(result: dict[str, Any], ours: dict[str, Any], floor: float) -> list[str]:
    seconds, start = result["seconds"], result["first_step_seconds"]
    speed = f"{seconds:.4f}", f"{seconds / ours['seconds']:.2f}", f"{floor / seconds:.0%}"
    return [
        result["setting"],
        *speed,
        f"{result['peak_gib']:.1f}",
        f"{result['loss']:.4f}",
        f"{start:.1f}" * bool(start),
    ]


def longest_rows(size: str, dialogues: list[Messages], args: Any, tokenizer: Any, folder: Path) -> list[list[str]]:
    """Finds the longest row that each tool trains with QLoRA in 24 GiB."""
    lengths = [512, 1024] if size == "tiny" else TRIED_LENGTHS
    files = [folder / f"{length}.jsonl" for length in lengths]
    for file, length in zip(files, lengths, strict=True):
        write_workload(file, join_dialogues(dialogues, tokenizer, length, 1), tokenizer)
    job = {"model": str(folder / size), "quantized": True, "data": list(map(str, files)), "memory": SMALL_CARD_BYTES}
    fitted = {tool: len(run_worker(folder, tool=tool, **job)) for tool in ("ftswift", "Unsloth") if tool in args.tools}
    return [[tool, f"{lengths[count - 1]:,}" if count else "none"] for tool, count in fitted.items()]


def main() -> None:
    """Runs the comparison and prints its tables."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data_dir", type=Path, required=True, help="holds <workload>.jsonl")
    parser.add_argument("--tokenizer", required=True, help="a folder, or a model's name")
    parser.add_argument("--sizes", nargs="+", choices=SHAPES, default=["0.6B", "8B"], help="tiny also runs on a CPU")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS, help="long is not run at 8B")
    parser.add_argument("--tuners", nargs="+", choices=TUNERS["8B"], default=TUNERS["8B"], help="QLoRA is run at 8B")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS), help="ratios are to the first")
    parser.add_argument("--steps", type=int, default=10, help="timed steps; default: 10")
    parser.add_argument(
        "--longest_row", action="store_true", help="also find what the last size's QLoRA fits in 24 GiB"
    )
    args = parser.parse_args()
    if args.sizes != ["tiny"] and not torch.cuda.is_available():
        parser.error("this host has no CUDA device; --sizes tiny tries the script")
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.tokenizer)
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU"
    print(f"{device}; {describe_machine()}; torch {torch.__version__}.\n")
    with tempfile.TemporaryDirectory() as temporary:
        folder, files = Path(temporary), {}
        dialogues = copy_rows(args.data_dir / "dialogues.jsonl", folder / "copy")
        for name in args.workloads:
            count = STEP_ROWS * (WARM_UP_STEPS + (LONG_STEPS if name == "long" else args.steps))
            if name == "long":
                rows = join_dialogues(dialogues, tokenizer, LONG_ROW, count)
            else:
                rows = list(islice(cycle(copy_rows(args.data_dir / f"{name}.jsonl", folder / "copy")), count))
            files[folder / f"{name}.jsonl"] = write_workload(folder / f"{name}.jsonl", rows, tokenizer)
        header = ["model", "workload", "tool", "setting", "s a step", f"times {args.tools[0]}'s", "floor's share"]
        header += ["peak GiB", "first loss", "s to the first step"]
        for size in args.sizes:
            files_for_size = {file: rows for file, rows in files.items() if (size, file.stem) != ("8B", "long")}
            print(format_table(header, compare(size, files_for_size, args, tokenizer, folder)), end="\n\n", flush=True)
        if args.longest_row:
            table = longest_rows(args.sizes[-1], dialogues, args, tokenizer, folder)
            print(format_table(["tool", "longest row in 24 GiB"], table))


if __name__ == "__main__":
    main()
