"""Implements `ftswift eval`, which scores a model or checkpoint on files. torch is imported only once the input is
checked.
"""

import gc
import json
import logging
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

from ftswift.arguments.command_line import as_arguments
from ftswift.arguments.eval_commands import EvalArguments
from ftswift.arguments.evaluation import BASE_MODEL, ComparisonOptions, MetricOptions
from ftswift.arguments.option import option_names
from ftswift.arguments.task import SINGLE_LABEL
from ftswift.distributed.engines import main_process_logging, translate_backend_errors
from ftswift.distributed.launch import launch_ranks
from ftswift.evaluation.batches import BatchRunner
from ftswift.evaluation.candidate import Candidate
from ftswift.evaluation.comparison import compare, log_comparison
from ftswift.evaluation.eval_data import EvalData
from ftswift.evaluation.evaluator import GenerationEvaluator, PredictionSet, write_results
from ftswift.evaluation.gate import Gate
from ftswift.evaluation.journal import Journal, job_key, journal_folder
from ftswift.evaluation.predictions import Prediction
from ftswift.publishing.model_card import refresh_card
from ftswift.storage.file_names import BASELINE_FOLDER, CHECKPOINT_NAME, results_folder, unused_path
from ftswift.storage.lineage import installed_versions
from ftswift.storage.lookup import Checkpoint, open_checkpoint
from ftswift.utils.errors import InputError
from ftswift.utils.hubs import is_repo_reference, translate_hub_errors
from ftswift.utils.paths import require_writable_folder
from ftswift_backends.choice import Engine, init_distributed
from ftswift_backends.placement import find_job, find_rank_info
from ftswift_backends.ranks import Ranks

logger = logging.getLogger(__name__)

RANKS_WAIT_SECONDS = 86400
SCORING_FLAGS = (*option_names(MetricOptions), "eval_labels", "eval_batch_size", "skip_bad_rows", "allow_val_overlap")

Answers = tuple[PredictionSet, dict[str, Any]]
"""One model's predictions, and what its result says of the model and its settings."""


def eval_main(arguments: EvalArguments | Sequence[str]) -> dict[str, Any]:
    """Evaluates a model or checkpoint, and writes its predictions and metrics.

    Returns each metric by name (None where it has nothing to average), how many `rows` each covers, what the result
    is `about`, any `comparison` with a baseline, the `failures` of any thresholds, and the `results_dir` that it wrote.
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
    with ExitStack() as held, ExitStack() as held_baseline, ExitStack() as unfinished:
        models = _open_models(args, ranks, held, held_baseline)
        data = ranks.main_process_first(lambda: EvalData.read(args, models))
        evaluator = _build_evaluator(args, models, data)
        gate = Gate(args.group(ComparisonOptions), evaluator, has_loss=not args.skip_loss_eval)
        first_choice = ranks.on_main_process(lambda: _results_folder(models[0]))
        fingerprints = ranks.main_process_first(lambda: [model.fingerprint() for model in models])

        @cache
        def journals() -> Path:
            """Is called once a model has loaded, so that a refused command leaves no folder."""
            key = job_key([fingerprints, args.skip_loss_eval, args.skip_bad_rows], evaluator.pending.all)
            return unfinished.enter_context(
                journal_folder(first_choice.with_name(f"_unfinished_{key}"), "--output_dir")
            )

        answers = [_answer(models[0], evaluator.pending, ranks, held, lambda: Journal(journals() / "model"))]
        if args.baseline:
            _free_memory()
            answers += [
                _answer(models[1], evaluator.pending, ranks, held_baseline, lambda: Journal(journals() / "baseline"))
            ]
        return ranks.on_main_process(lambda: _finish(args, data, evaluator, gate, answers, first_choice))


def _build_evaluator(args: EvalArguments, models: Sequence[Candidate], data: EvalData) -> GenerationEvaluator:
    if len({model.source.head for model in models}) > 1:
        raise InputError(
            f"--baseline {args.baseline} cannot be compared: it has another head than the model. Name an earlier run "
            "of the same kind, or set a threshold with --fail_below."
        )
    task = models[0].task
    if task.head is None:
        return GenerationEvaluator(args.group(MetricOptions), data.files, data.steps, args.eval_labels)
    args.reject_if_given(["eval_trajectories"], "on a classifier")
    options = args.with_defaults({"eval_metrics": ["regression"]} if task.is_regression else {}).group(MetricOptions)
    classes = range(task.head.num_labels) if task.head.problem_type == SINGLE_LABEL else ()
    labels = [*args.eval_labels, *map(str, classes)]
    return GenerationEvaluator(options, data.files, data.steps, labels, Prediction.for_classifier)


def _open_models(args: EvalArguments, ranks: Ranks, held: ExitStack, held_baseline: ExitStack) -> list[Candidate]:
    """Returns the model to score, and any baseline."""
    checkpoint = _open_on_every_rank(args.ckpt_dir, "--ckpt_dir", ranks, held) if args.ckpt_dir else None
    as_saved = checkpoint is not None and not (args.val_dataset or args.only_vis_eval)
    model = Candidate.from_arguments(args, checkpoint, as_saved=as_saved)
    if args.baseline is None:
        return [model]
    if args.baseline == BASE_MODEL:
        return [model, ranks.main_process_first(model.base_model)]
    baseline = _open_on_every_rank(args.baseline, "--baseline", ranks, held_baseline)
    return [model, model.other_checkpoint(baseline, args.baseline)]


def _open_on_every_rank(location: str, flag: str, ranks: Ranks, held: ExitStack) -> Checkpoint:
    """Lets the main process choose, since a live run's best may change before another rank looks."""
    chosen = ranks.on_main_process(lambda: held.enter_context(open_checkpoint(location, flag)))
    same = location if is_repo_reference(location) else str(chosen.folder)
    return ranks.main_process_first(
        lambda: chosen if ranks.is_main_process else held.enter_context(open_checkpoint(same, flag))
    )


