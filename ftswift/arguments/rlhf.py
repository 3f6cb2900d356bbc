"""The arguments of `ftswift rlhf`, with ms-swift's names and defaults."""

import logging
import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from typing_extensions import override

from ftswift.arguments import accepted, unsupported
from ftswift.arguments.evaluation import EvalGenerationOptions
from ftswift.arguments.online import (
    DistillationOptions,
    GrpoOptions,
    RewardOptions,
    RolloutOptions,
    check_gkd,
    check_grpo,
    check_sampling,
    read_numbers,
)
from ftswift.arguments.option import Resume, option, option_names
from ftswift.arguments.task import ONLINE_TYPES, RLHF_TYPES, Task
from ftswift.arguments.train import TrainArguments
from ftswift.arguments.trainer import BatchOptions
from ftswift.utils.errors import InputError

logger = logging.getLogger(__name__)

LOSS_TYPES = {
    "dpo": (
        *("sigmoid", "hinge", "ipo", "robust", "exo_pair", "nca_pair", "bco_pair", "sppo_hard", "apo_zero"),
        *("apo_down", "discopop", "sft"),
    ),
    "cpo": ("sigmoid", "hinge", "ipo", "simpo"),
    "simpo": ("simpo",),
    "kto": ("kto", "apo_zero_unpaired"),
    "grpo": ("grpo", "dapo", "dr_grpo", "bnpo"),
}
"""The first of each is the default."""
SMOOTHED_LOSSES = ("sigmoid", "robust", "exo_pair", "simpo")
REFERENCE_FLAGS = ("ref_model", "ref_model_revision", "ref_adapters")
METHOD_FLAGS = {
    "dpo": ("beta", "loss_type", "loss_weights", "label_smoothing", "rpo_alpha", "ld_alpha", "discopop_tau"),
    "kto": ("beta", "loss_type", "desirable_weight", "undesirable_weight"),
    "orpo": ("beta",),
    "simpo": ("beta", "loss_type", "label_smoothing", "cpo_alpha", "simpo_gamma"),
    "cpo": ("beta", "loss_type", "label_smoothing", "cpo_alpha", "simpo_gamma"),
    "rm": ("center_rewards_coefficient",),
    "grpo": ("beta", "loss_type"),
    "gkd": ("beta",),
}
METHOD_GROUPS = {"grpo": (RolloutOptions, GrpoOptions, RewardOptions), "gkd": (RolloutOptions, DistillationOptions)}
ONLINE_GROUPS = (RolloutOptions, GrpoOptions, RewardOptions, DistillationOptions)
DEFAULT_BETAS = {"simpo": 2.0, "grpo": 0.04, "gkd": 0.5}


@dataclass(frozen=True, kw_only=True)
class MethodOptions:
    """Preference training."""

    rlhf_type: str = option("dpo", "The method; rm trains a reward model.", choices=RLHF_TYPES)
    disable_dropout: bool = option(True, "Train without dropout, whose noise would enter each comparison.")


