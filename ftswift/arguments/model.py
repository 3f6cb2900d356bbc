"""Options that name a model, load it and choose what trains."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ftswift.arguments.option import Resume, option
from ftswift.utils.errors import InputError, require_extra

DTYPES = ("auto", "fp32", "bf16", "fp16")
DTYPE_SYNONYMS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
ROPE_TYPES = ("linear", "dynamic", "yarn", "llama3")
CONTEXT_FLAGS = ("rope_scaling", "max_model_len")


def read_rope_scaling(given: Any) -> dict[str, Any]:
    """Converts a kind of RoPE scaling, or a JSON object of its settings, to transformers' `rope_parameters`."""
    is_object = isinstance(given, Mapping) or str(given).lstrip().startswith("{")
    settings = dict(json.loads(given) if isinstance(given, str) else given) if is_object else {"type": given}
    older_name = settings.pop("type", None)
    settings["rope_type"], factor = str(settings.get("rope_type", older_name)).lower(), settings.get("factor", 1)
    if settings["rope_type"] not in ROPE_TYPES or not (isinstance(factor, int | float) and 1 <= factor < 2**31):
        raise InputError(
            f"--rope_scaling is {given!r}; choose from {', '.join(ROPE_TYPES)}, or give JSON with a factor of at "
            """least 1, as in '{"rope_type": "yarn", "factor": 4}'."""
        )
    return settings


@dataclass(frozen=True, kw_only=True)
class ModelSourceOptions:
    """Model."""

    model: str | None = option(
        None,
        "A folder or a hub id; hf:owner/name and ms:owner/name also name the hub.",
        aliases=["model_id_or_path", "model_name_or_path"],
        resume=Resume.FREE,
    )
    model_revision: str | None = option(None, "A branch, tag or commit of the hub repo.", resume=Resume.FREE)
    use_hf: bool | None = option(
        None,
        "true: Hugging Face; false: ModelScope. If unset, USE_HF decides, then ModelScope is tried first.",
        resume=Resume.FREE,
    )
    check_model: bool = option(
        True,
        "Warn if a model's folder is older than the hub repo that it came from.",
        aliases=["check_model_is_latest"],
        resume=Resume.FREE,
    )
    # Trust in remote code is never taken from a file.
    trust_remote_code: bool = option(False, "Run Python code that comes with the model.", resume=Resume.PER_COMMAND)
    rope_scaling: dict[str, Any] | None = option(
        None,
        "Stretch the rotary positions to --max_model_len: linear, dynamic, yarn or llama3, or JSON with a factor.",
        reader=read_rope_scaling,
    )
    max_model_len: int | None = option(None, "The model's context in tokens, in place of its config's.", minimum=2)


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """Loading."""

    dtype: str = option(
        "auto",
        "Precision; auto is bf16 on CUDA (fp16 on older cards) and fp32 elsewhere.",
        aliases=["torch_dtype"],
        choices=DTYPES,
        synonyms=DTYPE_SYNONYMS,
        resume=Resume.FREE,
    )
    attn_impl: str | None = option(
        None,
        "transformers' attention kernel: sdpa, eager, flex_attention, flash_attention_2, ...",
        aliases=["attn_implementation"],
        reader=lambda name: "flash_attention_2" if name == "flash_attn" else str(name),
        resume=Resume.FREE,
    )
    device_map: str | None = option(
        None, "Where the weights go: auto, a device such as cuda:0, or a JSON map.", resume=Resume.FREE
    )


@dataclass(frozen=True, kw_only=True)
class QuantizationOptions:
    """Quantization."""

    quantization_bit: int | None = option(
        None,
        "Quantize the base model to 4 or 8 bits with bitsandbytes, or 0 for neither; as in the checkpoint if unset.",
        aliases=["quant_bits"],
    )
    bnb_4bit_quant_type: str = option("nf4", "The 4-bit format.", choices=["nf4", "fp4"])
    bnb_4bit_comp_dtype: str = option(
        "auto",
        "The compute precision of 4-bit layers; auto is --dtype.",
        aliases=["bnb_4bit_compute_dtype"],
        choices=DTYPES,
        synonyms=DTYPE_SYNONYMS,
    )
    bnb_4bit_use_double_quant: bool = option(True, "Also quantize the scales.")

    def __post_init__(self) -> None:
        if self.quantization_bit not in (None, 0, 4, 8):
            raise InputError(f"--quantization_bit is {self.quantization_bit}; choose from 4, 8 and 0.")
        if self.quantization_bit:
            require_extra("bitsandbytes", "quant", "--quantization_bit")


@dataclass(frozen=True, kw_only=True)
class TunerOptions:
    """What trains."""

    sft_type: str = option(
        "lora",
        "Train a LoRA adapter, or every weight.",
        aliases=["train_type", "tuner_type"],
        choices=["lora", "full"],
        resume=Resume.FIXED_BY_WEIGHTS,
    )
    new_special_tokens: tuple[str, ...] = option(
        (),
        "Tokens to add and train, or a .txt file of them. Under LoRA, only their rows train and are saved.",
        resume=Resume.FIXED_BY_WEIGHTS,
    )