def _answer(
    model: Candidate, pending: PredictionSet, ranks: Ranks, held: ExitStack, open_journal: Callable[[], Journal]
) -> Answers:
    """Loads one model, lets a live run delete its checkpoint, and answers every row."""
    args, system = model.args, model.system
    rows = [row.with_default_system(system) for row in pending.all]
    questions = [] if args.skip_bad_rows else [row.question for row in rows]
    predictor = ranks.main_process_first(lambda: model.load_predictor(questions, scores=True))
    with ranks.together():
        held.close()
    with ranks.together():
        rows = predictor.prepare(rows)
        journal = open_journal() if ranks.is_main_process else None
    runner = BatchRunner(
        predict=predictor.predict, batch_size=args.eval_batch_size, ranks=ranks, journal=journal, shows_progress=True
    )
    settings = model.settings | {name: getattr(args, name) for name in SCORING_FLAGS} | predictor.settings
    return pending.with_predictions(runner.run(rows)), model.description | {"settings": settings}


def _free_memory() -> None:
    """Only one model is in memory at a time."""
    from accelerate.utils.memory import clear_device_cache

    gc.collect()
    clear_device_cache()


def _finish(
    args: EvalArguments,
    data: EvalData,
    evaluator: GenerationEvaluator,
    gate: Gate,
    answers: Sequence[Answers],
    first_choice: Path,
) -> dict[str, Any]:
    """Scores the answers, writes every file, and returns the result."""
    (folder := unused_path(first_choice)).mkdir()
    main_metric, greater_is_better = next(iter(evaluator.greater_is_better.items()))
    shared = {"main_metric": main_metric, "greater_is_better": greater_is_better, "versions": installed_versions()}
    results = []
    for (predictions, about), place in zip(answers, (folder, folder / BASELINE_FOLDER), strict=False):
        evaluator.write_predictions(predictions, place)  # first, so that a metric's failure loses none
        about = about | data.describe(predictions.all) | shared | {"time": datetime.now(UTC).isoformat()}
        results.append(evaluator.score(predictions).as_dict() | {"about": json.loads(json.dumps(about))})
    result = results[0]
    if args.baseline:
        write_results(results[1], folder / BASELINE_FOLDER)
        (new, _), (old, about) = answers
        comparison = compare(evaluator, new, old, folder, resamples=args.bootstrap_samples, seed=args.seed)
        result["comparison"] = {"baseline": {k: v for k, v in about.items() if k != "settings"}, **comparison}
        log_comparison(comparison, args.baseline)
    if gate.is_set:
        result["failures"] = gate.failures(result)
    write_results(result, folder)
    if (scored := result["about"]["checkpoint"]) and Path(scored).parent == folder.resolve().parents[1]:
        refresh_card(Path(scored))
    logger.info("%d answers are in %s.", len(answers[0][0].all), folder)
    return {**result, "results_dir": str(folder)}


def _results_folder(model: Candidate) -> Path:
    """Returns where the results go if no earlier ones are there. Outside its run, a checkpoint's name is part of it."""
    checkpoint, location, run, prefix = model.checkpoint, model.location or "", Path(), ""
    if checkpoint is not None:
        folder, is_on_hub = checkpoint.folder.resolve(), is_repo_reference(location)
        if CHECKPOINT_NAME.fullmatch(folder.name) and not is_on_hub:
            run = folder.parent
        else:
            prefix = re.sub(r"[^\w.-]+", "_", location if is_on_hub else folder.name)[-100:] + "_"
    step = checkpoint and checkpoint.step
    place = results_folder(require_writable_folder(model.args.output_dir or run, "--output_dir"), step or 0)
    return place.with_name(prefix + place.name)
