"""What goes into a checkpoint, beside and around the Trainer's own files."""

import json
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel

from ftswift import compat
from ftswift.checkpoint.finding import ADAPTER_CONFIG
from ftswift.checkpoint.record import RunRecord, read_json

StateDict = dict[str, Tensor]


@dataclass(frozen=True, kw_only=True)
class CheckpointWriter:
    use_cache: bool | None = None
    """The model's own setting, which the Trainer turns off for training."""
    record: RunRecord | None = None
    base_reference: tuple[str, str | None] | None = None
    """The base model's name and revision for stock PEFT. Written in afterwards: given a hub id, PEFT
    would call the hub during every save."""

    def write(
        self,
        trainer: Any,
        folder: Path,
        state_dict: StateDict | None,
        save: Callable[[StateDict | None], None],
    ) -> None:
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        if state_dict is None and not isinstance(model, PreTrainedModel | PeftModel):
            state_dict = _untied_state(trainer.model)
        with (
            compat.without_progress_bars(),
            compat.meanwhile(trainer.args, "hub_token", None),  # the arguments are pickled whole
            nullcontext() if self.use_cache is None else compat.meanwhile(model.config, "use_cache", self.use_cache),
        ):
            save(state_dict)
        if not trainer.args.should_save:
            return
        if self.record is not None:
            self.record.write(folder)
        if self.base_reference is not None and (folder / ADAPTER_CONFIG).is_file():
            name, revision = self.base_reference
            config = read_json(folder / ADAPTER_CONFIG) | {
                "base_model_name_or_path": name,
                "revision": revision,
            }
            (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _untied_state(model: nn.Module) -> StateDict:
    """safetensors refuses tensors that share memory."""
    state, seen = {}, set()
    for name, tensor in model.state_dict().items():
        storage = tensor.untyped_storage().data_ptr()
        state[name] = (tensor.clone() if storage in seen else tensor).contiguous()
        seen.add(storage)
    return state
