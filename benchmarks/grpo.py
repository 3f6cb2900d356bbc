"""Compare GRPO in ftswift, TRL and ms-swift without vLLM, on a Linux CPU: a whole step's time, and what is learnt.

    python benchmarks/make_envs.py --tools trl ms-swift
    python benchmarks/grpo.py time --data_dir DIR
    python benchmarks/grpo.py learning

Every tool trains SmolLM2-135M-Instruct in fp32, with LoRA as in step_time.py. Under `time`, a step has a KL term, and
one prompt with 8 completions. The model's copy cannot end an answer, so each has 128 tokens. The tools take turns after
a warm-up step. `learning` runs the task and settings of examples/grpo.py in ftswift and TRL.
"""

import argparse
import json
import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch

from grpo_worker import load_example
from make_envs import DEFAULT_ENVS, interpreter
from settings import OURS, PEERS, Setting
from tables import describe_machine, print_time_rows
from worker_process import WorkerProcess
from workload import DEFAULT_SYSTEM, copy_model

COMPLETIONS, TOKENS = 8, 128


def _micro_batches(rows: int) -> dict[str, int]:
    return {"per_device_train_batch_size": rows, "gradient_accumulation_steps": COMPLETIONS // rows}


_TRL, _SWIFT = {"activation_checkpointing": False}, {"gradient_checkpointing": False}
_PAGED = {
    "use_transformers_continuous_batching": True,
    "transformers_continuous_batching_config": {
        "num_blocks": 48,
        "max_batch_tokens": 1024,
        "auto_switch_to_flash": False,
    },
}
# "RxN" is N micro-batches of R padded rows, with activations kept. "paged" samples by continuous batching.
SETTINGS = [
    Setting(OURS, "defaults", _micro_batches(COMPLETIONS), fastest=True),
    *(Setting("trl", f"{rows}x{8 // rows}", _micro_batches(rows) | _TRL, fastest=rows == 1) for rows in (1, 2, 8)),
    *(
        Setting("ms-swift", f"{rows}x{8 // rows}", _micro_batches(rows) | _SWIFT, fastest=rows == 1)
        for rows in (1, 2, 8)
    ),
    Setting("trl", "paged", _micro_batches(1) | _TRL | _PAGED, fastest=True),
]


def write_endless_model(folder: Path, layers: int | None) -> None:
    """Gives the model a head of its own, in which the token that ends an answer has only the mean score."""
    model, tokenizer = copy_model(folder, layers)
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    model.lm_head.weight.data[tokenizer.eos_token_id] = model.lm_head.weight.data.mean(0)
    model.save_pretrained(folder)


def write_prompts(source: Path, target: Path) -> None:
    """Writes each row without its answer."""
    with target.open("w") as file:
        for line in source.read_bytes().splitlines():
            turns = [turn for turn in json.loads(line)["messages"] if turn["role"] != "assistant"]
            system = [] if turns[0]["role"] == "system" else [{"role": "system", "content": DEFAULT_SYSTEM}]
            print(json.dumps({"messages": system + turns}), file=file)


def time_workload(name: str, args: argparse.Namespace, scratch: Path) -> None:
    """Prints a row for each setting."""
    write_prompts(args.data_dir / f"{name}.jsonl", data := scratch / f"{name}.jsonl")
    is_chosen = {it.label: it.name in args.settings or (it.fastest and "fastest" in args.settings) for it in SETTINGS}
    settings = [it for it in SETTINGS if it.tool == OURS or (it.tool in args.tools and is_chosen[it.label])]
    with ExitStack() as stack:
        workers = [
            stack.enter_context(
                closing(start(setting, args, scratch, data, 1 + args.steps, max_completion_length=TOKENS))
            )
            for setting in settings
        ]
        if len({worker.receive()["trainable"] for worker in workers}) > 1:
            raise SystemExit("The tools train different numbers of weights.")
        _, *steps = ([worker.step() for worker in workers] for _ in range(1 + args.steps))
    if (lengths := {report["completion_length"] for step in steps for report in step}) != {TOKENS}:
        raise SystemExit(f"The completions' mean lengths are {lengths}, and not {TOKENS}.")
    print_time_rows(name, [setting.label for setting in settings], steps)


def measure_learning(args: argparse.Namespace, scratch: Path) -> None:
    """Prints each tool's held-out reward at each validation, and the time of its steps."""
    example = load_example()
    for name in ("TRAIN", "TEST"):
        (scratch / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in example[name]))
    options, steps = example["SETTINGS"], example["STEPS"]
    for tool in (tool for tool in (OURS, "trl") if tool in args.tools):
        own = {} if tool == OURS else _TRL | {"per_device_eval_batch_size": 32}
        files, rewards, seconds = (scratch / "TRAIN.jsonl", steps, scratch / "TEST.jsonl"), [], 0.0
        with closing(start(Setting(tool, "", own), args, scratch, *files, **options)) as worker:
            worker.receive()
            while len(rewards) <= steps // options["eval_steps"]:
                report = worker.step()
                rewards += [f"{report['validation']['eval_reward']:.3f}"] if "validation" in report else []
                seconds += report.get("seconds", 0)
        print(f"| {tool} | {', '.join(rewards)} | {seconds:.0f} |", flush=True)


def start(
    setting: Setting,
    args: argparse.Namespace,
    scratch: Path,
    data: Path,
    steps: int,
    test_data: Path | None = None,
    **options: Any,
) -> WorkerProcess:
    """Starts one tool's training process."""
    return WorkerProcess(
        Setting(setting.tool, setting.name, setting.options | options),
        python=Path(sys.executable) if setting.tool == OURS else interpreter(args.envs.resolve(), PEERS[setting.tool]),
        model=scratch / "model",
        data=data,
        steps=steps,
        folder=Path(tempfile.mkdtemp(dir=scratch), "worker"),
        program="grpo_worker.py",
        test_data=test_data and str(test_data),
    )


def main() -> None:
    """Runs the measurement that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["time", "learning"])
    parser.add_argument("--data_dir", type=Path, default=Path(), help="holds <workload>.jsonl")
    parser.add_argument("--workloads", nargs="+", default=["math", "intents"])
    parser.add_argument("--tools", nargs="+", choices=[OURS, "trl", "ms-swift"], default=[OURS, "trl", "ms-swift"])
    parser.add_argument("--settings", nargs="+", default=["fastest"], help="the peers' (default: fastest)")
    parser.add_argument("--steps", type=int, default=2, help="timed steps (default: 2)")
    parser.add_argument("--layers", type=int, help="keep only this many of the model's layers, for a quick trial")
    parser.add_argument("--envs", type=Path, default=DEFAULT_ENVS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="grpo-") as scratch:
        (write_endless_model if args.measure == "time" else copy_model)(Path(scratch, "model"), args.layers)
        print(f"On {describe_machine()}.\n")
        if args.measure == "learning":
            print("| tool | held-out reward at each validation | s in steps |\n| --- | --- | --- |")
            measure_learning(args, Path(scratch))
            return
        print("| workload | tool | s per step | time / ftswift's (range by step) | peak GiB |\n" + "| --- " * 5 + "|")
        for name in args.workloads:
            time_workload(name, args, Path(scratch))


if __name__ == "__main__":
    main()
