"""Chooses the engine that the flags ask for, and starts it. torch is imported only after the choice is checked."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ftswift_backends import zero_config
from ftswift_backends.errors import BackendError
from ftswift_backends.placement import RankInfo
from ftswift_backends.ranks import Ranks
from ftswift_backends.state_sharding import StateSharding

if TYPE_CHECKING:
    from ftswift_backends.base import Backend

logger = logging.getLogger(__name__)

TRUE_WORDS = ("1", "true", "yes", "on")
COLLECTIVE_TIMEOUT = 1800
ENGINE_PACKAGES = {"deepspeed": "deepspeed", "xla": "torch_xla", "torchacc": "torchacc"}


@dataclass(frozen=True, kw_only=True)
class Engine:
    """The choice of a training engine and its settings, from which a `Backend` is created."""

    kind: str
    """One of native, fsdp, deepspeed, xla and torchacc."""
    shard_group_size: int | None = 1
    """How many devices hold one copy of the weights between them, or None for all."""
    deepspeed_config: dict[str, Any] | None = None
    use_cpu: bool = False
    process_group_backend: str | None = None
    timeout: int = COLLECTIVE_TIMEOUT
    """The seconds that a rank waits on the host, as for the main process's downloads."""
    collective_timeout: int = COLLECTIVE_TIMEOUT
    """The seconds that it waits in the engine's own collectives, where a long wait means that a rank hangs."""

    @property
    def name(self) -> str:
        """The engine's name in messages."""
        if self.deepspeed_config is not None:
            return f"DeepSpeed ZeRO-{zero_config.zero_stage(self.deepspeed_config)}"
        return {"native": "DDP", "fsdp": "FSDP2", "xla": "XLA", "torchacc": "TorchAcc"}[self.kind]

    @property
    def is_xla(self) -> bool:
        """Whether the engine runs on torch_xla."""
        return self.kind in ("xla", "torchacc")

    @property
    def shards_weights(self) -> bool:
        """Whether the weights themselves are sharded, as under FSDP and ZeRO-3."""
        return (
            zero_config.zero_stage(self.deepspeed_config) == 3 if self.deepspeed_config else self.shard_group_size != 1
        )

    def state_sharding(self, devices: int) -> StateSharding:
        """Returns how the engine would divide gradients and optimizer state among that many devices."""
        if self.deepspeed_config is not None:
            return StateSharding.for_zero(self.deepspeed_config, devices)
        shards = self.shard_group_size or devices
        return StateSharding(gradients=shards, optimizer=shards)

    @property
    def is_zero_3(self) -> bool:
        """Whether the engine is DeepSpeed's ZeRO-3."""
        return self.deepspeed_config is not None and self.shards_weights


def choose_engine(
    backend: str | None, deepspeed: str | None, fsdp: bool, fsdp_num: int | None, **kwargs: Any
) -> Engine:
    """Returns the engine that the flags and the environment ask for, and refuses a contradiction."""
    if _env_flag("USE_TORCHACC") and backend not in (None, "torchacc"):
        raise BackendError(f"USE_TORCHACC and --backend {backend} disagree; give one.")
    kind = backend or ("torchacc" if _env_flag("USE_TORCHACC") else "native")
    shard_group_size = fsdp_num or (None if fsdp else 1)
    if fsdp and fsdp_num == 1:
        raise BackendError("--fsdp_num 1 shards nothing, so it cannot go with --fsdp; give one.")
    if deepspeed and (shard_group_size != 1 or kind != "native"):
        raise BackendError(f"--deepspeed and {'FSDP' if kind == 'native' else kind} are two engines; choose one.")
    if kind == "native":
        kind = "deepspeed" if deepspeed else "native" if shard_group_size == 1 else "fsdp"
    for engine_kind, flag in (("deepspeed", "--deepspeed"), ("fsdp", "--fsdp")):
        if _env_flag(f"ACCELERATE_USE_{engine_kind.upper()}") and kind != engine_kind:
            raise BackendError(f"accelerate is configured for {engine_kind}, but here the flags choose; add {flag}.")
    deepspeed_config = zero_config.read_config(deepspeed) if deepspeed else None
    return _check_installed(
        Engine(kind=kind, shard_group_size=shard_group_size, deepspeed_config=deepspeed_config, **kwargs)
    )


def is_engine_installed(kind: str | None) -> bool:
    """Tells whether the package that an engine needs is here. PyTorch's own engines need none."""
    return kind not in ENGINE_PACKAGES or find_spec(ENGINE_PACKAGES[kind]) is not None


def check_process_count(engine: Engine, processes: int) -> None:
    """Refuses a number of processes, counted over all machines, that the engine cannot run with."""
    if engine.kind == "xla" and processes > 1:
        raise BackendError("--backend xla drives all devices from one process; start it without a launcher.")
    if engine.kind in ("fsdp", "torchacc") and engine.shards_weights and processes == 1:
        raise BackendError("FSDP shards over several processes, and this run has one. Add --nproc_per_node N.")
    if engine.kind != "xla" and processes % (engine.shard_group_size or processes):
        raise BackendError(f"--fsdp_num {engine.shard_group_size} does not divide the run's {processes} processes.")


