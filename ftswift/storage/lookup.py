"""Resolving `--ckpt_dir` to one checkpoint and the base model that it needs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import xxhash

from ftswift.arguments.model import CONTEXT_FLAGS, ModelSourceOptions, QuantizationOptions
from ftswift.storage import foreign_adapters
from ftswift.storage.checkpoint_links import follow_checkpoint_link
from ftswift.storage.checkpoint_list import SavedCheckpoint, best_checkpoint_name, list_checkpoints
from ftswift.storage.file_names import ADAPTER_CONFIG, FINAL_MODEL, MODEL_SHARDS, is_weights_file
from ftswift.storage.holds import hold_checkpoint
from ftswift.storage.hub_checkpoints import fetch_model
from ftswift.storage.lineage import Ancestor, DataFile
from ftswift.storage.manifest import HASH, hash_files
from ftswift.storage.run_record import RunRecord
from ftswift.utils.errors import InputError
from ftswift.utils.hubs import is_repo_reference
from ftswift.utils.permissions import UnreadableError, reading
from ftswift_hub import choose_hub


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint or model folder to load, with its run's record if ftswift trained it."""

    folder: Path
    record: RunRecord | None

    @property
    def is_adapter(self) -> bool:
        """Says whether it is a PEFT adapter, and not a full model."""
        return (self.folder / ADAPTER_CONFIG).is_file()

    @property
    def system(self) -> str | None:
        """Returns the system prompt that it was trained with."""
        return self.record.system if self.record else foreign_adapters.read_system_prompt(self.folder)

    @property
    def step(self) -> int | None:
        """Returns the step that it was saved at, if its manifest, its name or its record tells."""
        step = SavedCheckpoint.from_folder(self.folder).step
        return self.record.lineage.step if step is None and self.record else step

    def hash_weights(self) -> str:
        """Returns the XXH3-128 of its file of weights, or of several files' hashes. A pushed copy has the same."""
        manifest, shards = SavedCheckpoint.from_folder(self.folder).manifest, self.folder.glob(f"{MODEL_SHARDS}/*")
        names = sorted(path.relative_to(self.folder).as_posix() for path in (*self.folder.iterdir(), *shards))
        names, known = list(filter(is_weights_file, names)), manifest.files if manifest else {}
        with reading(self.folder):
            known = known | hash_files(self.folder, [name for name in names if name not in known])
        hashes = [known[name][HASH] for name in names]
        return hashes[0] if len(hashes) == 1 else xxhash.xxh3_128_hexdigest(" ".join(hashes).encode())

    def ancestry(self, name: str) -> list[Ancestor]:
        """Returns the ancestors of a run that starts from it: itself, as `name`, and then its own."""
        record = self.record
        itself = Ancestor(parent=name, weights=self.hash_weights(), step=self.step)
        if record is None:
            return [itself]
        # A record from before lineages has only the files' names.
        data = record.lineage.train_data or [DataFile(dataset=spec) for spec in record.flags.get("dataset", ())]
        return [replace(itself, run_id=record.run_id, recipe=record.recipe, train_data=data), *record.lineage.ancestors]

    def weights_source(self, given: ModelSourceOptions) -> ModelSourceOptions:
        """Returns where to load the model from: an adapter's base, or the checkpoint itself.

        The base gets the context that the adapter was trained with, unless `given` names one. Trust in remote code is
        never inherited from a file.
        """
        context = {name: getattr(given, name) for name in CONTEXT_FLAGS}
        if self.is_adapter and not given.rope_scaling:
            trained = foreign_adapters.read_context(self.folder)
            context = {name: value or trained.get(name) for name, value in context.items()}
        return replace(self._weights_location(given), **context)

    def _weights_location(self, given: ModelSourceOptions) -> ModelSourceOptions:
        trust = given.trust_remote_code
        if given.model and not self.is_adapter:
            raise InputError(f"{self.folder} is a full model, so --model has no effect; leave it out.")
        if given.model:
            return given
        if given.model_revision:
            raise InputError("--model_revision has no effect without --model; the checkpoint names its base.")
        if not self.is_adapter:
            return ModelSourceOptions(
                model=str(self.folder.resolve()), trust_remote_code=trust, check_model=given.check_model
            )
        if self.record is not None:
            hub = self.record.base_model.hub
            if hub and given.use_hf is not None and choose_hub(given.use_hf) != hub:
                raise InputError(f"--use_hf names another hub than the run's base came from ({hub}:); add --model too.")
            return self.record.base_model.as_options(trust_remote_code=trust)
        name, revision, hub = foreign_adapters.find_base_model(self.folder)
        use_hf = True if hub == "hf" and choose_hub(given.use_hf) is None else given.use_hf
        return replace(given, model=name, model_revision=revision, use_hf=use_hf)

    def quantization(self, given: QuantizationOptions, *, base_is_quantized: bool) -> QuantizationOptions:
        """Returns the quantization to load with: for an adapter, that of its training, unless the user gave one.

        A base that is stored in bitsandbytes' form needs none.
        """
        is_inherited = given.quantization_bit is None and self.is_adapter and not base_is_quantized
        return foreign_adapters.read_quantization(self.folder) if is_inherited else given


