"""`mm_projector.bin`: a projector's weights under the names that LLaVA gives them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ftswift.models.vision.families import VisionFamily
from ftswift.models.vision.parts import module_named
from ftswift.models.weight_files import StoredWeights
from ftswift.storage.file_names import PROJECTOR_FILE
from ftswift.storage.lookup import find_checkpoint
from ftswift.utils.errors import InputError
from ftswift_backends.base import Backend, full_shape

FLAG = "--pretrain_mm_mlp_adapter"
PREFIX, TOKEN_ROWS = "model.mm_projector.", "model.embed_tokens.weight"
LAYER_NUMBERS = {"linear_1": "0", "linear_2": "2"}


def write_projector(adapter: Mapping[str, Tensor], family: VisionFamily, folder: Path) -> None:
    """From the tensors that PEFT saved."""
    weights = {}
    for name, tensor in adapter.items():
        if inside := name.partition(f".{family.projector}.")[2]:
            weights[_stored_name(inside)] = tensor
        elif name.endswith("trainable_tokens_delta") and "lm_head" not in name:
            weights[TOKEN_ROWS] = tensor
    torch.save(weights, folder / PROJECTOR_FILE)


def read_projector(location: str, *, with_tokens: bool) -> StoredWeights:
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


def load_projector(
    model: Any, family: VisionFamily, stored: StoredWeights, token_ids: list[int], backend: Backend
) -> None:
    """`token_ids` are those of the image start and end tokens."""
    weights = {_stored_name(name): weight for name, weight in module_named(model, family.projector).named_parameters()}
    table = model.get_input_embeddings().weight
    wanted = {name: tuple(full_shape(weight)) for name, weight in weights.items()}
    given = {name: each.shape for name, each in stored.items() if name != TOKEN_ROWS}
    if name := next((name for name in (*wanted, *given) if wanted.get(name) != given.get(name)), None):
        raise InputError(
            f"{FLAG} does not fit this model: {name} is {given.get(name, 'absent')} there, and "
            f"{wanted.get(name, 'absent')} here. Give the first stage's --model."
        )
    for name, weight in weights.items():
        backend.assign(weight, stored[name].read())
    if TOKEN_ROWS in stored:  # LLaVA itself saves the whole table, which ends with these
        table.data[token_ids] = stored[TOKEN_ROWS].read()[-len(token_ids) :].to(table)


def _stored_name(name: str) -> str:
    layer, dot, rest = name.partition(".")
    return PREFIX + LAYER_NUMBERS.get(layer, layer) + dot + rest
