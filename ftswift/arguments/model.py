"""Options that name a model, load it and choose what trains."""

from dataclasses import dataclass

from ftswift.arguments.option import option

DTYPES = ("auto", "fp32", "bf16", "fp16")
DTYPE_SYNONYMS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    """Model."""

    model: str | None = option(
        None,
        "A folder or a hub id; hf:owner/name and ms:owner/name also name the hub.",
        aliases=["model_id_or_path", "model_name_or_path"],
    )
    model_revision: str | None = option(None, "A branch, tag or commit of the hub repo.")
    use_hf: bool | None = option(
        None,
        "true: Hugging Face; false: ModelScope. If unset, USE_HF decides, then ModelScope is tried first.",
    )
    check_model: bool = option(True, "Say when a model's folder has fallen behind the hub that it came from.")
    trust_remote_code: bool = option(False, "Run Python code that comes with the model.")


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """Loading."""

    dtype: str = option(
        "auto",
        "Precision; auto is bf16 on CUDA (fp16 on older cards) and fp32 elsewhere.",
        aliases=["torch_dtype"],
        choices=DTYPES,
        synonyms=DTYPE_SYNONYMS,
    )
    attn_impl: str | None = option(
        None,
        "transformers' attention kernel: sdpa, eager, flex_attention, flash_attention_2, ...",
        aliases=["attn_implementation"],
    )
    device_map: str | None = option(None, "Where the weights go: auto, a device such as cuda:0, or a JSON map.")


@dataclass(frozen=True, kw_only=True)
class TunerOptions:
    """What trains."""

    sft_type: str = option(
        "lora",
        "A LoRA adapter, or every weight.",
        aliases=["train_type", "tuner_type"],
        choices=["lora", "full"],
    )
    lora_rank: int = option(8, "Rank of the adapter.", minimum=1)
    lora_alpha: int = option(32, "The update is scaled by alpha / rank.", minimum=1)
    lora_dropout: float = option(0.0, "Dropout on the adapter's input.", aliases=["lora_dropout_p"], minimum=0, below=1)
    lora_target_modules: tuple[str, ...] = option(
        ("all-linear",),
        "Names of the modules to adapt; all-linear (or ALL) is every linear layer but the head.",
        aliases=["target_modules"],
    )
