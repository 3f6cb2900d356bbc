"""Options of the methods that learn from the model's own samples: GRPO and on-policy distillation."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from ftswift.arguments.base import Arguments
from ftswift.arguments.functions import read_function_names
from ftswift.arguments.model import LoraOptions
from ftswift.arguments.option import Resume, option, option_names
from ftswift.arguments.trainer import BatchOptions
from ftswift.utils.errors import InputError

BUILT_IN_REWARDS = ("accuracy", "format", "cosine", "repetition", "soft_overlong")


def read_numbers(given: Any, flag: str) -> tuple[float, ...]:
    """Converts a list of finite numbers, or text with spaces or commas between them."""
    words = (" ".join(map(str, given)) if isinstance(given, list | tuple) else str(given)).replace(",", " ").split()
    try:
        if all(map(math.isfinite, numbers := tuple(map(float, words)))):
            return numbers
        raise ValueError(given)
    except ValueError as error:
        raise InputError(f"--{flag} is {' '.join(words)!r}; give a number for each, as in 1 0.5.") from error


@dataclass(frozen=True, kw_only=True)
class RolloutOptions:
    """Sampling for grpo and gkd.

    `--temperature` (0.9), `--top_p`, `--top_k` (all), `--repetition_penalty` and `--stop_words` apply too.
    """

    max_completion_length: int = option(
        512, "The maximum tokens in a sampled completion.", aliases=["response_length"], minimum=1, resume=Resume.FREE
    )
    log_completions: bool = option(
        False, "Write each step's completions to completions.jsonl, which the report shows.", resume=Resume.FREE
    )
    sampling_batch_size: int = option(
        64, "Completions that a device samples at once; lower it to save memory.", minimum=1, resume=Resume.FREE
    )
    vllm_server_base_url: str | None = option(
        None, "Sample from this stock vLLM server, which must see --output_dir. LoRA only.", resume=Resume.FREE
    )
    vllm_server_timeout: float = option(
        240.0, "Seconds to wait for each of that server's answers.", minimum=0.01, resume=Resume.FREE
    )


@dataclass(frozen=True, kw_only=True)
class GrpoOptions:
    """GRPO."""

    num_generations: int = option(8, "Completions of each prompt. The batch size counts completions.", minimum=2)
    num_generations_eval: int | None = option(None, "The same in validation; as in training if unset.", minimum=1)
    num_iterations: int = option(1, "Optimizer steps on each batch of completions.", minimum=1)
    epsilon: float = option(0.2, "How far below 1 the probability ratio is clipped.", minimum=0)
    epsilon_high: float | None = option(None, "How far above; --epsilon if unset.", minimum=0)
    scale_rewards: str = option(
        "group",
        "Divide advantages by the deviation of their group's rewards, of the step's, or by nothing.",
        choices=["group", "batch", "none"],
        synonyms={"true": "group", "false": "none"},
    )
    importance_sampling_level: str = option(
        "token", "A probability ratio for each token, or one for each completion (GSPO).", choices=["token", "sequence"]
    )
    dynamic_sample: bool = option(False, "Replace a group whose rewards are all equal with another prompt's.")
    max_resample_times: int = option(3, "How often --dynamic_sample tries.", minimum=1)
    overlong_filter: bool = option(
        False, "Do not train on completions that were cut off.", aliases=["mask_truncated_completions"]
    )


@dataclass(frozen=True, kw_only=True)
class RewardOptions:
    """Rewards for GRPO."""

    reward_funcs: tuple[str, ...] = option(
        (),
        f"Any of {', '.join(BUILT_IN_REWARDS)}, a name from --external_plugins, or your own module:function.",
        reader=partial(read_function_names, flag="reward_funcs"),
    )
    external_plugins: tuple[str, ...] = option(
        (), "Python files that add rewards to ms-swift's orms.", resume=Resume.FREE
    )
    reward_model: tuple[str, ...] = option(
        (), "Reward models: runs of ftswift rm, folders or hub ids.", resume=Resume.FREE
    )
    reward_weights: tuple[float, ...] = option(
        (),
        "The weight of each function, then of each model; 1 if unset.",
        reader=partial(read_numbers, flag="reward_weights"),
    )
    cosine_min_len_value_correct: float = option(1.0, "cosine: the reward of a right answer of no length.")
    cosine_max_len_value_correct: float = option(0.5, "cosine: that of a right answer of --cosine_max_len.")
    cosine_min_len_value_wrong: float = option(-0.5, "cosine: that of a wrong answer of no length.")
    cosine_max_len_value_wrong: float = option(0.0, "cosine: that of a wrong answer of --cosine_max_len.")
    cosine_max_len: int | None = option(None, "cosine: the full length; --max_completion_length if unset.", minimum=1)
    repetition_n_grams: int = option(3, "repetition: the words in an n-gram.", minimum=1)
    repetition_max_penalty: float = option(-1.0, "repetition: the reward if every n-gram is a repeat.")
    soft_cache_length: int | None = option(
        None, "soft_overlong: the last tokens, over which the reward falls from 0 to -1.", minimum=1
    )
    soft_max_length: int | None = option(
        None, "soft_overlong: where it reaches -1; --max_completion_length if unset.", minimum=1
    )


@dataclass(frozen=True, kw_only=True)
class DistillationOptions:
    """Distillation."""

    teacher_model: str | None = option(None, "The teacher: a folder, a run or a hub id.", resume=Resume.FREE)
    teacher_model_revision: str | None = option(None, "A branch, tag or commit of it.", resume=Resume.FREE)
    teacher_adapters: str | None = option(
        None, "An adapter or its run, on --teacher_model or else on its own base.", resume=Resume.FREE
    )
    lmbda: float = option(0.5, "The chance that the student writes a step's answers, and not the data.", minimum=0)
    sft_alpha: float = option(0.0, "The weight of the cross-entropy, on the data's own answers.", minimum=0)


def check_sampling(args: Arguments) -> None:
    """Raises if a flag cannot go with sampling during training."""
    method = f"--rlhf_type {args.rlhf_type}"
    if args.do_sample is False or ("temperature" in args.given and not args.temperature):
        raise InputError(f"{method} learns from samples; give a --temperature above 0, and no --do_sample false.")
    if args.streaming:
        raise InputError(f"{method} takes no stream; drop --streaming, and sample a large file with FILE#10000.")
    if args.neftune_noise_alpha and args.rlhf_type == "grpo":
        raise InputError("--neftune_noise_alpha would train another model than the one that samples; leave it out.")
    if args.truncation_strategy == "right":
        raise InputError("--truncation_strategy right would cut off the question to answer; give left or delete.")
    if args.group(BatchOptions).sampling == "group_by_length":
        raise InputError(f"{method} cannot group rows by length, which only sampling decides; leave that out.")
    unused = [name for name in ("group_by_modality_length", "dataloader_drop_last") if getattr(args, name)]
    args.reject_if_given(unused + ["num_beams"] * (args.num_beams > 1), f"with {method}")
    if args.vllm_server_base_url is not None:
        _check_server(args)


def check_grpo(args: Arguments) -> None:
    """Raises if the rewards' flags do not fit together."""
    if not (count := len(args.reward_funcs) + len(args.reward_model)):
        raise InputError("--rlhf_type grpo needs a reward; add --reward_funcs, such as accuracy, or --reward_model.")
    if args.reward_weights and len(args.reward_weights) != count:
        raise InputError(f"--reward_weights needs {count} number(s): one for each function, then for each model.")
    if "soft_overlong" in args.reward_funcs and args.soft_cache_length is None:
        raise InputError("--reward_funcs soft_overlong needs --soft_cache_length: the tokens over which it falls.")
    for reward, prefix in {"cosine": "cosine_", "repetition": "repetition_", "soft_overlong": "soft_"}.items():
        if reward not in args.reward_funcs and not args.external_plugins:  # a plugin may read any flag
            own = [name for name in option_names(RewardOptions) if name.startswith(prefix)]
            args.reject_if_given(own, f"without --reward_funcs {reward}")
    if not args.dynamic_sample:
        args.reject_if_given(["max_resample_times"], "without --dynamic_sample")
    if args.beta == 0:
        args.reject_if_given(["ref_model", "ref_adapters"], "with --beta 0, which needs no reference")


