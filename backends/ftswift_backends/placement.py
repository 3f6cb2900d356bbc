"""Reads from the environment this process's rank, or the job of ranks that it should launch."""

import os
import re
from dataclasses import dataclass

from ftswift_backends.errors import BackendError

# The variables for the number of processes, the rank, and the rank on this machine.
LAUNCHERS = (
    ("WORLD_SIZE", "RANK", "LOCAL_RANK"),  # torchrun, accelerate and deepspeed
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"),  # set by srun, not in a batch script
)
LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 29500


@dataclass(frozen=True)
class RankInfo:
    """The world size, and this process's global and local rank."""

    size: int
    rank: int
    local_rank: int

    def environment(self) -> dict[str, str]:
        """Returns the rank's environment variables under torchrun's names, which all the engines read."""
        values = {"WORLD_SIZE": self.size, "RANK": self.rank, "LOCAL_RANK": self.local_rank}
        values |= {"MASTER_PORT": _env_int("MASTER_PORT", DEFAULT_PORT)}
        return {name: str(value) for name, value in values.items()} | {"MASTER_ADDR": _master_address(self.size)}


@dataclass(frozen=True, kw_only=True)
class Job:
    """The ranks to launch on this machine, and where they meet those of other machines."""

    processes: int
    """The number of processes on this machine."""
    nodes: int = 1
    node_rank: int = 0
    address: str = LOOPBACK
    port: int | None = None
    """None picks any free port."""


def is_launched() -> bool:
    """Tells whether a launcher has made this process one of its ranks."""
    return all(name in os.environ for name in LAUNCHERS[0])


def find_rank_info() -> RankInfo | None:
    """Returns this process's rank under torchrun, Open MPI or Slurm, or None without a launcher."""
    if is_launched():
        return _read_rank_info(*LAUNCHERS[0])
    if _env_int("WORLD_SIZE", 1) > 1:
        raise BackendError(
            "WORLD_SIZE is set, but RANK or LOCAL_RANK is not. Unset it, or set NNODES, NODE_RANK and NPROC_PER_NODE."
        )
    launchers = [] if "WORLD_SIZE" in os.environ else LAUNCHERS[1:]
    return next((_read_rank_info(*names) for names in launchers if _env_int(names[0], 1) > 1), None)


def find_job(processes: int | None) -> Job | None:
    """Returns the ranks that this process should launch, or None. `processes` overrides NPROC_PER_NODE."""
    if is_launched():
        if processes not in (None, local_size := _env_int("LOCAL_WORLD_SIZE", processes or 1)):
            raise BackendError(f"--nproc_per_node is {processes}, but the launcher started {local_size}; leave it out.")
        return None
    processes = processes or _env_int("NPROC_PER_NODE", 1, minimum=1)
    # srun may start one of these launchers on each machine.
    under_srun = processes > 1 and "SLURM_STEP_NUM_TASKS" in os.environ
    if under_srun and _env_int("SLURM_STEP_NUM_TASKS", 1) > _env_int("SLURM_STEP_NUM_NODES", 1):
        raise BackendError(
            "srun started several tasks on a node. Give it --ntasks-per-node 1, or unset NPROC_PER_NODE."
        )
    nodes = _env_int("NNODES", _env_int("SLURM_STEP_NUM_NODES", 1) if under_srun else 1, minimum=1)
    if processes == nodes == 1:
        return None
    if nodes == 1:
        return Job(processes=processes, port=_env_int("MASTER_PORT", 0) or None)
    node_rank = _env_int("NODE_RANK", _env_int("SLURM_NODEID", -1))
    if not 0 <= node_rank < nodes:
        raise BackendError(f"NNODES is {nodes}, so each machine needs its own NODE_RANK, from 0 to {nodes - 1}.")
    address, port = _master_address(nodes), _env_int("MASTER_PORT", DEFAULT_PORT)
    return Job(processes=processes, nodes=nodes, node_rank=node_rank, address=address, port=port)


def _read_rank_info(size: str, rank: str, local_rank: str) -> RankInfo:
    return RankInfo(_env_int(size, 1, minimum=1), _env_int(rank, 0), _env_int(local_rank, 0))


def _master_address(count: int) -> str:
    if address := os.environ.get("MASTER_ADDR"):
        return address
    if nodes := os.environ.get("SLURM_STEP_NODELIST"):
        # Its first host: gpu[03-05,09],login1 gives gpu03.
        return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
    if count == _env_int("OMPI_COMM_WORLD_LOCAL_SIZE", 1):
        return LOOPBACK
    raise BackendError("MASTER_ADDR is not set. On every machine, set it to the address of the first one.")


def _env_int(name: str, default: int, minimum: int = 0) -> int:
    text = os.environ.get(name, "").strip()
    if text and not (text.isdecimal() and int(text) >= minimum):
        raise BackendError(f"{name} is {text!r}; it must be a whole number, {minimum} or more.")
    return int(text) if text else default
