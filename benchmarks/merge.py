"""Compare `ftswift export` with PEFT's `merge_and_unload` and `save_pretrained`, in bf16, on Linux.

    python benchmarks/merge.py [--folder DIR]

The model is a random Llama of over 2 GiB, and then one with twice the layers, under a rank-16 adapter on all linear
layers. Each merge is a process of its own, timed from start to exit with its imports, and they take turns. ftswift runs
with `--verify false`. It flushes its files to disk, and PEFT is timed both without and with a flush.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path
from statistics import median

from tables import describe_machine

PEFT = """
import sys, peft, torch, transformers
base, adapter, target = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(target)
transformers.AutoTokenizer.from_pretrained(base).save_pretrained(target)
"""
GIB = 2**30


def build(folder: Path, layers: int) -> None:
    """Saves a random base and adapter. Run it in its own process, since a child inherits its parent's peak memory."""
    import peft
    import torch
    import transformers

    from workload import MODEL

    sizes = {"vocab_size": 49152, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": layers}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_key_value_heads=4)).bfloat16()
    noise = (0.02 * torch.randn(49152 * 2048)).bfloat16()
    for weight in model.to_empty(device="cpu").parameters():
        weight.data.copy_(noise[: weight.numel()].view_as(weight))
    model.save_pretrained(folder / "base")
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / "base")
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained(folder / "adapter")


def measure(command: list[str | Path], target: Path) -> tuple[float, float, float]:
    """Runs a merge, and returns its seconds, its seconds with a flush, and its peak GiB."""
    os.sync()
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, *command, target], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    ended = time.perf_counter()
    if status:
        raise SystemExit(f"This failed: {command}")
    os.sync()
    flushed = time.perf_counter()
    shutil.rmtree(target)
    return ended - started, flushed - started, usage.ru_maxrss * 1024 / GIB


def compare(folder: Path, layers: int, repeats: int) -> None:
    """Prints both tools' rows for a model with this many layers."""
    builder = get_context("spawn").Process(target=build, args=(folder, layers))
    builder.start()
    builder.join()
    base, adapter = folder / "base", folder / "adapter"
    ours = ["export", "--ckpt_dir", adapter, "--model", base, "--merge_lora", "--verify", "false"]
    ours += ["--dtype", "bf16", "--output_dir"]
    commands = {"ftswift": ["-m", "ftswift_cli", *ours], "PEFT": ["-c", PEFT, base, adapter]}
    rounds = [{tool: measure(words, folder / "merged") for tool, words in commands.items()} for _ in range(repeats)]
    size = sum(path.stat().st_size for path in base.glob("*.safetensors")) / GIB
    for tool in commands:
        seconds, flushed, peak = zip(*(each[tool] for each in rounds), strict=True)
        timing = f"{median(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f}) | {median(flushed):.1f}"
        print(f"| {layers} | {size:.2f} | {tool} | {timing} | {median(peak):.2f} |", flush=True)


def main() -> None:
    """Prints the table for both model sizes."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, help="where to write; needs 9 GiB (default: the temporary folder)")
    parser.add_argument("--repeats", type=int, default=5, help="default: 5")
    args = parser.parse_args()
    print(f"{describe_machine()}. Medians of {args.repeats}.\n")
    print("| layers | weights, GiB | tool | s (range) | s with a flush | peak GiB |\n" + "| --- " * 6 + "|")
    for layers in (22, 44):
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            compare(Path(folder), layers, args.repeats)


if __name__ == "__main__":
    main()
