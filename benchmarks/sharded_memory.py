"""Measure the memory that a save and a resume add on each rank, against that rank's share of the state.

    python benchmarks/sharded_memory.py [--ranks 4] [--folder DIR]

Ranks on a CPU train all of SmolLM2-135M in fp32, whose state is 12 bytes a parameter. A figure is the rise of the peak
resident memory over that at the start of the phase, on the rank where it is highest. A resume's includes the optimizer
state that it creates. Linux only.
"""

import argparse
import ctypes
import gc
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

import ftswift
from ftswift_backends import host_memory, zero_config
from tables import describe_machine
from workload import MODEL

ENGINES = ("FSDP2", "ZeRO-2", "ZeRO-3")
FORMATS = {
    "single": {"checkpoint_format": "single"},
    "sharded": {"checkpoint_format": "sharded"},
    "background": {"checkpoint_format": "sharded", "async_save": True},
}


class MeasuredTrainer(ftswift.Trainer):
    """Records the memory that its first save adds, or its resume."""

    added: dict[str, int]

    @contextmanager
    def _measuring(self, phase: str, *, goes_on: bool = False) -> Iterator[None]:
        if not goes_on:
            ctypes.CDLL(None).malloc_trim(0)  # or memory that a step has freed would hide what is added
            Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
            self._before = psutil.Process().memory_info().rss
        yield
        self.added[phase] = host_memory.process_peak() - self._before

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        with self._measuring("other" if "save" in self.added else "save"):
            super()._maybe_log_save_evaluate(*args, **kwargs)
            for thread in threading.enumerate():
                if thread.name == "ftswift-save":
                    thread.join()

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with self._measuring("resume"):
            super()._load_from_checkpoint(*args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        with self._measuring("resume" if checkpoint else "other", goes_on=bool(checkpoint)):
            super()._load_optimizer_and_scheduler(checkpoint)


class Done(Exception):
    """Ends a run that has been measured."""


class StopBefore(transformers.TrainerCallback):
    """Ends the run as its second step begins."""

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step:
            raise Done


def train(engine: str, options: dict[str, Any], folder: Path) -> tuple[dict[str, int], int]:
    """Saves step 1, or resumes it. Returns what each phase added, and the number of parameters."""
    settings: dict[str, Any] = {"fsdp": True}
    if engine != "FSDP2":
        settings = {"deepspeed": zero_config.reconcile_with_flags(zero_config.read_config(f"zero{engine[-1]}"), {})}
    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=3,
        per_device_train_batch_size=1,
        save_steps=1,
        disable_tqdm=True,
        use_cpu=True,
        **settings,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_kernels=False)
    rows = [{"input_ids": list(range(100, 108)), "labels": list(range(100, 108))}] * 100
    swift_options = ftswift.SwiftOptions(fast_path=False, **options)
    trainer = MeasuredTrainer(
        model, arguments, train_dataset=rows, callbacks=[StopBefore()], swift_options=swift_options
    )
    trainer.added = {}
    try:
        trainer.train("auto")
    except Done:
        return trainer.added, int(trainer.perf["total_parameters"])
    raise SystemExit("The run ended early.")


def as_rank(engine: str, checkpoints: str, folder: Path) -> None:
    """Saves and resumes, and leaves this rank's two figures in `folder`, as multiples of its share."""
    transformers.utils.logging.disable_progress_bar()
    if engine != "FSDP2":
        import deepspeed.ops

        deepspeed.ops.__compatible_ops__ = {}  # or it compiles a shared-memory all-reduce for minutes
        deepspeed.init_distributed("gloo", verbose=False)
    saved, parameters = train(engine, FORMATS[checkpoints], folder / "run")
    gc.collect()
    resumed, _ = train(engine, FORMATS[checkpoints], folder / "run")
    share = 12 * parameters / int(os.environ["WORLD_SIZE"])
    (folder / f"{os.environ['RANK']}.json").write_text(json.dumps([saved["save"] / share, resumed["resume"] / share]))


def main() -> None:
    """Prints the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--folder", type=Path, default=Path(), help="needs 5 GiB")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS, help="background is sharded too")
    args = parser.parse_args()
    if "RANK" in os.environ:
        as_rank(args.engines[0], args.formats[0], args.folder)
        return
    print(f"{describe_machine()}. Added peak memory, in multiples of a rank's share, on {args.ranks} ranks.\n")
    print("| engine | checkpoints | save | resume |\n| --- | --- | --- | --- |")
    for engine, name in product(args.engines, args.formats):
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            launch = ["-m", "torch.distributed.run", "--nproc_per_node", str(args.ranks), "--master_addr", "127.0.0.1"]
            command = [sys.executable, *launch, __file__, "--engines", engine, "--formats", name, "--folder", folder]
            subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
            by_rank = [json.loads(file.read_text()) for file in Path(folder).glob("*.json")]
        save, resume = map(max, zip(*by_rank, strict=True))
        print(f"| {engine} | {name} | {save:.2f} | {resume:.2f} |", flush=True)


if __name__ == "__main__":
    main()
