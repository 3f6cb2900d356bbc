"""Describing this machine for a bug report (`ftswift env`). Nothing here shows a token."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from importlib.util import find_spec

import psutil

from ftswift.utils.disk_space import format_size
from ftswift.utils.errors import one_line
from ftswift_backends.choice import has_torchacc
from ftswift_hub import HubError, open_hub
from ftswift_hub.base import TITLES
from ftswift_hub.reachability import PROBE_SECONDS, call_with_timeout

PACKAGES = (
    *("ftswift", "torch", "transformers", "accelerate", "peft", "safetensors", "tokenizers", "huggingface_hub"),
    *("modelscope-hub", "numpy", "pyarrow", "bitsandbytes", "deepspeed", "torch_xla", "triton", "gguf"),
)
VARIABLES = (
    *("USE_HF", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_XET", "FTSWIFT_CACHE", "FTSWIFT_CACHE_SIZE", "FTSWIFT_DEFAULTS"),
    *("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"),
    *("NPROC_PER_NODE", "NNODES", "NODE_RANK", "PJRT_DEVICE", "USE_TORCHACC", "USE_TORCH_XLA"),
)
ADDRESSES = ("HF_ENDPOINT", "MODELSCOPE_ENDPOINT")
"""Their values are not shown, since an address may hold a password."""


def describe_environment() -> dict[str, dict[str, str]]:
    """Returns the system, packages, devices, backends, hub logins and variables, as sections of names and values."""
    with ThreadPoolExecutor() as pool:
        logins = dict(zip(TITLES.values(), pool.map(_login, TITLES), strict=True))
    variables = {name: os.environ[name] for name in VARIABLES if name in os.environ}
    return {
        "System": {"Python": platform.python_version(), "platform": platform.platform()},
        "Packages": {name: _version(name) for name in PACKAGES},
        "Devices": _devices(),
        "Backends": _backends(),
        "Hubs": logins,
        "Variables": variables | {name: "(set)" for name in ADDRESSES if name in os.environ},
    }


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _devices() -> dict[str, str]:
    host = f"{psutil.cpu_count()} cores, {format_size(psutil.virtual_memory().total)} of memory"
    try:
        import torch

        devices = {"cpu": f"{host}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"}
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            devices[f"cuda:{index}"] = f"{gpu.name}, {format_size(gpu.total_memory)}, CUDA {torch.version.cuda}"
        if not torch.cuda.device_count():
            devices["cuda"] = "no device" if torch.version.cuda else "not in this build of torch"
        if torch.backends.mps.is_available():
            devices["mps"] = "available"
    except (ImportError, OSError, RuntimeError) as error:  # a broken install is what a report may be about
        return {"cpu": host, "torch": f"is installed, but loading it failed: {one_line(error)}"}
    return devices


def _backends() -> dict[str, str]:
    """Says which engines are installed, without importing them, which takes seconds and changes torch."""
    needs = {"DDP and FSDP2": "torch", "DeepSpeed": "deepspeed", "XLA": "torch_xla"}
    found = {name: "available" if find_spec(package) else f"needs {package}" for name, package in needs.items()}
    return found | {"TorchAcc": found["XLA"] if has_torchacc() else "needs torchacc"}


def _login(name: str) -> str:
    """Describes the login on a hub, which is asked only if there is a token for it."""
    try:
        hub = open_hub(name)
        if not hub.token:
            return f"not logged in (set {hub.token_variable})"
    except HubError as error:
        return str(error)
    try:
        return f"logged in as {call_with_timeout(PROBE_SECONDS, hub.title, hub.username)}"
    except HubError as error:
        return f"a token is set. {error}"