def contains_model(folder: Path) -> bool:
    """Says whether the folder has a model's or an adapter's config."""
    with reading(folder):
        return (folder / ADAPTER_CONFIG).is_file() or (folder / "config.json").is_file()


def is_sharded(folder: Path) -> bool:
    """Says whether the folder is a sharded checkpoint, which only ftswift can load."""
    return (folder / MODEL_SHARDS).is_dir()


def find_final_model(checkpoint: Path) -> Path | None:
    """Returns the run's `final-model`, if it was made from this checkpoint and its files are still as written."""
    source, final = map(SavedCheckpoint.from_folder, (checkpoint, checkpoint.absolute().parent / FINAL_MODEL))
    is_same = source.manifest and final.manifest and source.manifest.saved_at == final.manifest.saved_at
    return final.folder if is_same and not final.find_damage() else None


def best_checkpoint(run: Path) -> Path | None:
    """Returns the run's best checkpoint, as the newest intact Trainer state names it."""
    checkpoints = list_checkpoints(run)
    state = next(filter(None, (saved.try_read_state() for saved in reversed(checkpoints))), {})
    return next((saved.folder for saved in checkpoints if saved.folder.name == best_checkpoint_name(state)), None)


def resolve_model_folder(folder: Path) -> Path:
    """Returns a run's best checkpoint, else its last. Any other folder is returned as it is."""
    checkpoints = list_checkpoints(folder)
    # A Trainer script leaves its final model in the run's folder, but `sft` may have trained on since.
    if checkpoints and (not contains_model(folder) or RunRecord.read(folder)):
        return best_checkpoint(folder) or checkpoints[-1].folder
    return folder


def try_read_record(folder: Path) -> RunRecord | None:
    """Reads the folder's record, or returns None if it is missing or damaged.

    Each checkpoint has a copy, which its manifest covers.
    """
    try:
        return RunRecord.read(folder)
    except UnreadableError:
        raise
    except InputError:
        return None


def find_checkpoint(location: str) -> Checkpoint:
    """Resolves `--ckpt_dir` as `open_checkpoint` does, for a caller that has no need to hold the checkpoint."""
    with open_checkpoint(location) as checkpoint:
        return checkpoint


@contextmanager
def open_checkpoint(location: str, flag: str = "--ckpt_dir") -> Iterator[Checkpoint]:
    """Resolves `--ckpt_dir` to a checkpoint, downloading it if need be, and holds it against a live run's rotation.

    Only the weights are verified: the rest may be edited, or deleted to save space.
    """
    named = (
        fetch_model(location) if is_repo_reference(location) else Path(follow_checkpoint_link(location)).expanduser()
    )
    while named.is_dir():
        folder = resolve_model_folder(named)
        with hold_checkpoint(folder) as is_there:
            if is_there:  # or else the run has just saved a newer one
                yield _verify(folder, location, flag, is_chosen=folder != named)
                return
    raise InputError(f"{flag} {location}: no such folder. Name a run's --output_dir or one of its checkpoints.")


def _verify(folder: Path, location: str, flag: str, *, is_chosen: bool) -> Checkpoint:
    if not (is_chosen or contains_model(folder)):
        raise InputError(f"{flag} {location} holds no checkpoint. Name a run's --output_dir or a checkpoint in it.")
    if not contains_model(folder) and (named := sorted(folder.glob(f"*/{ADAPTER_CONFIG}"))):
        raise InputError(f"{folder} holds named adapters. Choose one, as in {flag} {named[0].parent}.")
    saved = SavedCheckpoint.from_folder(folder)
    if (saved.manifest or saved.unreadable) and (damage := saved.find_damage(only_weights=True)):
        raise InputError(f"{folder} is damaged: {damage}. ftswift checkpoints --verify shows which others are intact.")
    return Checkpoint(folder, RunRecord.read(folder))