@dataclass(frozen=True, kw_only=True)
class PreferenceLossOptions:
    """Preference training."""

    beta: float | None = option(
        None,
        "The scale of the rewards: 0.1, and 2 for simpo. grpo: the weight of the KL, 0.04. gkd: the teacher's share of "
        "the mixture, 0.5.",
        minimum=0,
    )
    loss_type: tuple[str, ...] = option(
        (),
        f"For dpo, one or a sum of {', '.join(LOSS_TYPES['dpo'])}. For cpo, one of {', '.join(LOSS_TYPES['cpo'])}. "
        f"For kto, {' or '.join(LOSS_TYPES['kto'])}. For grpo, one of {', '.join(LOSS_TYPES['grpo'])}. "
        "If unset, the first.",
    )
    loss_weights: tuple[float, ...] = option(
        (), "dpo: the weight of each --loss_type; 1 if unset.", reader=partial(read_numbers, flag="loss_weights")
    )
    label_smoothing: float = option(
        0.0, "The chance that a pair is labelled the wrong way round.", minimum=0, below=0.5
    )
    rpo_alpha: float = option(0.0, "dpo: the weight of the chosen answers' cross-entropy.", minimum=0)
    ld_alpha: float = option(1.0, "dpo: the weight of the tokens by which one answer is the longer.", minimum=0)
    discopop_tau: float = option(0.05, "dpo: the temperature of --loss_type discopop.", minimum=1e-6)
    cpo_alpha: float = option(1.0, "cpo and simpo: the weight of the chosen answers' cross-entropy.", minimum=0)
    simpo_gamma: float = option(1.0, "simpo: the margin by which the chosen answer should win.")
    desirable_weight: float = option(1.0, "kto: the weight of a good row.", minimum=0)
    undesirable_weight: float = option(1.0, "kto: the weight of a bad row.", minimum=0)
    center_rewards_coefficient: float = option(0.0, "rm: the weight of a pair's squared sum of scores.", minimum=0)

    @property
    def weighted_losses(self) -> list[tuple[str, float]]:
        """Each `--loss_type` with its weight."""
        weights = self.loss_weights or [1.0] * len(self.loss_type)
        return list(zip(map(str.lower, self.loss_type), weights, strict=True))


@dataclass(frozen=True, kw_only=True)
class ReferenceOptions:
    """The reference of dpo, kto and grpo."""

    ref_model: str | None = option(
        None,
        "A folder or a hub id. With neither this nor --ref_adapters, the reference is the model as the run starts.",
        aliases=["ref_model_id_or_path"],
        resume=Resume.FREE,
    )
    ref_model_revision: str | None = option(None, "A branch, tag or commit of --ref_model.", resume=Resume.FREE)
    ref_adapters: str | None = option(
        None, "An adapter or its run, on --ref_model or else on --model.", resume=Resume.FREE
    )


