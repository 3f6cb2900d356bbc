"""Train with one tool, through its own entry point. step_time.py starts this in the tool's environment."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from gate import StepGate
from settings import OURS, PEERS, ROWS_PER_STEP

RANK = 8
ALPHA = 32
MAX_LENGTH = 2048

# The model's ChatML, with the markers that TRL needs to find the assistant's tokens.
MARKED_CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
    "{% if message.role == 'assistant' %}"
    "{% generation %}{{ message.content + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ message.content + '<|im_end|>' }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


@dataclass(frozen=True, kw_only=True)
class Job:
    """What a worker is to train, as the driver passes it on the command line."""

    tool: str
    model: str
    data: str
    output_dir: str
    max_steps: int
    options: dict[str, Any]
    last_only: bool = False
    method: str = "sft"
    test_data: str | None = None


def loop_options(job: Job) -> dict[str, Any]:
    """Returns the settings that all tools name alike."""
    return {
        "output_dir": job.output_dir,
        "max_steps": job.max_steps,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": ["none"],
    }


def peer_options(job: Job) -> dict[str, Any]:
    """Adds those that only the peers need."""
    # Unless told, TRL turns on bf16 autocast, and ms-swift turns on fp16 for an fp32 model.
    return loop_options(job) | {"learning_rate": 1e-4, "use_cpu": True, "bf16": False, "fp16": False}


def train_ftswift(job: Job, gate: StepGate) -> None:
    """Trains through ftswift's public `sft_main`."""
    from ftswift import SftArguments, sft_main

    options = loop_options(job) | {
        "model": job.model,
        "dataset": [job.data],
        "sft_type": "lora",
        "lora_rank": RANK,
        "lora_alpha": ALPHA,
        "dtype": "fp32",
        "batch_size": ROWS_PER_STEP,
        "train_sampler_random": False,
        "train_on": "last" if job.last_only else "assistant",
    }
    sft_main(SftArguments(**options | job.options), callbacks=[gate])


def train_trl(job: Job, gate: StepGate) -> None:
    """Trains through TRL's `SFTTrainer`."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    template = (
        MARKED_CHATML.replace("== 'assistant'", "== 'assistant' and loop.last") if job.last_only else MARKED_CHATML
    )
    options = peer_options(job) | {
        "model_init_kwargs": {"dtype": "float32"},
        "max_length": MAX_LENGTH,
        "assistant_only_loss": True,
        "train_sampling_strategy": "sequential",
    }
    SFTTrainer(
        model=job.model,
        args=SFTConfig(**options | job.options),
        train_dataset=Dataset.from_json(job.data),
        processing_class=AutoTokenizer.from_pretrained(job.model, chat_template=template),
        peft_config=LoraConfig(
            r=RANK, lora_alpha=ALPHA, lora_dropout=0.0, target_modules="all-linear", task_type="CAUSAL_LM"
        ),
        callbacks=[gate],
    ).train()


def train_ms_swift(job: Job, gate: StepGate) -> None:
    """Trains through ms-swift's `sft_main`."""
    from swift import SftArguments, sft_main
    from swift.callbacks import callbacks_map

    callbacks_map["step_gate"] = lambda args, trainer: gate  # its registry: callbacks are given by name
    options = peer_options(job) | {
        "model": job.model,
        "model_type": "llama",
        "template": "chatml",
        "torch_dtype": "float32",
        "device_map": "cpu",
        "check_model": False,  # the check asks ModelScope about the folder
        "dataset": [job.data],
        "max_length": MAX_LENGTH,
        "loss_scale": "last_round" if job.last_only else "default",
        "split_dataset_ratio": 0.0,
        "dataset_shuffle": False,
        "train_dataloader_shuffle": False,
        "tuner_type": "lora",
        "lora_rank": RANK,
        "lora_alpha": ALPHA,
        "lora_dropout": 0.0,
        "target_modules": ["all-linear"],
        "callbacks": ["step_gate"],
    }
    sft_main(SftArguments(**options | job.options))


def train_llama_factory(job: Job, gate: StepGate) -> None:
    """Trains through LLaMA-Factory's `run_exp`."""
    from llamafactory.train.tuner import run_exp

    roles = {f"{role}_tag": role for role in ("system", "user", "assistant")}
    description = {
        "file_name": job.data,
        "formatting": "sharegpt",
        "columns": {"messages": "messages"},
        "tags": {"role_tag": "role", "content_tag": "content", **roles},
    }
    Path("dataset_info.json").write_text(json.dumps({"workload": description}))
    options = peer_options(job) | {
        "model_name_or_path": job.model,
        "template": "smollm2",
        "stage": "sft",
        "do_train": True,
        "dataset": "workload",
        "dataset_dir": ".",
        "cutoff_len": MAX_LENGTH,
        "mask_history": job.last_only,
        "disable_shuffling": True,
        "finetuning_type": "lora",
        "lora_rank": RANK,
        "lora_alpha": ALPHA,
        "lora_dropout": 0.0,
        "lora_target": "all",
    }
    run_exp(options | job.options, callbacks=[gate])


TRAINERS = {
    OURS: train_ftswift,
    "trl": train_trl,
    "ms-swift": train_ms_swift,
    "llama-factory": train_llama_factory,
}


def main(trainers: dict[str, Callable[[Job, StepGate], None]]) -> None:
    """Runs the job that the command line describes."""
    job = Job(**json.loads(sys.argv[1]))
    reports = os.fdopen(int(sys.argv[2]), "w")  # a pipe of its own: the tools print to stdout
    del sys.argv[1:]  # the tools read the command line too
    package = OURS if job.tool == OURS else PEERS[job.tool].package
    versions = {name: version(name) for name in (package, "torch", "transformers", "peft")}
    trainers[job.tool](job, StepGate(reports, versions))


if __name__ == "__main__":
    main(TRAINERS)
