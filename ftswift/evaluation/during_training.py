"""Evaluation by generation in the middle of a run, which goes on as if it had not happened."""

import copy
import html
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from transformers.integrations import TensorBoardCallback, WandbCallback

from ftswift.arguments.commands import SftArguments
from ftswift.arguments.evaluation import EvalDataOptions
from ftswift.arguments.inference import SamplingOptions
from ftswift.data.preprocessor import Preprocessor
from ftswift.evaluation.evaluator import GenerationEvaluator, PredictionSet, write_results
from ftswift.evaluation.metrics import Metrics
from ftswift.evaluation.predictions import DistributedPredictor, Prediction
from ftswift.generation.generator import Generator, default_max_new_tokens, limit_new_tokens, prompt_ids
from ftswift.storage.file_names import results_folder

logger = logging.getLogger(__name__)

TABLE_COLUMNS, TABLE_ROWS = ["question", "response", "label"], 100


@dataclass(frozen=True, kw_only=True)
class Generating:
    evaluator: GenerationEvaluator
    text: Preprocessor
    new_tokens: Sequence[str]
    max_new_tokens: int
    batch_size: int
    takes_loss: bool

    @classmethod
    def of(
        cls,
        args: SftArguments,
        evaluator: GenerationEvaluator,
        text: Preprocessor,
        new_tokens: Sequence[str],
        *,
        takes_loss: bool,
    ) -> Self:
        lengths: list[int] = []
        evaluator.check_questions(
            lambda row: lengths.append(len(prompt_ids(row, text))), skip_bad_rows=args.skip_bad_rows
        )
        max_new_tokens = args.max_new_tokens or default_max_new_tokens(evaluator.references, text)
        # Such a batch would be answered row by row, and ranks that share weights must make as many calls.
        is_uneven = len({limit_new_tokens(length, text, max_new_tokens) for length in lengths}) > 1
        return cls(
            evaluator=evaluator,
            text=text,
            new_tokens=new_tokens,
            max_new_tokens=max_new_tokens,
            batch_size=1 if is_uneven else args.eval_batch_size or EvalDataOptions().eval_batch_size,
            takes_loss=takes_loss and not args.skip_loss_eval,
        )

    def evaluate(self, trainer: Any) -> dict[str, float]:
        """By their names in the log. If the figure that chooses the best has no value, it is the worst there is."""
        backend = trainer._backend
        with _undisturbed(trainer.model, backend.device), trainer.accelerator.autocast():
            sampling = SamplingOptions(max_new_tokens=self.max_new_tokens)
            generator = Generator(trainer.model, self.text, sampling, None, kept_tokens=self.new_tokens)
            self.evaluator.match_output_format(generator)
            answerer = DistributedPredictor(
                generate=generator.generate,
                ranks=backend.ranks,
                batch_size=self.batch_size,
                needs_lockstep=backend.shards_weights,
            )
            answers = self.evaluator.predict(answerer)
        figures = backend.ranks.on_main_process(lambda: self._score_and_record(trainer, answers))
        known = {name: value for name, value in figures.items() if value is not None}
        if (deciding := trainer.args.metric_for_best_model) in self.evaluator.greater_is_better:
            known.setdefault(deciding, -math.inf if trainer.args.greater_is_better else math.inf)
        return {f"eval_{name}": value for name, value in known.items()}

    def _score_and_record(self, trainer: Any, answers: PredictionSet) -> Metrics:
        """The run matters more than one evaluation's files."""
        step = trainer.state.global_step
        folder = results_folder(Path(trainer.args.output_dir), step)
        scores = self.evaluator.score(answers, lambda error: logger.warning("%s Training goes on.", error))
        try:
            self.evaluator.write_predictions(answers, folder)
            write_results(scores, folder)
            _send_tables(trainer, (answers.rows + answers.steps)[:TABLE_ROWS], step)
        except OSError as error:
            logger.warning("The answers of step %d cannot be written (%s); training goes on.", step, error)
        return scores.metrics


@contextmanager
def _undisturbed(model: Any, device: torch.device) -> Iterator[None]:
    """A `Generator` seeds the generators, and changes settings that each checkpoint holds."""
    settings, was_training = copy.deepcopy(vars(model.generation_config)), model.training
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        vars(model.generation_config).clear()
        vars(model.generation_config).update(settings)
        model.train(was_training)


def _send_tables(trainer: Any, predictions: Sequence[Prediction], step: int) -> None:
    rows = [[each.question.messages[-1]["content"] or "", each.response, each.label] for each in predictions]
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, TensorBoardCallback) and callback.tb_writer is not None:
            callback.tb_writer.add_text("eval/predictions", _html_table(rows), step)
        elif isinstance(callback, WandbCallback):
            import wandb

            wandb.log({"eval/predictions": wandb.Table(TABLE_COLUMNS, data=rows), "train/global_step": step})


def _html_table(rows: Sequence[Sequence[str]]) -> str:
    """TensorBoard reads Markdown, but not inside a block of HTML without line breaks."""

    def line(tag: str, cells: Sequence[str]) -> str:
        texts = ("<br>".join(html.escape(cell).splitlines()) for cell in cells)
        return "<tr>" + "".join(f"<{tag}>{text}</{tag}>" for text in texts) + "</tr>"

    return f"<table>{line('th', TABLE_COLUMNS)}{''.join(line('td', row) for row in rows)}</table>"