class RlhfArguments(TrainArguments):
    """The arguments of `rlhf_main`: `RlhfArguments(rlhf_type="dpo", model=..., dataset=[...])`."""

    option_groups = (
        MethodOptions,
        PreferenceLossOptions,
        ReferenceOptions,
        *ONLINE_GROUPS,
        *TrainArguments.option_groups,
    )
    unsupported_flags, accepted_flags = unsupported.RLHF, accepted.RLHF

    @override
    def check_all(self) -> None:
        self.reject_if_given(option_names(EvalGenerationOptions), "in rlhf, which validates by its loss and rewards")
        super().check_all()
        method = self.rlhf_type
        own = [*METHOD_FLAGS[method], *option_names(*METHOD_GROUPS.get(method, ()))]
        own += REFERENCE_FLAGS * (method in ("dpo", "kto", "grpo"))
        others = [
            name for name in option_names(PreferenceLossOptions, ReferenceOptions, *ONLINE_GROUPS) if name not in own
        ]
        self.reject_if_given(others, f"with --rlhf_type {method}")
        self.reject_if_given(["split_turns"], "on preference data, where each answer is scored as one row")
        if self.train_on == "all":
            raise InputError("--train_on all would score the prompt too; give last, or assistant for every round.")
        if method == "rm":
            self.reject_if_given(["train_on"], "on a reward model, which scores a whole conversation")
        if method in ONLINE_TYPES:
            check_sampling(self)
            (check_grpo if method == "grpo" else check_gkd)(self)
        if Task.of(self.to_dict()).rows == "prompts" and self.train_on != "last":
            self.reject_if_given(["train_on"], "where only sampled completions are trained")
        if self.label_smoothing_factor:
            raise InputError("--label_smoothing_factor is for cross-entropy; a pair's is --label_smoothing.")
        if self.beta == 0 and method not in ("orpo", *ONLINE_TYPES):
            raise InputError("--beta 0 leaves the preferences out of the loss; give more, such as 0.1.")
        if not self.ref_model:
            self.reject_if_given(["ref_model_revision"], "without --ref_model")
        self._check_loss_types()

    @override
    def with_method_defaults(self) -> Self:
        method = self.rlhf_type
        defaults: dict[str, Any] = {"train_on": default_train_on(method)}
        if method != "rm":
            defaults["beta"] = DEFAULT_BETAS.get(method, 0.1)
        if method in ONLINE_TYPES:
            defaults |= {"temperature": 0.9, "top_k": -1}
        if method == "grpo":
            defaults |= {"eval_batch_size": self.sampling_batch_size}
            defaults |= {"truncation_strategy": "left"} if self.max_length else {}
        args = self.with_defaults(defaults | ({"loss_type": LOSS_TYPES[method][:1]} if method in LOSS_TYPES else {}))
        return args.replace(loss_type=LOSS_TYPES[method][:1]) if method in LOSS_TYPES and not args.loss_type else args

    @override
    def fitted_to(self, devices: int) -> Self:
        rows, accumulation = self.group(BatchOptions).per_device(devices)
        if self.rlhf_type != "grpo" or not (rows * accumulation * devices) % self.num_generations:
            return self
        multiple = self.num_generations // math.gcd(self.num_generations, rows * devices)
        raised = math.ceil(accumulation / multiple) * multiple
        logger.info(
            "A step holds whole groups of %d completions, so it has %d, and not %d.",
            *(self.num_generations, rows * raised * devices, rows * accumulation * devices),
        )
        return self.replace(gradient_accumulation_steps=raised)

    @override
    def _translate(self, given: dict[str, Any]) -> dict[str, Any]:
        if (
            given.get("rlhf_type") in ONLINE_TYPES
            and "max_completion_length" not in given
            and "max_new_tokens" in given
        ):
            given["max_completion_length"] = given.pop("max_new_tokens")
        has_temperature, given = "temperature" in given, super()._translate(given)
        if not has_temperature:
            given.pop("temperature", None)  # --top_p alone leaves the method's default
        return given

    @override
    def _flags_without_effect(self) -> dict[str, str]:
        is_idle = self.disable_dropout and self.lora_dropout and "lora_dropout" in self.given
        idle = {"lora_dropout": "dropout is off, unless --disable_dropout false"} if is_idle else {}
        if "vllm_server_timeout" in self.given and not self.vllm_server_base_url:
            idle["vllm_server_timeout"] = accepted.BUILT_IN_SAMPLER
        used = accepted.NO_GENERATION if self.rlhf_type in ONLINE_TYPES else None
        return {name: instead for name, instead in super()._flags_without_effect().items() if instead != used} | idle

    def _check_loss_types(self) -> None:
        if (choices := LOSS_TYPES.get(self.rlhf_type)) is None:
            return
        losses = [name.lower() for name in self.loss_type] or [choices[0]]
        if unknown := [name for name in losses if name not in choices]:
            raise InputError(f"--loss_type is {unknown[0]!r}; for {self.rlhf_type}, choose from {', '.join(choices)}.")
        if len(losses) > 1 and self.rlhf_type != "dpo":
            raise InputError(f"Only dpo sums several of --loss_type; give {self.rlhf_type} one.")
        if self.loss_weights and len(self.loss_weights) != len(losses):
            raise InputError(f"--loss_weights needs {len(losses)} number(s), one for each --loss_type.")
        with_these = f"with --loss_type {' '.join(losses)}"
        unused = {
            "label_smoothing": self.label_smoothing and set(losses).isdisjoint(SMOOTHED_LOSSES),
            "discopop_tau": "discopop" not in losses,
            "simpo_gamma": "simpo" not in losses,
        }
        self.reject_if_given([name for name, is_unused in unused.items() if is_unused], with_these)
        if "exo_pair" in losses and not self.label_smoothing:
            raise InputError("--loss_type exo_pair needs --label_smoothing above 0, such as 0.001.")


def default_train_on(rlhf_type: str) -> str:
    """Returns which rounds a method scores. ORPO stands in for SFT, so it takes them all."""
    return "assistant" if rlhf_type == "orpo" else "last"
