"""One tool's side of `gpu.py`: it trains on each data file in turn, and appends a line of results for each.

Unsloth must be imported before transformers, so nothing here imports either until the tool is known."""

import gc
import json
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

STEP_ROWS, WARM_UP_STEPS = 16, 3
RANK, ALPHA, LEARNING_RATE = 8, 32, 1e-4
LINEAR_LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]

Job = dict[str, Any]


def train_ftswift(job: Job, data: Path, rows: int, clock: Any, *, flags: tuple[str, ...] = ()) -> str:
    """Trains with ftswift, and returns a name for the setting."""
    from ftswift import sft_main

    words = ["--model", job["model"], "--dataset", data, "--output_dir", tempfile.mkdtemp(dir=job["output_dir"])]
    words += ["--batch_size", rows, "--train_sampler_random", "false", "--dtype", "bf16", "--report_to", "none"]
    words += ["--lora_rank", RANK, "--lora_alpha", ALPHA, "--lora_dropout", 0, "--learning_rate", LEARNING_RATE, *flags]
    sft_main([str(word) for word in words + ["--quantization_bit", 4] * job["quantized"]], callbacks=[clock])
    return " ".join(flags) or "defaults"


def train_unsloth(job: Job, data: Path, rows: int, clock: Any, *, batch_rows: int) -> str:
    """Trains with Unsloth, which drops padding by itself, and returns a name for the setting.

    Under a memory limit it uses its own offloading gradient checkpointing.
    """
    from unsloth import FastLanguageModel

    recomputes = "unsloth" if job.get("memory") else False
    model, tokenizer = FastLanguageModel.from_pretrained(
        job["model"],
        max_seq_length=max(len(row["input_ids"]) for row in _token_rows(data)),
        dtype=torch.bfloat16,
        load_in_4bit=job["quantized"],
        use_gradient_checkpointing=recomputes,
    )
    model = FastLanguageModel.get_peft_model(
        model, r=RANK, lora_alpha=ALPHA, target_modules=LINEAR_LAYERS, use_gradient_checkpointing=recomputes
    )
    return _train_with_trl(
        job, data, clock, model, tokenizer, rows, batch_rows, gradient_checkpointing=bool(recomputes)
    )


def train_trl(job: Job, data: Path, rows: int, clock: Any, *, batch_rows: int) -> str:
    """Trains with TRL and Liger, without padding, and returns a name for the setting."""
    import peft
    import transformers

    on_gpu = torch.cuda.is_available()
    transformers.AttentionInterface.register("varlen", _varlen_attention)
    four_bits = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": "bfloat16"}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        job["model"],
        dtype=torch.bfloat16,
        device_map="cuda:0" if on_gpu else "cpu",
        attn_implementation="varlen" if on_gpu else "sdpa",
        quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True, **four_bits)
        if job["quantized"]
        else None,
    )
    config = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=LINEAR_LAYERS, task_type="CAUSAL_LM")
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    settings = {"use_liger_kernel": on_gpu, "padding_free": True, "gradient_checkpointing": False}
    return _train_with_trl(
        job, data, clock, peft.get_peft_model(model, config), tokenizer, rows, batch_rows, **settings
    )


def _train_with_trl(
    job: Job, data: Path, clock: Any, model: Any, tokenizer: Any, rows: int, batch_rows: int, **settings: Any
) -> str:
    import datasets
    import trl

    arguments = trl.SFTConfig(
        job["output_dir"],
        per_device_train_batch_size=batch_rows,
        gradient_accumulation_steps=rows // batch_rows,
        **{
            "num_train_epochs": 1,
            "learning_rate": LEARNING_RATE,
            "train_sampling_strategy": "sequential",
            "max_length": None,
        },
        **{"bf16": True, "use_cpu": not torch.cuda.is_available(), "optim": "adamw_torch_fused", "report_to": "none"},
        **{"logging_steps": 5, "logging_first_step": True, "logging_nan_inf_filter": False, "save_strategy": "no"},
        **settings,
    )
    dataset = datasets.Dataset.from_list(_token_rows(data))
    trl.SFTTrainer(model, arguments, train_dataset=dataset, processing_class=tokenizer, callbacks=[clock]).train()
    return f"{batch_rows} x {rows // batch_rows}"