def check_gkd(args: Arguments) -> None:
    """Raises if distillation's flags do not fit together."""
    if not (args.teacher_model or args.teacher_adapters):
        raise InputError("--rlhf_type gkd needs --teacher_model: a folder or a hub id.")
    for name in ("lmbda", "beta"):
        if (getattr(args, name) or 0) > 1:
            raise InputError(f"--{name} is {getattr(args, name)}; for gkd it is a share, from 0 to 1.")
    if args.lmbda == 1 and args.sft_alpha:
        raise InputError("--sft_alpha applies to the data's own answers, and --lmbda 1 uses none; lower one of them.")
    if not args.teacher_model:
        args.reject_if_given(["teacher_model_revision"], "without --teacher_model")


def _check_server(args: Arguments) -> None:
    try:
        url = urlsplit(args.vllm_server_base_url)
    except ValueError as error:
        raise InputError("--vllm_server_base_url is no URL; write it as in http://localhost:8000.") from error
    if url.scheme not in ("http", "https") or not url.hostname or url.username or url.password or url.query:
        raise InputError("Write --vllm_server_base_url as in http://localhost:8000, with any key in VLLM_API_KEY.")
    conflicts = {
        "full training": args.sft_type != "lora",
        "--use_dora": args.use_dora,
        "--init_lora_weights that change the base": args.group(LoraOptions).modifies_base_weights,
        "--modules_to_save": args.lora_modules_to_save,
        "--new_special_tokens": args.new_special_tokens,
    }
    if conflict := next((name for name, applies in conflicts.items() if applies), None):
        raise InputError(
            f"--vllm_server_base_url loads only a plain LoRA adapter, so it cannot go with {conflict}. Leave it out to "
            "sample in the training process."
        )
