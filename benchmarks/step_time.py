"""Compare the time of a training step in ftswift, TRL, ms-swift and LLaMA-Factory, on a Linux CPU.

    python benchmarks/make_envs.py
    python benchmarks/step_time.py --data_dir DIR

Every tool trains SmolLM2-135M-Instruct in fp32, with AdamW and LoRA (rank 8, alpha 32, all linear
layers, no dropout), on the same 8 rows a step. After a warm-up step they take turns, one step at a
time. The settings are in settings.py. Those with several timed steps stay in memory together, and an
"8x1" or "padding-free" one can need 13 GiB, so re-check the choice of "fastest" with one step:

    python benchmarks/step_time.py --data_dir DIR --steps 1 --tools trl --settings 1x8 2x4 8x1 padding-free

Markdown goes to stdout and progress to stderr. The exit code is 1 if a tool failed, or if its first
loss or its number of trained weights shows that it did other work than the rest.
"""

import argparse
import json
import signal
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from make_envs import DEFAULT_ENVS, interpreter
from settings import OURS, PEERS, ROWS_PER_STEP, SETTINGS, select_settings
from tables import LEGEND, describe_machine, format_comparison, format_versions, problems
from trees import DERIVED, file_of, source_of


def positive(text: str) -> int:
    """Parses a flag's value as a positive integer."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is below 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    """Parses the command line, and checks that the environments and data files exist."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    tools = [OURS, *PEERS]
    names = ["fastest", *dict.fromkeys(setting.name for setting in SETTINGS)]
    workloads = ["instructions", "dialogues", "intents", *DERIVED]
    add("--data_dir", type=Path, required=True, help='holds <workload>.jsonl, of {"messages": [...]} rows')
    add("--workloads", nargs="+", default=workloads, help=f"default: {' '.join(workloads)}")
    add("--tools", nargs="+", choices=tools, default=tools, help="default: all")
    add("--settings", nargs="+", choices=names, default=names[:2], help="default: fastest defaults")
    add("--steps", type=positive, default=3, help="timed steps (default: 3)")
    add("--defaults_steps", type=positive, default=1, help="timed steps at a peer's defaults (default: 1)")
    add("--layers", type=positive, help="keep only this many of the model's layers, for a quick trial")
    add("--envs", type=Path, default=DEFAULT_ENVS, help="made by make_envs.py (default: benchmarks/.envs)")
    add("--json", type=Path, help="also write every measurement to this file")
    args = parser.parse_args()

    if not select_settings(args.tools, args.settings):
        parser.error("none of these --tools has one of these --settings")
    if args.json is not None and not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}")
    for tool in args.tools:
        if tool != OURS and not interpreter(args.envs, PEERS[tool]).exists():
            parser.error(f"{args.envs} has no environment for {tool}. Run benchmarks/make_envs.py.")
    needed = (1 + args.steps) * ROWS_PER_STEP
    for name in args.workloads:
        source = source_of(args.data_dir, name)
        if not source.is_file() or len(source.read_bytes().splitlines()) < needed:
            parser.error(f"{source} must exist and hold at least {needed} rows")
    return args


def main() -> int:
    """Runs each workload and prints its table. Returns 1 if a comparison is unsound."""
    args = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # end the workers, as Ctrl-C does
    # These import torch, which --help and a mistyped flag should not wait for.
    from alternate import compare
    from workload import MODEL, copy_model

    interpreters = {tool: interpreter(args.envs.resolve(), peer) for tool, peer in PEERS.items()}
    interpreters[OURS] = Path(sys.executable)
    few_steps = min(args.steps, args.defaults_steps)
    plan = [
        (setting, few_steps if setting.name == "defaults" and not setting.fastest else args.steps)
        for setting in select_settings(args.tools, args.settings)
    ]
    comparisons = []
    with tempfile.TemporaryDirectory(prefix="step_time-") as scratch:
        model_folder = Path(scratch, "model")
        model, tokenizer = copy_model(model_folder, args.layers)
        setup = {"model": MODEL, "layers": model.config.num_hidden_layers, "machine": describe_machine()}
        print("# Step time\n\n{model}, {layers} layers, fp32, on {machine}.\n".format(**setup))
        for index, name in enumerate(args.workloads):
            comparison = compare(
                file_of(args.data_dir, name, Path(scratch)),
                plan,
                model=model,
                tokenizer=tokenizer,
                model_folder=model_folder,
                interpreters=interpreters,
                folder=Path(scratch, str(index)),
            )
            comparisons.append(comparison)
            # Written as each workload ends, so that an interrupted run keeps what it measured.
            if args.json is not None:
                record = setup | {"workloads": [asdict(each) for each in comparisons]}
                args.json.write_text(json.dumps(record, indent=2) + "\n")
            print(format_comparison(comparison), end="\n\n", flush=True)
    print(f"## Versions and method\n\n{format_versions(comparisons)}\n\n{LEGEND}")
    return 1 if any(problems(each) for each in comparisons) else 0


if __name__ == "__main__":
    sys.exit(main())
