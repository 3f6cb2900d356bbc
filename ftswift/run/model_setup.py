"""Loading a run's model, and choosing which of its parts train."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers

from ftswift.arguments.model import FreezeOptions, LoadOptions, LoraOptions, QuantizationOptions
from ftswift.arguments.train import TrainArguments
from ftswift.checkpoint.resume.inherited import InheritedState
from ftswift.checkpoint.save.eos_token import SavedEosToken
from ftswift.data.images.processor import BOUNDARY_TOKENS
from ftswift.data.preprocessor import Preprocessor, load_config
from ftswift.models.classifier import set_pad_token
from ftswift.models.deferred_weights import DeferredWeights
from ftswift.models.experts import require_router_aux_loss, set_router_aux_loss
from ftswift.models.freezing import apply_freezing
from ftswift.models.loading import DTYPES, build_meta_model, load_model
from ftswift.models.lora import attach_lora, describe_trainable, names_embedding_and_head, warn_if_mostly_unquantized
from ftswift.models.lora_targets import target_names
from ftswift.models.reference import disable_dropout
from ftswift.models.rope import context_length
from ftswift.models.stop_tokens import find_untrained_end_of_turn, stop_at_end_of_turn
from ftswift.models.vision.parts import ModelParts, Part
from ftswift.models.vision.projector import load_projector, read_projector
from ftswift.models.vision.text_class import rename_in_config, text_class_renaming
from ftswift.models.vocabulary import grow_embeddings, init_new_token_embeddings
from ftswift.run.inputs import RunInputs
from ftswift.run.vision_setup import frozen_parts
from ftswift.utils.errors import InputError
from ftswift_backends.base import Backend

logger = logging.getLogger(__name__)


def prepare_model(
    inputs: RunInputs, preprocessor: Preprocessor, dtype: str, backend: Backend, training_args: Any
) -> Any:
    """Loads the weights, adds new tokens, attaches the adapter or freezes what the flags say, and places the model."""
    args, source, new_tokens, inherited = inputs.args, inputs.source, inputs.new_tokens, inputs.inherited
    SavedEosToken.from_flag(args.save_eos_token, preprocessor.tokenizer)  # refuses an unknown token early
    _check_base(inputs)
    first_stage = args.pretrain_mm_mlp_adapter
    boundary_tokens = list(BOUNDARY_TOKENS) * args.use_im_start_end
    projector = read_projector(first_stage, with_tokens=args.use_im_start_end) if first_stage else None
    weights = replace(args.group(LoadOptions), dtype=_weights_dtype(args, dtype))
    deferred = DeferredWeights(args.lora_modules_to_save)
    transformers.set_seed(args.seed)  # a classifier's new head is drawn as it loads
    model = load_model(
        source,
        weights,
        backend.loading_device,
        args.group(QuantizationOptions),
        deferred=deferred if backend.loads_by_layer else None,
    )
    if source.head:
        set_pad_token(model, preprocessor.tokenizer, preprocessor.pad_token_id)
    else:
        stop_at_end_of_turn(model, preprocessor.encoder.end_of_turn_ids)
    # The Trainer would do so too late for cuBLAS, and for the self-check to try the deterministic kernels.
    (transformers.enable_full_determinism if args.full_determinism else transformers.set_seed)(args.seed)
    init_new_token_embeddings(model, preprocessor.known_tokens, len(preprocessor.tokenizer))
    parts, base = ModelParts.of(model), model
    if parts.projector and projector:
        load_projector(
            model, parts.projector, projector, preprocessor.tokenizer.convert_tokens_to_ids(boundary_tokens), backend
        )
    end_of_turn = (
        [] if source.head else _end_of_turn_to_train(model, args, preprocessor, new_tokens, backend, inherited)
    )
    model = _set_trainable_parts(model, inputs, preprocessor, [*new_tokens, *end_of_turn])
    if not source.head and (args.sft_type == "full" or args.tune_mm_mlp_adapter):
        _warn_of_frozen_end_of_turn(model, preprocessor, backend)
    if getattr(args, "disable_dropout", False):
        disable_dropout(model)
    parts.detach_frozen_tower(base)
    if warning := backend.dtype_warning(DTYPES[dtype]):
        logger.warning("--dtype %s: %s.", dtype, warning)
    bits, stored_as = args.quantization_bit or source.bitsandbytes_bits, source.quant_method
    quantized = f" over a {bits}-bit base" if bits else f" (from {stored_as.upper()})" if stored_as else ""
    logger.info("Model: %s, %s%s on %s.", source.identity.name, dtype, quantized, backend.describe())
    logger.info("Trainable: %s.", describe_trainable(model))
    return backend.place(model, training_args, deferred.read_into)


def prepare_meta_model(inputs: RunInputs, preprocessor: Preprocessor, dtype: str) -> Any:
    """Builds the same model on the meta device, with no weights read."""
    args, source, new_tokens = inputs.args, inputs.source, inputs.new_tokens
    SavedEosToken.from_flag(args.save_eos_token, preprocessor.tokenizer)
    if args.pretrain_mm_mlp_adapter:
        read_projector(args.pretrain_mm_mlp_adapter, with_tokens=args.use_im_start_end)
    _check_base(inputs)
    base = build_meta_model(source, _weights_dtype(args, dtype))
    with torch.device("meta"):
        grow_embeddings(
            base, len(preprocessor.tokenizer) if len(preprocessor.tokenizer) > preprocessor.known_tokens else 0
        )
        model = _set_trainable_parts(base, inputs, preprocessor, new_tokens)
    if args.quantization_bit:  # as loading would mark it; PEFT must not see the mark on layers that are plain
        setattr(base, f"is_loaded_in_{args.quantization_bit}bit", True)
    return model


def _check_base(inputs: RunInputs) -> None:
    """Refuses flags that the base's config rules out."""
    args, source, engine = inputs.args, inputs.source, inputs.engine
    require_router_aux_loss(config := load_config(source), args.router_aux_loss_coef)
    if source.changes_context:
        rope = config.get_text_config().rope_parameters
        scaling = f"{rope['rope_type']} scaling by {rope['factor']:g}" if "factor" in rope else "no RoPE scaling"
        logger.info("Context: %s tokens, with %s.", f"{context_length(config):,}", scaling)
    if bits := source.bitsandbytes_bits:
        impossible = {
            "--sft_type full": args.sft_type == "full",
            f"--init_lora_weights {args.init_lora_weights}": args.group(LoraOptions).modifies_base_weights,
            "XLA": engine.is_xla,
            "sharded weights": bits == 8 and engine.shards_weights,
        }
        if what := next((name for name, is_asked in impossible.items() if is_asked), None):
            raise InputError(
                f"{source.identity.name} is stored in {bits} bits, and cannot train with {what}. Give --model the "
                "unquantized one."
            )


