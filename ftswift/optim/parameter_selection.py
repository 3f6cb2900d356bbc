"""Selects parameters by name or role: vision tower, projector, new heads, norms, embeddings and GaLore targets."""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ftswift.arguments.optimizer import GaLoreConfig
from ftswift.models.introspection import unwrap_peft
from ftswift.models.vision.parts import ModelParts
from ftswift.utils.errors import InputError

VISION_TOWERS = ("vision_tower", "vision_model", "vision_encoder", "visual", "image_tower")
PROJECTORS = ("mm_projector", "multi_modal_projector", "connector", "merger", "language_projection", "qformer")


def matching(names: Iterable[str], patterns: Collection[str]) -> list[str]:
    """Returns the names that match a pattern of dotted components with shell wildcards.

    A pattern matches only complete components, so `layers.1` does not match `layers.10`.
    """
    return [name for name in names if any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in patterns)]


def projector(model: nn.Module, names: Collection[str]) -> list[str]:
    """Returns the names that belong to a vision-language model's projector."""
    modules = dict((base := unwrap_peft(model)).named_modules())
    found = [name.rpartition(".")[2] for name in ModelParts.of(base).aligners if name in modules]
    return matching(names, [*PROJECTORS, *found])


def vision_tower(model: nn.Module, names: Collection[str]) -> set[str]:
    """Returns the names that belong to the vision tower, without the projector that some models keep inside it."""
    return set(matching(names, VISION_TOWERS)) - set(projector(model, names))


def new_parameters(model: nn.Module, names: Collection[str]) -> set[str]:
    """Returns the names in the token embedding, and in any head added beside the model's backbone and LM head."""
    base: Any = unwrap_peft(model)
    if isinstance(base, PreTrainedModel):
        known = [base.base_model, base.get_output_embeddings(), base.get_decoder(), getattr(base, "encoder", None)]
        heads = [child for child in base.children() if not any(child is module for module in known)]
    else:
        heads = [child for name, child in base.named_children() if "head" in name]
    embedding = [base.get_input_embeddings()] if hasattr(base, "get_input_embeddings") else []
    found = {*_parameter_names(model, heads + embedding), *matching(names, ["trainable_tokens_delta"])}
    return (found & set(names)) - set(matching(names, VISION_TOWERS + PROJECTORS))


def norm_parameters(model: nn.Module) -> set[str]:
    """Returns the names of the norm layers' parameters. It goes by class, where the Trainer goes by their names."""
    norm_modules = [
        module for module in model.modules() if "Norm" in type(module).__name__ and not list(module.children())
    ]
    return set(_parameter_names(model, norm_modules))


def embeddings(model: nn.Module) -> list[Tensor]:
    """Returns the weights that have a row for each token, most of which get no gradient in a step."""
    embedding_tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    parameters = dict(model.named_parameters())
    return embedding_tables + [parameters[name] for name in matching(parameters, ["lora_embedding_A"])]


def hidden_matrices(model: nn.Module) -> list[Tensor]:
    """Returns the matrices of all linear layers, an adapter's too, but for the LM head and a classifier's."""
    linear = [module for module in model.modules() if isinstance(module, nn.Linear | Conv1D)]
    head = getattr(unwrap_peft(model), "get_output_embeddings", lambda: None)()
    names = set(_parameter_names(model, linear)) - set(_parameter_names(model, [head] if head else []))
    hidden = names - new_parameters(model, names)
    return [weight for name, weight in model.named_parameters() if name in hidden and weight.ndim == 2]


def galore_targets(model: nn.Module, trainable: Mapping[str, nn.Parameter], config: GaLoreConfig) -> set[str]:
    """Returns the names of the trainable matrices that GaLore projects. A target that matches none is an error."""
    base: Any = unwrap_peft(model)
    head = base.get_output_embeddings() if hasattr(base, "get_output_embeddings") else None
    matrices = {name for name, parameter in trainable.items() if parameter.ndim == 2}
    linear = [module for module in model.modules() if isinstance(module, nn.Linear | Conv1D)]
    chosen: set[str] = set()
    for target in config.target_modules:
        if target.lower() in ("all", "all-linear"):
            found = matrices & set(_parameter_names(model, [module for module in linear if module is not head]))
        else:
            found = set(matching(matrices, [target]))
        if not found:
            raise InputError(f"--galore_target_modules {target} matches no trainable matrix. Check the name.")
        chosen |= found
    if config.with_embedding:
        embedding_tables = [base.get_input_embeddings()] if hasattr(base, "get_input_embeddings") else []
        if not (found := matrices & set(_parameter_names(model, embedding_tables))):
            raise InputError("--galore_with_embedding has no effect: no token embedding trains. Leave it out.")
        chosen |= found
    return chosen


def _parameter_names(model: nn.Module, modules: Iterable[nn.Module]) -> list[str]:
    ids = {id(parameter) for module in modules for parameter in module.parameters()}
    return [name for name, parameter in model.named_parameters() if id(parameter) in ids]
