"""Loads a model's weights in the right precision, on the right device."""

import json
from contextlib import nullcontext
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from ftswift.arguments.model import LoadOptions, QuantizationOptions
from ftswift.models import classifier
from ftswift.models.consolidation import plain_model
from ftswift.models.deferred_weights import DeferredWeights
from ftswift.models.load_errors import describe_load_error, is_shape_mismatch
from ftswift.models.quantization import build_bnb_config, disable_cpu_weight_repacking, import_bitsandbytes
from ftswift.models.quantized_files import dequantized_weights
from ftswift.models.source import DEQUANTIZED_ON_LOADING, ModelSource
from ftswift.models.vision.parts import is_vision_language_model
from ftswift.utils import compat
from ftswift.utils.errors import InputError
from ftswift_backends.base import Backend

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
ATTENTION_SYNONYMS = {"flash_attn": "flash_attention_2"}


def choose_dtype(requested: str, backend: Backend) -> str:
    """Resolves `--dtype auto` to the backend's preferred dtype.

    That is fp32 on every CPU. bf16 may be faster on one with AMX, but that has not been measured, and a run's numbers
    would then depend on the machine.
    """
    if requested == "auto":
        return next(name for name, dtype in DTYPES.items() if dtype == backend.preferred_dtype())
    return requested


def load_model(
    source: ModelSource,
    options: LoadOptions,
    device: torch.device | None,
    quantization: QuantizationOptions | None = None,
    loader: Any = None,
    deferred: DeferredWeights | None = None,
) -> Any:
    """Downloads and loads the model, quantized if asked. `options.dtype` must not be "auto".

    MXFP4 and FP8 weights are dequantized. With `deferred`, the layers of a model in safetensors that loads
    unquantized stay unread until that reads them.
    """
    name = source.identity.name
    device_map = _parse_device_map(options.device_map) or device
    loader, quantization_kwargs = (
        loader or get_auto_model_class(source),
        _quantization_kwargs(source, options.dtype, quantization, will_be_sharded=deferred is not None),
    )
    source.fetch_weights()
    import_bitsandbytes()
    settings: dict[str, Any] = {
        "dtype": DTYPES[options.dtype],
        "attn_implementation": ATTENTION_SYNONYMS.get(options.attn_impl or "", options.attn_impl),
        "use_kernels": False,  # or it fetches and runs code from Hugging Face, whichever hub was chosen
        "output_loading_info": True,
    }
    is_plain = not (quantization_kwargs or source.bitsandbytes_bits)
    try:
        # A classifier's new head is no fault, and any other missing weight is refused below.
        report_filter = compat.without_load_report() if source.head else nullcontext()
        with compat.without_progress_bars(), report_filter, plain_model(source.folder) as folder:
            if deferred and is_plain and (stored := dequantized_weights(source)):
                settings |= _generation_config(source)
                model, report = deferred.from_pretrained(build_meta_model(source, options.dtype), stored, **settings)
            elif source.quant_method in DEQUANTIZED_ON_LOADING:
                settings |= {"device_map": device_map, **quantization_kwargs, **_generation_config(source)}
                model, report = _load_dequantized(source, loader, settings)
            else:
                settings |= {"device_map": device_map, "trust_remote_code": source.trust_remote_code}
                settings |= {"config": _loaded_config(source)} if source.changes_context or source.head else {}
                model, report = loader.from_pretrained(folder, **settings, **quantization_kwargs)
    except (OSError, ValueError, ImportError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        if isinstance(error, RuntimeError) and not is_shape_mismatch(error):
            raise  # such as running out of memory, which is no fault of the files
        raise InputError(
            f"{name} cannot be loaded: {describe_load_error(error)}. Check --model, --attn_impl and --device_map."
        ) from error
    has_new_head = source.head and not classifier.is_saved_classifier(model.config)
    if missing := sorted(classifier.without_head(report["missing_keys"]) if has_new_head else report["missing_keys"]):
        raise InputError(
            f"{name} lacks {len(missing)} of the weights that {type(model).__name__} needs, such as {missing[0]}. "
            "Name a whole language model."
        )
    model.name_or_path = model.config.name_or_path = str(source.folder)
    _copy_mapped_weights(model)
    disable_cpu_weight_repacking(model)
    return model


def build_meta_model(source: ModelSource, dtype: str) -> Any:
    """Builds the model on the meta device, with shapes and no weights."""
    trust = {"trust_remote_code": source.trust_remote_code}
    loader, config = get_auto_model_class(source), _loaded_config(source)
    import_bitsandbytes()
    try:
        with torch.device("meta"):
            return loader.from_config(config, dtype=DTYPES[dtype], **trust)
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{source.identity.name} cannot be loaded: {describe_load_error(error)}. Check --model."
        ) from error


