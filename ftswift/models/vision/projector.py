"""Reads and writes `mm_projector.bin`: a projector's weights under the names that LLaVA gives them.

A projector-only checkpoint is otherwise a PEFT adapter without LoRA layers, so resuming, pushing and merging need no
code of their own.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ftswift.models.vision.parts import find_module
from ftswift.models.weight_files import StoredWeights
from ftswift.storage.file_names import PROJECTOR_FILE
from ftswift.storage.lookup import find_checkpoint
from ftswift.utils.errors import InputError
from ftswift_backends.base import Backend, full_shape

FLAG = "--pretrain_mm_mlp_adapter"
PREFIX, TOKEN_ROWS = "model.mm_projector.", "model.embed_tokens.weight"
LAYER_NUMBERS = {"linear_1": "0", "linear_2": "2"}


def write_projector(adapter: Mapping[str, Tensor], projector: str, folder: Path) -> None:
    """Writes `mm_projector.bin` into `folder`, from the tensors that PEFT saved."""
    weights = {}
    for name, tensor in adapter.items():
        if inner_name := name.partition(f".{projector}.")[2]:
            weights[_stored_name(inner_name)] = tensor
        elif name.endswith("trainable_tokens_delta") and "lm_head" not in name:
            weights[TOKEN_ROWS] = tensor
    torch.save(weights, folder / PROJECTOR_FILE)


def read_projector(location: str, *, with_tokens: bool) -> StoredWeights:
    """Opens the projector weights in a file, checkpoint or run. `with_tokens` is `--use_im_start_end`."""
    path = Path(location).expanduser()
    if path.is_dir():
        has_run = not (path / PROJECTOR_FILE).is_file() and any(path.glob(f"checkpoint-*/{PROJECTOR_FILE}"))
        path = (find_checkpoint(location).folder if has_run else path) / PROJECTOR_FILE
    if not path.is_file():
        raise InputError(f"{FLAG}: there is no {path}. Name a run that had --tune_mm_mlp_adapter, or its file.")
    stored = StoredWeights.from_files([path])
    if not any(name.startswith(PREFIX) for name in stored):
        raise InputError(f"{FLAG}: {path} has no tensor named {PREFIX}*. Name an {PROJECTOR_FILE}.")
    if TOKEN_ROWS in stored and not with_tokens:
        raise InputError(f"{FLAG}: {path} was trained with --use_im_start_end; add that flag.")
    return stored


def load_projector(model: Any, projector: str, stored: StoredWeights, token_ids: list[int], backend: Backend) -> None:
    """Copies stored projector weights into the model. `token_ids` are those of the image start and end tokens."""
    weights = {_stored_name(name): weight for name, weight in find_module(model, projector).named_parameters()}
    embeddings = model.get_input_embeddings().weight
    expected = {name: tuple(full_shape(weight)) for name, weight in weights.items()}
    found = {name: tensor.shape for name, tensor in stored.items() if name != TOKEN_ROWS}
    if name := next((name for name in (*expected, *found) if expected.get(name) != found.get(name)), None):
        raise InputError(
            f"{FLAG} does not fit this model: {name} is {found.get(name, 'absent')} there, and "
            f"{expected.get(name, 'absent')} here. Give the first stage's --model."
        )
    for name, weight in weights.items():
        backend.assign(weight, stored[name].read())
    if TOKEN_ROWS in stored:  # LLaVA itself saves the whole embedding matrix, which ends with these
        embeddings.data[token_ids] = stored[TOKEN_ROWS].read()[-len(token_ids) :].to(embeddings)


def _stored_name(name: str) -> str:
    layer, dot, rest = name.partition(".")
    return PREFIX + LAYER_NUMBERS.get(layer, layer) + dot + rest
