"""Implements `ftswift infer`, which answers a prompt or a file. torch is imported only once the input is checked."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from ftswift.arguments.base import Arguments
from ftswift.arguments.command_line import as_arguments
from ftswift.arguments.commands import InferArguments
from ftswift.arguments.data import DatasetOptions, PromptOptions, ReaderOptions
from ftswift.arguments.inference import InferInputOptions, SamplingOptions
from ftswift.arguments.model import LoadOptions, ModelSourceOptions, QuantizationOptions
from ftswift.data.bad_rows import BadRowError
from ftswift.data.conversation import Conversation
from ftswift.data.conversation_reader import ConversationReader
from ftswift.data.dataset_splits import read_datasets, report_skipped_rows
from ftswift.data.images.references import ImageError, open_image, to_image_reference
from ftswift.evaluation.predictions import Prediction
from ftswift.models.source import locate_model
from ftswift.storage.holds import hold_checkpoint
from ftswift.storage.lookup import Checkpoint, open_checkpoint
from ftswift.storage.run_rows import require_validation_file
from ftswift.utils.errors import InputError
from ftswift.utils.paths import require_writable_folder

if TYPE_CHECKING:
    from ftswift.generation.generator import Generator

logger = logging.getLogger(__name__)


def infer_main(arguments: InferArguments | Sequence[str]) -> list[dict[str, Any]]:
    """Generates a response to a prompt or to each row of a file.

    Returns a dict for each question: its `messages`, the model's `response`, and the file's own answer as `label` (None
    if it has none).
    """
    args = as_arguments(InferArguments, arguments)
    with args.flags_as_typed():
        return list(generate_results(args))


def generate_results(args: InferArguments) -> Iterator[dict[str, Any]]:
    """Yields the result for each question as its batch is generated, and writes it to `--result_path`."""
    options = args.group(InferInputOptions)
    with _open_checkpoint(args) as checkpoint:
        rows = list(map(_to_prediction, _read_questions(args, checkpoint)))
        result_path = _check_result_path(options.result_path) if options.result_path else None
        generator = generator_for(args, checkpoint, [row.question for row in rows], as_saved=args.load_dataset_config)
    if "max_new_tokens" not in args.given:
        generator.fit_max_new_tokens(row.full_label for row in rows)
    matches = []
    with ExitStack() as stack:
        bar = stack.enter_context(tqdm(total=len(rows), unit="row", disable=None if options.from_file else True))
        if result_path is not None:
            result_path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(result_path.open("x", encoding="utf-8", buffering=1))
        for start in range(0, len(rows), options.max_batch_size):
            batch = rows[start : start + options.max_batch_size]
            for row, response in zip(batch, generator.generate([row.question for row in batch]), strict=True):
                result = {**row.question.as_row(), "response": response, "label": row.label or None}
                if result_path is not None:
                    file.write(json.dumps(result, ensure_ascii=False) + "\n")
                if row.label:
                    matches.append(
                        replace(row, response=response).with_rendered_calls(generator.render_tool_calls).matches
                    )
                bar.update()
                yield result
    if matches:
        logger.info("Exact match: %d of %d (%.1f%%).", sum(matches), len(matches), 100 * sum(matches) / len(matches))


def build_generator(args: InferArguments) -> "Generator":
    """Loads the generator for a prompt or a chat. Once it is loaded, a live run may delete its checkpoint."""
    with _open_checkpoint(args) as checkpoint:
        return generator_for(args, checkpoint)


def generator_for(
    args: Arguments, checkpoint: Checkpoint | None, questions: Sequence[Conversation] = (), *, as_saved: bool = False
) -> "Generator":
    """Loads an open checkpoint, or else `--model`, as the flags of `infer` or `eval` describe.

    `questions` are checked before the weights load.
    """
    if images := _given_images(args) if isinstance(args, InferArguments) else []:
        questions = [Conversation(({"role": "user", "content": args.prompt or "?"},), "--images")]
    given, quantization = args.group(ModelSourceOptions), args.group(QuantizationOptions)
    source = locate_model(checkpoint.weights_source(given) if checkpoint else given)
    if checkpoint:
        quantization = checkpoint.quantization(quantization, base_is_quantized=bool(source.bitsandbytes_bits))
    with hold_checkpoint(source.folder):  # --model may name a live run's checkpoint too
        from ftswift.generation.loading import load_generator

        return load_generator(
            source,
            checkpoint,
            args.group(LoadOptions),
            quantization,
            args.group(PromptOptions),
            args.group(SamplingOptions),
            max_pixels=args.max_pixels,
            images=images,
            questions=questions,
            as_saved=as_saved,
        )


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


def _read_questions(args: InferArguments, checkpoint: Checkpoint | None) -> list[Conversation]:
    if args.prompt is not None:
        return [Conversation(({"role": "user", "content": args.prompt},), "--prompt")]
    specs = [str(require_validation_file(checkpoint))] if checkpoint and args.load_dataset_config else args.val_dataset
    if not specs:
        raise InputError("There is nothing to answer; give prompt, val_dataset or load_dataset_config.")
    reader = ConversationReader(args.group(ReaderOptions), need_answers=False)
    rows = read_datasets(specs, reader, seed=DatasetOptions().dataset_seed, for_training=False)
    reader.check_columns_found(rows.renamed)
    report_skipped_rows(rows.skipped)
    return list(rows)


def _to_prediction(row: Conversation) -> Prediction:
    return Prediction.from_conversation(row) if row.messages[-1]["role"] == "assistant" else Prediction(row, "")


def _check_result_path(location: str) -> Path:
    path = Path(location).expanduser()
    if path.exists():
        raise InputError(f"--result_path {location} already exists; remove it or choose another name.")
    return require_writable_folder(location, "--result_path")
