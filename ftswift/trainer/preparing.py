"""The model of an `sft` run: loaded, and with its trainable parts chosen."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers

from ftswift.arguments.commands import SftArguments
from ftswift.arguments.model import FreezingOptions, LoadOptions, LoraOptions, QuantizationOptions
from ftswift.checkpoint.end_token import EndToken
from ftswift.errors import InputError
from ftswift.models import vision_parts
from ftswift.models.freezing import freeze
from ftswift.models.loading import DTYPES, load_model, model_without_weights
from ftswift.models.projector import load_projector, read_projector
from ftswift.models.source import ModelSource
from ftswift.models.stopping import stop_at_end_of_turn, warn_if_it_cannot_learn_to_stop
from ftswift.models.text import ModelText
from ftswift.models.tuner import attach_lora, describe_trainable
from ftswift.models.vision import BOUNDARY_TOKENS
from ftswift.models.vocabulary import grow, make_room
from ftswift_backends.base import Backend

logger = logging.getLogger(__name__)


def prepare_model(
    args: SftArguments, source: ModelSource, text: ModelText, new_tokens: Sequence[str], dtype: str, backend: Backend
) -> Any:
    EndToken.of(args.save_eos_token, text.tokenizer)  # which refuses an unknown one before the weights load
    family, first_stage = text.vision and text.vision.family, args.pretrain_mm_mlp_adapter
    boundaries = list(BOUNDARY_TOKENS) * args.use_im_start_end
    projector = read_projector(first_stage, with_tokens=args.use_im_start_end) if first_stage else None
    weights = replace(args._group(LoadOptions), dtype=_weights_dtype(args, dtype))
    model = load_model(source, weights, backend.loading_device, args._group(QuantizationOptions))
    stop_at_end_of_turn(model, text.encoder)
    transformers.set_seed(args.seed)
    make_room(model, text.known_tokens, len(text.tokenizer))
    if family and projector:
        load_projector(model, family, projector, text.tokenizer.convert_tokens_to_ids(boundaries), backend)
    model = _with_trained_parts(model, args, text, new_tokens)
    if family:
        vision_parts.keep_frozen_tower_out_of_the_graph(model, family)
    warn_if_it_cannot_learn_to_stop(model, text.encoder)
    if warning := backend.dtype_warning(DTYPES[dtype]):
        logger.warning("--dtype %s: %s.", dtype, warning)
    held = f" over a {args.quantization_bit}-bit base" if args.quantization_bit else ""
    logger.info("Model: %s, %s%s on %s.", source.identity.name, dtype, held, backend.describe())
    logger.info("Trainable: %s.", describe_trainable(model))
    return model


def outline_model(
    args: SftArguments, source: ModelSource, text: ModelText, new_tokens: Sequence[str], dtype: str
) -> Any:
    """The shapes of that model, with no weights read."""
    EndToken.of(args.save_eos_token, text.tokenizer)
    if args.pretrain_mm_mlp_adapter:
        read_projector(args.pretrain_mm_mlp_adapter, with_tokens=args.use_im_start_end)
    base = model_without_weights(source, _weights_dtype(args, dtype))
    with torch.device("meta"):
        grow(base, len(text.tokenizer) if len(text.tokenizer) > text.known_tokens else 0)
        model = _with_trained_parts(base, args, text, new_tokens)
    if args.quantization_bit:  # as loading would mark it; PEFT must not see the mark on layers that are plain
        setattr(base, f"is_loaded_in_{args.quantization_bit}bit", True)
    return model


def _weights_dtype(args: SftArguments, dtype: str) -> str:
    """Weights that train stay fp32 under autocast: half precision would round small updates away."""
    return "fp32" if args.sft_type == "full" else dtype


def _with_trained_parts(model: Any, args: SftArguments, text: ModelText, new_tokens: Sequence[str]) -> Any:
    boundaries = list(BOUNDARY_TOKENS) * args.use_im_start_end
    token_ids = text.tokenizer.convert_tokens_to_ids([*dict.fromkeys([*new_tokens, *boundaries])])
    if args.sft_type == "lora":
        return _with_adapter(model, args, text, token_ids)
    if text.vision and args.freeze_vit:
        vision_parts.freeze_tower(model, text.vision.family)
    freeze(model, args._group(FreezingOptions))
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    if token_ids and not all(table.weight.requires_grad for table in tables):
        raise InputError("--freeze_parameters freezes the rows of --new_special_tokens; keep those trainable.")
    return model


def _with_adapter(model: Any, args: SftArguments, text: ModelText, token_ids: Sequence[int]) -> Any:
    options = args._group(LoraOptions)
    if text.vision is None:
        return attach_lora(model, options, token_ids)
    family = text.vision.family
    if vision_parts.trains_projector(args) and family.projector not in options.lora_modules_to_save:
        options = replace(options, lora_modules_to_save=(*options.lora_modules_to_save, family.projector))
    excluded = vision_parts.unadapted_pattern(model, family, options.lora_target_modules, freeze_vit=args.freeze_vit)
    return attach_lora(model, options, token_ids, excluded=excluded, adapts=not args.tune_mm_mlp_adapter)
