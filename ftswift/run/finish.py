"""How a run ends: finished now, finished before, or stopped by a signal."""

import logging
import shlex
from pathlib import Path
from typing import Any

from ftswift.arguments.command_line import to_command_line
from ftswift.arguments.train import TrainArguments
from ftswift.checkpoint.resume.resume_point import AUTO, is_finished
from ftswift.checkpoint.run_folder import RunFolder
from ftswift.checkpoint.save.final_model import write_final_model
from ftswift.evaluation.loss_plot import plot_loss
from ftswift.publishing.model_card import CardDetails, ModelCardData, render_card, write_card
from ftswift.publishing.publisher import Publisher
from ftswift.publishing.push import deliver_pending
from ftswift.storage.checkpoint_links import write_checkpoint_links
from ftswift.storage.checkpoint_list import SavedCheckpoint, list_checkpoints
from ftswift.storage.file_names import LOG_FILE, LOSS_CURVE
from ftswift.storage.lookup import best_checkpoint
from ftswift.storage.training_log import complete_log
from ftswift.utils.errors import FtswiftError, InputError, TrainingInterrupted

logger = logging.getLogger(__name__)


def finish_run(
    args: TrainArguments, folder: RunFolder, state: dict[str, Any], perf: dict[str, float], publisher: Publisher | None
) -> dict[str, Any]:
    """Writes the loss curve and the card, pushes, and returns the results. A failed push costs no local result."""
    plot_loss(state["log_history"], folder.path / LOSS_CURVE)
    best = best_checkpoint(folder.path)
    if best and (damage := SavedCheckpoint.from_folder(best).find_damage(only_weights=True)):
        message = f"The best checkpoint, {best}, is damaged: {damage}. The last one is kept."
        if args.load_best_model_at_end:
            raise FtswiftError(message)
        logger.warning("%s", message)
        best = None
    *_, last = (s.folder for s in list_checkpoints(folder.path) if s.folder.name not in folder.store.damaged)
    if args.create_checkpoint_symlink:
        write_checkpoint_links(last, best)
    try:
        final_model = write_final_model(folder.store, (args.load_best_model_at_end and best) or last)
    finally:  # a disk too full for that model costs neither the card nor the push
        _publish(args, folder, publisher, best or last, last)
    return {
        "output_dir": str(folder.path),
        "last_model_checkpoint": str(last),
        "best_model_checkpoint": str(best) if best else None,
        "final_model": str(final_model) if final_model else None,
        "best_metric": state["best_metric"],
        "global_step": state["global_step"],
        "log_history": state["log_history"],
        "perf": perf,
        "hub_urls": publisher.urls() if publisher else [],
        "hub_pushes": publisher.results() if publisher else [],
    }


def _publish(args: TrainArguments, folder: RunFolder, publisher: Publisher | None, result: Path, last: Path) -> None:
    if publisher is not None:
        publisher.push_result(last, best_is_final=bool(args.load_best_model_at_end))
        return
    card_data = ModelCardData.from_folders(result, result, None, {})
    write_card(folder.path, render_card(card_data, None, CardDetails(), has_curve=True))
    if args.resume_from_checkpoint == AUTO:
        deliver_pending(folder.path, args.push_timeout)


def finish_if_complete(
    args: TrainArguments, folder: RunFolder, total_steps: int, publisher: Publisher | None
) -> dict[str, Any] | None:
    """Returns the results of a run that has no steps left, and None for any other.

    A scheduler's retry with `auto` must succeed on a finished run. Naming one to resume is a mistake.
    """
    point = folder.resumes_from
    if point is None or point.only_model:
        return None
    state = point.saved.read_state()
    if not is_finished(state, total_steps, args.early_stopping_patience):
        point.require_optimizer_state()
        if args.load_best_model_at_end:
            point.require_best()
        return None
    done = state["global_step"]
    limit = "--num_train_epochs or --max_steps" if done >= total_steps else "--early_stopping_patience"
    message = f"{point.folder} ended its run at step {done} of {total_steps}, so nothing is left to resume."
    if args.resume_from_checkpoint != AUTO:
        raise InputError(f"{message} To train on, raise {limit}.")
    logger.info("%s", message)
    complete_log(folder.path / LOG_FILE, state["log_history"])
    return finish_run(args, folder, state, {}, publisher)


def with_resume_command(
    stop: TrainingInterrupted, command: str, args: TrainArguments, folder: RunFolder
) -> TrainingInterrupted:
    """Returns the interruption with the command line that continues the run."""
    words = to_command_line(
        args,
        output_dir=str(folder.path),
        add_version=None,
        overwrite_output_dir=None,
        resume_only_model=args.save_only_model or None,
        ignore_data_skip=None,
        resume_from_checkpoint=stop.checkpoint if args.save_only_model else AUTO,
    )
    how = ", add your --hub_token to" if args.hub_token else ""
    how = " from its weights alone" * args.save_only_model + how
    message = str(stop).splitlines()[0]
    return TrainingInterrupted(
        f"{message}\nTo go on{how}:\n  ftswift {command} {shlex.join(words)}", stop.signal, stop.checkpoint
    )
