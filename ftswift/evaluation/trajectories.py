"""Turns recorded episodes into one prediction for each step."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ftswift.arguments.data import DatasetOptions
from ftswift.data.conversation import Conversation
from ftswift.data.conversation_reader import ConversationReader
from ftswift.data.dataset_splits import read_datasets, report_skipped_rows
from ftswift.evaluation.predictions import Prediction
from ftswift.utils.errors import InputError


def read_trajectories(specs: Sequence[str], reader: ConversationReader) -> list[list[Conversation]]:
    """Returns the rows of each file in `--eval_trajectories`."""
    seed = DatasetOptions().dataset_seed
    files = [read_datasets([spec], reader, seed=seed, for_training=False) for spec in specs]
    report_skipped_rows([row for rows in files for row in rows.skipped])
    return list(map(list, files))


def group_episodes(files: Sequence[Iterable[Conversation]], history: int) -> dict[str, list[Prediction]]:
    """Groups rows into episodes by name, and gives each step the `history` steps before it.

    A file's rows without an `episode` form one, and those without a `step` keep their order.
    """
    grouped: dict[str, list[Conversation]] = {}
    for number, rows in enumerate(files, start=1):
        for row in rows:
            name = f"file{number} " * (len(files) > 1) + str(row.extras.get("episode", ""))
            grouped.setdefault(name, []).append(row)
    episodes = {}
    for name, steps in grouped.items():
        steps = _sort_steps(steps)
        episodes[name] = [_with_history(steps[max(index - history, 0) : index], row) for index, row in enumerate(steps)]
    return episodes


def _sort_steps(steps: list[Conversation]) -> list[Conversation]:
    if not any("step" in row.extras for row in steps):
        return steps
    numbered: dict[float, Conversation] = {}
    for row in steps:
        try:
            number = float(row.extras["step"])
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f'{row.origin} has no number as its "step"; number all of an episode or none.') from error
        if numbered.setdefault(number, row) is not row:
            raise InputError(f'{row.origin} repeats step {number:g} of its episode; check "episode" and "step".')
    return [numbered[number] for number in sorted(numbered)]


def _with_history(earlier: Sequence[Conversation], row: Conversation) -> Prediction:
    system_message = row.messages[: row.system is not None]
    turns = [message for step in (*earlier, row) for message in step.messages[step.system is not None :]]
    images = tuple(image for step in (*earlier, row) for image in step.images)
    step = Prediction.from_conversation(replace(row, messages=(*system_message, *turns), images=images))
    return replace(step, conversation=None)
