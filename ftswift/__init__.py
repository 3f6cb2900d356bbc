"""Fine-tune language and vision-language models. The names below are the public API, each imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ftswift.api import hub_pull, hub_push, hub_status, hub_sync, list_checkpoints, write_report
    from ftswift.arguments.commands import ExportArguments, InferArguments, SftArguments
    from ftswift.arguments.eval_commands import EvalArguments
    from ftswift.arguments.hub import HubOptions
    from ftswift.arguments.optimizer import GaLoreConfig
    from ftswift.arguments.rlhf import RlhfArguments
    from ftswift.arguments.serving import DeployArguments
    from ftswift.arguments.trainer import SwiftOptions
    from ftswift.evaluation.infer import infer_main
    from ftswift.evaluation.main import eval_main
    from ftswift.export.main import export_main
    from ftswift.generation.generator import Generator
    from ftswift.objectives.base import Objective, Policy
    from ftswift.objectives.batch import StepBatch
    from ftswift.recipes.rlhf import rlhf_main
    from ftswift.recipes.sft import sft_main
    from ftswift.serve.main import deploy_main
    from ftswift.serve.models import load_generator
    from ftswift.trainer.hub_mixin import PushToHubMixin
    from ftswift.trainer.swift_mixin import SwiftMixin
    from ftswift.trainer.trainers import Seq2SeqTrainer, Trainer
    from ftswift.utils.errors import FtswiftError, InputError, TrainingInterrupted

__all__ = [
    "DeployArguments",
    "EvalArguments",
    "ExportArguments",
    "FtswiftError",
    "GaLoreConfig",
    "Generator",
    "HubOptions",
    "InferArguments",
    "InputError",
    "Objective",
    "Policy",
    "PushToHubMixin",
    "RlhfArguments",
    "Seq2SeqTrainer",
    "SftArguments",
    "StepBatch",
    "SwiftMixin",
    "SwiftOptions",
    "Trainer",
    "TrainingInterrupted",
    "deploy_main",
    "eval_main",
    "export_main",
    "hub_pull",
    "hub_push",
    "hub_status",
    "hub_sync",
    "infer_main",
    "list_checkpoints",
    "load_generator",
    "rlhf_main",
    "sft_main",
    "write_report",
]

_HOMES = {
    "DeployArguments": "arguments.serving",
    "EvalArguments": "arguments.eval_commands",
    "ExportArguments": "arguments.commands",
    "FtswiftError": "utils.errors",
    "GaLoreConfig": "arguments.optimizer",
    "Generator": "generation.generator",
    "HubOptions": "arguments.hub",
    "InferArguments": "arguments.commands",
    "InputError": "utils.errors",
    "Objective": "objectives.base",
    "Policy": "objectives.base",
    "PushToHubMixin": "trainer.hub_mixin",
    "RlhfArguments": "arguments.rlhf",
    "Seq2SeqTrainer": "trainer.trainers",
    "SftArguments": "arguments.commands",
    "StepBatch": "objectives.batch",
    "SwiftMixin": "trainer.swift_mixin",
    "SwiftOptions": "arguments.trainer",
    "Trainer": "trainer.trainers",
    "TrainingInterrupted": "utils.errors",
    "deploy_main": "serve.main",
    "eval_main": "evaluation.main",
    "export_main": "export.main",
    "infer_main": "evaluation.infer",
    "load_generator": "serve.models",
    "rlhf_main": "recipes.rlhf",
    "sft_main": "recipes.sft",
    **dict.fromkeys(("hub_pull", "hub_push", "hub_status", "hub_sync", "list_checkpoints", "write_report"), "api"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ftswift' has no attribute {name!r}")
    return getattr(import_module(f"ftswift.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
