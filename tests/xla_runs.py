"""What test_xla.py runs in the XLA environment."""

import os
from pathlib import Path

import engine_runs
import tiny
from engine_runs import flags, sft
from ftswift import FtswiftError


def long_run(inputs, out):
    inputs, out = Path(inputs), Path(out)
    varied = tiny.write_rows(out / "varied.jsonl", engine_runs.uneven_chats(75, seed=2))
    words = ["--model", inputs / "model", "--dataset", varied, "--output_dir", out / "long", "--report_to", "none"]
    words += ["--batch_size", 1, "--gradient_accumulation_steps", 2, "--max_steps", 40, "--save_steps", 10]
    os.environ["USE_TORCHACC"] = "1"
    sft([str(word) for word in [*words, "--fsdp"]])


def diverging(inputs, out):
    try:
        sft(
            flags(
                Path(inputs),
                Path(out, "nan"),
                "full",
                1,
                "--backend",
                "xla",
                "--learning_rate",
                1e30,
                "--logging_steps",
                5,
                "--save_steps",
                8,
            )
        )
    except FtswiftError as error:
        Path(out, "error.txt").write_text(str(error))
    sft(flags(Path(inputs), Path(out, "recomputed"), "full", 1, "--backend", "xla", "--gradient_checkpointing"))
    sharded = ["--backend", "xla", "--checkpoint_format", "sharded", "--resume_from_checkpoint"]
    sft(flags(Path(inputs), Path(out, "shards"), "full", 1, *sharded, Path(out, "given/checkpoint-6")))


def through_torchacc(inputs, out):
    from ftswift.run import training
    from ftswift_backends.torchacc import TorchAccBackend

    inputs, out, chosen = Path(inputs), Path(out), ["--backend", "torchacc", "--max_steps", 10]
    sft(flags(inputs, out / "whole", "lora", 1, *chosen))
    training.create_backend = lambda engine, ranks: TorchAccBackend(
        ranks, shard_group_size=2
    )  # one process cannot ask for it
    saved = inputs / f"full/checkpoint-{engine_runs.RESUMED_STEP}"
    sft(flags(inputs, out / "sharded", "full", 1, *chosen, "--resume_from_checkpoint", saved))
