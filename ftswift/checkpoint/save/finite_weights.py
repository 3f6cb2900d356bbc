"""Refusing to save or push weights that have become NaN or infinite."""

from collections.abc import Iterable
from typing import Any

import torch

from ftswift.utils.errors import FtswiftError


@torch.no_grad()
def check_weights_are_finite(weights: Iterable[torch.Tensor], state: Any, args: Any) -> None:
    """Raises if a weight has overflowed, even from a finite gradient. Saved, it would displace a good checkpoint."""
    sums = [weight.sum(dtype=torch.float32).cpu() for weight in weights]
    if sums and not torch.stack(sums).isfinite().all():
        raise FtswiftError(
            f"A weight became NaN or infinite by step {state.global_step}, which is not saved; "
            + divergence_advice(args)
        )


def divergence_advice(args: Any) -> str:
    """Returns the end of a message about a diverged run."""
    precision = ", or use --dtype bf16 or fp32" if args.fp16 else ", or try --dtype fp32" if args.bf16 else ""
    return f"earlier checkpoints are kept. Lower --learning_rate (now {args.learning_rate:g}){precision}."
