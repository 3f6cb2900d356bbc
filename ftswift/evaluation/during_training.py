"""Validation by generation in the middle of a run, which then goes on as if nothing had happened."""

import html
import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Self

from transformers.integrations import TensorBoardCallback, WandbCallback

from ftswift.arguments.evaluation import EvalDataOptions
from ftswift.arguments.inference import DecodingOptions, SamplingOptions
from ftswift.data.preprocessor import Preprocessor
from ftswift.evaluation.batches import BatchRunner
from ftswift.evaluation.evaluator import GenerationEvaluator, PredictionSet, write_results
from ftswift.evaluation.generative import answerable_rows, respond
from ftswift.evaluation.predictions import Prediction
from ftswift.evaluation.resampling import Metrics
from ftswift.generation.generator import (
    Generator,
    default_max_new_tokens,
    limit_new_tokens,
    preserving_training_state,
    prompt_ids,
)
from ftswift.storage.file_names import results_folder
from ftswift.utils.trainer_protocol import PublicTrainer
from ftswift_backends.base import Backend

logger = logging.getLogger(__name__)

TABLE_COLUMNS, TABLE_ROWS = ["question", "response", "label"], 100


@dataclass(frozen=True, kw_only=True)
class GenerationValidation:
    """Generates and scores the validation answers. The trainer calls it at each validation."""

    evaluator: GenerationEvaluator
    pending: Sequence[Prediction]
    preprocessor: Preprocessor
    new_tokens: Sequence[str]
    sampling: SamplingOptions
    batch_size: int

    @classmethod
    def build(
        cls,
        evaluator: GenerationEvaluator,
        preprocessor: Preprocessor,
        new_tokens: Sequence[str],
        *,
        decoding: DecodingOptions,
        max_new_tokens: int | None,
        batch_size: int | None,
        skip_bad_rows: bool,
    ) -> Self:
        """Checks that every prompt renders, before the model loads, and fills in the sizes that are not given."""
        pending = answerable_rows(evaluator.pending.all, preprocessor) if skip_bad_rows else evaluator.pending.all
        lengths = [len(prompt_ids(row.question, preprocessor)) for row in pending]
        max_new_tokens = max_new_tokens or default_max_new_tokens((row.full_label for row in pending), preprocessor)
        # Such a batch would be answered row by row, and ranks that shard weights must make as many calls.
        is_uneven = len({limit_new_tokens(length, preprocessor, max_new_tokens) for length in lengths}) > 1
        return cls(
            evaluator=evaluator,
            pending=pending,
            preprocessor=preprocessor,
            new_tokens=new_tokens,
            sampling=SamplingOptions(**asdict(decoding), max_new_tokens=max_new_tokens),
            batch_size=1 if is_uneven else batch_size or EvalDataOptions().eval_batch_size,
        )

    def __call__(self, trainer: PublicTrainer, backend: Backend) -> dict[str, float]:
        """Returns the metrics under their log keys. If the one that picks the best has no value, it is the worst."""
        with preserving_training_state(trainer.model, backend.device), trainer.accelerator.autocast():
            generator = Generator(
                trainer.model,
                self.preprocessor,
                self.sampling,
                None,
                kept_tokens=self.new_tokens,
                shares_prefill=not backend.shards_weights,
            )
            generator.keep_special_tokens_in(row.label for row in self.pending)
            pending = [row.with_rendered_calls(generator.render_tool_calls) for row in self.pending]
            runner = BatchRunner(
                predict=partial(respond, generator),
                ranks=backend.ranks,
                batch_size=self.batch_size,
                needs_lockstep=backend.shards_weights,
            )
            predictions = self.evaluator.pending.with_predictions(runner.run(pending))
        metrics = backend.ranks.on_main_process(lambda: self._score_and_write(trainer, predictions))
        known = {name: value for name, value in metrics.items() if value is not None}
        if (deciding := trainer.args.metric_for_best_model) in self.evaluator.greater_is_better:
            known.setdefault(deciding, -math.inf if trainer.args.greater_is_better else math.inf)
        return {f"eval_{name}": value for name, value in known.items()}

    def _score_and_write(self, trainer: PublicTrainer, predictions: PredictionSet) -> Metrics:
        """A failure here only warns: the run matters more than one validation's files."""
        step = trainer.state.global_step
        folder = results_folder(Path(trainer.args.output_dir), step)
        results = self.evaluator.score(predictions, lambda error: logger.warning("%s Training goes on.", error))
        try:
            self.evaluator.write_predictions(predictions, folder)
            write_results(results.as_dict(), folder)
            _send_tables(trainer, predictions.all[:TABLE_ROWS], step)
        except OSError as error:
            logger.warning("The answers of step %d cannot be written (%s); training goes on.", step, error.strerror)
        return results.metrics


def _send_tables(trainer: PublicTrainer, predictions: Sequence[Prediction], step: int) -> None:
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
