"""Kill training runs at seeded moments, resume them, and count those that end with the right weights.

    python benchmarks/kills.py [--kills 100]

One script trains a small random Llama with dropout and accumulation for three epochs, saving every other step and
keeping two checkpoints. It runs under `SwiftMixin` with "auto", and under the stock Trainer with its newest
checkpoint. Each kill is a SIGKILL from outside: three in four at a random moment of a random save or its rotation,
the rest anywhere in the run. Each is followed by one resume, compared with that trainer's uninterrupted run.
"""

import argparse
import multiprocessing
import os
import random
import shutil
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

TRAINERS = ("ftswift", "stock")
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


def train(name: str, folder: Path, pipe: Connection) -> None:
    """Trains or resumes the run in `folder`, and writes its final weights there."""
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
    )
    trainer_cls = ftswift.Trainer if name == "ftswift" else transformers.Trainer
    trainer = trainer_cls(model, arguments, train_dataset=rows, callbacks=[Reporter(pipe)])
    trainer.train("auto" if name == "ftswift" else get_last_checkpoint(arguments.output_dir))
    (folder / "weights").write_bytes(b"".join(weight.numpy().tobytes() for weight in model.state_dict().values()))


class Job:
    """A training run in a child process."""

    def __init__(self, name: str, folder: Path) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["ftswift.trainer.trainers", "transformers.models.llama.modeling_llama"])
        self.events, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=train, args=(name, folder, theirs))
        self.process.start()
        theirs.close()

    def kill_after(self, event: tuple[str, int], seconds: float) -> None:
        """Kills the run that many seconds after it reports `event`."""
        while self.events.recv() != event:
            pass
        time.sleep(seconds)
        self.process.kill()
        self.process.join()

    def succeeds(self) -> bool:
        """Waits for the run, and tells whether it ended without an error."""
        self.process.join()
        return self.process.exitcode == 0


def time_uninterrupted_run(name: str, folder: Path) -> tuple[float, float]:
    """Returns the seconds that a save takes, and that the run takes."""
    job = Job(name, folder)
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
        moment = (("ends", step), share * save_seconds) if index % 4 else (("begins", 1), share * run_seconds)
        Job(name, folder).kill_after(*moment)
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
    kills = parser.parse_args().kills
    print(f"| trainer | {' | '.join(OUTCOMES)} |\n| --- | --- | --- | --- |")
    scores = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in TRAINERS:
            scores[name] = score(name, kills, Path(scratch))
            print(f"| {name} | {' | '.join(str(scores[name][outcome]) for outcome in OUTCOMES)} |", flush=True)
    return int(scores["ftswift"]["bit-identical"] != kills)


if __name__ == "__main__":
    sys.exit(main())
