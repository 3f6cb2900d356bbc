"""Options for per-module learning rates, and for GaLore."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields

from ftswift.arguments.option import list_options, option
from ftswift.utils.errors import InputError

PROJECTIONS = ("std", "reverse_std", "right", "left", "full")


@dataclass(frozen=True, kw_only=True)
class LearningRateOptions:
    """Rates for parts of the model."""

    lora_lr_ratio: float | None = option(
        None, "LoRA+: the B matrices get this multiple of the learning rate.", aliases=["lorap_lr_ratio"], minimum=0
    )
    lora_embedding_lr: float | None = option(
        None,
        "The learning rate of an embedding's adapter: 1e-6 under LoRA+ if unset.",
        aliases=["lorap_emb_lr"],
        minimum=0,
    )
    module_lr: tuple[str, ...] = option(
        (), "MODULE=RATE, as in 'pointer_head=1e-3' or 'layers.*.mlp=5e-5'. The last one that matches wins."
    )
    mm_projector_lr: float | None = option(
        None, "The learning rate of a vision projector.", aliases=["aligner_lr"], minimum=0
    )
    vit_lr: float | None = option(None, "The learning rate of a vision tower.", minimum=0)
    learning_rate_new_params: float | None = option(
        None, "The learning rate of added heads and of the token embedding.", minimum=0
    )

    def __post_init__(self) -> None:
        self.module_learning_rates()

    def module_learning_rates(self) -> list[tuple[str, float]]:
        """Parses `--module_lr` into (pattern, learning rate) pairs."""
        rates = []
        for entry in self.module_lr:
            pattern, _, text = entry.rpartition("=")
            try:
                rate = float(text)
            except ValueError:
                rate = math.nan
            if not pattern.strip() or not 0 <= rate < math.inf:
                raise InputError(f"--module_lr {entry!r} is not MODULE=RATE; write it like pointer_head=1e-3.")
            rates.append((pattern.strip(), rate))
        return rates

    def learning_rate_flags(self) -> list[str]:
        """Returns the names of the per-module learning rate flags that are set."""
        return [each.name for each in list_options(LearningRateOptions) if getattr(self, each.name) not in (None, ())]


@dataclass(frozen=True, kw_only=True)
class GaLoreOptions:
    """GaLore."""

    use_galore: bool = option(False, "Keep the optimizer's state for a low-rank projection of each gradient.")
    galore_rank: int = option(128, "Rank that gradients are projected to.", minimum=1)
    galore_target_modules: tuple[str, ...] = option(
        ("all-linear",), "Modules to project; all-linear omits the LM head."
    )
    galore_update_proj_gap: int = option(50, "Steps between updates of the projectors.", minimum=1)
    galore_scale: float = option(1.0, "Multiplies the projected update.", minimum=0)
    galore_proj_type: str = option("std", "The side to project; std has the smaller projector.", choices=PROJECTIONS)
    galore_with_embedding: bool = option(False, "Also project the token embedding.")
    galore_optim_per_parameter: bool = option(
        False, "Update each weight during the backward pass and free its gradient. No accumulation or clipping."
    )

    @property
    def config(self) -> "GaLoreConfig | None":
        """Returns these flags as a `GaLoreConfig`, or None without `--use_galore`."""
        settings = {field.name: getattr(self, f"galore_{field.name}") for field in fields(GaLoreConfig)}
        return GaLoreConfig(**settings) if self.use_galore else None


@dataclass(frozen=True, kw_only=True)
class GaLoreConfig:
    """The settings that `SwiftOptions` takes as `galore_config=`. Each field is the flag `--galore_<field>`."""

    rank: int = GaLoreOptions.galore_rank
    target_modules: Sequence[str] = GaLoreOptions.galore_target_modules
    update_proj_gap: int = GaLoreOptions.galore_update_proj_gap
    scale: float = GaLoreOptions.galore_scale
    proj_type: str = GaLoreOptions.galore_proj_type
    with_embedding: bool = GaLoreOptions.galore_with_embedding
    optim_per_parameter: bool = GaLoreOptions.galore_optim_per_parameter

    def __post_init__(self) -> None:
        for flag in list_options(GaLoreOptions)[1:]:
            name = flag.name.removeprefix("galore_")
            if (value := getattr(self, name)) is None:
                value = flag.default
            object.__setattr__(self, name, flag.read(value))
