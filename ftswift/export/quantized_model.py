"""Storing a model in bitsandbytes' 4-bit or 8-bit form, which transformers then loads as it is."""

import logging
import shutil
from pathlib import Path

from ftswift.arguments.export import MergeOptions
from ftswift.arguments.model import LoadOptions, QuantizationOptions
from ftswift.models.loading import DTYPES, load_model
from ftswift.models.remote_code import find_remote_code_files
from ftswift.models.source import NAMED_TEMPLATES, ModelSource
from ftswift.models.weight_files import StoredWeights
from ftswift.storage.file_names import LICENCE_FILE, PROCESSOR_FILE, TOKENIZER_FILE, WEIGHTS_NAME
from ftswift.utils import compat
from ftswift.utils.json_files import read_json, write_json
from ftswift_backends.base import default_device

logger = logging.getLogger(__name__)


def write_quantized(
    source: ModelSource, folder: Path, quantization: QuantizationOptions, options: MergeOptions
) -> None:
    """Quantizes the model into `folder`, which may be its own. Unquantized layers keep their precision."""
    stored = StoredWeights.from_model_folder(source.folder).dominant_dtype()
    dtype = options.dtype if options.dtype != "auto" else next((n for n, it in DTYPES.items() if it == stored), "bf16")
    logger.info("Quantizing to %d bits.", quantization.quantization_bit)
    model = load_model(source, LoadOptions(dtype=dtype), default_device(), quantization)
    config = read_json(source.folder / "config.json")  # in its own schema, which older servers read
    if source.folder == folder:
        for path in list(folder.iterdir()):
            if WEIGHTS_NAME.fullmatch(path.name):
                path.unlink()
    else:
        _copy_preprocessing(source.folder, folder)
    with compat.without_progress_bars():
        model.save_pretrained(folder, max_shard_size=options.shard_bytes)
    saved = read_json(folder / "config.json")
    config |= {name: saved["dtype"] for name in ("dtype", "torch_dtype") if name in config}
    write_json(folder / "config.json", config | {"quantization_config": saved["quantization_config"]})


def _copy_preprocessing(origin: Path, folder: Path) -> None:
    patterns = (TOKENIZER_FILE, PROCESSOR_FILE, LICENCE_FILE)
    names = [path.name for path in origin.iterdir() if any(pattern.fullmatch(path.name) for pattern in patterns)]
    for name in (*names, *find_remote_code_files(origin)):
        shutil.copyfile(origin / name, folder / name)
    if (origin / NAMED_TEMPLATES).is_dir():
        shutil.copytree(origin / NAMED_TEMPLATES, folder / NAMED_TEMPLATES, copy_function=shutil.copyfile)
