"""Finds a run's reward functions, calls each in its own tool's convention, and sums them."""

import asyncio
import copy
import inspect
import math
import threading
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

from ftswift.arguments.base import Arguments
from ftswift.arguments.functions import resolve_function
from ftswift.arguments.online import BUILT_IN_REWARDS, RewardOptions
from ftswift.data.formats.prompts import PROMPT
from ftswift.rollouts.builtin_rewards import CHECKED_REWARDS, builtin_reward
from ftswift.rollouts.plugins import load_plugins
from ftswift.rollouts.rollout import Rollout
from ftswift.utils.errors import FtswiftError, InputError, one_line

RewardFunction = Callable[[Sequence[Rollout]], Any]
"""Returns a number, or None to pass, for each rollout."""


class Rewards:
    """A run's reward functions and models, with their weights."""

    def __init__(self, args: Arguments) -> None:
        """Imports the functions. Models are added later, in the order of `--reward_model`."""
        self._args, self._functions = args, dict[str, RewardFunction]()
        self.trainer_state: Any = None
        self.needs_solutions = False
        plugins = load_plugins(args.external_plugins)
        for name in args.reward_funcs:
            self.add(name.rpartition(":")[2], self._find(name, plugins))

    def add(self, name: str, function: RewardFunction) -> None:
        """Adds a reward, under a name of its own in the log."""
        while name in self._functions:
            name += "_2"
        self._functions[name] = function

    def score(self, rollouts: Sequence[Rollout]) -> None:
        """Sets each rollout's rewards."""
        weights = self._args.reward_weights or [1.0] * len(self._functions)
        for (name, function), weight in zip(self._functions.items() if rollouts else (), weights, strict=False):
            for rollout, value in zip(rollouts, _call(name, partial(self._result, function), rollouts), strict=True):
                rollout.rewards[name] = value
                rollout.reward += weight * (value or 0.0)

    def try_on(self, rollout: Rollout) -> None:
        """Scores one made-up rollout, so that a faulty function stops the run before a model loads."""
        try:
            self.score([rollout])
        except FtswiftError as error:
            raise InputError(str(error)) from error

    def _result(self, function: RewardFunction, rollouts: Sequence[Rollout]) -> Any:
        result = function(rollouts)
        return asyncio.run_coroutine_threadsafe(result, self._loop).result() if inspect.iscoroutine(result) else result

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One for the whole run, since a reward's client is bound to it. A notebook has its own in this thread."""
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, name="ftswift-rewards", daemon=True).start()
        return loop

    def _find(self, name: str, plugins: dict[str, Any]) -> RewardFunction:
        if name in plugins:
            try:
                orm = plugins[name](args=self._args) if inspect.isclass(plugins[name]) else plugins[name]
            except Exception as error:
                raise InputError(f"The reward {name} cannot be built: {_describe(error)}.") from error
            return partial(self._call_as_ms_swift, orm)
        if ":" in name:
            return partial(self._call_as_trl, resolve_function(name, "reward_funcs"))
        if name not in BUILT_IN_REWARDS:
            known = ", ".join([*BUILT_IN_REWARDS, *plugins])
            raise InputError(f"--reward_funcs has {name!r}; choose from {known}, or give module:function.")
        self.needs_solutions |= name in CHECKED_REWARDS
        reward = builtin_reward(name, self._args.group(RewardOptions), self._args.max_completion_length)
        return lambda rollouts: list(map(reward, rollouts))

    def _call_as_trl(self, function: Callable[..., Any], rollouts: Sequence[Rollout]) -> Any:
        """A row whose `prompt` is a text gives texts, and any other gives messages."""
        columns, texts = _columns(rollouts), [rollout.row.get(PROMPT) for rollout in rollouts]
        rows = [
            (text, rollout.text) if isinstance(text, str) else (turns, [_answer(rollout)])
            for text, turns, rollout in zip(texts, columns.pop("messages"), rollouts, strict=True)
        ]
        columns.pop(PROMPT, None)
        own = {
            "prompts": [prompt for prompt, _ in rows],
            "completions": [completion for _, completion in rows],
            "completion_ids": [list(rollout.ids) for rollout in rollouts],
            "trainer_state": self.trainer_state,
        }
        return function(**columns | own)

    def _call_as_ms_swift(self, orm: Callable[..., Any], rollouts: Sequence[Rollout]) -> Any:
        columns = _columns(rollouts)
        own = {
            "messages": [[*turns, _answer(each)] for turns, each in zip(columns["messages"], rollouts, strict=True)],
            "response_token_ids": [list(rollout.ids) for rollout in rollouts],
            "finish_reason": ["length" if rollout.is_truncated else "stop" for rollout in rollouts],
            "is_truncated": [rollout.is_truncated for rollout in rollouts],
            "trainer_state": self.trainer_state,
        }
        columns.pop("completions", None)
        return orm([rollout.text for rollout in rollouts], **columns | own)


def _call(name: str, function: RewardFunction, rollouts: Sequence[Rollout]) -> list[float | None]:
    try:
        values = [None if value is None or math.isnan(value) else float(value) for value in function(rollouts)]
    except FtswiftError:
        raise
    except Exception as error:  # the user's code can fail in any way
        raise FtswiftError(
            f"The reward {name} failed: {_describe(error)}. It must take the completions and the rows' columns "
            f"({', '.join(_columns(rollouts))}), accept other keywords, and return a number or None for each."
        ) from error
    if len(values) != len(rollouts):
        raise FtswiftError(f"The reward {name} gave {len(values)} values for {len(rollouts)} completions.")
    if any(math.isinf(value or 0) for value in values):
        raise FtswiftError(f"The reward {name} gave an infinite value; keep it finite.")
    return values


def _columns(rollouts: Sequence[Rollout]) -> dict[str, list[Any]]:
    """They are copies, so that a function cannot change a prompt for the next."""
    names = dict.fromkeys(name for rollout in rollouts for name in rollout.row)
    return {name: [copy.deepcopy(rollout.row.get(name)) for rollout in rollouts] for name in names}


def _answer(rollout: Rollout) -> dict[str, str]:
    return {"role": "assistant", "content": rollout.text}


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {one_line(error)}"
