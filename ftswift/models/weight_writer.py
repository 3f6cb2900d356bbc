"""Writing safetensors files one tensor at a time. The library's own writer needs a whole shard in memory."""

import json
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from ftswift.models.weight_files import DTYPE_CODES
from ftswift.storage.file_names import WEIGHTS_INDEX
from ftswift.utils.durable_writes import flush_file

CODES = {dtype: code for code, dtype in DTYPE_CODES.items()}
FLUSH_EVERY = 2**27


@dataclass(frozen=True)
class PlannedTensor:
    """An output tensor that is not computed yet."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    blocks: Callable[[], Iterable[Tensor]]
    """Computes its rows, in order."""

    @property
    def size(self) -> int:
        """Returns its size in bytes."""
        return torch.Size(self.shape).numel() * self.dtype.itemsize


def write_safetensors(tensors: Sequence[PlannedTensor], folder: Path, limit: int, progress: str | None = None) -> None:
    """Computes the tensors and writes them as safetensors files of about `limit` bytes, with an index if there are
    several. `progress` is the label of a progress bar to show.
    """
    shards: list[list[PlannedTensor]] = [[]]
    filled = 0
    for tensor in tensors:
        if shards[-1] and filled + tensor.size > limit:
            shards.append([])
            filled = 0
        shards[-1].append(tensor)
        filled += tensor.size
    names = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    total = sum(tensor.size for tensor in tensors)
    with tqdm(
        total=total, desc=progress, unit="B", unit_scale=True, disable=None if progress else True, leave=False
    ) as bar:
        for name, shard in zip(names if len(shards) > 1 else ["model.safetensors"], shards, strict=True):
            _write_shard(shard, folder / name, bar.update)
    if len(shards) > 1:
        places = {tensor.name: name for name, shard in zip(names, shards, strict=True) for tensor in shard}
        write_index(folder, places, total)


def write_index(folder: Path, weight_map: dict[str, str], total_size: int) -> None:
    """Writes the index that tells loaders each tensor's shard, and the bytes of all tensors."""
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    (folder / WEIGHTS_INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _write_shard(tensors: Sequence[PlannedTensor], path: Path, on_written: Callable[[int], object]) -> None:
    tensors = sorted(tensors, key=lambda tensor: -tensor.dtype.itemsize)  # so that each is aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for tensor in tensors:
        start, end = end, end + tensor.size
        header[tensor.name] = {"dtype": CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    flushes: list[Future[None]] = []
    # The disk works while the next tensors are computed.
    with path.open("wb") as file, ThreadPoolExecutor(1) as disk:
        file.write(len(text).to_bytes(8, "little") + text)
        for tensor in tensors:
            for block in tensor.blocks():
                on_written(file.write(block.reshape(-1).view(torch.uint8).numpy().data))
            if file.tell() > (len(flushes) + 1) * FLUSH_EVERY:
                flushes.append(disk.submit(flush_file, path))
    for flush in flushes:
        flush.result()