def _varlen_attention(module: Any, query: Any, key: Any, value: Any, mask: Any, **kwargs: Any) -> tuple[Any, None]:
    """The FlashAttention that torch ships, for a host without the flash-attn package."""
    positions = kwargs["position_ids"]
    if not hasattr(positions, "rows"):  # once for all layers
        starts = (positions[0] == 0).nonzero().flatten()
        offsets = torch.cat([starts, starts.new_full((1,), positions.shape[1])]).int()
        positions.rows = offsets, offsets, *[int(offsets.diff().max())] * 2
    tensors = (each.squeeze(0).transpose(0, 1).to(value.dtype) for each in (query, key, value))
    results = torch.ops.aten._flash_attention_forward(
        *tensors, *positions.rows, 0.0, True, False, scale=kwargs["scaling"]
    )
    return results[0].unsqueeze(0), None


def _token_rows(data: Path) -> list[dict[str, list[int]]]:
    return json.loads(data.with_suffix(".tokens").read_text())


def _with_largest_batch(train: Callable[..., str], job: Job, data: Path, rows: int, clock: Any) -> str:
    for batch_rows in (rows >> halvings for halvings in range(rows.bit_length() - 1)):
        try:
            return train(job, data, rows, clock, batch_rows=batch_rows)
        except torch.OutOfMemoryError:
            print(f"{batch_rows} rows do not fit.", file=sys.stderr)
        _free_memory()
    return train(job, data, rows, clock, batch_rows=1)


TOOLS = {
    "ftswift": train_ftswift,
    "ftswift, compiled": partial(train_ftswift, flags=("--torch_compile", "true")),
    "Unsloth": partial(_with_largest_batch, train_unsloth),
    "TRL + Liger": partial(_with_largest_batch, train_trl),
}


def new_clock() -> Any:
    """Returns a callback that records step times and losses."""
    from transformers import TrainerCallback

    class Clock(TrainerCallback):
        """It waits for the device only around the timed steps, so that a tool may run ahead between them."""

        def on_train_begin(self, *_: Any, **__: Any) -> None:
            self.times: dict[int, float] = {}
            self.losses: list[float] = []

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            if state.global_step in (1, WARM_UP_STEPS, state.max_steps):
                if torch.cuda.is_available():
                    torch.cuda.synchronize()
                self.times[state.global_step] = time.time()

        def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
            self.losses += [float(logs["loss"])] if "loss" in logs else []

    return Clock()


def _free_memory() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def main(job: Job) -> None:
    """Trains on each of the job's data files, and appends the results to its results file."""
    if job["tool"] == "Unsloth":
        import unsloth  # noqa: F401
    on_gpu, ballast = torch.cuda.is_available(), torch.empty(0, dtype=torch.uint8)
    if on_gpu and job.get("memory"):  # allocated, not just capped, so that a tool which checks sees a small GPU
        ballast = torch.empty(torch.cuda.mem_get_info()[1] - job["memory"], dtype=torch.uint8, device="cuda")
    for index, data in enumerate(map(Path, job["data"])):
        _free_memory()
        setting = TOOLS[job["tool"]](job, data, min(STEP_ROWS, len(_token_rows(data))), clock := new_clock())
        last = max(clock.times)
        result = {
            "setting": setting,
            "seconds": last > WARM_UP_STEPS
            and (clock.times[last] - clock.times[WARM_UP_STEPS]) / (last - WARM_UP_STEPS),
            "first_step_seconds": 0 if index else clock.times[1] - job["started"],
            "peak_gib": (torch.cuda.max_memory_allocated() - len(ballast)) / 2**30 if on_gpu else float("nan"),
            "loss": clock.losses[0],
        }
        with Path(job["results"]).open("a") as results:
            results.write(json.dumps(result) + "\n")


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