def init_distributed(engine: Engine, rank_info: RankInfo | None) -> Ranks:
    """Joins the process group, if the run needs one, and returns the ranks.

    Call it before transformers is imported. The group lasts as long as the process, so that further runs can follow.
    """
    if engine.is_xla:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # or each compilation says that GSPMD is deprecated
    elif find_spec("torch_xla") is not None:
        _disable_xla()
    if rank_info is None or (rank_info.size == 1 and engine.deepspeed_config is None):
        return Ranks()
    os.environ.update(rank_info.environment())
    os.environ.pop("ACCELERATE_USE_FSDP", None)  # or accelerate would wrap the model a second time
    _start_process_group(engine, rank_info)
    return Ranks(rank_info.size, rank_info.rank, rank_info.local_rank, engine.timeout)


def create_backend(engine: Engine, ranks: Ranks) -> "Backend":
    """Creates the engine's backend, and imports only the libraries that it needs."""
    if engine.kind == "torchacc":
        from ftswift_backends.torchacc import TorchAccBackend

        return TorchAccBackend(ranks, engine.shard_group_size or ranks.size)
    if engine.kind == "xla":
        from ftswift_backends.xla import start_xla

        return start_xla(engine.shard_group_size)
    from ftswift_backends.base import Backend, default_device
    from ftswift_backends.native import DdpBackend, FsdpBackend
    from ftswift_backends.zero import ZeroBackend

    device = default_device(use_cpu=engine.use_cpu, index=ranks.local_rank if ranks.size > 1 else None)
    if engine.deepspeed_config is not None:
        return ZeroBackend(device, ranks, engine.deepspeed_config)
    if engine.kind == "fsdp":
        return FsdpBackend(device, ranks, engine.shard_group_size)
    return DdpBackend(device, ranks) if ranks.size > 1 else Backend(device)


def engine_scope(engine: Engine) -> AbstractContextManager[None]:
    """Hides DeepSpeed from a run that does not use it, and cleans up after one that does.

    Enter it after the Trainer is imported, since that import decides for good whether DeepSpeed exists.
    """
    return _without_deepspeed() if engine.deepspeed_config is None else _cleaning_up_after_deepspeed()


@contextmanager
def _without_deepspeed() -> Iterator[None]:
    """Keeps accelerate from importing DeepSpeed, which takes seconds and fails without a CUDA compiler."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault("deepspeed", None)  # Python's mark for a module that is not to be found
    try:
        yield
    finally:
        if modules["deepspeed"] is None:
            del modules["deepspeed"]


@contextmanager
def _cleaning_up_after_deepspeed() -> Iterator[None]:
    """Turns DeepSpeed off afterwards: transformers leaves it on for every later model and Trainer in the process."""
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    try:
        with warnings.catch_warnings():
            # DeepSpeed uses names that torch has deprecated, and would say so at every step.
            warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
            yield
    finally:
        unset_hf_deepspeed_config()
        os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)


def _check_installed(engine: Engine) -> Engine:
    if engine.deepspeed_config is not None and not is_engine_installed("deepspeed"):
        raise BackendError("--deepspeed needs deepspeed. Run: pip install deepspeed  (ftswift's extra 'deepspeed').")
    if engine.is_xla and not is_engine_installed("xla"):
        raise BackendError(
            f"{engine.name} needs torch_xla, which needs its own torch. In a new environment, run: "
            "pip install torch==2.9.0 torch_xla==2.9.0  (ftswift's extra 'xla')."
        )
    if engine.kind == "torchacc" and not has_torchacc():
        logger.warning("TorchAcc is not installed, so the run uses plain XLA.")
        return replace(engine, kind="xla")
    return engine


def has_torchacc() -> bool:
    """Tells whether the real TorchAcc is installed, and not the unrelated PyPI package of that name.

    It looks at files, because importing TorchAcc changes torch.
    """
    spec = find_spec("torchacc")
    folders = spec.submodule_search_locations if spec else None
    return any(os.path.isfile(f"{folder}/accelerate.py") for folder in folders or ())  # noqa: PTH113


def _disable_xla() -> None:
    """Keeps transformers and accelerate from taking the XLA device, as they do wherever torch_xla is installed."""
    if "accelerate" in sys.modules and os.environ.get("USE_TORCH_XLA", "1").lower() in TRUE_WORDS:
        raise BackendError("transformers has already chosen XLA. Add --backend xla, or set USE_TORCH_XLA=0.")
    os.environ["USE_TORCH_XLA"] = "0"


def _start_process_group(engine: Engine, rank_info: RankInfo) -> None:
    import torch

    from ftswift_backends.base import default_device

    if torch.distributed.is_initialized():
        return
    if engine.kind == "torchacc":
        from ftswift_backends.torchacc import process_group_backend_name

        process_group_backend = process_group_backend_name()
    else:
        device = default_device(use_cpu=engine.use_cpu, index=rank_info.local_rank)
        if device.type != "cpu":
            if rank_info.local_rank >= (count := torch.accelerator.device_count()):
                raise BackendError(
                    f"Process {rank_info.local_rank} of this machine sees only {count} {device.type} device(s). "
                    "Start one process for each, and let each see all of them (with Slurm, --gpus-per-node)."
                )
            torch.accelerator.set_device_index(device)
        process_group_backend = engine.process_group_backend or torch.distributed.get_default_backend_for_device(device)
        if not torch.distributed.is_backend_available(process_group_backend):
            raise BackendError(f"--ddp_backend {process_group_backend} is not in this build of torch; leave it out.")
    torch.distributed.init_process_group(process_group_backend, timeout=timedelta(seconds=engine.collective_timeout))


def _env_flag(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in TRUE_WORDS
