"""Writing a model's files: the Trainer's own, completed so that stock libraries and servers load them."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors.torch import load, load_file, save_file
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ftswift.arguments.saving import ExtraSaveOptions
from ftswift.checkpoint.save import auxiliary_files
from ftswift.checkpoint.save.base_files import BaseFiles
from ftswift.checkpoint.save.eos_token import SavedEosToken
from ftswift.checkpoint.weights import StateDict, adapter_folder, adapter_weights, storage_id, trained_outside_adapters
from ftswift.data.images.processor import VisionProcessor
from ftswift.data.templates.chat_template import ChatTemplate
from ftswift.data.templates.serving_defaults import with_serving_defaults
from ftswift.models import pissa
from ftswift.models.experts import without_router_aux_loss
from ftswift.models.source import ModelSource
from ftswift.models.unloaded_weights import index_unloaded_weights, read_unloaded_weights
from ftswift.models.vision.parts import ModelParts
from ftswift.models.vision.projector import write_projector
from ftswift.storage.file_names import (
    ADAPTER_CONFIG,
    ARGUMENTS_FILE,
    EXTRA_WEIGHTS,
    RECORD_FILE,
    UNLOADED_WEIGHTS,
    WEIGHTS_INDEX,
    WEIGHTS_NAME,
)
from ftswift.storage.run_record import RunRecord
from ftswift.utils import compat
from ftswift.utils.disk_space import CheckpointSize, folder_size
from ftswift.utils.json_files import read_json
from ftswift.utils.permissions import apply_umask
from ftswift.utils.secrets import without_secrets
from ftswift_backends.base import full_shape

TOKENIZER_BYTES_PER_ENTRY = 70


@dataclass(frozen=True, kw_only=True)
class CheckpointWriter:
    """The settings of a run's saves, which hold for any model that it trains."""

    options: ExtraSaveOptions
    use_cache: bool | None = None
    """The model's own setting, which the Trainer turns off for training."""
    record: RunRecord | None = None
    source: ModelSource | None = None
    vision: VisionProcessor | None = None
    end_token: SavedEosToken | None = None

    def for_model(self, model: nn.Module, run: Path) -> "ModelWriter":
        """Finds the files that go beside this model's weights, and returns its writer."""
        base = self.source.folder if self.source else auxiliary_files.find_base_folder(model)
        additional = auxiliary_files.locate_additional_files(self.options.additional_saved_files, base, run)
        copies = auxiliary_files.inherited_files(model, base) | additional
        return ModelWriter(
            self, model, copies, auxiliary_files.base_configuration(base), BaseFiles(base) if base else None
        )


