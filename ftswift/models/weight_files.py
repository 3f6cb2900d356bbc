"""Reads weight files one tensor at a time, without loading a model."""

import json
import pickle
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ftswift.storage.file_names import WEIGHTS_INDEX
from ftswift.utils.errors import InputError
from ftswift.utils.permissions import require_readable

DTYPE_CODES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8},
    **{"BOOL": torch.bool, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
}
SAMPLED_MATRICES, SAMPLED_VALUES = 12, 16


@dataclass(frozen=True)
class StoredTensor:
    """A stored tensor has a name, shape and dtype, and its values stay on disk until they are read."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    file: Path
    loaded: Tensor | None = None
    """The values of a tensor from a `.bin` file, which cannot be read in parts."""
    dequantize: Callable[[], Tensor] | None = None
    """Computes the values of a tensor that is stored quantized, perhaps in a wider dtype than `dtype`."""

    def read(self) -> Tensor:
        """Reads the tensor, reopening the file each time: all that is read through one mapping stays in memory."""
        if self.dequantize is not None:
            return self.dequantize()
        if self.loaded is not None:
            return self.loaded
        with safe_open(self.file, "pt") as file:
            return file.get_tensor(self.name)

    def first_values(self, count: int) -> Tensor:
        """Reads the first `count` values of a matrix's first row, as fp32."""
        with safe_open(self.file, "pt") as file:
            return file.get_slice(self.name)[:1][0, :count].float()


class StoredWeights(dict[str, StoredTensor]):
    """Maps tensor names to the stored tensors of one or more files."""

    @classmethod
    def from_model_folder(cls, folder: Path) -> Self:
        """Lists a model's tensors. The result is empty for a model that is not in safetensors files."""
        if (folder / "model.safetensors").is_file():
            return cls.from_files([folder / "model.safetensors"])
        if not (index := folder / WEIGHTS_INDEX).is_file():
            return cls()
        try:
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{index} is damaged. Download or copy the model again.") from error
        return cls.from_files(folder / shard for shard in shards)

    @classmethod
    def from_files(cls, files: Iterable[Path]) -> Self:
        """Lists the tensors in safetensors or `.bin` files."""
        found = cls()
        for path in files:
            require_readable(path)
            try:
                found.update(_list_safetensors(path) if path.suffix == ".safetensors" else _list_pickle(path))
            except OSError as error:
                raise InputError(f"{path} is missing or unreadable. Download or copy it again.") from error
            except (SafetensorError, KeyError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
                raise InputError(
                    f"{path} is damaged or is not a file of tensors. Download or copy it again."
                ) from error
        return found

    def count(self) -> int:
        """Returns the number of elements in all tensors."""
        return sum(torch.Size(stored.shape).numel() for stored in self.values())

    def dominant_dtype(self) -> torch.dtype:
        """Returns the dtype that most elements have."""
        sizes: dict[torch.dtype, int] = {}
        for stored in self.values():
            sizes[stored.dtype] = sizes.get(stored.dtype, 0) + torch.Size(stored.shape).numel()
        return max(sizes, key=sizes.__getitem__, default=torch.float32)


def sample_stored_weights(folder: Path) -> dict[str, list[float]]:
    """Returns a few values from about a dozen matrices, by which a run later recognizes its base model."""
    stored = StoredWeights.from_model_folder(folder)
    matrices = sorted(
        name
        for name, tensor in stored.items()
        if len(tensor.shape) == 2
        and tensor.dtype.is_floating_point
        and tensor.dtype.itemsize > 1
        and f"{name}.absmax" not in stored  # not a quantized one
    )
    chosen = matrices[:: max(len(matrices) // SAMPLED_MATRICES, 1) | 1]  # odd, so as not to pick one kind of layer
    return {name: stored[name].first_values(SAMPLED_VALUES).tolist() for name in chosen}


def find_changed_weight(sample: Mapping[str, list[float]], stored: StoredWeights) -> str | None:
    """Returns the name of a sampled matrix whose stored values differ, or None.

    The same weights in another precision, or without their names' first part, do not differ.
    """
    for name, values in sample.items():
        same_suffix = (
            tensor for tensor in stored.values() if tensor.name.endswith(f".{name}") or name.endswith(f".{tensor.name}")
        )
        found = stored.get(name) or next(same_suffix, None)
        if found is not None and len(found.shape) == 2 and found.dtype.is_floating_point and not found.dequantize:
            now, before = found.first_values(len(values)), torch.tensor(values)
            if now.shape != before.shape or not torch.allclose(now, before, rtol=1e-2, atol=1e-6):
                return name
    return None


def _list_safetensors(path: Path) -> dict[str, StoredTensor]:
    with safe_open(path, "pt") as file:
        slices = {name: file.get_slice(name) for name in file.offset_keys()}
        return {
            n: StoredTensor(n, tuple(part.get_shape()), DTYPE_CODES[part.get_dtype()], path)
            for n, part in slices.items()
        }


def _list_pickle(path: Path) -> dict[str, StoredTensor]:
    state = torch.load(path, map_location="cpu", weights_only=True)
    if not isinstance(state, Mapping) or not all(isinstance(tensor, Tensor) for tensor in state.values()):
        raise pickle.UnpicklingError("it is not tensors by name")
    return {name: StoredTensor(name, tuple(tensor.shape), tensor.dtype, path, tensor) for name, tensor in state.items()}
