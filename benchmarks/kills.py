"""Kill training runs at seeded moments, resume them, and count those that end with the right weights.

    python benchmarks/kills.py [--kills 100] [--trainers foreground background sharded stock]

One script trains a small random Llama with dropout and accumulation for three epochs, saving every other step and
keeping two checkpoints. It runs under `SwiftMixin` with "auto": with saves in the foreground, in the background, and
in the background in shards under FSDP2 on two ranks. It also runs under the stock Trainer with its newest checkpoint.
Each kill is a SIGKILL from outside, to a random rank: three in four at a random moment of a random save or its
rotation, the rest anywhere in the run. Each is followed by one resume, compared with that trainer's uninterrupted run.
"""

import argparse
import multiprocessing
import os
import random
import shutil
import socket
import sys
import tempfile
import time
from collections import Counter
from itertools import pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import ftswift

OPTIONS: dict[str, dict[str, Any]] = {
    "foreground": {},
    "background": {"async_save": True},
    "sharded": {"async_save": True, "checkpoint_format": "sharded"},
}
TRAINERS = (*OPTIONS, "stock")
STEPS, SAVE_STEPS = 12, 2
OUTCOMES = ("bit-identical", "resume crashed", "other weights")


class Reporter(transformers.TrainerCallback):
    """Tells the parent process when each step begins and ends."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Reports the step that begins."""
        self._pipe.send(("begins", state.global_step + 1))

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Reports the step that ended."""
        self._pipe.send(("ends", state.global_step))


def train(name: str, folder: Path, pipe: Connection | None, variables: dict[str, str], waits: bool) -> None:
    """Trains or resumes the run in `folder`, and writes its final weights there. With `waits`, so does each save."""
    os.environ.update(variables)
    with Path(os.devnull).open("w") as nowhere:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(nowhere.fileno(), stream.fileno())
    torch.set_num_threads(1)
    torch.manual_seed(0)
    sizes = {"vocab_size": 2000, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, num_attention_heads=4, attention_dropout=0.1)
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(2000, (16, 12)).tolist()]
    arguments = transformers.TrainingArguments(
        str(folder / "run"),
        max_steps=STEPS,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        save_steps=SAVE_STEPS,
        save_total_limit=2,
        use_cpu=True,
        fsdp=name == "sharded" or None,
    )
    common = {"train_dataset": rows, "callbacks": [Reporter(pipe)] if pipe else []}
    if name == "stock":
        transformers.Trainer(model, arguments, **common).train(get_last_checkpoint(arguments.output_dir))
    else:
        options = ftswift.SwiftOptions(**OPTIONS[name] | ({"async_save": False} if waits else {}))
        ftswift.Trainer(model, arguments, swift_options=options, **common).train("auto")
    if name != "sharded":
        (folder / "weights").write_bytes(b"".join(weight.numpy().tobytes() for weight in model.state_dict().values()))
    elif pipe:
        shutil.copyfile(folder / "run/final-model/model.safetensors", folder / "weights")


def rank_variables(size: int) -> list[dict[str, str]]:
    """Returns what torchrun would put in each rank's environment; nothing for one process."""
    if size == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    return [{key: str(value) for key, value in (shared | {"RANK": n, "LOCAL_RANK": n}).items()} for n in range(size)]


class Job:
    """A training run in a child process, or in two."""

    def __init__(self, name: str, folder: Path, *, waits: bool = False) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["ftswift.trainer.trainers", "transformers.models.llama.modeling_llama"])
        self.events, theirs = context.Pipe(duplex=False)
        self.processes = [
            context.Process(target=train, args=(name, folder, None if rank else theirs, variables, waits))
            for rank, variables in enumerate(rank_variables(2 if name == "sharded" else 1))
        ]
        for process in self.processes:
            process.start()
        theirs.close()

    def kill_after(self, event: tuple[str, int], seconds: float, rank: int) -> None:
        """Kills a rank that many seconds after the run reports `event`. Any other rank fails by itself."""
        while self.events.recv() != event:
            pass
        time.sleep(seconds)
        self.processes[rank % len(self.processes)].kill()
        self.succeeds()

    def succeeds(self) -> bool:
        """Waits for the run, and tells whether it ended without an error."""
        for process in self.processes:
            process.join()
        return not any(process.exitcode for process in self.processes)


def time_uninterrupted_run(name: str, folder: Path) -> tuple[float, float]:
    """Returns the seconds that a save takes, and that the run takes, with saves in the foreground."""
    job = Job(name, folder, waits=True)
    stamps = [(job.events.recv(), time.perf_counter()) for _ in range(2 * STEPS)]
    if not job.succeeds():
        raise SystemExit(f"The uninterrupted {name} run failed.")
    saves = [
        end - start for ((what, step), start), (_, end) in pairwise(stamps) if what == "ends" and step % SAVE_STEPS == 0
    ]
    return median(saves), stamps[-1][1] - stamps[0][1]


def score(name: str, kills: int, scratch: Path) -> Counter[str]:
    """Kills and resumes `kills` runs, and counts each outcome."""
    save_seconds, run_seconds = time_uninterrupted_run(name, scratch / name)
    expected, rng, outcomes = (scratch / name / "weights").read_bytes(), random.Random(0), Counter[str]()
    for index in range(kills):
        folder, share, step = scratch / "trial", rng.random(), rng.randrange(SAVE_STEPS, STEPS + 1, SAVE_STEPS)
        # In the background, a save shares the processor with the next steps.
        save_window = save_seconds * (2 if OPTIONS.get(name, {}).get("async_save") else 1)
        moment = (("ends", step), share * save_window) if index % 4 else (("begins", 1), share * run_seconds)
        Job(name, folder).kill_after(*moment, rank=rng.randrange(2))
        (folder / "weights").unlink(missing_ok=True)
        if not Job(name, folder).succeeds():
            outcomes["resume crashed"] += 1
        else:
            outcomes["bit-identical" if (folder / "weights").read_bytes() == expected else "other weights"] += 1
        shutil.rmtree(folder)
    return outcomes


def main() -> int:
    """Prints the table, and returns 1 unless every ftswift run ended bit-identical."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=100, help="for each trainer (default: 100)")
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=TRAINERS)
    args = parser.parse_args()
    print(f"| trainer | {' | '.join(OUTCOMES)} |\n| --- | --- | --- | --- |")
    scores = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.trainers:
            scores[name] = score(name, args.kills, Path(scratch))
            print(f"| {name} | {' | '.join(str(scores[name][outcome]) for outcome in OUTCOMES)} |", flush=True)
    return int(any(scores[name]["bit-identical"] != args.kills for name in scores.keys() & OPTIONS))


if __name__ == "__main__":
    sys.exit(main())
