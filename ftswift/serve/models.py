"""Loads the generator that a command's flags name: a checkpoint, or a base model with named adapters."""

from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

from ftswift.arguments.data import PromptOptions
from ftswift.arguments.serving import GeneratorArguments, ServedCheckpointOptions
from ftswift.evaluation.candidate import Candidate
from ftswift.storage.lookup import Checkpoint, open_checkpoint
from ftswift.utils.errors import InputError
from ftswift.utils.hubs import translate_hub_errors

if TYPE_CHECKING:
    from ftswift.generation.generator import Generator


def load_generator(**flags: Any) -> "Generator":
    """Loads a model once, to answer many prompts as `ftswift infer` would. The keywords are that command's flags.

    `adapters={"a": "run1", "b": "run2"}` loads LoRA adapters beside their base, for a request's `adapter` to choose.
    """
    args = GeneratorArguments(**flags)
    with args.flags_as_typed(), translate_hub_errors():
        return load_from_arguments(args)


def load_from_arguments(args: GeneratorArguments) -> "Generator":
    """Loads the generator. Afterwards a live run may delete the checkpoints. Only `--seed` reseeds torch."""
    args.log_accepted_flags()
    with ExitStack() as held:
        checkpoint = held.enter_context(open_checkpoint(args.ckpt_dir)) if args.ckpt_dir else None
        named = args.group(ServedCheckpointOptions).named.items()
        adapters = {name: held.enter_context(open_checkpoint(location, "--adapters")) for name, location in named}
        model = _shared_base(args, adapters) if adapters else Candidate.from_arguments(args, checkpoint)
        if model.source.head is not None:
            raise InputError("A classifier generates no text. Score with it through ftswift infer.")

        import torch

        from ftswift.generation.loading import load_named_adapters, make_generator

        with torch.random.fork_rng(range(torch.cuda.device_count()), enabled=args.seed is None):
            loaded = model.load()
            if not adapters:
                return make_generator(loaded, args.sampling)
            prompt = args.group(PromptOptions)
            return load_named_adapters(loaded, model.source, adapters, prompt, args.sampling, args.max_pixels)


def _shared_base(args: GeneratorArguments, adapters: dict[str, Checkpoint]) -> Candidate:
    """Returns the one model that every adapter would be loaded onto if it were alone."""
    from ftswift.generation.adapters import require_shareable_base
    from ftswift.models.adapter import SavedAdapter

    alone = {name: Candidate.from_arguments(args, checkpoint) for name, checkpoint in adapters.items()}
    (first_name, first), *_ = alone.items()
    for name, each in alone.items():
        if not adapters[name].is_adapter:
            raise InputError(f"--adapters {name} is a full model, and no adapter. Give it alone, as --ckpt_dir.")
        if each.source.head is not None:
            raise InputError(f"--adapters {name} is a classifier, which generates no text; leave it out.")
        require_shareable_base(name, SavedAdapter.from_folder(adapters[name].folder))
        differences = {
            "base models; name one for all with --model": each.source.folder.resolve() != first.source.folder.resolve(),
            "quantizations; choose one with --quantization_bit": each.quantization != first.quantization,
            "contexts; choose one with --rope_scaling and --max_model_len": (
                (each.source.rope_scaling, each.source.max_model_len)
                != (first.source.rope_scaling, first.source.max_model_len)
            ),
        }
        if difference := next((what for what, differs in differences.items() if differs), None):
            raise InputError(f"The adapters {first_name} and {name} were trained with different {difference}.")
    # The base is prompted in its own way. One without a chat template borrows that of the first adapter's run.
    record, flags = adapters[first_name].record, asdict(first.quantization)
    if record is not None and not _has_chat_template(first):
        flags |= {"template_type": record.template_type}
    given = adapters[first_name].weights_source(first.given)
    return replace(first, args=args.with_defaults(flags), given=given, checkpoint=None, location=None)


def _has_chat_template(model: Candidate) -> bool:
    from ftswift.data.preprocessor import load_tokenizer

    return bool(load_tokenizer(model.source).chat_template)