@dataclass(frozen=True)
class ModelWriter:
    """Writes one model's weights, config, tokenizer and auxiliary files."""

    settings: CheckpointWriter
    model: Any
    copies: dict[str, Path]
    base_configuration: dict[str, Any]
    base_files: BaseFiles | None

    def write(
        self, args: Any, folder: Path, state: StateDict | None, tokenizer: Any, save: Callable[[StateDict | None], None]
    ) -> None:
        """Calls the Trainer's own `_save` as `save`, then completes and corrects the files that it wrote."""
        model, use_cache = self.model, self.settings.use_cache
        if state is None and not isinstance(model, PreTrainedModel | PeftModel):
            state = _untied(model.state_dict())
        with (
            compat.without_progress_bars(),
            compat.without_tokens(args),  # the arguments are pickled whole
            nullcontext() if use_cache is None else compat.override_attr(model.config, "use_cache", use_cache),
            without_router_aux_loss(model) if self.settings.record else nullcontext(),
            self._without_resized_embeddings(),
            self._with_template_defaults(tokenizer),
        ):
            save(state)
        if not args.should_save:
            return
        if state == {}:  # the weights are written later, or in shards
            (folder / "model.safetensors").unlink(missing_ok=True)
        if isinstance(model, PeftModel):
            self._complete_adapter(folder, state)
        if self.settings.vision is not None:
            self._write_vision_files(folder, self.settings.vision)
        if not self.settings.options.save_safetensors:
            self._convert_to_bin(folder)
        elif self._unloaded_weights:
            save_file(self._unloaded_weights, folder / UNLOADED_WEIGHTS, metadata={"format": "pt"})
            index_unloaded_weights(folder)
        adapters = [adapter_folder(folder, name) for name in model.peft_config] if isinstance(model, PeftModel) else []
        written = (file for place in {folder, *adapters} for file in place.glob("*.safetensors"))
        apply_umask(file for file in written if WEIGHTS_NAME.fullmatch(file.name))
        auxiliary_files.write_configuration(folder, model, self.base_configuration, self.settings.record)
        auxiliary_files.copy_files(self.copies, folder)
        if self.settings.end_token is not None:
            self.settings.end_token.write(folder)
        if self.base_files is not None and isinstance(model, PreTrainedModel | PeftModel):
            self.base_files.restore_config(folder, type(model.config))
            if isinstance(tokenizer := getattr(tokenizer, "tokenizer", tokenizer), PreTrainedTokenizerBase):
                self.base_files.restore_tokenizer(folder, type(tokenizer))

    def write_arguments(self, args: Any, folder: Path, record: RunRecord | None) -> None:
        """Writes `training_args.bin` and `sft_args.json`, without secrets."""
        with compat.without_tokens(args):
            torch.save(args, folder / ARGUMENTS_FILE)
        if record is not None:
            record.write(folder)
        else:
            plain = without_secrets(args.to_dict())
            (folder / RECORD_FILE).write_text(json.dumps(plain, indent=2, default=str) + "\n", encoding="utf-8")

    def size(self, args: Any, tokenizer: Any, *, own_optimizer: bool = False) -> CheckpointSize:
        """Estimates a checkpoint's bytes on disk."""
        trainable = [weight for weight in self.model.parameters() if weight.requires_grad]
        saved = [*adapter_weights(self.model), *trainable] if isinstance(self.model, PeftModel) else None
        weights = {storage_id(w): _bytes(w) for w in saved or self.model.state_dict(keep_vars=True).values()}
        copied = sum(folder_size(path) if path.is_dir() else path.stat().st_size for path in self.copies.values())
        certain = sum(weights.values()) + copied
        moments = 0 if args.save_only_model else 2 * sum(map(_bytes, trainable))
        small = TOKENIZER_BYTES_PER_ENTRY * getattr(tokenizer, "vocab_size", 0)
        # Other optimizers than AdamW mostly keep less.
        keeps_moments = not own_optimizer and args.optim in ("adamw_torch", "adamw_torch_fused")
        return CheckpointSize(
            at_least=certain + moments * keeps_moments, likely=certain + moments + small, weights=certain
        )

    @cached_property
    def _unloaded_weights(self) -> StateDict:
        source = self.settings.source
        return read_unloaded_weights(self.model, source) if source and isinstance(self.model, PreTrainedModel) else {}

    @cached_property
    def _extra_names(self) -> list[str]:
        return trained_outside_adapters(self.model)

    def _without_resized_embeddings(self) -> AbstractContextManager[None]:
        """PEFT saves a grown embedding whole if it has a base to compare with. The new rows are in the adapter."""
        record = self.settings.record
        if (
            record
            and (record.new_tokens or record.image_settings().use_im_start_end)
            and isinstance(self.model, PeftModel)
        ):
            return compat.override_attr(self.model.active_peft_config, "base_model_name_or_path", "")
        return nullcontext()

    def _with_template_defaults(self, tokenizer: Any) -> AbstractContextManager[None]:
        """A whole model is served as it is saved. An adapter's template gets them when it is merged."""
        record = self.settings.record
        if record is None or isinstance(self.model, PeftModel) or not tokenizer.chat_template:
            return nullcontext()
        trained = ChatTemplate(tokenizer, record.date, record.enable_thinking, "" if self.settings.vision else None)
        return compat.override_attr(tokenizer, "chat_template", with_serving_defaults(trained, record.system).source)

    def _complete_adapter(self, folder: Path, state: StateDict | None) -> None:
        if (generation_config := getattr(self.model, "generation_config", None)) is not None:
            generation_config.save_pretrained(folder)
        weights = self.model.state_dict() if state is None and self._extra_names else state or {}
        if extra := {name: weights[name] for name in self._extra_names if name in weights}:
            save_file(_untied(extra), folder / EXTRA_WEIGHTS, metadata={"format": "pt"})
        if self.settings.source is not None:
            # Written in afterwards: given a hub id, PEFT would call the hub during every save.
            name, revision = self.settings.source.stock_reference
            config = read_json(folder / ADAPTER_CONFIG) | {"base_model_name_or_path": name, "revision": revision}
            if pissa.has_initial_weights(self.model):
                file, config = folder / "adapter_model.safetensors", pissa.to_saved_config(config)
                save_file(pissa.to_saved_state(self.model, load(file.read_bytes())), file, metadata={"format": "pt"})
            (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")

    def _write_vision_files(self, folder: Path, vision: VisionProcessor) -> None:
        vision.save(folder)
        if self.settings.record and self.settings.record.flags.get("tune_mm_mlp_adapter"):
            write_projector(
                load_file(folder / "adapter_model.safetensors"),
                str(ModelParts.of(self.model.get_base_model()).projector),
                folder,
            )

    def _convert_to_bin(self, folder: Path) -> None:
        """transformers 5 writes only safetensors, and still reads these."""
        if isinstance(self.model, PeftModel):
            files = [adapter_folder(folder, name) / "adapter_model.safetensors" for name in self.model.peft_config]
        else:
            files = [*folder.glob("model.safetensors"), *folder.glob("model-*-of-*.safetensors")]
        for file in files:
            torch.save(load_file(file), file.with_name(_bin_name(file.name)))
            file.unlink()
        for index in folder.glob(WEIGHTS_INDEX):
            content = read_json(index)
            content["weight_map"] = {name: _bin_name(shard) for name, shard in content["weight_map"].items()}
            index.with_name(_bin_name(index.name)).write_text(json.dumps(content, indent=2), encoding="utf-8")
            index.unlink()


def _bytes(tensor: torch.Tensor) -> int:
    return full_shape(tensor).numel() * tensor.element_size()


def _bin_name(name: str) -> str:
    return ("pytorch_" if name.startswith("model") else "") + name.replace(".safetensors", ".bin")


def _untied(state: StateDict) -> StateDict:
    """safetensors refuses tensors that share memory."""
    untied, seen = {}, set()
    for name, tensor in state.items():
        storage = tensor.untyped_storage().data_ptr()
        untied[name] = (tensor.clone() if storage in seen else tensor).contiguous()
        seen.add(storage)
    return untied
