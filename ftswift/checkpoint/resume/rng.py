"""Saving and restoring the state of the random number generators."""

import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.trainer_pt_utils import safe_globals

from ftswift.storage.file_names import RNG_FILE


def get_host_rng_state() -> dict[str, Any]:
    """Returns the state of Python's, NumPy's and torch's CPU generators, as JSON values."""
    kind, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": [kind, np.asarray(keys).tolist(), *rest],
        "torch": torch.get_rng_state().numpy().tobytes().hex(),
    }


def set_host_rng_state(saved: dict[str, Any]) -> None:
    """Restores what `get_host_rng_state` returned."""
    version, keys, gauss = saved["python"]
    random.setstate((version, tuple(keys), gauss))
    np.random.set_state(tuple(saved["numpy"]))
    torch.set_rng_state(torch.frombuffer(bytearray.fromhex(saved["torch"]), dtype=torch.uint8))


@contextmanager
def preserving_host_rng() -> Iterator[None]:
    """Leaves the host's generators as the block found them."""
    state = get_host_rng_state()
    try:
        yield
    finally:
        set_host_rng_state(state)


def load_rng_state(
    checkpoint: str | None, world_size: int, device: torch.device, stock_load: Callable[[str | None], None]
) -> None:
    """Loads a checkpoint's random state, even one saved with another number of ranks, device or NumPy version."""
    with _allowing_any_numpy():
        if not (checkpoint and _load_from_other_layout(Path(checkpoint), world_size, device)):
            stock_load(checkpoint)


def _allowing_any_numpy() -> AbstractContextManager[None]:
    """NumPy 2 moved the function that rebuilds a saved array, and transformers allows only the installed name."""
    rebuild = np.empty(0).__reduce__()[0]
    assert callable(rebuild)
    names = ("numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct")
    return torch.serialization.safe_globals([(rebuild, name) for name in names])


def _load_from_other_layout(folder: Path, world_size: int, device: torch.device) -> bool:
    """From another number of ranks or kind of device, only rank 0's host generators carry over."""
    per_rank = sorted(folder.glob("rng_state_*.pth"))
    file, has_same_ranks = next(iter(per_rank), folder / RNG_FILE), (len(per_rank) or 1) == world_size
    if not file.is_file() or (has_same_ranks and device.type == "cpu"):
        return False
    with safe_globals():
        saved = torch.load(file, weights_only=True)
    if has_same_ranks and (device.type in saved or device.type == "mps"):
        return False
    random.setstate(saved["python"])
    np.random.set_state(saved["numpy"])
    torch.set_rng_state(saved["cpu"])
    return True
