"""Another model beside the one in training: a reference or a teacher."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch

from ftswift.arguments.model import LoadOptions, ModelSourceOptions, QuantizationOptions
from ftswift.checkpoint.resume.flag_checks import WEIGHTS_ONLY_ADVICE
from ftswift.data.cache import hash_content
from ftswift.data.pipeline import PreparedData
from ftswift.data.preprocessor import load_tokenizer
from ftswift.models.adapter import SavedAdapter, load_adapter
from ftswift.models.loading import load_model
from ftswift.models.saved_head import with_saved_head
from ftswift.models.source import ModelSource, locate_model
from ftswift.models.weight_files import sample_stored_weights
from ftswift.run.context import RunContext
from ftswift.run.inputs import RunInputs
from ftswift.storage.adapter_config import SCALE_SETTINGS
from ftswift.storage.file_names import ADAPTER_CONFIG
from ftswift.storage.lookup import Checkpoint, open_checkpoint
from ftswift.utils.errors import InputError
from ftswift.utils.json_files import read_json

OpenModel = tuple[ModelSource, Checkpoint | None]


@dataclass(frozen=True)
class FrozenModel:
    """Names a model: a base, and any adapter or checkpoint on it.

    Without a `name`, a reference has the base of the run, and a teacher the one that its adapter was trained on.
    """

    role: Literal["reference", "teacher"]
    name: str | None
    revision: str | None
    checkpoint: str | None
    checkpoint_flag: str

    def check(self, inputs: RunInputs, data: PreparedData) -> None:
        """Refuses a model that is missing, is a classifier, or has other tokens. It fetches no base's weights."""
        if not (self.name or self.checkpoint):
            return
        with self.open(inputs) as (source, checkpoint):
            what = f"The {self.role}, {self.checkpoint or source.identity.name},"
            if with_saved_head(source, checkpoint).head is not None:
                raise InputError(f"{what} is a classifier. Name a language model.")
            tokens = load_tokenizer(source, checkpoint.folder if checkpoint else None).get_vocab()
        # It may have more, as a larger model of a family can.
        if any(tokens.get(token) != index for token, index in data.preprocessor.tokenizer.get_vocab().items()):
            raise InputError(
                f"{what} has another vocabulary than the model in training. Name one with the same tokens."
            )

    def pin(self, run: RunContext) -> None:
        """Records its weights, and refuses a resume with others. Every rank must call it."""

        def opened() -> Iterator[OpenModel]:
            with self.open(run.inputs) as model:
                yield model

        pin_weights(run, self.role, opened())

    def load(self, run: RunContext) -> Any:
        """Loads it whole on each rank's device, once `check` has passed. Every rank must call it."""
        with run.backend.loading_unsharded(run.training_args), torch.random.fork_rng():
            return run.backend.ranks.main_process_first(partial(self._load, run)).eval().requires_grad_(False)

    def _load(self, run: RunContext) -> Any:
        with self.open(run.inputs) as (source, checkpoint):
            args, is_quantized = run.inputs.args, self.role == "reference" and not source.bitsandbytes_bits
            quantization = args.group(QuantizationOptions) if is_quantized else None  # as the policy's base is
            model = load_model(
                source, replace(args.group(LoadOptions), dtype=run.dtype), run.backend.device, quantization
            )
            if checkpoint and checkpoint.is_adapter:
                model = load_adapter(model, SavedAdapter.from_folder(checkpoint.folder))
        return model

    @contextmanager
    def open(self, inputs: RunInputs) -> Iterator[OpenModel]:
        """Gives the source of its base, and any checkpoint, which is held for the block."""
        with open_checkpoint(self.checkpoint, self.checkpoint_flag) if self.checkpoint else nullcontext() as checkpoint:
            name, revision = self.name, self.revision
            if checkpoint and not checkpoint.is_adapter:
                if name:
                    raise InputError(f"{self.checkpoint_flag} {self.checkpoint} is a full model; leave out {name}.")
                name = str(checkpoint.folder.resolve())
            options = replace(inputs.args.group(ModelSourceOptions), model=name, model_revision=revision)
            if checkpoint and not name and self.role == "teacher":  # which may be larger than the student
                options = checkpoint.weights_source(replace(options, use_hf=None))
            yield locate_other_model(options, self.role) if options.model else inputs.source, checkpoint


def pin_weights(run: RunContext, role: str, models: Iterable[OpenModel]) -> None:
    """Records the weights of the models in a role, and refuses a resume with others. Every rank must call it."""
    hashes = run.backend.ranks.on_main_process(lambda: [_hash_model(*model) for model in models])
    if run.frozen_models.setdefault(role, hashes) != hashes:
        raise InputError(
            f"The run to resume had its {role.replace('_', ' ')} with other weights. Name what it began with, "
            f"{WEIGHTS_ONLY_ADVICE}."
        )


def _hash_model(source: ModelSource, checkpoint: Checkpoint | None) -> str:
    """Hashes a sample of the base's weights, which are too large to read once more, and all of an adapter's."""
    source.fetch_weights()
    # Shards and .bin files cannot be sampled, so they are hashed whole.
    parts: list[Any] = [sample_stored_weights(source.folder) or Checkpoint(source.folder, None).hash_weights()]
    if checkpoint and checkpoint.is_adapter:
        config = read_json(checkpoint.folder / ADAPTER_CONFIG)
        parts += [checkpoint.hash_weights(), *(config.get(name) for name in SCALE_SETTINGS)]
    return hash_content(json.dumps(parts, sort_keys=True))


def locate_other_model(options: ModelSourceOptions, role: str) -> ModelSource:
    """Finds a model beside the one in training. An error says which, since its advice names `--model`."""
    try:
        return locate_model(options)
    except InputError as error:
        raise InputError(f"The {role} cannot be used. {error}") from error
