"""Compare step time with and without pushes to a slow hub.

    python benchmarks/push_overhead.py FILE

`sft` trains SmolLM2-135M-Instruct with LoRA, saves every other step, and pushes each save with its optimizer state to a
loopback hub that takes 2 s over a commit. A machine's speed drifts, so one run alternates stretches that push with
stretches that do not, on the same rows, and lets the queue empty in between. Step time includes the saves.
"hf" is Hugging Face over LFS, and "xet" the same over Xet.
"""

import argparse
import os
import sys
import tempfile
import time
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil
from transformers import TrainerCallback

from ftswift import SftArguments, sft_main
from ftswift.arguments.model import ModelSourceOptions
from ftswift.models.source import locate_model
from ftswift.storage.file_names import QUEUE_FOLDER
from ftswift_hub.upload_queue import UploadQueue
from tables import describe_machine, mean_and_range
from workload import MODEL

COMMIT_SECONDS = 2
STRETCH_STEPS, SAVE_STEPS = 4, 2
WARM_UP_STEPS = 3
"""Odd, so that a stretch begins with a step that saves, and its last push is sent while it is still timed."""
ROUND = (False, True, True, False)
"""Which stretches push. In this order, a steady drift cancels."""
HUBS = {"xet": "HuggingFaceWithXet", "hf": "HuggingFace", "ms": "ModelScope"}
TESTS = Path(__file__).resolve().parent.parent / "tests"


def serve(name: str, pipe: Connection) -> None:
    """Serves a slow loopback hub, at the lowest priority, since a real hub takes none of this machine's time."""
    os.nice(19)
    sys.path.insert(0, str(TESTS))
    import loopback

    with loopback.serving(getattr(loopback, HUBS[name])) as hub:
        hub.faults.append(loopback.Fault("POST .*/commit/", float("inf"), before=lambda: time.sleep(COMMIT_SECONDS)))
        pipe.send((hub.name, hub.url, hub.token))
        while pipe.recv():
            pipe.send(len(hub.repo("me/x").messages))


def upload_cpu_seconds() -> float:
    """Returns the processor time that the upload process has used."""
    (process,) = [each for each in psutil.Process().children() if "upload_process" in " ".join(each.cmdline())]
    return process.cpu_times().user + process.cpu_times().system


class Stretches(TrainerCallback):
    """Times rounds of stretches, until another round would end after the deadline."""

    def __init__(self, deadline: float, hub: Connection) -> None:
        self.seconds: dict[bool, list[float]] = {False: [], True: []}
        self.commits: dict[bool, int] = {False: 0, True: 0}
        self.upload_seconds = 0.0
        self._deadline, self._hub = deadline, hub
        self._started = self._round_started = self._cpu_before = 0.0
        self._commits_before = 0

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Between stretches, records the time, waits for the upload queue, and switches pushing."""
        stretch, step = divmod(state.global_step - WARM_UP_STEPS, STRETCH_STEPS)
        if step:
            return
        seconds = time.perf_counter() - self._started
        while any(upload_queue.pending() for upload_queue in UploadQueue.list_in(Path(args.output_dir, QUEUE_FOLDER))):
            time.sleep(0.05)
        self._hub.send("count")
        commits, cpu, now = self._hub.recv(), upload_cpu_seconds(), time.perf_counter()
        if stretch:
            self.seconds[args.push_to_hub].append(seconds / STRETCH_STEPS)
            self.commits[args.push_to_hub] += commits - self._commits_before
            self.upload_seconds += cpu - self._cpu_before if args.push_to_hub else 0
        if stretch % len(ROUND) == 0:
            control.should_training_stop = stretch > 0 and 2 * now - self._round_started > self._deadline
            self._round_started = now
        args.push_to_hub = ROUND[stretch % len(ROUND)]
        self._commits_before, self._cpu_before, self._started = commits, cpu, now


def measure(name: str, model: str, data: Path, batch_size: int, deadline: float) -> str:
    """Trains against one hub, and returns its row of the table."""
    context = get_context("spawn")
    ours, theirs = context.Pipe()
    server = context.Process(target=serve, args=(name, theirs), daemon=True)
    server.start()
    hub, url, token = ours.recv()
    os.environ |= dict.fromkeys(["HF_ENDPOINT", "MODELSCOPE_ENDPOINT", "HF_XET_DATA_DEFAULT_CAS_ENDPOINT"], url)
    os.environ["HF_HUB_DISABLE_XET"] = "0" if name == "xet" else "1"
    timer = Stretches(deadline, ours)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HF_XET_CACHE"] = str(Path(folder, "xet"))
        rows = Path(folder, "rows.jsonl")
        rows.write_bytes(b"".join(data.read_bytes().splitlines(keepends=True)[: STRETCH_STEPS * batch_size]))
        arguments = SftArguments(
            model=model,
            check_model=False,
            dataset=rows,
            output_dir=Path(folder, "run"),
            batch_size=batch_size,
            train_sampler_random=False,
            max_steps=10_000,  # the callback ends the run
            warmup_ratio=0,
            save_steps=SAVE_STEPS,
            push_to_hub=True,
            hub_model_id=f"{hub}:x",
            hub_token=token,
            push_hub_strategy="checkpoint",
        )
        sft_main(arguments, callbacks=[timer])
    ours.send(None)
    server.join()
    if timer.commits[False] or not timer.commits[True]:
        sys.exit(f"Switching pushes on and off had no effect. Commits, by whether a stretch pushed: {timer.commits}")
    cells = [mean_and_range(each) for each in timer.seconds.values()]
    ratio = fmean(timer.seconds[True]) / fmean(timer.seconds[False])
    commits, saves = timer.commits[True], len(timer.seconds[True]) * STRETCH_STEPS // SAVE_STEPS
    return (
        f"| {name} | {' | '.join(cells)} | {ratio:.3f} | {commits} of {saves} | {timer.upload_seconds / commits:.2f} |"
    )


def main() -> None:
    """Prints the table for the chosen hubs."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help='a JSONL file of {"messages": [...]} rows')
    parser.add_argument("--hubs", nargs="+", choices=list(HUBS), default=list(HUBS))
    parser.add_argument("--batch_size", type=int, default=2, help="rows a step (default: 2)")
    parser.add_argument("--seconds", type=float, default=600, help="for all hubs; each runs at least one round")
    args = parser.parse_args()
    source = locate_model(ModelSourceOptions(model=f"hf:{MODEL}"))
    source.fetch_weights()
    model = str(source.folder)
    print(f"{describe_machine()}. Mean seconds a step (range over stretches).\n")
    print(
        "| hub | not pushing | pushing | ratio | saves committed | upload CPU s a commit |",
        "| --- " * 6 + "|",
        sep="\n",
    )
    started = time.perf_counter()
    for number, name in enumerate(args.hubs, 1):
        deadline = started + args.seconds * number / len(args.hubs)
        print(measure(name, model, args.data, args.batch_size, deadline), flush=True)


if __name__ == "__main__":
    main()
