"""Logging a run's sampled completions, and warning when they can teach nothing."""

import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from transformers import TrainerCallback
from typing_extensions import override

from ftswift.rollouts.rollout import Rollout
from ftswift.storage.file_names import COMPLETIONS_FILE

logger = logging.getLogger(__name__)

WARNINGS = {
    ("completions/clipped_ratio", 1.0): (
        "Every completion since the last log was cut off at --max_completion_length, so a reward that needs a finished "
        "answer is 0. Raise it, or ask for shorter answers."
    ),
    ("frac_reward_zero_std", 1.0): (
        "In every group since the last log, all completions got the same reward, so there is nothing to learn. "
        "--log_completions shows them; try easier prompts, a higher --temperature or more --num_generations."
    ),
    ("sampling/logp_difference", 0.5): (
        "The sampler and the model in training disagree on the sampled tokens' log-probabilities "
        "(sampling/logp_difference). Check that the sampler has the same base model, and --repetition_penalty."
    ),
}
"""Each is given once, when that log entry reaches that value."""


class RolloutWarnings(TrainerCallback):
    """Tells a loss near 0 that is normal from one that is not."""

    def __init__(self) -> None:
        self._pending = dict(WARNINGS)

    @override
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        logger.info("A loss near 0 is normal, since a group's advantages cancel. Watch the reward.")

    @override
    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        for name, threshold in list(self._pending):
            if logs.get(name, 0) >= threshold:
                logger.warning("%s", self._pending.pop((name, threshold)))


class CompletionsLog(TrainerCallback):
    """Appends each step's new completions to `completions.jsonl`."""

    def __init__(self, new_rollouts: Callable[[], Sequence[Rollout]], decode: Callable[[list[int]], str]) -> None:
        self._new_rollouts, self._decode, self._has_failed = new_rollouts, decode, False

    @override
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        path = Path(args.output_dir, COMPLETIONS_FILE)
        if state.is_world_process_zero and path.is_file():
            with path.open("r+b") as file:  # a resume takes the steps after its checkpoint again
                kept = sum(len(line) for line in file if line.endswith(b"\n") and _step(line) <= state.global_step)
                file.truncate(kept)

    @override
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        rollouts = self._new_rollouts()  # on every rank, since it may gather them
        if not state.is_world_process_zero or self._has_failed:
            return
        lines = [json.dumps({"step": state.global_step, **self._entry(each)}) + "\n" for each in rollouts]
        try:
            with Path(args.output_dir, COMPLETIONS_FILE).open("a", encoding="ascii") as file:
                file.writelines(lines)
        except OSError as error:
            self._has_failed = True
            logger.warning("%s cannot be written (%s); training goes on without it.", COMPLETIONS_FILE, error.strerror)

    def _entry(self, rollout: Rollout) -> dict[str, Any]:
        turns = rollout.row.get("messages")
        entry = {"prompt": turns[-1]["content"] if turns else self._decode(rollout.prompt["input_ids"])}
        rewards = {"reward": rollout.reward, "advantage": rollout.advantage, "rewards": rollout.rewards}
        return entry | {"completion": rollout.text} | (rewards if rollout.rewards else {})


def _step(line: bytes) -> float:
    number = line.removeprefix(b'{"step": ').partition(b",")[0]
    return int(number) if number.isdigit() else float("inf")
