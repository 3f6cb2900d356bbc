"""Resolves `--model` to a folder of files, local or downloaded from a hub. Imports no torch."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

import ftswift_hub
from ftswift.arguments.model import ModelSourceOptions
from ftswift.arguments.task import ClassifierHead
from ftswift.models.rope import extend_context
from ftswift.storage.file_names import SETTINGS_SUFFIXES
from ftswift.storage.model_identity import ModelIdentity
from ftswift.utils.errors import FtswiftError, InputError
from ftswift.utils.hubs import HUB_ID
from ftswift.utils.permissions import require_readable
from ftswift_hub.origin import describe_outdated

logger = logging.getLogger(__name__)

NAMED_TEMPLATES = "additional_chat_templates"
WEIGHT_FORMATS = (r"model.*\.safetensors", r"pytorch_model.*\.bin")
DEQUANTIZED_ON_LOADING = ("mxfp4", "fp8")


@dataclass(frozen=True)
class ModelSource:
    """A located model, whose `folder` has the config and tokenizer.

    Weights are downloaded later, once the data is checked.
    """

    identity: ModelIdentity
    folder: Path
    trust_remote_code: bool
    snapshot: ftswift_hub.Snapshot | None = None
    rope_scaling: dict[str, Any] | None = None
    max_model_len: int | None = None
    head: ClassifierHead | None = None
    """With one, the model loads as a sequence classifier."""

    @property
    def changes_context(self) -> bool:
        """Whether the model loads with other positions than its `config.json` has."""
        return bool(self.rope_scaling or self.max_model_len)

    def with_context(self, config: Any) -> Any:
        """Applies `--rope_scaling` and `--max_model_len` to the model's config, and returns it."""
        return extend_context(config, self.rope_scaling, self.max_model_len)

    def fetch_weights(self) -> None:
        """Downloads the weights, if the model is on a hub, and checks that they can be read."""
        self.require_known_quantization()
        if self.snapshot is not None:
            with _translate_hub_errors():
                _download(self.snapshot, _weight_files(self.snapshot))
        for file in self.folder.glob("model*.safetensors"):
            require_readable(file)

    def fetch_files(self, names: Sequence[str]) -> None:
        """Downloads those of the named files and folders that the repo has."""
        if self.snapshot is not None:
            files = [file for file in self.snapshot.files if any(PurePath(file).is_relative_to(name) for name in names)]
            if files:
                with _translate_hub_errors():
                    _download(self.snapshot, files)

    @property
    def quantization_config(self) -> dict[str, Any]:
        """The settings with which the model's stored weights are quantized. It is empty if they are not."""
        config = json.loads((self.folder / "config.json").read_bytes())
        return config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}

    @property
    def quant_method(self) -> str | None:
        """transformers' name for how the stored weights are quantized, or None."""
        settings = self.quantization_config
        return str(settings.get("quant_method", "bitsandbytes")).lower() if settings else None

    @property
    def bitsandbytes_bits(self) -> int | None:
        """4 or 8 for a model that is stored in bitsandbytes' form, which it keeps when loaded."""
        if self.quant_method != "bitsandbytes":
            return None
        return 4 if self.quantization_config.get("load_in_4bit") else 8

    def require_known_quantization(self) -> None:
        """Refuses weights that are stored in a form that can neither train nor be dequantized."""
        if self.quant_method not in (None, "bitsandbytes", *DEQUANTIZED_ON_LOADING):
            raise InputError(
                f"{self.identity.name} is quantized with {str(self.quant_method).upper()}, which ftswift does not "
                "load. Give --model the unquantized one, with --quantization_bit 4 to save memory."
            )

    @property
    def stock_reference(self) -> tuple[str, str | None]:
        """The name and revision under which transformers and PEFT find this model by themselves."""
        if self.identity.hub == "hf":
            return self.identity.name, self.identity.revision
        return str(self.folder), None


def locate_model(options: ModelSourceOptions) -> ModelSource:
    """Finds the model in a folder or on a hub, and downloads all that it needs except the weights."""
    return replace(_find_model(options), rope_scaling=options.rope_scaling, max_model_len=options.max_model_len)


