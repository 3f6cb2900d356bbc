"""Refusing, before step 1, a row that the device cannot hold."""

from typing import Any

from ftswift.arguments.commands import SftArguments
from ftswift.fast.budget import USABLE_SHARE, ActivationBytes, activation_room
from ftswift.fast.recomputation import Recomputation
from ftswift.run.run_trainer import PathChoice
from ftswift.utils.disk_space import format_size
from ftswift.utils.errors import InputError
from ftswift_backends.base import Backend

# The estimate for layers that are not fused is an upper one, and a refusal must be sure.
UNFUSED_SHARE = 0.5


def require_room_for_row(
    tokens: int, model: Any, choice: PathChoice, args: SftArguments, backend: Backend, batch_rows: int
) -> None:
    """Every rank calls it, under the run's autocast. It counts the least memory that the run's settings allow."""
    if choice.path is not None:
        activations, plan, rows = choice.path.activations, choice.path.most, 1
    else:
        is_tuned = choice.waits_for_engine
        activations = ActivationBytes.of(model, backend.device, fused=is_tuned, all_logits=not is_tuned)
        recomputes = is_tuned if args.gradient_checkpointing is None else args.gradient_checkpointing
        plan = Recomputation(activations.layers * recomputes, offloads=recomputes and is_tuned)
        rows = 1 if is_tuned else batch_rows
    per_token = rows * activations.per_token(plan) * (1 if activations.fused_layers else UNFUSED_SHARE)
    free = min(backend.ranks.all_gather(backend.free_memory()))
    has_whole_adam = not (args.optim or args.use_galore or backend.manages_state)
    room = activation_room(model, free) if has_whole_adam else free
    if tokens * per_token > room:
        fitting = int(USABLE_SHARE * room / per_token)
        advice = f"Give --max_length {fitting}, which drops longer rows" if fitting > 0 else "Use a smaller model"
        if not plan.layers:
            advice += ", or save memory with --gradient_checkpointing true"
        raise InputError(
            f"The longest row has {tokens:,} tokens and needs about {format_size(tokens * per_token)}, but only "
            f"{format_size(max(room, 0))} of memory would be left for it. {advice}."
        )
