"""The state of the random number generators."""

import random
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.trainer_pt_utils import safe_globals

from ftswift.storage.file_names import RNG_FILE


def get_host_rng_state() -> dict[str, Any]:
    """In plain values, fit for JSON."""
    kind, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": [kind, np.asarray(keys).tolist(), *rest],
        "torch": torch.get_rng_state().numpy().tobytes().hex(),
    }


def set_host_rng_state(saved: dict[str, Any]) -> None:
    version, keys, gauss = saved["python"]
    random.setstate((version, tuple(keys), gauss))
    np.random.set_state(tuple(saved["numpy"]))
    torch.set_rng_state(torch.frombuffer(bytearray.fromhex(saved["torch"]), dtype=torch.uint8))


def from_any_numpy() -> AbstractContextManager[None]:
    """NumPy 2 moved the function that rebuilds a saved array, and transformers allows only the installed name."""
    rebuild = np.empty(0).__reduce__()[0]
    assert callable(rebuild)
    names = ("numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct")
    return torch.serialization.safe_globals([(rebuild, name) for name in names])


def load_if_saved_otherwise(folder: Path, ranks: int, device: torch.device) -> bool:
    """From another number of ranks or kind of device, only the leader's host generators carry over."""
    per_rank = sorted(folder.glob("rng_state_*.pth"))
    file = next(iter(per_rank), folder / RNG_FILE)
    if not file.is_file() or ((len(per_rank) or 1) == ranks and device.type == "cpu"):
        return False
    with safe_globals():
        saved = torch.load(file, weights_only=True)
    if (len(per_rank) or 1) == ranks and (device.type in saved or device.type == "mps"):
        return False
    random.setstate(saved["python"])
    np.random.set_state(saved["numpy"])
    torch.set_rng_state(saved["cpu"])
    return True
