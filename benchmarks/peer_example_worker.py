"""Asks a peer, in its own environment, how it would train: its parser reads each job, and its tuner takes the model.

The arguments are the peer's name and a JSON file of jobs. The answers replace the jobs in that file.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import transformers

# They choose hardware, kernels and trackers that need not be here, and none of what is compared.
HARDWARE = ("deepspeed", "fsdp", "attn_impl", "packing", "padding_free", "use_liger_kernel", "report_to", "flash_attn")
SCORING = ("predict_with_generate", "metric_for_best_model")
PRECISION = ("torch_dtype", "bf16", "fp16", "pure_bf16", "quant_method", "quant_bits", "quantization_bit")
SWIFT_TYPES = {
    "qwen2": "qwen2_5",
    "qwen3_moe": "qwen3",
    "qwen2_5_vl": "qwen2_5_vl",
    "qwen3_5_moe": "qwen3_5",
    "bert": "bert",
}


def load(folder: str, labels: int | None = None) -> Any:
    """Loads a stand-in model with plain transformers."""
    if labels:
        auto = transformers.AutoModelForSequenceClassification
        return auto.from_pretrained(folder, num_labels=labels, ignore_mismatched_sizes=True)
    has_tower = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    auto = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder)


def ask_ms_swift(command: str, words: list[str]) -> tuple[Any, Any]:
    """Returns ms-swift's `TrainingArguments` and its model, ready to train."""
    from swift.arguments import PretrainArguments, SftArguments
    from swift.pipelines.train.tuner import TunerMixin
    from swift.utils import parse_args

    kept, is_kept = [], True
    for word in words:
        is_kept = word[2:] not in HARDWARE + PRECISION + SCORING if word.startswith("--") else is_kept
        kept += [word] * is_kept
    folder = words[words.index("--model") + 1]
    kind = transformers.AutoConfig.from_pretrained(folder).model_type
    kept += ["--model_type", kind, "--template", SWIFT_TYPES[kind], "--torch_dtype", "float32", "--use_cpu", "true"]
    kept += ["--report_to", "none", "--check_model", "false"]  # that check asks ModelScope about the folder
    args, _ = parse_args(PretrainArguments if command == "pt" else SftArguments, kept)
    # Its own loader adds new tokens, but needs more packages for a vision-language model.
    model = args.get_model_processor()[0] if args.new_special_tokens else load(folder, args.num_labels)
    model.model_meta, model.model_info = args.model_meta, args.model_info
    return args.training_args, TunerMixin.prepare_model(args, model)


def ask_llama_factory(command: str, words: list[str]) -> tuple[Any, Any]:
    """Returns LLaMA-Factory's `TrainingArguments` and its model, ready to train."""
    from llamafactory.hparams.parser import _parse_train_args
    from llamafactory.model.adapter import init_adapter
    from omegaconf import OmegaConf

    job = OmegaConf.to_container(OmegaConf.load(words[0]))
    job = {key: value for key, value in job.items() if key not in HARDWARE + PRECISION}
    if "train_dataset" in job:
        return _ask_v1_engine(job)
    model_args, _, training_args, finetuning_args, _ = _parse_train_args(job | {"use_cpu": True, "report_to": "none"})
    model = load(job["model_name_or_path"])
    return training_args, init_adapter(model.config, model, model_args, finetuning_args, is_trainable=True)


def _ask_v1_engine(job: dict[str, Any]) -> tuple[Any, Any]:
    from llamafactory.v1.config import ModelArguments, TrainingArguments
    from llamafactory.v1.plugins.model_plugins.peft import PeftPlugin

    names = ("micro_batch_size", "global_batch_size", "learning_rate", "num_train_epochs", "max_steps")
    args = TrainingArguments(**{name: job[name] for name in names if name in job})
    model, peft = load(job["model"]), ModelArguments(model=job["model"], peft_config=job.get("peft_config")).peft_config
    batch = {"per_device_train_batch_size": args.global_batch_size or args.micro_batch_size}
    shown = SimpleNamespace(
        **vars(args) | batch | {"gradient_accumulation_steps": 1, "max_steps": args.max_steps or -1}
    )
    return shown, PeftPlugin(peft.name)(model, peft, True) if peft else model


def settings(training_args: Any, trainable: int) -> dict[str, float]:
    """Returns what is compared. With `max_steps`, the epochs decide nothing."""
    return {
        "rate": training_args.learning_rate,
        "epochs": 0 if training_args.max_steps > 0 else training_args.num_train_epochs,
        "rows in a step": training_args.per_device_train_batch_size * training_args.gradient_accumulation_steps,
        "trainable parameters": trainable,
    }


def main() -> None:
    """Answers each job with its settings, or with the peer's error."""
    ask, file = {"ms-swift": ask_ms_swift, "llama-factory": ask_llama_factory}[sys.argv[1]], Path(sys.argv[2])
    del sys.argv[1:]  # the tools read the command line too
    answers: dict[str, Any] = {}
    for name, (command, words) in json.loads(file.read_text()).items():
        try:
            training_args, model = ask(command, words)
        except (Exception, SystemExit) as error:  # noqa: BLE001 - the driver reports it
            answers[name] = f"{type(error).__name__}: {error}"
        else:
            answers[name] = settings(training_args, sum(it.numel() for it in model.parameters() if it.requires_grad))
    file.write_text(json.dumps(answers))


if __name__ == "__main__":
    main()
