"""Finds the parts of a vision-language model from its own structure, and chooses which of them train."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import transformers
from torch import Tensor, nn

from ftswift.utils.errors import InputError
from ftswift_backends.layers import repeated_layers

Part = Literal["language", "aligner", "tower", "audio"]

AUDIO_NAME = re.compile("audio|speech")
ALIGNER_NAME = re.compile("projector|projection|connector|merger|embed_vision")


def is_vision_language_model(config: Any) -> bool:
    """Tells whether `AutoModelForImageTextToText` loads this config as a causal model with a vision tower."""
    is_known = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    is_remote = "AutoModelForImageTextToText" in getattr(config, "auto_map", {})
    is_seq2seq = config.is_encoder_decoder and type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    return (is_known or is_remote) and not is_seq2seq


@dataclass(frozen=True, kw_only=True)
class ModelParts:
    """The names of the modules and parameters beside a model's language model. A text model has none."""

    tower: str | None = None
    aligners: tuple[str, ...] = ()
    """All that lies between the vision tower and the language model, some of it inside the tower."""
    audio: tuple[str, ...] = ()
    """The audio tower and its aligner, which never get an input."""

    @classmethod
    def of(cls, model: Any) -> Self:
        """Finds the parts of a model that has no adapter around it."""
        if not (isinstance(model, transformers.PreTrainedModel) and is_vision_language_model(model.config)):
            return cls()
        paths = {module: name for name, module in model.named_modules()}
        tower, decoder = paths.get(model.get_encoder("image")) or None, paths.get(model.get_decoder(), "")
        head, others = paths.get(model.get_output_embeddings(), "score"), []  # or else a classifier's
        for depth in range(decoder.count(".") + 1 if decoder else 0):
            parent = ".".join(decoder.split(".")[:depth])
            others += [
                name for name in _children(model, parent) if not (_is_in(decoder, [name]) or _is_in(head, [name]))
            ]
        inside_tower = (
            [name for name in _children(model, tower) if ALIGNER_NAME.search(name[len(tower) :])] if tower else []
        )
        audio = [name for name in others if AUDIO_NAME.search(name)]
        aligners = [name for name in others if name != tower and name not in audio]
        return cls(tower=tower, aligners=(*aligners, *inside_tower), audio=tuple(audio))

    @property
    def projector(self) -> str | None:
        """The main aligner's own name, without its parents'."""
        own_names = [name.rpartition(".")[2] for name in self.aligners]
        return next((name for name in own_names if ALIGNER_NAME.search(name)), next(iter(own_names), None))

    def part_of(self, name: str) -> Part:
        """Returns the part that a module or parameter of this name belongs to."""
        if _is_in(name, self.audio):
            return "audio"
        if _is_in(name, self.aligners):
            return "aligner"
        return "tower" if self.tower and _is_in(name, [self.tower]) else "language"

    def freeze(self, model: nn.Module, frozen: Collection[Part]) -> None:
        """Freezes these parts, for full training."""
        for name, weight in model.named_parameters():
            if self.part_of(name) in frozen:
                weight.requires_grad_(False)

    def aligner_modules(self, model: nn.Module) -> list[str]:
        """Returns the aligners that PEFT can train whole: the projector, and the members of any list beside it."""
        lists = [
            name
            for name, module in model.named_modules()
            if name in self.aligners and isinstance(module, nn.ModuleList)
        ]
        return [*filter(None, [self.projector]), *(member for name in lists for member in _children(model, name))]

    def lora_exclude_pattern(self, model: nn.Module, targets: Sequence[str], frozen: Collection[Part]) -> str | None:
        """Returns a pattern of the modules that get no LoRA: a tower's layers have a language model's names."""
        excluded = _any_of([*self.aligners, *self.audio, *([self.tower] if self.tower and "tower" in frozen else [])])
        pattern = f"{excluded}|(?!{_any_of([self.tower or ''])}$).*" if "language" in frozen else excluded
        for target in targets:
            named = [name for name, _ in model.named_modules() if f".{name}".endswith(f".{target}")]
            if named and all(re.fullmatch(pattern, name) for name in named):
                raise InputError(
                    f"The LoRA target {target!r} is in no part that gets LoRA. --freeze_vit false adapts the "
                    "vision tower, and --freeze_aligner false trains the projector."
                )
        return pattern if self != ModelParts() else None

    def detach_frozen_tower(self, model: nn.Module) -> None:
        """Keeps a frozen vision tower out of the autograd graph.

        For gradient checkpointing, transformers makes every embedding's output require a gradient, the patch
        embedding's too.
        """

        def detached(value: Any) -> Any:
            return value.detach() if isinstance(value, Tensor) else value

        def detach_inputs(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return tuple(map(detached, args)), {name: detached(value) for name, value in kwargs.items()}

        trains = any(weight.requires_grad for name, weight in model.named_parameters() if self.part_of(name) == "tower")
        for first_layer in repeated_layers(model.get_submodule(self.tower))[:1] if self.tower and not trains else ():
            first_layer.register_forward_pre_hook(detach_inputs, with_kwargs=True)


def find_module(model: nn.Module, own_name: str) -> nn.Module:
    """Returns the outermost module whose own name, without its parents', is `own_name`."""
    return next(module for name, module in model.named_modules() if name.rpartition(".")[2] == own_name)


def _children(model: nn.Module, parent: str) -> list[str]:
    """Lists the names of a module's own parameters, and of its children that have any."""
    module = model.get_submodule(parent)
    own = dict.fromkeys(name.partition(".")[0] for name, _ in module.named_parameters(remove_duplicate=False))
    return [f"{parent}.{name}".removeprefix(".") for name in own]


def _is_in(name: str, parents: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{parent}.") for parent in parents)


def _any_of(parents: Iterable[str]) -> str:
    return rf"(?:{'|'.join(map(re.escape, parents))})(?:\..*)?"
