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
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from grpo_worker import load_example
from post_training import comparison_parser, print_times, start_worker
from settings import OURS, Setting
from tables import describe_machine, print_time_rows
from workload import DEFAULT_SYSTEM, copy_model

COMPLETIONS, TOKENS = 8, 128
start = partial(start_worker, program="grpo_worker.py")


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
        job = {"data": data, "steps": 1 + args.steps}
        settings = [replace(it, options=it.options | {"max_completion_length": TOKENS}) for it in settings]
        workers = [stack.enter_context(start(setting, args.envs, scratch, **job)) for setting in settings]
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
        files, rewards, seconds = {"data": scratch / "TRAIN.jsonl", "test_data": str(scratch / "TEST.jsonl")}, [], 0.0
        with start(Setting(tool, "", own | options), args.envs, scratch, steps=steps, **files) as worker:
            worker.receive()
            while len(rewards) <= steps // options["eval_steps"]:
                report = worker.step()
                rewards += [f"{report['validation']['eval_reward']:.3f}"] if "validation" in report else []
                seconds += report.get("seconds", 0)
        print(f"| {tool} | {', '.join(rewards)} | {seconds:.0f} |", flush=True)


def main() -> None:
    """Runs the measurement that the command line names."""
    parser = comparison_parser(__doc__, [OURS, "trl", "ms-swift"], steps=2)
    parser.add_argument("measure", choices=["time", "learning"])
    parser.add_argument("--workloads", nargs="+", default=["math", "intents"])
    parser.add_argument("--settings", nargs="+", default=["fastest"], help="the peers' (default: fastest)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="grpo-") as scratch:
        (write_endless_model if args.measure == "time" else copy_model)(Path(scratch, "model"), args.layers)
        print(f"On {describe_machine()}.\n")
        if args.measure == "learning":
            print("| tool | held-out reward at each validation | s in steps |\n| --- | --- | --- |")
            measure_learning(args, Path(scratch))
        else:
            print_times(time_workload, args, Path(scratch))


if __name__ == "__main__":
    main()
