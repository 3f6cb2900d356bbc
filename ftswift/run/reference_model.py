"""Choosing a run's reference model, and loading it for no longer than it is needed."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache

from ftswift.arguments.model import LoadOptions, LoraOptions, ModelSourceOptions, QuantizationOptions
from ftswift.arguments.train import TrainArguments
from ftswift.data.collation import PaddingCollator
from ftswift.data.pipeline import PreparedData
from ftswift.data.preprocessor import load_tokenizer
from ftswift.fast.path import build_tuned_path
from ftswift.models.adapter import SavedAdapter, load_adapter
from ftswift.models.loading import DTYPES, load_model
from ftswift.models.source import ModelSource, locate_model
from ftswift.objectives.base import Policy
from ftswift.objectives.reference import ReferenceObjective
from ftswift.run.inputs import RunInputs
from ftswift.run.reference_cache import CachedReference
from ftswift.storage.lookup import Checkpoint, open_checkpoint, resolve_model_folder
from ftswift.trainer.policy import ModelPolicy
from ftswift.utils.errors import InputError
from ftswift_backends.base import Backend

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReferenceSetup:
    """Gives an objective its reference: the model as the run starts, unless the flags name another."""

    inputs: RunInputs
    data: PreparedData
    datasets: list[Any]
    """Those of training and validation, as the Trainer gets them."""
    backend: Backend
    dtype: str
    training_args: Any

    def attach(self, objective: ReferenceObjective) -> None:
        """Call it before the policy loads, so that another model has gone by then, or counts in the token budget."""
        args, is_new_run = self.inputs.args, self.inputs.inherited.resumed_record is None
        objective.reference = cache = CachedReference(objective, self.backend.ranks, is_stream=args.streaming)
        logger.info("Reference: %s.", " with ".join(filter(None, (args.ref_model or args.model, self._checkpoint))))
        if self._is_policy_without_adapter:
            return
        if args.streaming:
            cache.frozen = self._load()
        elif not is_new_run:  # its cache lacks only rows that a newer release labels differently
            cache.on_begin = lambda _: self._precompute_apart(cache) if cache.lacks_any(self.datasets) else None
        elif self._is_starting_policy:
            cache.on_begin = partial(self._precompute, cache)
        else:
            self._precompute_apart(cache)

    @property
    def _checkpoint(self) -> str | None:
        """The adapter or full checkpoint that the reference takes its weights from."""
        args = self.inputs.args
        return args.ref_adapters or (None if args.ref_model else self.inputs.inherited.parent)

    @property
    def _has_same_base(self) -> bool:
        args = self.inputs.args
        return not args.ref_model or (args.ref_model, args.ref_model_revision) == (args.model, args.model_revision)

    @property
    def _is_policy_without_adapter(self) -> bool:
        args = self.inputs.args
        keeps_base = args.sft_type == "lora" and not args.group(LoraOptions).modifies_base_weights
        return keeps_base and self._has_same_base and self._checkpoint is None

    @property
    def _is_starting_policy(self) -> bool:
        named, parent = self._checkpoint, self.inputs.inherited.parent
        if named and (folder := Path(named).expanduser()).is_dir():
            named = str(resolve_model_folder(folder).resolve())
        return self._has_same_base and named == parent

    def _precompute(self, cache: CachedReference, model: Policy) -> None:
        preprocessor = self.data.preprocessor
        collate = PaddingCollator(preprocessor.pad_token_id, preprocessor.vision)
        cache.precompute(model, self.datasets, collate, causal=not preprocessor.config.is_encoder_decoder)

    def _precompute_apart(self, cache: CachedReference) -> None:
        self._precompute(cache, self._load())
        clear_device_cache(garbage_collection=True)

    def _load(self) -> ModelPolicy:
        """Loads the reference as a model of its own, whole on each rank's device."""
        args, device = self.inputs.args, self.backend.device
        alone = Backend(device)
        with self.backend.loading_unsharded(self.training_args), torch.random.fork_rng():
            model = self.backend.ranks.main_process_first(self._load_weights).eval().requires_grad_(False)
            autocast = partial(torch.autocast, device.type, DTYPES[self.dtype], enabled=self.dtype != "fp32")
            with autocast():
                path = build_tuned_path(
                    *(model, args.swift_options(), self.training_args, alone),
                    sample_rows=[self.data.examples[0]["input_ids"]],
                    longest_row=self.data.longest_row,
                    vision=self.data.preprocessor.vision,
                )
        return ModelPolicy.for_frozen_model(model, alone, path, autocast)

    def _load_weights(self) -> Any:
        args = self.inputs.args
        with ExitStack() as stack:
            source, checkpoint = locate_reference(args, self._checkpoint, self.inputs.source, stack)
            tokenizer = load_tokenizer(source, checkpoint.folder if checkpoint else None)
            if tokenizer.get_vocab() != self.data.preprocessor.tokenizer.get_vocab():
                raise InputError(
                    f"The reference, {self._checkpoint or source.identity.name}, has another vocabulary than the "
                    "model in training. Give --ref_model or --ref_adapters one with the same tokens."
                )
            load = replace(args.group(LoadOptions), dtype=self.dtype)
            quantization = None if source.bitsandbytes_bits else args.group(QuantizationOptions)
            model = load_model(source, load, self.backend.device, quantization)
            if checkpoint and checkpoint.is_adapter:
                model = load_adapter(model, SavedAdapter.from_folder(checkpoint.folder))
        return model


def locate_reference(
    args: TrainArguments, location: str | None, base: ModelSource, stack: ExitStack
) -> tuple[ModelSource, Checkpoint | None]:
    """Finds the reference's weights, and holds its checkpoint for as long as `stack` is open."""
    options = args.group(ModelSourceOptions)
    if args.ref_model:
        base = locate_model(replace(options, model=args.ref_model, model_revision=args.ref_model_revision))
    if location is None:
        return base, None
    try:
        checkpoint = stack.enter_context(open_checkpoint(location))
    except InputError as error:
        cause = str(error).replace("--ckpt_dir", "--ref_adapters" if args.ref_adapters else "the run's start,")
        raise InputError(f"The reference cannot be loaded: {cause}") from error
    if not checkpoint.is_adapter:
        base = locate_model(replace(options, model=str(checkpoint.folder.resolve()), model_revision=None))
    return base, checkpoint