def _weights_dtype(args: TrainArguments, dtype: str) -> str:
    """Weights that train stay fp32 under autocast: half precision would round small updates away."""
    return "fp32" if args.sft_type == "full" else dtype


def _saved_targets(args: TrainArguments, inherited: InheritedState) -> dict[str, Any] | None:
    """A run's flags must repeat its record's. Only for another tool's adapter can they name other targets."""
    names_targets = "lora_target_modules" in args.given or args.target_parameters or args.target_regex
    return None if inherited.record is None and names_targets else inherited.adapter_config


def _end_of_turn_to_train(
    model: Any,
    args: TrainArguments,
    preprocessor: Preprocessor,
    new_tokens: Sequence[str],
    backend: Backend,
    inherited: InheritedState,
) -> list[str]:
    """Returns the end-of-turn token, if the base never trained it and LoRA would leave its row frozen."""
    embedding_is_adapted, head_is_adapted = names_embedding_and_head(
        model, target_names(model, args.group(LoraOptions))
    )
    head_trains = head_is_adapted or names_embedding_and_head(model, args.lora_modules_to_save)[1]
    if head_trains or args.sft_type == "full" or args.tune_mm_mlp_adapter:
        return []
    token_id = find_untrained_end_of_turn(
        backend.full_tensor(model.get_output_embeddings().weight), preprocessor.encoder.end_of_turn_ids
    )
    if token_id is None or (token := preprocessor.tokenizer.convert_ids_to_tokens(token_id)) in new_tokens:
        return []
    problem = f"This model never trained {token}, which ends each answer"
    if (
        inherited.trainable_token_ids is not None
        and token_id not in inherited.trainable_token_ids
        and (inherited.trainable_token_ids or not inherited.only_model)
    ):
        # The saved optimizer state, or the saved rows of other tokens, have no place for it.
        advice = (
            "a new run on its merged model" if inherited.trainable_token_ids else "a new run with --resume_only_model"
        )
        logger.warning("%s, and this adapter began with its rows frozen. To train them, start %s.", problem, advice)
        return []
    if embedding_is_adapted or not model.get_output_embeddings().weight.numel():
        reason = "LoRA adapts the embedding" if embedding_is_adapted else "ZeRO-3 loads the head in shards"
        raise InputError(
            f"{problem}, and its rows cannot train alone where {reason}. Add the head to --lora_target_modules, or "
            "use --template_type default."
        )
    logger.info("%s, so its rows of the embedding and the head train too.", problem)
    return [token]


