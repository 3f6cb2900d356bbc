"""A folder of tensors that several ranks wrote, with `torch.distributed.checkpoint`'s writer and reader.

torch keeps its index in a pickle, which its reader loads without limits and which differs between its versions. Ours is
JSON, and the chunks are read with `weights_only`. See docs/checkpoint-format.md.
"""

import json
import pickle
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from typing_extensions import override

from ftswift.storage.file_names import SHARD_INDEX
from ftswift.utils.errors import InputError
from ftswift.utils.json_files import read_json
from ftswift_backends.shards import LocalShard, ShardReader

# torch's writer keeps a host copy of all that goes into a file until the file is complete.
FILE_BYTES = 2**30


@dataclass(frozen=True)
class Chunk:
    """`count` elements of a flattened tensor from `start` on, stored in `length` bytes at `offset` of a file.

    The fields are keys of the index, and the last three have the names that torch's reader looks for.
    """

    start: int
    count: int
    relative_path: str
    offset: int
    length: int
    transform_descriptors = None


def write_chunks(shards: Mapping[str, LocalShard], folder: Path, rank: int) -> dict[str, Chunk]:
    """Writes and flushes one rank's files, and returns where each shard that is not empty went."""
    folder.mkdir(parents=True, exist_ok=True)
    # Without copy-ahead, the writer makes no CUDA stream, which in a new thread would be on the first GPU.
    writer, planner = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0), _SavePlanner(shards)
    chunks = {}
    for number, names in enumerate(_split_into_files(shards)):
        plans = [dcp.SavePlan([])] * rank + [dcp.SavePlan([_write_item(name, shards[name]) for name in names])]
        results = writer.write_data(writer.prepare_global_plan(plans)[rank], planner).wait()
        file = f"rank{rank:05}-{number:03}.distcp"
        (folder / results[0].storage_data.relative_path).rename(folder / file)
        for result in results:
            shard, place = shards[result.index.fqn], result.storage_data
            chunks[result.index.fqn] = Chunk(shard.start, len(shard.values), file, place.offset, place.length)
    return chunks


def write_index(
    shards: Mapping[str, LocalShard], chunks_by_rank: Iterable[Mapping[str, Chunk]], folder: Path, **more: Any
) -> None:
    """Writes the folder's index, once every rank has written its chunks. `more` are further keys."""
    tensors, chunks_by_rank = {}, list(chunks_by_rank)
    for name, shard in shards.items():
        chunks = sorted((each[name] for each in chunks_by_rank if name in each), key=lambda chunk: chunk.start)
        if not _covers(chunks, shard.shape):
            raise RuntimeError(f"The ranks' shards of {name} do not add up to its shape, so nothing is saved.")
        dtype = str(shard.values.dtype).removeprefix("torch.")
        tensors[name] = {"shape": shard.shape, "dtype": dtype, "chunks": list(map(asdict, chunks))}
    (folder / SHARD_INDEX).write_text(json.dumps({**more, "tensors": tensors}) + "\n", encoding="utf-8")


@dataclass
class ChunkedTensor(ShardReader):
    """One tensor of such a folder. Reading a range opens only the chunks that overlap it."""

    folder: Path
    name: str
    shape: torch.Size
    dtype: torch.dtype
    chunks: list[Chunk]

    @override
    def read_range(self, start: int, values: Tensor) -> None:
        stored = dcp.TensorStorageMetadata(
            TensorProperties(self.dtype),
            torch.Size([self.shape.numel()]),
            [_range(chunk.start, chunk.count) for chunk in self.chunks],
        )
        wanted = [_range(start, len(values))] if len(values) else []
        reader = dcp.FileSystemReader(self.folder)
        places = {MetadataIndex(self.name, [chunk.start]): chunk for chunk in self.chunks}
        reader.set_up_storage_reader(dcp.Metadata({self.name: stored}, storage_data=places), is_coordinator=False)
        plan = dcp.LoadPlan(create_read_items_for_chunk_list(self.name, stored, wanted))
        try:
            reader.read_data(plan, _LoadPlanner(values)).wait()
        except (OSError, RuntimeError, EOFError, AssertionError, TypeError, pickle.UnpicklingError) as error:
            raise InputError(
                f"{self.name} cannot be read from {self.folder}: a file there is missing, damaged, or holds more "
                "than a tensor. ftswift checkpoints --verify shows which checkpoints are intact."
            ) from error


class ShardFolder(dict[str, ChunkedTensor]):
    """Maps names to the tensors of one such folder."""

    index: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Reads the folder's index, and refuses one that leaves gaps or names a file elsewhere."""
        found = cls()
        found.index = read_json(folder / SHARD_INDEX)
        try:
            for name, entry in found.index["tensors"].items():
                shape, dtype = torch.Size(entry["shape"]), getattr(torch, entry["dtype"])
                chunks = [Chunk(**chunk) for chunk in entry["chunks"]]
                is_inside = all(Path(chunk.relative_path).name == chunk.relative_path for chunk in chunks)
                if not (isinstance(dtype, torch.dtype) and is_inside and _covers(chunks, shape)):
                    raise ValueError(name)
                found[name] = ChunkedTensor(folder, name, shape, dtype, chunks)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{folder / SHARD_INDEX} is damaged. Name another checkpoint.") from error
        return found


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, shards: Mapping[str, LocalShard]) -> None:
        super().__init__()
        self._shards = shards

    @override
    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self._shards[index.fqn].values


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self._values = values

    @override
    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._values


def _split_into_files(shards: Mapping[str, LocalShard]) -> Iterator[list[str]]:
    names: list[str] = []
    size = 0
    for name, shard in shards.items():
        if names and size + shard.values.nbytes > FILE_BYTES:
            yield names
            names, size = [], 0
        if len(shard.values):
            names.append(name)
            size += shard.values.nbytes
    if names:
        yield names


def _write_item(name: str, shard: LocalShard) -> dcp.WriteItem:
    data = TensorWriteData(
        _range(shard.start, len(shard.values)), TensorProperties(shard.values.dtype), torch.Size([shard.shape.numel()])
    )
    return dcp.WriteItem(MetadataIndex(name, [shard.start]), WriteItemType.SHARD, tensor_data=data)


def _range(start: int, count: int) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size([start]), torch.Size([count]))


def _covers(chunks: list[Chunk], shape: torch.Size) -> bool:
    ends = [0, *(chunk.start + chunk.count for chunk in chunks)]
    return ends == [*(chunk.start for chunk in chunks), shape.numel()]
