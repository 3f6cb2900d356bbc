"""The self-check's choice as JSON, so that a resumed run rounds as it did before.

In half precision, a kernel near its tolerance may pass on one step's weights and rows, and fail on another's.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from ftswift.fast.autograd_functions import Executor
from ftswift.fast.kernels.choice import attention_kernels_for
from ftswift.fast.kernels.eager import EAGER
from ftswift.fast.tuned_model import Optimizations
from ftswift.storage.lineage import installed_versions

SWITCHES = ("label_logits", "label_mlp", "fused_lora", "fused_layers")

Verdict = Mapping[str, Any]


def describe_verdict(
    chosen: Optimizations, candidate: Optimizations, device: torch.device, dtype: torch.dtype
) -> Verdict:
    """Returns what was `chosen`, and the `conditions` under which that holds."""
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    conditions = {"device": hardware, "dtype": str(dtype), "tried": _describe(candidate), **installed_versions()}
    return {"conditions": conditions, "chosen": _describe(chosen)}


def chosen_in(verdict: Verdict, candidate: Optimizations, device: torch.device) -> Optimizations:
    """Returns the part of the candidate that a verdict with the same conditions chose."""
    chosen, executor = verdict["chosen"], candidate.executor
    return replace(
        candidate,
        attention=next((it for it in attention_kernels_for(device) if it.name == chosen["attention"]), None),
        executor=Executor(
            executor.kernels if chosen["kernels"] == executor.kernels.name else EAGER,
            executor.compiler if chosen["compiled"] else None,
        ),
        **{name: chosen[name] for name in SWITCHES},
    )


def _describe(optimizations: Optimizations) -> dict[str, Any]:
    return {
        "attention": optimizations.attention and optimizations.attention.name,
        "kernels": optimizations.executor.kernels.name,
        "compiled": optimizations.executor.compiler is not None,
        **{name: getattr(optimizations, name) for name in SWITCHES},
    }