def _find_model(options: ModelSourceOptions) -> ModelSource:
    prefix, name = ftswift_hub.split_hub_prefix(options.model or "")
    if prefix is None and _is_meant_as_path(name):
        return _local_model(Path(name).expanduser(), options)
    if not HUB_ID.fullmatch(name):
        advice = "; those look like owner/name" if "@" not in name else ". Give a tag with --model_revision"
        raise InputError(f"--model {options.model} is not a hub id{advice}.")
    with _translate_hub_errors():
        chosen = prefix or ftswift_hub.choose_hub(options.use_hf)
        if prefix and options.use_hf is not None and ftswift_hub.choose_hub(options.use_hf) != prefix:
            raise InputError(f"--model {options.model} and --use_hf name different hubs; give one of the two.")
        snapshot = ftswift_hub.find_snapshot(
            name,
            options.model_revision,
            chosen_hub=chosen,
            may_switch=not options.trust_remote_code,
            is_complete=_is_complete,
        )
        if "config.json" not in snapshot.files or not _weight_files(snapshot):
            raise InputError(f"{name} has no config.json, or no weights beside it; name a transformers model.")
        suffixes = SETTINGS_SUFFIXES + ((".py",) if options.trust_remote_code else ())
        top_level = [file for file in snapshot.files if "/" not in file.removeprefix(f"{NAMED_TEMPLATES}/")]
        folder = _download(snapshot, [file for file in top_level if file.endswith(suffixes)])
    identity = ModelIdentity(name=name, hub=snapshot.hub, revision=snapshot.revision)
    return ModelSource(identity, folder, options.trust_remote_code, snapshot)


def _is_meant_as_path(name: str) -> bool:
    owner, slash, _ = name.partition("/")
    return not HUB_ID.fullmatch(name) or Path(name).exists() or bool(slash and Path(owner).is_dir())


def _local_model(folder: Path, options: ModelSourceOptions) -> ModelSource:
    if not folder.is_dir():
        advice = f", or write hf:{folder} or ms:{folder} for a hub repo" if HUB_ID.fullmatch(str(folder)) else ""
        raise InputError(f"The model {folder} is not a folder on this machine. Check --model{advice}.")
    require_readable(folder / "config.json")
    if not (folder / "config.json").is_file():
        advice = "Name a transformers model's folder; a run or an adapter goes to --ckpt_dir of infer or export"
        raise InputError(f"The model {folder} has no config.json. {advice}.")
    if options.model_revision:
        raise InputError(f"--model_revision has no effect on the folder {folder}; leave it out.")
    if options.check_model and (difference := describe_outdated(folder)):
        logger.warning("%s is behind its hub: %s. --check_model false skips this check.", folder, difference)
    return ModelSource(ModelIdentity(name=str(folder.resolve())), folder.resolve(), options.trust_remote_code)


def _weight_files(snapshot: ftswift_hub.Snapshot) -> list[str]:
    """Returns the weight files of one format: repos often hold the same weights in several."""
    by_format = (
        [file for file in snapshot.files if re.fullmatch(form, file) and "/" not in file] for form in WEIGHT_FORMATS
    )
    return next(filter(None, by_format), [])


def _is_complete(snapshot: ftswift_hub.Snapshot) -> bool:
    weights = set(_weight_files(snapshot))
    if not weights or snapshot.cached_at is None:
        return False
    shard_lists = [
        set(json.loads(index.read_bytes())["weight_map"].values()) for index in snapshot.cached_at.glob("*.index.json")
    ]
    return not shard_lists or any(shards <= weights for shards in shard_lists)


def _download(snapshot: ftswift_hub.Snapshot, files: list[str]) -> Path:
    return snapshot.cached_at or ftswift_hub.open_hub(snapshot.hub).download(snapshot, files)


@contextmanager
def _translate_hub_errors() -> Iterator[None]:
    try:
        yield
    except (ftswift_hub.HubChoiceError, ftswift_hub.HubRefusedError) as error:
        raise InputError(f"{error}.") from error
    except ftswift_hub.RepoUnavailableError as error:
        raise InputError(
            f"The model {error}. Check --model and the hub: USE_HF=1 is Hugging Face, USE_HF=0 ModelScope."
        ) from error
    except ftswift_hub.HubUnreachableError as error:
        raise FtswiftError(
            f"{error}. Check the network, give --model a folder, or pick the other hub "
            "(USE_HF=1 is Hugging Face, USE_HF=0 ModelScope)."
        ) from error
