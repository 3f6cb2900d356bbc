"""Keeping only a run's newest checkpoints and its best."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ftswift.checkpoint.finding import STATE_FILE, best_checkpoint, finished_checkpoints


def surplus(checkpoints: Sequence[Path], best: Path | None, limit: int) -> list[Path]:
    """What to delete of `checkpoints`, oldest first. The best and the newest stay, even over the limit."""
    spare = [folder for folder in checkpoints[:-1] if folder != best]
    return spare[: max(len(checkpoints) - limit, 0)]


class Rotation(TrainerCallback):
    """In place of the Trainer's own, which also deletes folders such as `checkpoint-50-merged`."""

    def __init__(self, limit: int) -> None:
        self._limit = limit

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        run = Path(args.output_dir)
        for folder in surplus(finished_checkpoints(run), best_checkpoint(run), self._limit):
            (folder / STATE_FILE).unlink()  # first, so that a half-deleted one does not count as finished
            shutil.rmtree(folder)
