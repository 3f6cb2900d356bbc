"""ms-swift's usual rewards. Each takes one rollout."""

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from ftswift.arguments.online import RewardOptions
from ftswift.data.formats.prompts import SOLUTION
from ftswift.rollouts.rollout import Rollout
from ftswift.utils.errors import require_extra

CHECKED_REWARDS = ("accuracy", "cosine")
"""Those that compare an answer with its row's solution."""
TAGGED_ANSWER = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
LATEX_TEXT = re.compile(r"\\text\w*\{([^{}]*)\}")
PROSE_OR_MARKED = re.compile(
    r"(?<!\S)[a-zA-Z]{2,}[.,:]?(?!\S)|[^ -~]|\d \d{3}"  # a word, a line break or another script, spaced thousands
    r"|[$#]|\*\*|\\boxed|(?<!\\)\\[(\[]"  # what marks an answer within a text
)
THINK_THEN_ANSWER = re.compile(r"<think>.*</think>\s*<answer>.*</answer>", re.DOTALL)


def builtin_reward(name: str, options: RewardOptions, max_completion_length: int) -> Callable[[Rollout], float]:
    """Returns the reward of this name, with its settings."""
    if name in CHECKED_REWARDS:
        require_extra("math_verify", "rewards", f"--reward_funcs {name}", distribution="math-verify")
    rewards: dict[str, Callable[[Rollout], float]] = {
        "accuracy": accuracy,
        "format": lambda rollout: float(THINK_THEN_ANSWER.fullmatch(rollout.text) is not None),
        "cosine": partial(cosine, options, options.cosine_max_len or max_completion_length),
        "repetition": partial(repetition, options),
        "soft_overlong": partial(soft_overlong, options, options.soft_max_length or max_completion_length),
    }
    return rewards[name]


def accuracy(rollout: Rollout) -> float:
    """Returns 1 if the answer equals the row's solution. Outside answer tags, it must be marked in LaTeX."""
    from math_verify import LatexExtractionConfig, parse, verify

    solution = str(rollout.row[SOLUTION])
    solution = tagged[1] if (tagged := TAGGED_ANSWER.search(solution)) else solution
    if tagged := TAGGED_ANSWER.search(rollout.text):
        given = [*_parse_answer(tagged[1]), tagged[1]]
    else:
        only_marked = LatexExtractionConfig(boxed_match_priority=0, try_extract_without_anchor=False)
        given = parse(rollout.text, [only_marked], extraction_mode="first_match")
    if expected := _parse_answer(solution):
        return float(verify(expected, given))
    return float(any(isinstance(each, str) and _plain_words(each) == _plain_words(solution) for each in given))


def _parse_answer(text: str) -> list[Any]:
    """Marks a bare formula as LaTeX. math-verify would take it for prose, and pick one number out of it."""
    from math_verify import parse

    formula = text.strip().removesuffix(".")
    is_bare = not PROSE_OR_MARKED.search(LATEX_TEXT.sub("x", formula))
    return parse(f"${formula}$" if is_bare else text, extraction_mode="first_match")


def _plain_words(text: str) -> list[str]:
    return LATEX_TEXT.sub(r"\1", text).strip().removesuffix(".").casefold().split()


def cosine(options: RewardOptions, full_length: int, rollout: Rollout) -> float:
    """Rewards a right answer for being short, and a wrong one for being long (Yeo et al., 2025)."""
    shortest, longest = options.cosine_min_len_value_wrong, options.cosine_max_len_value_wrong
    if accuracy(rollout):
        shortest, longest = options.cosine_min_len_value_correct, options.cosine_max_len_value_correct
    return shortest + (longest - shortest) * (1 - math.cos(math.pi * len(rollout.ids) / full_length)) / 2


def repetition(options: RewardOptions, rollout: Rollout) -> float:
    """Penalizes the share of word n-grams that repeat an earlier one."""
    words, size = rollout.text.lower().split(), options.repetition_n_grams
    grams = [tuple(words[start : start + size]) for start in range(len(words) - size + 1)]
    return options.repetition_max_penalty * (1 - len(set(grams)) / len(grams)) if grams else 0.0


def soft_overlong(options: RewardOptions, limit: int, rollout: Rollout) -> float:
    """Falls from 0 to -1 over the last tokens before the limit, as in DAPO."""
    assert options.soft_cache_length is not None
    return min((limit - len(rollout.ids)) / options.soft_cache_length - 1, 0.0)
