"""Compare DPO in ftswift, TRL, ms-swift and LLaMA-Factory, on a Linux CPU: the time of a step, and what is learnt.

    python benchmarks/make_envs.py
    python benchmarks/preferences.py time --data_dir DIR
    python benchmarks/preferences.py accuracy --data_dir DIR

Every tool trains SmolLM2-135M-Instruct in fp32, with LoRA as in step_time.py, on the same 8 pairs a step. Under `time`
they take turns after a warm-up step. Every pair is new to each tool, so every step includes the reference's pass.
`accuracy` trains DPO and a reward model for one epoch in ftswift and TRL, and scores preferences_test.jsonl.
"""

import argparse
import json
import math
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from post_training import comparison_parser, print_times, start_worker
from settings import OURS, PEERS, ROWS_PER_STEP, SETTINGS, Setting
from tables import describe_machine, print_time_rows
from workload import DEFAULT_SYSTEM, copy_model

WORKLOADS = ("preferences", "dialogues", "intents")
LEARNING = {
    **{"learning_rate": 5e-4, "lr_scheduler_type": "linear", "warmup_steps": 0, "weight_decay": 0.0},
    **{"adam_beta2": 0.999, "eval_strategy": "steps"},
}
start = partial(start_worker, program="preference_worker.py")


def write_pairs(source: Path, target: Path) -> list[dict[str, Any]]:
    """Writes a workload's pairs. Where a row has one answer, the rejected one is that of the next row that differs."""
    rows, pairs = [json.loads(line) for line in source.read_bytes().splitlines()], []
    for index, row in enumerate(rows):
        if "chosen" in row:
            messages, rejected = row["prompt"] + row["chosen"], row["rejected"][0]["content"]
        else:
            messages, others = row["messages"], (each["messages"][-1]["content"] for each in rows[index:] + rows)
            rejected = next(text for text in others if text != messages[-1]["content"])
        system = [] if messages[0]["role"] == "system" else [{"role": "system", "content": DEFAULT_SYSTEM}]
        pairs.append({"messages": system + messages, "rejected_response": rejected})
    target.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return pairs


def time_workload(name: str, args: argparse.Namespace, scratch: Path) -> None:
    """Prints a row for each setting."""
    write_pairs(args.data_dir / f"{name}.jsonl", data := scratch / f"{name}.jsonl")
    settings = [it for it in SETTINGS if it.tool == OURS or (it.tool in args.tools and it.name in args.settings)]
    with ExitStack() as stack:
        job = {"data": data, "steps": 1 + args.steps, "method": "dpo"}
        workers = [stack.enter_context(start(setting, args.envs, scratch, **job)) for setting in settings]
        if len({worker.receive()["trainable"] for worker in workers}) > 1:
            raise SystemExit("The tools train different numbers of weights.")
        warm_up, *steps = ([worker.step() for worker in workers] for _ in range(1 + args.steps))
    if not all(math.isclose(report["loss"], math.log(2), abs_tol=2e-3) for report in warm_up):
        raise SystemExit(f"A first loss is not ln 2: {[report['loss'] for report in warm_up]}")
    print_time_rows(name, [setting.label for setting in settings], steps)


def measure_accuracy(args: argparse.Namespace, scratch: Path) -> None:
    """Prints the held-out accuracy of each method in ftswift and TRL, and of always choosing the longer answer."""
    data, test_data = scratch / "train.jsonl", scratch / "test.jsonl"
    steps = len(write_pairs(args.data_dir / "preferences.jsonl", data)) // ROWS_PER_STEP
    test = write_pairs(args.data_dir / "preferences_test.jsonl", test_data)
    longer = fmean(len(row["messages"][-1]["content"]) > len(row["rejected_response"]) for row in test)
    print(f"| the longer answer | | {longer:.3f} | |", flush=True)
    for method in args.methods:
        for tool in (tool for tool in (OURS, "trl") if tool in args.tools):
            fastest = next(it for it in SETTINGS if it.tool == tool and it.fastest)
            options = fastest.options | LEARNING | {"eval_steps": steps, "max_steps": steps}
            options |= {} if tool == OURS else {"per_device_eval_batch_size": 1}
            job = {"data": data, "steps": steps, "method": method, "test_data": str(test_data)}
            with start(Setting(tool, method, options), args.envs, scratch, **job) as worker:
                worker.receive()
                while not (scores := worker.step().get("validation")):
                    pass
            accuracy = scores.get("eval_rewards/accuracies", scores.get("eval_accuracy"))
            print(f"| {method} | {tool} | {accuracy:.3f} | {scores['eval_loss']:.3f} |", flush=True)


def main() -> None:
    """Runs the measurement that the command line names."""
    parser = comparison_parser(__doc__, [OURS, *PEERS], steps=3)
    parser.add_argument("measure", choices=["time", "accuracy"])
    parser.add_argument("--workloads", nargs="+", default=WORKLOADS)
    parser.add_argument("--methods", nargs="+", choices=["dpo", "rm"], default=["dpo", "rm"], help="for accuracy")
    parser.add_argument("--settings", nargs="+", default=["1x8"], help="the peers', from settings.py (default: 1x8)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="preferences-") as scratch:
        copy_model(Path(scratch, "model"), args.layers)
        print(f"On {describe_machine()}.\n")
        if args.measure == "accuracy":
            print("| method | tool | held-out accuracy | held-out loss |\n| --- | --- | --- | --- |")
            measure_accuracy(args, Path(scratch))
        else:
            print_times(time_workload, args, Path(scratch))


if __name__ == "__main__":
    main()
