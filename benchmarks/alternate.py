"""Time one workload. The workers take turns step by step, so that drift in the machine's speed affects all alike."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from floor import time_floor
from results import Comparison, Run
from settings import OURS, Setting
from trees import LAST_ANSWER_ONLY
from worker_process import WorkerError, WorkerProcess
from workload import copy_rows, count_tokens, encode_step, reference_losses


def compare(
    source: Path,
    plan: list[tuple[Setting, int]],
    *,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    model_folder: Path,
    interpreters: dict[str, Path],
    folder: Path,
) -> Comparison:
    """Gives each setting in `plan` a warm-up step (step 0), then its number of timed steps."""
    folder.mkdir()
    data = folder / source.name
    rows, last_only = copy_rows(source, data), source.stem in LAST_ANSWER_ONLY
    result = Comparison(source.stem, reference_losses(model, encode_step(tokenizer, rows, 0, last_only)), runs=[])

    with ExitStack() as stack:
        turns = []
        for setting, steps in plan:
            worker = WorkerProcess(
                setting,
                python=interpreters[setting.tool],
                model=model_folder,
                data=data,
                last_only=last_only,
                steps=1 + steps,
                folder=folder / f"{setting.tool}-{setting.name}",
            )
            result.runs.append(Run(setting))
            turns.append((result.runs[-1], stack.enter_context(closing(worker)), steps))
        for run, worker, _ in turns:
            with _recording_failure(run, worker):
                ready = worker.receive()
                run.versions, run.trainable = ready["versions"], ready["trainable"]

        for step in range(1 + max(steps for _, steps in plan)):
            tokens = count_tokens(encode_step(tokenizer, rows, step, last_only))
            size = {"distinct_tokens": tokens["distinct"], "label_tokens": tokens["labels"]}
            floors = [time_floor(model, **size)]
            for run, worker, steps in turns:
                if run.error is not None:
                    continue
                with _recording_failure(run, worker):
                    for due in _steps_due(step, steps):
                        _take_step(run, worker, f"{source.stem}, step {due}")
                if step == steps:
                    worker.close()  # its memory goes to those that remain
                if step > 0 and run.setting.tool == OURS:  # time the floor both before and after ftswift's step
                    floors.append(time_floor(model, **size))
            if step > 0:
                result.tokens.append(tokens)
                result.floor_seconds.append(sum(floors) / len(floors))
    return result


def _steps_due(step: int, timed_steps: int) -> list[int]:
    # A worker keeps much of its peak memory while it waits. One with a single timed step need not
    # wait: it warms up just before that step, and ends just after.
    if timed_steps == 1:
        return [0, 1] if step == 1 else []
    return [step] if step <= timed_steps else []


def _take_step(run: Run, worker: WorkerProcess, where: str) -> None:
    report = worker.step()
    run.peak_gib = report["peak_gib"]
    if run.first_loss is None:
        run.first_loss = report["loss"]
    else:
        run.seconds.append(report["seconds"])
    print(f"{where}: {run.setting.label} took {report['seconds']:.2f} s", file=sys.stderr)


@contextmanager
def _recording_failure(run: Run, worker: WorkerProcess) -> Iterator[None]:
    """One failed worker should not cost the others' results. It shows in the table and the exit code."""
    try:
        yield
    except WorkerError as error:
        worker.close()
        run.error = str(error)
        print(f"{run.setting.label}: {error}", file=sys.stderr)
