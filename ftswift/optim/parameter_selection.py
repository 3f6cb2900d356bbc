"""Finding the parameters of a model's parts, by name."""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ftswift.arguments.optimizer import GaLoreConfig
from ftswift.models.introspection import unwrap_peft
from ftswift.utils.errors import InputError

VISION_TOWERS = ("vision_tower", "vision_model", "vision_encoder", "visual")
PROJECTORS = ("mm_projector", "multi_modal_projector", "connector", "merger", "language_projection", "qformer")


def matching(names: Iterable[str], patterns: Collection[str]) -> list[str]:
    """A pattern is whole parts of a dotted name, with shell wildcards: `layers.1` is not `layers.10`."""
    return [name for name in names if any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)]


def projector(model: nn.Module, names: Collection[str]) -> list[str]:
    return matching(names, PROJECTORS)


def vision_tower(model: nn.Module, names: Collection[str]) -> set[str]:
    """Some models keep the projector inside it."""
    return set(matching(names, VISION_TOWERS)) - set(projector(model, names))


def new_parameters(model: nn.Module, names: Collection[str]) -> set[str]:
    """The token embedding, and the heads that were added beside a model's backbone and its own head."""
    base: Any = unwrap_peft(model)
    if isinstance(base, PreTrainedModel):
        known = [base.base_model, base.get_output_embeddings(), base.get_decoder(), getattr(base, "encoder", None)]
        heads = [child for child in base.children() if not any(child is each for each in known)]
    else:
        heads = [child for name, child in base.named_children() if "head" in name]
    embedding = [base.get_input_embeddings()] if hasattr(base, "get_input_embeddings") else []
    found = {*_inside(model, heads + embedding), *matching(names, ["trainable_tokens_delta"])}
    return (found & set(names)) - set(matching(names, VISION_TOWERS + PROJECTORS))


def norm_parameters(model: nn.Module) -> set[str]:
    """By class, since the Trainer knows them only by their usual names."""
    kinds = [module for module in model.modules() if "Norm" in type(module).__name__ and not list(module.children())]
    return set(_inside(model, kinds))


def embeddings(model: nn.Module) -> list[Tensor]:
    """Weights with a row for each token, most of which get no gradient in a step."""
    tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    parameters = dict(model.named_parameters())
    return tables + [parameters[name] for name in matching(parameters, ["lora_embedding_A"])]


def galore_targets(model: nn.Module, trainable: Mapping[str, nn.Parameter], config: GaLoreConfig) -> set[str]:
    base: Any = unwrap_peft(model)
    head = base.get_output_embeddings() if hasattr(base, "get_output_embeddings") else None
    matrices = {name for name, parameter in trainable.items() if parameter.ndim == 2}
    linear = [module for module in model.modules() if isinstance(module, nn.Linear | Conv1D)]
    chosen: set[str] = set()
    for target in config.target_modules:
        if target.lower() in ("all", "all-linear"):
            found = matrices & set(_inside(model, [module for module in linear if module is not head]))
        else:
            found = set(matching(matrices, [target]))
        if not found:
            raise InputError(f"--galore_target_modules {target} matches no trainable matrix. Check the name.")
        chosen |= found
    if config.with_embedding:
        tables = [base.get_input_embeddings()] if hasattr(base, "get_input_embeddings") else []
        if not (found := matrices & set(_inside(model, tables))):
            raise InputError("--galore_with_embedding has no effect: no token embedding trains. Leave it out.")
        chosen |= found
    return chosen


def _inside(model: nn.Module, modules: Iterable[nn.Module]) -> list[str]:
    wanted = {id(parameter) for module in modules for parameter in module.parameters()}
    return [name for name, parameter in model.named_parameters() if id(parameter) in wanted]
