"""The subcommands. Each is a module here, with its `ARGUMENTS` and a `run`."""

import difflib
from importlib import import_module
from types import ModuleType

from ftswift.arguments import llama_factory
from ftswift.arguments.base import Arguments
from ftswift.arguments.command_line import as_arguments
from ftswift.arguments.commands import RowExportArguments
from ftswift.arguments.task import RLHF_TYPES
from ftswift.arguments.unsupported import find_unsupported_reason
from ftswift.utils.errors import InputError

COMMANDS = {
    "sft": "Fine-tune a model on conversations.",
    "pt": "Continue pre-training: sft without a chat template, on every token.",
    "rlhf": "Post-train: DPO, KTO, ORPO, SimPO, CPO, a reward model, GRPO or distillation.",
    "train": "Run a LLaMA-Factory job: ftswift train job.yaml [key=value]...",
    "infer": "Ask a model or checkpoint a question, answer a file, or chat.",
    "deploy": "Serve a model, or several adapters, over OpenAI's API. Also: serve.",
    "eval": "Score a model or checkpoint by its loss and its answers.",
    "export": "Merge an adapter into its base model, convert to GGUF, push to a hub.",
    "data": "Show a data file as training will see it.",
    "cache": "Show the data cache, or clear it.",
    "checkpoints": "List a run's checkpoints, and verify them.",
    "report": "Write one HTML page of one or several runs.",
    "hub push": "Finish a run's pushes, or push a run or model to repos.",
    "hub pull": "Download a repo into a folder.",
    "hub sync": "Copy what differs from one repo or folder to another.",
    "hub status": "Show what a run has pushed, and what is still queued.",
    "demo": "Train a small model for a minute, with its answers before and after.",
    "env": "Show versions, devices, backends and hub logins, for a bug report.",
    "completion": "Print the script that completes commands and flags in bash or zsh.",
}
UNSUPPORTED_COMMANDS = {
    "use ftswift export --merge_lora true": "merge-lora merge_lora",
    "GRPO samples in the training process, or from a stock vLLM server; ftswift infer answers a file": "rollout sample",
    "there is no web UI; ftswift infer chats in the terminal": "web-ui web_ui app app-ui app_ui",
}
"""ms-swift's other commands."""


def find_command(name: str) -> ModuleType:
    """Imports a command's module, or raises with advice for an unknown name."""
    if name in COMMANDS:
        return import_module(f"ftswift_cli.{name.replace(' ', '_')}")
    if reason := find_unsupported_reason(name, UNSUPPORTED_COMMANDS):
        raise InputError(f"The command {name} is not offered: {reason}.")
    nearest = difflib.get_close_matches(name, COMMANDS, n=1)
    advice = f"Did you mean {nearest[0]}?" if nearest else f"The commands are {', '.join(COMMANDS)}."
    raise InputError(f"Unknown command {name!r}. {advice}")


def parse_arguments(name: str, flags: list[str]) -> Arguments:
    """Returns a command's arguments, from its flags or from a LLaMA-Factory job."""
    if name == "train" or (name in ("sft", "rlhf") and llama_factory.is_job(flags)):
        return llama_factory.training_arguments(flags)
    if name == "export" and llama_factory.is_job(flags):
        return llama_factory.export_arguments(flags)
    if name == "export" and any(word.replace("-", "_").startswith("__to_cached_dataset") for word in flags):
        return as_arguments(RowExportArguments, flags)
    return as_arguments(find_command(name).ARGUMENTS, flags)


def split_command(words: list[str]) -> tuple[str, list[str]]:
    """Splits a command line into the command's name and its flags."""
    if words[1:] and words[0].startswith("--local_rank="):  # the deepspeed launcher puts it first
        words = [*words[1:], words[0]]
    if words[:1] == ["help"]:
        words = [*words[1:], "--help"]
    name, *flags = words or ["--help"]
    if name in RLHF_TYPES:
        if any(flag.replace("-", "_").startswith("__rlhf_type") for flag in flags):
            raise InputError(f"ftswift {name} is short for ftswift rlhf --rlhf_type {name}; leave --rlhf_type out.")
        return "rlhf", [*flags, "--rlhf_type", name]
    if name == "hub":
        action, *flags = flags or ["--help"]
        name = action if action in ("-h", "--help") else f"hub {action}"
    return "deploy" if name == "serve" else name, flags
