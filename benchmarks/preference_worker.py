"""Train DPO or a reward model with one tool, through its own entry point, in that tool's environment.

The data file has `messages` that end in the chosen answer, and a `rejected_response`.
"""

import json
from pathlib import Path
from typing import Any

from settings import OURS, ROWS_PER_STEP
from worker import ALPHA, MAX_LENGTH, RANK, Job, loop_options, main, peer_options


def train_ftswift(job: Job, callback: Any) -> None:
    """Trains through ftswift's public `rlhf_main`."""
    from ftswift import RlhfArguments, rlhf_main

    options = loop_options(job) | {
        "rlhf_type": job.method,
        "model": job.model,
        "dataset": [job.data],
        "lora_rank": RANK,
        "lora_alpha": ALPHA,
        "dtype": "fp32",
        "batch_size": ROWS_PER_STEP,
        "train_sampler_random": False,
    }
    options |= {"val_dataset": [job.test_data]} if job.test_data else {}
    rlhf_main(RlhfArguments(**options | job.options), callbacks=[callback])


def train_trl(job: Job, callback: Any) -> None:
    """Trains through TRL's `DPOTrainer` or `RewardTrainer`."""
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer, RewardConfig, RewardTrainer

    def dataset(file: str) -> Dataset:
        return Dataset.from_list(
            [
                {"prompt": row["messages"][:-1], "chosen": row["messages"][-1:], "rejected": [_rejected(row)]}
                for row in _read(file)
            ]
        )

    is_dpo = job.method == "dpo"
    options = peer_options(job) | {
        "model_init_kwargs": {"dtype": "float32"},
        "max_length": MAX_LENGTH,
        "train_sampling_strategy": "sequential",
    }
    (DPOTrainer if is_dpo else RewardTrainer)(
        model=job.model,
        args=(DPOConfig if is_dpo else RewardConfig)(**options | job.options),
        train_dataset=dataset(job.data),
        eval_dataset=dataset(job.test_data) if job.test_data else None,
        processing_class=AutoTokenizer.from_pretrained(job.model),
        peft_config=LoraConfig(
            r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM" if is_dpo else "SEQ_CLS"
        ),
        callbacks=[callback],
    ).train()


def train_ms_swift(job: Job, callback: Any) -> None:
    """Trains through ms-swift's `rlhf_main`."""
    from swift import RLHFArguments, rlhf_main
    from swift.callbacks import callbacks_map

    callbacks_map["step_gate"] = lambda args, trainer: callback
    options = peer_options(job) | {
        **{"rlhf_type": job.method, "model": job.model, "model_type": "llama", "template": "chatml"},
        **{"torch_dtype": "float32", "device_map": "cpu", "check_model": False, "max_length": MAX_LENGTH},
        **{"dataset": [job.data], "split_dataset_ratio": 0.0},
        **{"dataset_shuffle": False, "train_dataloader_shuffle": False, "callbacks": ["step_gate"]},
        **{"tuner_type": "lora", "lora_rank": RANK, "lora_alpha": ALPHA, "lora_dropout": 0.0},
    }
    rlhf_main(RLHFArguments(**options | job.options))


def train_llama_factory(job: Job, callback: Any) -> None:
    """Trains through LLaMA-Factory's `run_exp`."""
    from llamafactory.train.tuner import run_exp

    rows = [
        {"messages": row["messages"][:-1], "chosen": row["messages"][-1], "rejected": _rejected(row)}
        for row in _read(job.data)
    ]
    Path("pairs.json").write_text(json.dumps(rows))
    roles = {f"{role}_tag": role for role in ("system", "user", "assistant")}
    description = {
        **{"file_name": "pairs.json", "formatting": "sharegpt", "ranking": True},
        "columns": {name: name for name in ("messages", "chosen", "rejected")},
        "tags": {"role_tag": "role", "content_tag": "content", **roles},
    }
    Path("dataset_info.json").write_text(json.dumps({"workload": description}))
    options = peer_options(job) | {
        **{"model_name_or_path": job.model, "template": "smollm2", "stage": job.method, "do_train": True},
        **{"dataset": "workload", "dataset_dir": ".", "cutoff_len": MAX_LENGTH, "disable_shuffling": True},
        **{"finetuning_type": "lora", "lora_rank": RANK, "lora_alpha": ALPHA, "lora_target": "all"},
    }
    run_exp(options | job.options, callbacks=[callback])


def _read(file: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in Path(file).read_bytes().splitlines()]


def _rejected(row: dict[str, Any]) -> dict[str, str]:
    return {"role": "assistant", "content": row["rejected_response"]}


if __name__ == "__main__":
    main({OURS: train_ftswift, "trl": train_trl, "ms-swift": train_ms_swift, "llama-factory": train_llama_factory})