def _warn_of_frozen_end_of_turn(model: Any, preprocessor: Preprocessor, backend: Backend) -> None:
    """The user has chosen which parts train, so none is added."""
    head = model.get_output_embeddings()
    if not any(parameter.requires_grad for parameter in head.parameters()) and (
        find_untrained_end_of_turn(backend.full_tensor(head.weight), preprocessor.encoder.end_of_turn_ids) is not None
    ):
        logger.warning(
            "This model never trained %s, which ends each answer, and these flags freeze the head: it may never "
            "stop. Let the head train, or use --template_type default.",
            preprocessor.encoder.answers.end_of_turn,
        )


def _set_trainable_parts(model: Any, inputs: RunInputs, preprocessor: Preprocessor, new_tokens: Sequence[str]) -> Any:
    args = inputs.args
    set_router_aux_loss(model, args.router_aux_loss_coef)
    if args.quantization_bit or getattr(model.config, "quantization_config", None):
        warn_if_mostly_unquantized(model)
    boundary_tokens = list(BOUNDARY_TOKENS) * args.use_im_start_end
    token_ids = preprocessor.tokenizer.convert_tokens_to_ids([*dict.fromkeys([*new_tokens, *boundary_tokens])])
    frozen = frozen_parts(args, preprocessor, inputs.rows)
    if args.sft_type == "lora":
        return _with_adapter(model, inputs, frozen, token_ids)
    ModelParts.of(model).freeze(model, frozen)
    apply_freezing(model, args.group(FreezeOptions))
    embeddings = (model.get_input_embeddings(), model.get_output_embeddings())
    if token_ids and not all(table is None or table.weight.requires_grad for table in embeddings):
        flag = "--freeze_llm" if args.freeze_llm else "--freeze_parameters"
        raise InputError(f"{flag} freezes the rows of --new_special_tokens; keep those trainable.")
    return model


def _with_adapter(model: Any, inputs: RunInputs, frozen: set[Part], token_ids: Sequence[int]) -> Any:
    args = inputs.args
    options, parts = args.group(LoraOptions), ModelParts.of(model)
    rename = text_class_renaming(model)
    options = replace(
        options,
        lora_target_modules=tuple(map(rename, target_names(model, options))),
        lora_modules_to_save=tuple(map(rename, options.lora_modules_to_save)),
    )
    if "aligner" not in frozen:
        whole = parts.aligner_modules(model) if args.freeze_aligner is False else filter(None, [parts.projector])
        options = replace(options, lora_modules_to_save=tuple(dict.fromkeys([*options.lora_modules_to_save, *whole])))
    saved_config = _saved_targets(args, inputs.inherited)
    adapted = attach_lora(
        model,
        options,
        token_ids,
        excluded=parts.lora_exclude_pattern(model, options.lora_target_modules, frozen),
        adapts=not {"language", "tower"} <= frozen,
        saved_config=saved_config and rename_in_config(saved_config, rename),
    )
    with_lora = {parts.part_of(name) for name, _ in model.named_parameters() if ".lora_" in name}
    for part in sorted(with_lora & frozen & {"language", "tower"}):
        flag = "--freeze_llm" if part == "language" else "--freeze_vit"
        logger.warning("%s does not reach the saved adapter's own LoRA layers in that part, which still train.", flag)
    return adapted
