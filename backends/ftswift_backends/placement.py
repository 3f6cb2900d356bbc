"""This process's place in a job, and the job that it should start, as the environment tells them."""

import os
import re
from dataclasses import dataclass

from ftswift_backends.errors import BackendError

# The variables for the number of processes, the rank, and the rank on this machine.
LAUNCHERS = (
    ("WORLD_SIZE", "RANK", "LOCAL_RANK"),  # torchrun, accelerate and deepspeed
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"),  # srun's; a batch script has no step
)
LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 29500


@dataclass(frozen=True)
class RankInfo:
    size: int
    rank: int
    local_rank: int

    def environment(self) -> dict[str, str]:
        """In torchrun's names, which all the engines read."""
        values = {"WORLD_SIZE": self.size, "RANK": self.rank, "LOCAL_RANK": self.local_rank}
        values |= {"MASTER_PORT": _number("MASTER_PORT", DEFAULT_PORT)}
        return {name: str(value) for name, value in values.items()} | {"MASTER_ADDR": _master_address(self.size)}


@dataclass(frozen=True, kw_only=True)
class Job:
    processes: int
    """On this machine."""
    nodes: int = 1
    node_rank: int = 0
    address: str = LOOPBACK
    port: int | None = None
    """None for any that is free."""


def is_launched() -> bool:
    """Whether a launcher has made this process one of its ranks."""
    return all(name in os.environ for name in LAUNCHERS[0])


def find_rank_info() -> RankInfo | None:
    if is_launched():
        return _place(*LAUNCHERS[0])
    if _number("WORLD_SIZE", 1) > 1:
        raise BackendError(
            "WORLD_SIZE is set, but RANK or LOCAL_RANK is not. Unset it, or set NNODES, NODE_RANK and NPROC_PER_NODE."
        )
    others = [] if "WORLD_SIZE" in os.environ else LAUNCHERS[1:]
    return next((_place(*names) for names in others if _number(names[0], 1) > 1), None)


def find_job(processes: int | None) -> Job | None:
    """The ranks that this process should start, if any. `processes` wins over NPROC_PER_NODE."""
    if is_launched():
        if processes not in (None, here := _number("LOCAL_WORLD_SIZE", processes or 1)):
            raise BackendError(f"--nproc_per_node is {processes}, but the launcher started {here}; leave it out.")
        return None
    processes = processes or _number("NPROC_PER_NODE", 1, least=1)
    # srun may start one of these launchers on each machine.
    under_srun = processes > 1 and "SLURM_STEP_NUM_TASKS" in os.environ
    if under_srun and _number("SLURM_STEP_NUM_TASKS", 1) > _number("SLURM_STEP_NUM_NODES", 1):
        raise BackendError(
            "srun started several tasks on a node. Give it --ntasks-per-node 1, or unset NPROC_PER_NODE."
        )
    nodes = _number("NNODES", _number("SLURM_STEP_NUM_NODES", 1) if under_srun else 1, least=1)
    if processes == nodes == 1:
        return None
    if nodes == 1:
        return Job(processes=processes, port=_number("MASTER_PORT", 0) or None)
    node_rank = _number("NODE_RANK", _number("SLURM_NODEID", -1))
    if not 0 <= node_rank < nodes:
        raise BackendError(f"NNODES is {nodes}, so each machine needs its own NODE_RANK, from 0 to {nodes - 1}.")
    address, port = _master_address(nodes), _number("MASTER_PORT", DEFAULT_PORT)
    return Job(processes=processes, nodes=nodes, node_rank=node_rank, address=address, port=port)


def _place(size: str, rank: str, local_rank: str) -> RankInfo:
    return RankInfo(_number(size, 1, least=1), _number(rank, 0), _number(local_rank, 0))


def _master_address(members: int) -> str:
    if address := os.environ.get("MASTER_ADDR"):
        return address
    if nodes := os.environ.get("SLURM_STEP_NODELIST"):
        # Its first host: gpu[03-05,09],login1 gives gpu03.
        return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
    if members == _number("OMPI_COMM_WORLD_LOCAL_SIZE", 1):
        return LOOPBACK
    raise BackendError("MASTER_ADDR is not set. On every machine, set it to the address of the first one.")


def _number(name: str, default: int, least: int = 0) -> int:
    text = os.environ.get(name, "").strip()
    if text and not (text.isdecimal() and int(text) >= least):
        raise BackendError(f"{name} is {text!r}; it must be a whole number, {least} or more.")
    return int(text) if text else default
