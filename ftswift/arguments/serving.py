"""The arguments of `ftswift deploy` and of `load_generator`."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, ClassVar

from typing_extensions import override

from ftswift.arguments import accepted, unsupported
from ftswift.arguments.base import Arguments
from ftswift.arguments.data import PromptOptions
from ftswift.arguments.inference import DecodingOptions, SamplingOptions
from ftswift.arguments.model import LoadOptions, ModelSourceOptions, QuantizationOptions
from ftswift.arguments.option import option
from ftswift.arguments.shared_checks import check_quantization
from ftswift.arguments.vision import PixelOptions
from ftswift.utils.errors import InputError

API_KEY_VARIABLE = "FTSWIFT_API_KEY"


def _read_adapters(given: Any) -> tuple[str, ...]:
    if isinstance(given, dict):
        return tuple(f"{name}={os.fsdecode(location)}" for name, location in given.items())
    return tuple(map(os.fsdecode, given if isinstance(given, list | tuple) else [given]))


@dataclass(frozen=True, kw_only=True)
class ServedCheckpointOptions:
    """Checkpoint."""

    ckpt_dir: str | None = option(
        None,
        "A checkpoint, a run's folder (its best, else its last), or hf:owner/name. --model then replaces its base.",
    )
    adapters: tuple[str, ...] = option(
        (),
        "NAME=CHECKPOINT for each LoRA adapter to load beside its base. One CHECKPOINT without a name is --ckpt_dir.",
        aliases=["lora_modules"],
        reader=_read_adapters,
    )

    def __post_init__(self) -> None:
        if self.adapters and self.ckpt_dir:
            raise InputError("Give --ckpt_dir or --adapters, not both; --model names the adapters' base.")
        for entry in self.adapters:
            if not all(entry.partition("=")):
                raise InputError(f"--adapters has {entry!r}; write NAME=CHECKPOINT for each, as in a=run1 b=run2.")
        if len(self.named) < len(self.adapters):
            raise InputError("--adapters has one name twice; give each adapter its own.")

    @property
    def named(self) -> dict[str, str]:
        """Each adapter's location, by its name."""
        return dict(entry.split("=", 1) for entry in self.adapters)


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """Server."""

    host: str = option("127.0.0.1", "The address to listen on; 0.0.0.0 for every network.")
    port: int = option(8000, "The port; 0 for any free one.", minimum=0, below=2**16)
    api_key: str | None = option(
        None,
        f"Requests must bring this bearer token. {API_KEY_VARIABLE} keeps it out of the process list.",
        secret=True,
    )
    served_model_name: str | None = option(
        None, "The model's name in requests. If unset, the last part of --ckpt_dir, else of --model."
    )
    owned_by: str = option("ftswift", "The owner that /v1/models shows.")
    ssl_certfile: str | None = option(None, "Serve HTTPS with this PEM certificate.")
    ssl_keyfile: str | None = option(None, "Its private key, unless the same file holds that.")

    def __post_init__(self) -> None:
        if not self.host.strip():
            raise InputError("--host is empty; give an address, such as 127.0.0.1.")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise InputError("--ssl_keyfile needs its certificate; add --ssl_certfile.")
        if self.key is not None and not re.fullmatch(r"[!-~]+", self.key):
            source = API_KEY_VARIABLE if self.api_key is None else "--api_key"
            raise InputError(f"{source} is empty, or has other characters than ASCII without spaces; choose another.")

    @property
    def key(self) -> str | None:
        """The API key, from its flag or else from the environment."""
        return os.environ.get(API_KEY_VARIABLE) if self.api_key is None else self.api_key


@dataclass(frozen=True, kw_only=True)
class ServerLimitOptions:
    """Batching and limits."""

    max_batch_size: int = option(16, "Completions that are generated together.", aliases=["max_num_seqs"], minimum=1)
    continuous_batching: bool = option(
        True, "Let a request join a running batch through transformers' paged cache, where the model takes that."
    )
    max_queue_size: int = option(256, "Completions that may be running or waiting; more get status 429.", minimum=1)
    max_length: int | None = option(
        None, "The most tokens of a prompt and its answer. If unset, the model's context, or else 8192.", minimum=2
    )
    max_body_mib: int = option(16, "The largest request, in MiB; a larger one gets status 413.", minimum=1)
    max_logprobs: int = option(20, "The most alternatives that a request may ask for at each token.", minimum=0)


@dataclass(frozen=True, kw_only=True)
class RequestDefaultOptions(DecodingOptions):
    """Generation, where a request does not say."""

    max_new_tokens: int = option(512, "The maximum tokens in an answer.", minimum=1)
    seed: int | None = option(None, "Seed for the requests that have none of their own.", minimum=0, below=2**32)


class GeneratorArguments(Arguments):
    """The keywords of `load_generator`."""

    option_groups: ClassVar[tuple[type, ...]] = (
        ServedCheckpointOptions,
        ModelSourceOptions,
        LoadOptions,
        QuantizationOptions,
        PixelOptions,
        PromptOptions,
        RequestDefaultOptions,
    )
    unsupported_flags, accepted_flags = unsupported.INFER, accepted.INFER

    @override
    def _translate(self, given: dict[str, Any]) -> dict[str, Any]:
        adapters = given.get("adapters", ())
        if len(adapters) == 1 and "ckpt_dir" not in given and ("=" not in adapters[0] or Path(adapters[0]).is_dir()):
            given["ckpt_dir"] = given.pop("adapters")[0]
        return super()._translate(given)

    @override
    def check(self) -> None:
        check_quantization(self)
        if not (self.ckpt_dir or self.model or self.adapters):
            raise InputError("Name the model: --ckpt_dir for a run or checkpoint, or --model.")

    @property
    def sampling(self) -> SamplingOptions:
        """How a request is completed unless it says otherwise."""
        values = vars(self.group(RequestDefaultOptions))
        return SamplingOptions(**{name: value for name, value in values.items() if value is not None})


class DeployArguments(GeneratorArguments):
    """The arguments of `deploy_main`: `DeployArguments(ckpt_dir=..., port=...)`."""

    option_groups = (*GeneratorArguments.option_groups, ServerOptions, ServerLimitOptions)
    unsupported_flags, accepted_flags = unsupported.DEPLOY, accepted.DEPLOY

    @override
    def check(self) -> None:
        super().check()
        if self.num_beams > 1:
            raise InputError("--num_beams is not offered by the server, whose answers stream; ftswift infer has it.")
        if (name := self.model_name_in_requests) in self.group(ServedCheckpointOptions).named:
            raise InputError(f"An adapter and its base are both named {name}; add another --served_model_name.")

    @property
    def model_name_in_requests(self) -> str:
        """The name of the checkpoint, or of the base model."""
        location = self.ckpt_dir or self.model or "base"
        return self.served_model_name or PurePath(os.path.abspath(location)).name  # noqa: PTH100 - it keeps a link's name
