"""Implements `ftswift eval`, which scores a model or checkpoint on files. torch is imported only once the input is
checked.
"""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from ftswift.arguments.command_line import as_arguments
from ftswift.arguments.data import DatasetOptions, ReaderOptions
from ftswift.arguments.eval_commands import EvalArguments
from ftswift.arguments.evaluation import MetricOptions
from ftswift.data.conversation import Conversation
from ftswift.data.conversation_reader import ConversationReader
from ftswift.data.dataset_splits import read_validation_sets, report_skipped_rows
from ftswift.data.rows import Rows, hash_row
from ftswift.data.validation_split import remove_trained_rows
from ftswift.distributed.engines import main_process_logging, translate_backend_errors
from ftswift.distributed.launch import launch_ranks
from ftswift.evaluation.evaluator import GenerationEvaluator, write_results
from ftswift.evaluation.infer import generator_for
from ftswift.evaluation.metrics import EvalResults
from ftswift.evaluation.predictions import DistributedPredictor
from ftswift.evaluation.trajectories import read_trajectories
from ftswift.storage.checkpoint_list import SavedCheckpoint
from ftswift.storage.file_names import CHECKPOINT_NAME, results_folder
from ftswift.storage.lookup import Checkpoint, open_checkpoint
from ftswift.storage.run_rows import read_trained_row_hashes, require_validation_file
from ftswift.utils.errors import InputError
from ftswift.utils.hubs import is_repo_reference, translate_hub_errors
from ftswift.utils.paths import require_writable_folder
from ftswift_backends.choice import Engine, init_distributed
from ftswift_backends.placement import find_job, find_rank_info
from ftswift_backends.ranks import Ranks

logger = logging.getLogger(__name__)

RANKS_WAIT_SECONDS = 86400


def eval_main(arguments: EvalArguments | Sequence[str]) -> dict[str, Any]:
    """Evaluates a model or checkpoint, and writes its predictions and metrics.

    Returns each metric by name (None where it has nothing to average), how many `rows` each covers, and the
    `results_dir` that it wrote.
    """
    args = as_arguments(EvalArguments, arguments)
    args.log_accepted_flags()
    with args.flags_as_typed(), translate_hub_errors(), translate_backend_errors():
        job = find_job(args.nproc_per_node)
        rank_info = None if job else find_rank_info()
        if (job or rank_info) and args.device_map not in (None, "cpu"):
            raise InputError("--device_map cannot go with several processes: each takes its own device.")
        if job:
            return launch_ranks(job, "eval", args)
        ranks = init_distributed(
            Engine(kind="native", use_cpu=args.device_map == "cpu", timeout=RANKS_WAIT_SECONDS), rank_info
        )
        with main_process_logging(ranks):
            return _evaluate(args, ranks)


def _evaluate(args: EvalArguments, ranks: Ranks) -> dict[str, Any]:
    with ExitStack() as held:
        checkpoint = _open_on_every_rank(args.ckpt_dir, ranks, held) if args.ckpt_dir else None
        files, steps = ranks.main_process_first(lambda: _read_data(args, checkpoint))
        evaluator = GenerationEvaluator(args.group(MetricOptions), files, steps)
        folder = ranks.on_main_process(lambda: _new_results_folder(args, checkpoint))
        questions = () if args.skip_bad_rows else evaluator.questions
        generator = ranks.main_process_first(
            lambda: generator_for(args, checkpoint, questions, as_saved=_uses_saved_validation_set(args))
        )
        with ranks.together():
            held.close()

    from ftswift.evaluation.loss import evaluate_loss
    from ftswift.generation.generator import prompt_ids

    if args.skip_bad_rows:
        evaluator.check_questions(lambda row: prompt_ids(row, generator.preprocessor), skip_bad_rows=True)
    evaluator.match_output_format(generator)
    if "max_new_tokens" not in args.given:
        generator.fit_max_new_tokens(evaluator.references)
    loss_results = EvalResults()
    if not args.skip_loss_eval:
        loss_results = evaluate_loss(generator, files, checkpoint, ranks, skip_bad_rows=args.skip_bad_rows)
    predictions = evaluator.predict(
        DistributedPredictor(generate=generator.generate, ranks=ranks, batch_size=args.eval_batch_size)
    )

    def score_and_write() -> dict[str, Any]:
        evaluator.write_predictions(predictions, folder)  # first, so that a metric's failure loses none
        results = loss_results | evaluator.score(predictions)
        write_results(results, folder)
        logger.info("%d answers are in %s.", len(predictions.rows + predictions.steps), folder)
        return {**results.as_dict(), "results_dir": str(folder)}

    return ranks.on_main_process(score_and_write)


def _open_on_every_rank(location: str, ranks: Ranks, held: ExitStack) -> Checkpoint:
    """Lets the main process choose, since a live run's best may change before another rank looks."""
    chosen = ranks.on_main_process(lambda: held.enter_context(open_checkpoint(location)))
    same = location if is_repo_reference(location) else str(chosen.folder)
    return ranks.main_process_first(
        lambda: chosen if ranks.is_main_process else held.enter_context(open_checkpoint(same))
    )


def _uses_saved_validation_set(args: EvalArguments) -> bool:
    return bool(args.ckpt_dir) and not (args.val_dataset or args.only_vis_eval)


def _read_data(args: EvalArguments, checkpoint: Checkpoint | None) -> tuple[dict[str, Rows], list[list[Conversation]]]:
    specs, seed = args.val_dataset, DatasetOptions().dataset_seed
    if checkpoint and _uses_saved_validation_set(args):
        specs = [str(require_validation_file(checkpoint))]
    system = checkpoint.system if checkpoint and args.system is None else args.system
    reader = ConversationReader(args.group(ReaderOptions), system)
    files = read_validation_sets(
        specs, replace(reader, system=args.system) if _uses_saved_validation_set(args) else reader, seed=seed
    )
    if files:
        all_rows = Rows.concat(list(files.values()))
        reader.check_columns_found(all_rows.renamed)
        report_skipped_rows(all_rows.skipped)
    if args.val_dataset and not args.allow_val_overlap:
        files = remove_trained_rows(files, _trained_hashes(checkpoint, all_rows, system))
    return files, read_trajectories(args.eval_trajectories, reader)


def _trained_hashes(checkpoint: Checkpoint | None, rows: Rows, system: str | None) -> np.ndarray:
    """Returns the hashes of trained rows.

    One that was trained without a system prompt still counts once it has `system`.
    """
    trained = read_trained_row_hashes(checkpoint)
    if not (len(trained) and system):
        return trained
    without_system = (hash_row(replace(row, messages=row.messages[row.system == system :])) for row in rows)
    return np.union1d(trained, rows.metadata("hash")[np.isin(np.fromiter(without_system, "<u8"), trained)])


def _new_results_folder(args: EvalArguments, checkpoint: Checkpoint | None) -> Path:
    """Returns a folder that holds no earlier results."""
    step, run = 0, Path()
    if checkpoint is not None:
        step = SavedCheckpoint.from_folder(checkpoint.folder).step or 0
        if CHECKPOINT_NAME.fullmatch(checkpoint.folder.resolve().name) and not is_repo_reference(args.ckpt_dir):
            run = checkpoint.folder.resolve().parent
    first = results_folder(require_writable_folder(args.output_dir or run, "--output_dir"), step)
    alternatives = (first.with_name(f"{first.name}-{number}") for number in count(2))
    return next(folder for folder in alternatives if not folder.exists()) if first.exists() else first
