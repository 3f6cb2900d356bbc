"""Keeps the base's weights that transformers skips on loading, such as a multi-token prediction head.

Other programs serve with them. They go into a file of their own, which a full checkpoint's index lists.
"""

import logging
import math
import re
from pathlib import Path
from typing import Any

from torch import Tensor

from ftswift.models.quantized_files import dequantized_weights
from ftswift.models.source import ModelSource
from ftswift.models.weight_files import StoredWeights
from ftswift.models.weight_writer import write_index
from ftswift.storage.file_names import UNLOADED_WEIGHTS, WEIGHTS_INDEX
from ftswift.utils.errors import InputError, one_line

logger = logging.getLogger(__name__)


def read_unloaded_weights(model: Any, source: ModelSource) -> dict[str, Tensor]:
    """Reads them from the base's files. A save goes on without them if those are gone."""
    patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None)
    if not patterns or model.config.is_encoder_decoder or not any(source.folder.glob("*.safetensors")):
        return {}
    try:
        stored, loaded = dequantized_weights(source), model.state_dict(keep_vars=True)
        names = [name for name in stored if name not in loaded and re.search("|".join(patterns), name)]
        has_weights = any(name.endswith(".weight") for name in names)  # older models list buffers there
        return {name: stored[name].read().clone() for name in names} if has_weights else {}
    except (OSError, InputError) as error:
        logger.warning("Checkpoints lack the base's weights that are not trained or loaded: %s.", one_line(error))
        return {}


def index_unloaded_weights(folder: Path) -> None:
    """Lists that file in the folder's index, once the model's other weights are there too."""
    single = folder / "model.safetensors"
    if not ((folder / UNLOADED_WEIGHTS).is_file() and (single.is_file() or (folder / WEIGHTS_INDEX).is_file())):
        return
    if single.is_file():  # loaders would take it in place of the index
        single.rename(folder / "model-00001-of-00001.safetensors")
    stored = StoredWeights.from_files(sorted(folder.glob("model-*-of-*.safetensors")))
    size = sum(math.prod(it.shape) * it.dtype.itemsize for it in stored.values())
    write_index(folder, {name: it.file.name for name, it in stored.items()}, size)
