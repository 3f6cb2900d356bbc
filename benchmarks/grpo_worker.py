"""Train GRPO with one tool, through its own entry point, in that tool's environment."""

import runpy
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from settings import OURS
from worker import ALPHA, MAX_LENGTH, RANK, Job, loop_options, main, peer_options

SHARED = {"num_generations": 8, "loss_type": "grpo", "beta": 0.04, "temperature": 0.9}
"""ms-swift's defaults, and ours."""


def checksum(completions: Sequence[Any], **_: Any) -> list[float]:
    """Costs nothing, and differs within a group."""
    return [zlib.crc32(str(completion).encode()) / 2**32 for completion in completions]


def load_example() -> dict[str, Any]:
    """Returns the names that examples/grpo.py defines."""
    return runpy.run_path(str(Path(__file__).resolve().parents[1] / "examples/grpo.py"))


def reward_for(job: Job) -> Any:
    """A job with test data is the example's."""
    return load_example()["names_it"] if job.test_data else checksum


def train_ftswift(job: Job, callback: Any) -> None:
    """Trains through ftswift's public `rlhf_main`."""
    from ftswift import RlhfArguments, rlhf_main

    options = (
        loop_options(job)
        | SHARED
        | {
            **{"rlhf_type": "grpo", "model": job.model, "dataset": [job.data], "reward_funcs": [reward_for(job)]},
            **{"lora_rank": RANK, "lora_alpha": ALPHA, "dtype": "fp32", "train_sampler_random": False},
        }
    )
    options |= {"val_dataset": [job.test_data]} if job.test_data else {}
    rlhf_main(RlhfArguments(**options | job.options), callbacks=[callback])


def train_trl(job: Job, callback: Any) -> None:
    """Trains through TRL's `GRPOTrainer`."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    def dataset(file: str) -> Dataset:
        return Dataset.from_json(file).rename_column("messages", "prompt")

    options = peer_options(job) | SHARED | {"model_init_kwargs": {"dtype": "float32"}, "shuffle_dataset": False}
    GRPOTrainer(
        model=job.model,
        args=GRPOConfig(**options | job.options),
        train_dataset=dataset(job.data),
        eval_dataset=dataset(job.test_data) if job.test_data else None,
        reward_funcs=reward_for(job),
        peft_config=LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[callback],
    ).train()


def train_ms_swift(job: Job, callback: Any) -> None:
    """Trains through ms-swift's `rlhf_main`."""
    from swift import RLHFArguments, rlhf_main
    from swift.callbacks import callbacks_map
    from swift.rewards import ORM, orms

    callbacks_map["step_gate"] = lambda args, trainer: callback
    orms["checksum"] = type("Checksum", (ORM,), {"__call__": staticmethod(checksum)})
    options = (
        peer_options(job)
        | SHARED
        | {
            **{"rlhf_type": "grpo", "model": job.model, "model_type": "llama", "template": "chatml"},
            **{"torch_dtype": "float32", "device_map": "cpu", "check_model": False, "max_length": MAX_LENGTH},
            **{"dataset": [job.data], "split_dataset_ratio": 0.0, "reward_funcs": ["checksum"]},
            **{"dataset_shuffle": False, "train_dataloader_shuffle": False, "callbacks": ["step_gate"]},
            **{"tuner_type": "lora", "lora_rank": RANK, "lora_alpha": ALPHA, "lora_dropout": 0.0},
        }
    )
    rlhf_main(RLHFArguments(**options | job.options))


if __name__ == "__main__":
    main({OURS: train_ftswift, "trl": train_trl, "ms-swift": train_ms_swift})
