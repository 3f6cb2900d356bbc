"""Compare step time with and without pushes to a slow hub.

    python benchmarks/push_overhead.py FILE

`sft` trains SmolLM2-135M-Instruct with LoRA, saves every other step, and pushes each save with its optimizer state to a
loopback hub that takes 10 s over a commit. A machine's speed drifts, so one run alternates stretches that push with
stretches that do not, on the same rows, and lets the queue empty in between. Step time includes the saves.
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

from transformers import TrainerCallback

from ftswift import SftArguments, sft_main
from ftswift.arguments.model import ModelSourceOptions
from ftswift.models.source import locate_model
from ftswift.storage.file_names import QUEUE_FOLDER
from ftswift_hub.upload_queue import UploadQueue
from settings import ROWS_PER_STEP
from tables import describe_machine, mean_and_range
from workload import MODEL

COMMIT_SECONDS = 10
STRETCH_STEPS, SAVE_STEPS = 8, 2
TESTS = Path(__file__).resolve().parent.parent / "tests"


def serve(name: str, pipe: Connection) -> None:
    """Serves a slow loopback hub, at the lowest priority, since a real hub takes none of this machine's time."""
    os.nice(19)
    sys.path.insert(0, str(TESTS))
    import loopback

    with loopback.serving(loopback.HuggingFace if name == "hf" else loopback.ModelScope) as hub:
        hub.faults.append(loopback.Fault("POST .*/commit/", float("inf"), before=lambda: time.sleep(COMMIT_SECONDS)))
        pipe.send((hub.url, hub.token))
        pipe.recv()
        pipe.send(len(hub.repo("me/x").messages))


class Stretches(TrainerCallback):
    """Times stretches of steps. After a warm-up, pushes go off, on, on, off, so that a steady drift cancels."""

    def __init__(self) -> None:
        self.seconds: dict[bool, list[float]] = {False: [], True: []}
        self._started = 0.0

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """Between stretches, records the time, waits for the upload queue, and switches pushing."""
        stretch, step = divmod(state.global_step, STRETCH_STEPS)
        if step:
            return
        if stretch > 1:
            self.seconds[args.push_to_hub].append((time.perf_counter() - self._started) / STRETCH_STEPS)
        while any(upload_queue.pending() for upload_queue in UploadQueue.list_in(Path(args.output_dir, QUEUE_FOLDER))):
            time.sleep(0.2)
        args.push_to_hub = stretch % 4 in (2, 3) or not stretch
        self._started = time.perf_counter()


def measure(name: str, model: str, data: Path, stretches: int) -> str:
    """Trains against one hub, and returns its row of the table."""
    context = get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=serve, args=(name, theirs), daemon=True).start()
    url, token = ours.recv()
    os.environ |= {"HF_ENDPOINT": url, "MODELSCOPE_ENDPOINT": url, "HF_HUB_DISABLE_XET": "1"}
    timer = Stretches()
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder, "rows.jsonl")
        rows.write_bytes(b"".join(data.read_bytes().splitlines(keepends=True)[: STRETCH_STEPS * ROWS_PER_STEP]))
        arguments = SftArguments(
            model=model,
            check_model=False,
            dataset=rows,
            output_dir=Path(folder, "run"),
            batch_size=ROWS_PER_STEP,
            train_sampler_random=False,
            max_steps=(1 + stretches) * STRETCH_STEPS + 1,
            save_steps=SAVE_STEPS,
            push_to_hub=True,
            hub_model_id=f"{name}:x",
            hub_token=token,
            push_hub_strategy="checkpoint",
        )
        sft_main(arguments, callbacks=[timer])
    ours.send("done")
    cells = [mean_and_range(each) for each in timer.seconds.values()]
    ratio = fmean(timer.seconds[True]) / fmean(timer.seconds[False])
    return f"| {name} | {ours.recv()} | {' | '.join(cells)} | {ratio:.3f} |"


def main() -> None:
    """Prints the table for the chosen hubs."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help='a JSONL file of {"messages": [...]} rows')
    parser.add_argument("--hubs", nargs="+", choices=["hf", "ms"], default=["hf", "ms"])
    parser.add_argument("--stretches", type=int, default=8, help="a multiple of 4 (default: 8)")
    args = parser.parse_args()
    source = locate_model(ModelSourceOptions(model=f"hf:{MODEL}"))
    source.fetch_weights()
    model = str(source.folder)
    print(f"{describe_machine()}. Mean seconds a step (range over stretches).\n")
    print("| hub | commits | not pushing | pushing | ratio |\n| --- | --- | --- | --- | --- |")
    for name in args.hubs:
        print(measure(name, model, args.data, args.stretches), flush=True)


if __name__ == "__main__":
    main()
