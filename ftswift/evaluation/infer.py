"""Implements `ftswift infer`, which answers a prompt or a file. torch is imported only once the input is checked."""

import glob
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from ftswift.arguments.command_line import as_arguments
from ftswift.arguments.commands import InferArguments
from ftswift.arguments.data import DatasetOptions, ReaderOptions
from ftswift.arguments.inference import InferInputOptions
from ftswift.data.bad_rows import BadRowError
from ftswift.data.conversation import Conversation
from ftswift.data.conversation_reader import ConversationReader
from ftswift.data.dataset_splits import read_datasets, report_skipped_rows
from ftswift.data.images.references import ImageError, open_image, to_image_reference
from ftswift.evaluation.batches import BatchRunner
from ftswift.evaluation.candidate import Candidate
from ftswift.evaluation.journal import Journal, job_key, journal_folder
from ftswift.evaluation.predictions import Prediction, Predictor, json_line
from ftswift.storage.lookup import Checkpoint, open_checkpoint
from ftswift.storage.run_rows import require_validation_file
from ftswift.utils.errors import InputError
from ftswift.utils.paths import require_writable_folder

logger = logging.getLogger(__name__)

Responder = Callable[[Conversation, Callable[[str], None]], str]
"""Answers a conversation, and hands a function the answer piece by piece."""


def infer_main(arguments: InferArguments | Sequence[str]) -> list[dict[str, Any]]:
    """Generates a response to a prompt or to each row of a file.

    Returns a dict for each question: its `messages`, the model's `response`, and the file's own answer as `label`, with
    its `loss` and whether the response is `correct` (each None if there is no answer). A file's rows also have their
    other columns, `file` and `line`.
    """
    args = as_arguments(InferArguments, arguments)
    with args.flags_as_typed():
        return list(generate_results(args))


def generate_results(args: InferArguments) -> Iterator[dict[str, Any]]:
    """Yields the result for each question as its batch is generated, and writes it to `--result_path`."""
    options = args.group(InferInputOptions)
    with _open_checkpoint(args) as checkpoint:
        model = Candidate.from_arguments(args, checkpoint, as_saved=args.load_dataset_config)
        rows = [replace(model.to_prediction(row), number=at) for at, row in enumerate(_read_questions(args, model))]
        paths = _check_result_path(options.result_path, model, rows) if options.result_path else None
        predictor = model.load_predictor([row.question for row in rows], _given_images(args), scores=False)
    rows, matches, journal, file = predictor.prepare(rows), [], None, None
    with ExitStack() as stack:
        if paths:
            journal = Journal(stack.enter_context(journal_folder(paths[1], "--result_path")) / "answers")
            (file := stack.enter_context(paths[0].open("a+b"))).seek(0)
        runner = BatchRunner(
            predict=predictor.predict,
            batch_size=options.max_batch_size,
            journal=journal,
            shows_progress=options.from_file,
        )
        for row in runner.run(rows):
            is_judged = bool(row.label) and not model.task.is_regression
            result = row.as_row(correct=row.matches if is_judged else None)
            matches += [result["correct"]] * is_judged
            if file:
                _complete_line(file, json_line(result).encode())
            yield result
    if matches:
        logger.info("Exact match: %d of %d (%.1f%%).", sum(matches), len(matches), 100 * sum(matches) / len(matches))


def load_responder(args: InferArguments) -> Responder:
    """Loads the model for `--prompt` or a chat. Once it is loaded, a live run may delete its checkpoint."""
    with _open_checkpoint(args) as checkpoint:
        model = Candidate.from_arguments(args, checkpoint)
        if model.source.head is not None:
            return partial(_classify, model.load_predictor((), scores=False))
        images = _given_images(args)
        questions = [Conversation(({"role": "user", "content": args.prompt or "?"},), "--images")] if images else []
        return model.load_generator(questions, images).stream


def _classify(predictor: Predictor, conversation: Conversation, write: Callable[[str], None]) -> str:
    """Classifies the last message alone, since the earlier answers are labels and not part of a text."""
    question = Prediction.for_classifier(replace(conversation, messages=conversation.messages[-1:]))
    write(response := predictor.predict(predictor.prepare([question]))[0].response)
    return response


def _open_checkpoint(args: InferArguments) -> AbstractContextManager[Checkpoint | None]:
    args.log_accepted_flags()  # every way to answer starts here
    return open_checkpoint(args.ckpt_dir) if args.ckpt_dir else nullcontext()


def _given_images(args: InferArguments) -> list[str]:
    try:
        references = [to_image_reference(image, Path.cwd()) for image in args.images]
        for reference in references:
            open_image(reference)
    except (BadRowError, ImageError) as error:
        raise InputError(f"--images: {error}.") from error
    return references


def _read_questions(args: InferArguments, model: Candidate) -> list[Conversation]:
    checkpoint = model.checkpoint
    if args.prompt is not None:
        return [Conversation(({"role": "user", "content": args.prompt},), "--prompt")]
    specs = [str(require_validation_file(checkpoint))] if checkpoint and args.load_dataset_config else args.val_dataset
    if not specs:
        raise InputError("There is nothing to answer; give prompt, val_dataset or load_dataset_config.")
    reader = ConversationReader(args.group(ReaderOptions), need_answers=False, keep_unused=True, task=model.task)
    rows = read_datasets(specs, reader, seed=DatasetOptions().dataset_seed, for_training=False)
    reader.check_columns_found(rows.renamed)
    report_skipped_rows(rows.skipped)
    return list(rows)


def _check_result_path(location: str, model: Candidate, rows: Sequence[Prediction]) -> tuple[Path, Path]:
    """Returns the file and its journal's folder. The file may exist only if this very job left it unfinished."""
    path = Path(location).expanduser()
    prefix = f".{path.name}.unfinished-"
    if not path.exists():
        require_writable_folder(location, "--result_path")
    elif not (path.is_file() and any(path.parent.glob(f"{glob.escape(prefix)}*"))):
        raise InputError(f"--result_path {location} already exists; remove it or choose another name.")
    journals = path.with_name(prefix + job_key(model.fingerprint(), rows))
    if path.exists() and not journals.is_dir():
        raise InputError(
            f"--result_path {location} was begun with another model, other rows or other settings. Repeat that "
            "command to finish it, or remove it."
        )
    return path, journals


def _complete_line(file: BinaryIO, line: bytes) -> None:
    """Writes as much of the line as a command that was killed has not."""
    written = file.read(len(line))
    if not line.startswith(written):
        raise InputError(f"{file.name} has changed since it was begun. Remove it; no answer has to be generated again.")
    file.write(line[len(written) :])
    file.flush()
