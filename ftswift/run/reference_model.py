"""Choosing a run's reference model, and keeping no more of it than the run needs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from accelerate.utils.memory import clear_device_cache
from safetensors.torch import load, save
from torch import Tensor, nn
from typing_extensions import override

from ftswift.arguments.base import Arguments
from ftswift.arguments.model import LoraOptions
from ftswift.arguments.rlhf import REFERENCE_FLAGS
from ftswift.fast.path import build_tuned_path
from ftswift.objectives.base import Policy
from ftswift.objectives.batch import StepBatch
from ftswift.objectives.reference import FrozenReference, ReferenceObjective
from ftswift.run.context import RunContext
from ftswift.run.frozen_model import FrozenModel
from ftswift.run.reference_cache import CachedReference
from ftswift.storage.file_names import ROWS_FOLDER
from ftswift.storage.lookup import resolve_model_folder
from ftswift.trainer.policy import ModelPolicy
from ftswift.utils.durable_writes import write_bytes_atomically
from ftswift_backends.base import Backend

logger = logging.getLogger(__name__)


def named_reference(args: Arguments) -> FrozenModel:
    """Returns the reference as far as the flags name one."""
    return FrozenModel("reference", args.ref_model, args.ref_model_revision, args.ref_adapters, "--ref_adapters")


@dataclass(frozen=True)
class ReferenceSetup:
    """Sets up the reference: the model as the run starts, unless the flags name another.

    It comes before the policy loads, so that another model has gone by then, or counts in the token budget.
    """

    run: RunContext
    temperature: float = 1.0

    def attach_cache(self, objective: ReferenceObjective) -> None:
        """Gives an objective over fixed rows their reference log-probabilities, each computed once."""
        args, ranks = self.run.inputs.args, self.run.backend.ranks
        objective.reference = cache = CachedReference(objective, ranks, is_stream=args.streaming)
        if args.streaming or self._is_policy_without_adapter:
            cache.frozen = self.frozen()
            return
        self._begin()
        if self._is_resumed:  # its cache lacks only rows that a newer release labels differently
            cache.on_begin = lambda _: self._precompute_apart(cache) if cache.lacks_any(self.run.datasets) else None
        elif self._is_starting_policy:
            cache.on_begin = partial(self._precompute, cache)
        else:
            self._precompute_apart(cache)

    def frozen(self) -> FrozenReference:
        """Returns a reference that can score any rows, in any step."""
        self._begin()
        if self._is_policy_without_adapter:
            return FrozenReference()
        run, file = self.run, self.run.folder / ROWS_FOLDER / f"{Path(self.run.run_id).name}.reference"
        if self._is_starting_policy and run.inputs.args.sft_type == "lora" and not run.backend.shards_weights:
            saved = run.backend.ranks.on_main_process(lambda: file.read_bytes() if file.is_file() else None)
            if saved or not self._is_resumed:
                return StartingAdapter(file if run.backend.ranks.is_main_process else None, saved and load(saved))
        return OtherModel(self._load())

    def _begin(self) -> None:
        """Pins a new run's reference. A resume may name its new place, and needs none that it does not load."""
        run, args, earlier = self.run, self.run.inputs.args, self.run.inputs.inherited.resumed_record
        if earlier is None or any(getattr(args, name) != earlier.flags.get(name) for name in REFERENCE_FLAGS):
            self._model.pin(run)
        logger.info("Reference: %s.", " with ".join(filter(None, (args.ref_model or args.model, self._checkpoint))))

    @property
    def _is_resumed(self) -> bool:
        return self.run.inputs.inherited.resumed_record is not None

    @property
    def _checkpoint(self) -> str | None:
        """The adapter or full checkpoint that the reference takes its weights from."""
        args = self.run.inputs.args
        return args.ref_adapters or (None if args.ref_model else self.run.inputs.inherited.parent)

    @property
    def _model(self) -> FrozenModel:
        named = named_reference(self.run.inputs.args)
        if self._checkpoint == named.checkpoint:
            return named
        return replace(named, checkpoint=self._checkpoint, checkpoint_flag="The reference is the run's start,")

    @property
    def _has_same_base(self) -> bool:
        args = self.run.inputs.args
        return not args.ref_model or (args.ref_model, args.ref_model_revision) == (args.model, args.model_revision)

    @property
    def _is_policy_without_adapter(self) -> bool:
        args = self.run.inputs.args
        keeps_base = args.sft_type == "lora" and not args.group(LoraOptions).modifies_base_weights
        return keeps_base and self._has_same_base and self._checkpoint is None

    @property
    def _is_starting_policy(self) -> bool:
        named, parent = self._checkpoint, self.run.inputs.inherited.parent
        if named and (folder := Path(named).expanduser()).is_dir():
            named = str(resolve_model_folder(folder).resolve())
        return self._has_same_base and named == parent

    def _precompute(self, cache: CachedReference, model: Policy) -> None:
        is_causal = not self.run.data.preprocessor.config.is_encoder_decoder
        cache.precompute(model.logprobs, self.run.datasets, self.run.collate, causal=is_causal)

    def _precompute_apart(self, cache: CachedReference) -> None:
        self._precompute(cache, self._load())
        clear_device_cache(garbage_collection=True)

    def _load(self) -> ModelPolicy:
        run, args, alone = self.run, self.run.inputs.args, Backend(self.run.backend.device)
        named = self._model
        if self._is_resumed or self._checkpoint != args.ref_adapters:  # or else it was checked with the data
            run.backend.ranks.main_process_first(partial(named.check, run.inputs, run.data))
        if self._is_resumed:
            named.pin(run)
        model = named.load(run)
        with run.autocast():
            path = build_tuned_path(
                *(model, args.swift_options(), run.training_args, alone),
                sample_rows=[run.data.examples[0]["input_ids"]],
                longest_row=run.data.longest_row,
                vision=run.data.preprocessor.vision,
            )
        return ModelPolicy.for_frozen_model(model, alone, path, run.autocast, self.temperature)


@dataclass(frozen=True)
class OtherModel(FrozenReference):
    """A second model, which stays in memory."""

    model: ModelPolicy

    @override
    def __call__(self, batch: StepBatch, policy: Policy) -> Tensor:
        return self.model.logprobs(batch)


class StartingAdapter(FrozenReference):
    """A frozen copy of the adapter as the run started, which takes the live one's place for a pass.

    The run's folder keeps it, since the checkpoint that it came from may be gone by a resume.
    """

    def __init__(self, file: Path | None, weights: Any) -> None:
        self._file, self._weights = file, weights

    def begin_training(self, policy: Any) -> None:
        """Copies the weights of a new run, before its first step."""
        live = {name: weight for name, weight in policy.model.named_parameters() if weight.requires_grad}
        if not self._weights:
            self._weights = {name: weight.detach().to("cpu", copy=True) for name, weight in live.items()}
            if self._file is not None:
                self._file.parent.mkdir(parents=True, exist_ok=True)
                write_bytes_atomically(self._file, save(self._weights))
        self._copies = {weight: self._weights[name].to(weight) for name, weight in live.items()}

    def __call__(self, batch: StepBatch, policy: Policy) -> Tensor:
        """Returns the batch's log-probabilities under the copy."""
        with _swapped(self._copies):
            return policy.logprobs(batch)


@contextmanager
def _swapped(copies: dict[nn.Parameter, Tensor]) -> Iterator[None]:
    live = {weight: weight.data for weight in copies}
    try:
        for weight, copy in copies.items():
            weight.data = copy
        yield
    finally:
        for weight, data in live.items():
            weight.data = data
