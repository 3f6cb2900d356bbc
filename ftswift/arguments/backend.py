"""Options that choose the engine and the processes."""

from dataclasses import dataclass

from ftswift.arguments.option import Resume, option


@dataclass(frozen=True, kw_only=True)
class BackendOptions:
    """Several devices."""

    nproc_per_node: int | None = option(
        None,
        "Processes to start on this machine, one for each device; NPROC_PER_NODE if unset. "
        "NNODES, NODE_RANK, MASTER_ADDR and MASTER_PORT span machines.",
        minimum=1,
        resume=Resume.FREE,
    )
    backend: str | None = option(
        None,
        "native if unset, or torchacc under USE_TORCHACC=1.",
        choices=["native", "xla", "torchacc"],
        resume=Resume.FREE,
    )
    fsdp: bool = option(False, "Shard weights, gradients and optimizer state over all devices.", resume=Resume.FREE)
    fsdp_num: int | None = option(
        None, "Shard over groups of this many devices, each with a copy.", minimum=1, resume=Resume.FREE
    )
    deepspeed: str | None = option(
        None,
        "zero1, zero2, zero3, zero2-offload, zero3-offload, or a JSON file.",
        aliases=["deepspeed_config_path"],
        resume=Resume.FREE,
    )
    ddp_timeout: int = option(
        86400,
        "Seconds that a rank waits for the others. Unless it is given, a step's collectives wait only 1800.",
        minimum=1,
        upstream=True,
        resume=Resume.FREE,
    )
    ddp_backend: str | None = option(
        None, "torch.distributed's backend; the device's usual one if unset.", resume=Resume.FREE
    )
    ddp_find_unused_parameters: bool | None = option(
        None, "Let DDP cope with parameters that get no gradient.", upstream=True, resume=Resume.FREE
    )
    local_rank: int | None = option(
        None, "Added by the deepspeed launcher; must equal LOCAL_RANK.", minimum=0, resume=Resume.PER_COMMAND
    )
