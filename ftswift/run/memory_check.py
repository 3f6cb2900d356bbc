"""Refusing, before step 1, a row that the device cannot hold."""

from typing import Any

from ftswift.arguments.train import TrainArguments
from ftswift.fast.budget import USABLE_MEMORY_FRACTION, ActivationBytes, free_memory_by_device, memory_for_activations
from ftswift.fast.gradient_checkpointing import Recomputation
from ftswift.trainer.path_selection import PathChoice
from ftswift.utils.disk_space import format_size
from ftswift.utils.errors import InputError
from ftswift_backends.base import Backend

# The estimate for layers that are not fused is an upper one, and a refusal must be sure.
UNFUSED_ESTIMATE_FRACTION = 0.5


def check_longest_row_fits(
    tokens: int, model: Any, choice: PathChoice, args: TrainArguments, backend: Backend, batch_size: int
) -> None:
    """Refuses a row that would not fit even with the least memory that the run's settings allow.

    Every rank calls it, under the run's autocast.
    """
    if choice.path is not None:
        activations, plan, rows = choice.path.activations, choice.path.max_recomputation, 1
    else:
        is_tuned = choice.waits_for_engine
        activations = ActivationBytes.estimate(model, backend.device, fused=is_tuned, all_logits=not is_tuned)
        recomputes = is_tuned if args.gradient_checkpointing is None else args.gradient_checkpointing
        plan = Recomputation(activations.layers * recomputes, offload=recomputes and is_tuned)
        rows = 1 if is_tuned else batch_size
    per_token = rows * activations.per_token(plan) * (1 if activations.fused_layers else UNFUSED_ESTIMATE_FRACTION)
    free = free_memory_by_device(model, backend)
    has_unsharded_adam = not (args.optim or args.use_galore or backend.manages_state)
    available = (
        memory_for_activations(model, free, backend.state_sharding) if has_unsharded_adam else min(free.values())
    )
    if tokens * per_token > available:
        fitting = int(USABLE_MEMORY_FRACTION * available / per_token)
        advice = f"Give --max_length {fitting}, which drops longer rows" if fitting > 0 else "Use a smaller model"
        if not plan.layers:
            advice += ", or save memory with --gradient_checkpointing true"
        raise InputError(
            f"The longest row has {tokens:,} tokens and needs about {format_size(tokens * per_token)}, but only "
            f"{format_size(max(available, 0))} of memory would be left for it. {advice}."
        )
