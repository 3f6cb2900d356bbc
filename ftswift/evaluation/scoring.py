"""The `Predictor` of a sequence classifier or a reward model."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ftswift.arguments.data import LabelOptions, LengthOptions
from ftswift.arguments.task import MULTI_LABEL, SINGLE_LABEL, ClassifierHead, Task
from ftswift.data.bad_rows import BadRowError, BadRows
from ftswift.data.collation import PaddingCollator
from ftswift.data.conversation import Conversation
from ftswift.data.pipeline import example_builder
from ftswift.data.templates.encoder import Example
from ftswift.data.templates.scored_examples import ScoredBuilder, target_of
from ftswift.evaluation.predictions import CHOSEN, Prediction, RowLoss
from ftswift.generation.loading import LoadedModel
from ftswift.models.classifier import set_pad_token
from ftswift.objectives.classification import classification_losses

logger = logging.getLogger(__name__)


class ScoringPredictor:
    """Gives each row its head's scores, the response that they stand for, and a loss if the row has a label."""

    def __init__(self, loaded: LoadedModel, head: ClassifierHead, *, skip_bad_rows: bool) -> None:
        preprocessor, flags = loaded.preprocessor, loaded.record.flags if loaded.record else {}
        # A row that the run would have dropped is scored whole: every row needs an answer.
        is_cut = flags.get("truncation_strategy") in ("left", "right")
        lengths = LengthOptions(**{name: flags[name] for name in ("max_length", "truncation_strategy") if is_cut})
        if not is_cut and preprocessor.position_limit:
            lengths = LengthOptions(max_length=preprocessor.position_limit, truncation_strategy="delete")
        builder = example_builder(preprocessor, lengths, LabelOptions(), Task.for_head(head))
        assert isinstance(builder, ScoredBuilder)
        set_pad_token(loaded.model, preprocessor.tokenizer, preprocessor.pad_token_id)
        self._model, self._system, self._builder, self._head = loaded.model.eval(), loaded.system, builder, head
        self._collate, self._skip_bad_rows = PaddingCollator(preprocessor.pad_token_id), skip_bad_rows
        self._examples: dict[int, list[Example]] = {}
        self.settings: dict[str, Any] = {"system": loaded.system}

    def prepare(self, pending: Sequence[Prediction]) -> list[Prediction]:
        """Tokenizes the rows, and drops those that `--skip_bad_rows` skips."""
        bad, adjustments = BadRows(skip=self._skip_bad_rows), Counter[str]()
        for row in pending:
            try:
                sides = row.question.with_default_system(self._system).sides
                self._examples[row.number] = [self._encode(side, adjustments) for side in sides]
            except BadRowError as error:
                bad.add(row.question.origin, str(error))
        bad.raise_unless_skipped(any_good=bool(self._examples))
        for origin, cause in bad.listed:
            logger.warning("Not scored: %s: %s.", origin, cause)
        self._builder.report(adjustments, rows=len(pending), examples=len(self._examples), name="the rows to score")
        return [row for row in pending if row.number in self._examples]

    def _encode(self, side: Conversation, adjustments: Counter[str]) -> Example:
        if (example := self._builder.encode(side, own := Counter[str]())) is None:
            raise BadRowError(
                f"the row has more tokens than the {self._builder.lengths.max_length:,} that the model holds; shorten "
                "it. Rows are cut only for a run that was trained with --truncation_strategy"
            )
        adjustments.update(own)
        return example

    def predict(self, batch: Sequence[Prediction]) -> list[Prediction]:
        """Returns the rows with their scores."""
        by_row = self._scores([self._examples[row.number] for row in batch])
        describe = self._classified if self._head.problem_type else _rewarded
        return [describe(row, scores) for row, scores in zip(batch, by_row, strict=True)]

    def score_each(self, conversations: Sequence[Conversation]) -> list[float | None]:
        """Returns each conversation's first score, and None for one that cannot be tokenized."""
        examples: dict[int, Example] = {}
        for index, conversation in enumerate(conversations):
            try:
                if example := self._builder.encode(conversation.with_default_system(self._system), Counter()):
                    examples[index] = example
            except BadRowError as error:
                logger.warning("The reward model passes on a completion: %s.", error)
        scores = self._scores([list(examples.values())])[0][:, 0].tolist() if examples else []
        return list(map(dict(zip(examples, scores, strict=True)).get, range(len(conversations))))

    @torch.no_grad()
    def _scores(self, groups: Sequence[list[Example]]) -> Sequence[Tensor]:
        inputs = self._collate(groups)
        output = self._model(**{name: inputs[name].to(self._model.device) for name in ("input_ids", "attention_mask")})
        return output.logits.float().cpu().split(list(map(len, groups)))

    def _classified(self, row: Prediction, scores: Tensor) -> Prediction:
        head, values = self._head, scores[0].tolist()
        response: Any = values if head.num_labels > 1 else values[0]
        if head.problem_type == SINGLE_LABEL:
            response = int(scores.argmax())
        elif head.problem_type == MULTI_LABEL:
            response = [number for number, value in enumerate(values) if value > 0]
        loss = None
        if "label" in row.question.extras:
            losses, is_right = classification_losses(scores, [target_of(row.question, head)], head)
            loss = None if is_right is None else RowLoss(float(losses), 1, int(is_right))
        return replace(row, response=json.dumps(response), loss=loss, details={"scores": values})


def _rewarded(row: Prediction, scores: Tensor) -> Prediction:
    score, *others = scores.flatten().tolist()
    if not others:
        return replace(row, response=json.dumps(score), details={"score": score})
    gap = score - others[0]
    loss = -torch.nn.functional.logsigmoid(torch.tensor(gap - row.question.extras.get("margin", 0.0)))
    return replace(
        row,
        response=CHOSEN if gap > 0 else "rejected" if gap < 0 else "tie",
        loss=RowLoss(float(loss), 1, int(gap > 0)),
        details={"score": score, "rejected_score": others[0]},
    )
