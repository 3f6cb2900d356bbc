"""Options of `export`."""

from dataclasses import dataclass

from ftswift.arguments.model import DTYPE_SYNONYMS, DTYPES
from ftswift.arguments.option import option
from ftswift.utils.disk_space import parse_size
from ftswift.utils.errors import InputError, require_extra

QUANTIZER_TYPES = ("q6_k", "q5_k_m", "q5_k_s", "q5_0", "q4_k_m", "q4_k_s", "q4_0", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k")
GGUF_TYPES = ("f32", "f16", "bf16", "q8_0", *QUANTIZER_TYPES)


def _read_quant_method(given: object) -> str:
    if str(given).lower() != "bnb":
        raise InputError(f"--quant_method {given} is not offered: an export is quantized by bnb, or by --to_gguf.")
    return "bnb"


@dataclass(frozen=True, kw_only=True)
class ExportOutputOptions:
    """Result."""

    output_dir: str | None = option(
        None,
        "A new folder; <checkpoint>-merged (or -bnb, or for a full model, -gguf or -hf) if unset.",
        aliases=["ollama_output_dir"],
    )
    overwrite_output_dir: bool = option(False, "Replace an earlier export in that folder.", aliases=["exist_ok"])
    to_hf: bool = option(False, "Write a sharded checkpoint's model as plain safetensors, a layer at a time.")
    to_gguf: str | None = option(
        None,
        "Also write a GGUF file; below q8_0 that needs llama-quantize. An adapter is merged first.",
        choices=GGUF_TYPES,
        synonyms={kind.upper(): kind for kind in GGUF_TYPES},
    )
    gguf_converter: str | None = option(
        None, "llama.cpp's convert_hf_to_gguf.py, to run for the GGUF file. It knows more models than ftswift does."
    )
    to_ollama: bool = option(
        False, "Also write Ollama's Modelfile, and a GGUF file: f16, or f32 if that would lose a small update."
    )
    quant_method: str | None = option(
        None,
        "bnb stores the result in bitsandbytes' form, in --quant_bits bits. An adapter is merged first.",
        reader=_read_quant_method,
    )

    def __post_init__(self) -> None:
        if self.quant_method and (self.to_gguf or self.to_ollama or self.to_hf):
            raise InputError("--quant_method writes a model of its own; use --to_gguf, --to_ollama or --to_hf apart.")
        if not (self.to_gguf or self.to_ollama):
            if self.gguf_converter:
                raise InputError("--gguf_converter has no effect without --to_gguf; add --to_gguf f16.")
        elif not self.gguf_converter:
            require_extra("gguf", "gguf", "--to_gguf")


@dataclass(frozen=True, kw_only=True)
class MergeOptions:
    """Merging."""

    merge_lora: bool = option(False, "Merge the adapter into its base model.", aliases=["merge_lora_and_save"])
    dtype: str = option(
        "auto",
        "Precision of the merged weights; auto is the run's (for another tool's adapter, the base's), or fp32 if "
        "that would round away over a quarter of the update.",
        aliases=["torch_dtype"],
        choices=DTYPES,
        synonyms=DTYPE_SYNONYMS,
    )
    max_shard_size: str = option("5GB", "The maximum size of one weights file, such as 500MB or 2GiB.")
    dequantize: bool | None = option(
        None,
        "Merge a QLoRA adapter into the quantized base's values. If unset, into the original base only when "
        "verifying shows that to be close.",
    )
    verify: bool | None = option(None, "Compare the merged logits with the adapter's; on if the model fits in memory.")

    def __post_init__(self) -> None:
        if self.shard_bytes < 1:
            raise InputError(f"--max_shard_size is {self.max_shard_size!r}; write it like 5GB or 500MiB.")

    @property
    def shard_bytes(self) -> int:
        """Returns `--max_shard_size` in bytes, or 0 if it cannot be parsed."""
        return parse_size(self.max_shard_size) or 0