@dataclass(frozen=True, kw_only=True)
class LoraOptions:
    """LoRA."""

    lora_rank: int = option(8, "Rank of the adapter.", minimum=1, resume=Resume.FIXED_BY_WEIGHTS)
    lora_alpha: int = option(32, "The update is scaled by alpha / rank.", minimum=1, resume=Resume.FIXED_BY_WEIGHTS)
    lora_dropout: float = option(
        0.0, "Dropout on the adapter's input.", aliases=["lora_dropout_p"], minimum=0, below=1, resume=Resume.FREE
    )
    lora_target_modules: tuple[str, ...] = option(
        ("all-linear",),
        "Names of the modules to adapt; all-linear (or ALL) is all linear layers and experts, but no head or router.",
        aliases=["target_modules"],
        resume=Resume.FIXED_BY_WEIGHTS,
    )
    target_regex: str | None = option(
        None,
        "In place of those names, a regular expression for the whole name of each layer to adapt.",
        aliases=["lora_target_regex"],
        resume=Resume.FIXED_BY_WEIGHTS,
    )
    target_parameters: tuple[str, ...] = option(
        (),
        "The bare parameters to adapt, such as experts.down_proj, or none. If unset, --lora_target_modules decides.",
        resume=Resume.FIXED_BY_WEIGHTS,
    )
    lora_modules_to_save: tuple[str, ...] = option(
        (),
        "Modules that are fully trained, and saved with the adapter.",
        aliases=["modules_to_save"],
        resume=Resume.FIXED_BY_WEIGHTS,
    )
    use_dora: bool = option(False, "DoRA: also learn each output's magnitude.", resume=Resume.FIXED_BY_WEIGHTS)
    use_rslora: bool = option(False, "Scale by alpha / sqrt(rank).", resume=Resume.FIXED_BY_WEIGHTS)
    init_lora_weights: str = option(
        "true",
        "true (PEFT's default), gaussian, orthogonal, olora, pissa or pissa_niter_<N>.",
        aliases=["init_weights"],
        resume=Resume.FIXED_BY_WEIGHTS,
    )

    def __post_init__(self) -> None:
        _check_regex("target_regex", self.target_regex)
        if not re.fullmatch(r"true|gaussian|orthogonal|olora|pissa(_niter_\d+)?", self.init_lora_weights.lower()):
            raise InputError(
                f"--init_lora_weights is {self.init_lora_weights!r}; choose from true, gaussian, orthogonal, olora, "
                "pissa and pissa_niter_<N>."
            )

    @property
    def modifies_base_weights(self) -> bool:
        """Says whether the adapter is initialized from a part of the base weights, which is subtracted from them."""
        return self.init_lora_weights.lower().startswith(("pissa", "olora"))


@dataclass(frozen=True, kw_only=True)
class RouterOptions:
    """Mixtures of experts."""

    router_aux_loss_coef: float | None = option(
        None,
        "Weight of the routers' load-balancing loss, which needs the plain path. If unset, config.json decides.",
        minimum=0,
        resume=Resume.FREE,
    )


@dataclass(frozen=True, kw_only=True)
class FreezeOptions:
    """Full training."""

    freeze_parameters: tuple[str, ...] = option(
        (),
        "Prefixes of the parameters' names, or the fraction of the weights to freeze from the bottom up.",
        aliases=["freeze_parameters_ratio"],
    )
    additional_trainable_parameters: tuple[str, ...] = option(
        (),
        "Prefixes of parameters to train although --freeze_parameters covers them.",
        aliases=["trainable_parameters"],
    )
    freeze_parameters_regex: str | None = option(None, "Also freeze the parameters in whose names this is found.")
    trainable_parameters_regex: str | None = option(None, "Train the parameters in whose names this is found.")

    def __post_init__(self) -> None:
        _check_regex("freeze_parameters_regex", self.freeze_parameters_regex)
        _check_regex("trainable_parameters_regex", self.trainable_parameters_regex)
        if self.fraction is not None and not 0 <= self.fraction <= 1:
            raise InputError(f"--freeze_parameters is {self.fraction:g}; a fraction lies between 0 and 1.")
        for name in ("additional_trainable_parameters", "trainable_parameters_regex"):
            if getattr(self, name) and not (self.freeze_parameters or self.freeze_parameters_regex):
                raise InputError(
                    f"--{name} has no effect without --freeze_parameters. Under LoRA, use --lora_modules_to_save."
                )

    @property
    def fraction(self) -> float | None:
        """Returns the fraction of the weights to freeze, or None if `--freeze_parameters` gives prefixes."""
        only, *others = self.freeze_parameters or [""]
        return float(only) if not others and re.fullmatch(r"-?(\d+\.?\d*|\.\d+)(e-?\d+)?", only) else None


def _check_regex(flag: str, pattern: str | None) -> None:
    try:
        re.compile(pattern or "")
    except re.error as error:
        raise InputError(f"--{flag} is no regular expression ({error}); correct it, and put it in quotes.") from error