def get_auto_model_class(source: ModelSource) -> Any:
    """Returns the `AutoModelFor...` class for the model, and raises if it is not a supported language model."""
    config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=source.trust_remote_code)
    if source.head is not None:
        return classifier.classifier_loader(config, source.identity.name)
    if is_vision_language_model(config):
        return transformers.AutoModelForImageTextToText
    if config.is_encoder_decoder:
        loader, known = (
            transformers.AutoModelForSeq2SeqLM,
            transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        )
    else:
        loader, known = transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if type(config) not in known and loader.__name__ not in getattr(config, "auto_map", {}):
        raise InputError(
            f"{source.identity.name} is a {config.model_type} model; name a causal or encoder-decoder language model."
        )
    return loader


def _loaded_config(source: ModelSource) -> Any:
    """Returns the config as the loaded model has it, without a quantization that loading undoes."""
    source.require_known_quantization()
    config = transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=source.trust_remote_code)
    for part in (config, config.get_text_config()) if source.quant_method in DEQUANTIZED_ON_LOADING else ():
        vars(part).pop("quantization_config", None)
    if source.head is not None:
        classifier.add_head(config, source)
    return source.with_context(config)


def _load_dequantized(source: ModelSource, loader: Any, settings: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Dequantizes in host memory, with the code that a merge uses, so that both get the same values."""
    config, dtype = _loaded_config(source), settings["dtype"]
    with torch.device("meta"):
        model_class = type(loader.from_config(config, trust_remote_code=source.trust_remote_code))
    stored = dequantized_weights(source)
    state = {name: each.read().to(dtype) if each.dequantize else each.read() for name, each in stored.items()}
    return model_class.from_pretrained(None, config=_loaded_config(source), state_dict=state, **settings)


def _generation_config(source: ModelSource) -> dict[str, Any]:
    """`from_pretrained` reads that file only when it is given the folder."""
    if source.head or not (source.folder / "generation_config.json").is_file():
        return {}
    return {"generation_config": transformers.GenerationConfig.from_pretrained(source.folder)}


def _copy_mapped_weights(model: Any) -> None:
    """Copies memory-mapped CPU weights, which would change or crash the process if their file were rewritten."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.device.type == "cpu" and not tensor.untyped_storage().resizable():
            tensor.data = tensor.data.clone()


def _quantization_kwargs(
    source: ModelSource, dtype: str, options: QuantizationOptions | None, *, will_be_sharded: bool
) -> dict[str, Any]:
    if options is None or not options.quantization_bit:
        return {}
    if source.bitsandbytes_bits:
        raise InputError(f"{source.identity.name} is quantized already; leave out --quantization_bit.")
    compute_dtype = dtype if options.bnb_4bit_comp_dtype == "auto" else options.bnb_4bit_comp_dtype
    storage = DTYPES[dtype] if will_be_sharded else None  # older versions of FSDP2 shard only floating-point weights
    return {"quantization_config": build_bnb_config(options, DTYPES[compute_dtype], storage)}


def check_device_map_for_training(text: str | None) -> None:
    """Refuses a map that leaves out the first accelerator, to which the Trainer would move the model or its inputs."""
    device_map = _parse_device_map(text)
    names = device_map.values() if isinstance(device_map, dict) else ()
    devices = [device for name in names if name != "disk" and (device := torch.device(name)).type != "cpu"]
    if devices and all(device.index for device in devices):
        indices = ",".join(str(index) for index in sorted({device.index for device in devices}))
        raise InputError(
            f"--device_map leaves out {devices[0].type}:0, which transformers always trains on. To choose other GPUs, "
            f"set CUDA_VISIBLE_DEVICES={indices}, under which they are numbered from 0."
        )


def _parse_device_map(text: str | None) -> Any:
    if text is None or text in ("auto", "balanced", "balanced_low_0", "sequential"):
        return text
    try:
        device_map = json.loads(text) if text.lstrip().startswith("{") else {"": text}
        devices = [torch.device(device_name) for device_name in device_map.values() if device_name != "disk"]
    except (ValueError, RuntimeError, TypeError) as error:
        raise InputError(f"--device_map is {text!r}; use auto, a device such as cuda:0, or a JSON map.") from error
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    for device in devices:
        is_available = (
            accelerator and device.type == accelerator.type and (device.index or 0) < torch.accelerator.device_count()
        )
        if device.type != "cpu" and not is_available:
            raise InputError(f"--device_map names {device}, which this machine does not have; try auto.")
    return device_map
