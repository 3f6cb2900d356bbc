"""Computes exact match, ROUGE and BLEU."""

import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from ftswift.evaluation.predictions import Prediction
from ftswift.evaluation.resampling import Metrics, Statistic
from ftswift.utils.errors import require_extra

# Chinese and Japanese are written without spaces, so each character counts as a word.
UNSPACED = "\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f"
WORD = re.compile(rf"[{UNSPACED}]|[^\W_{UNSPACED}]+")
ROUGES = ("rouge1", "rouge2", "rougeL")


def exact_match(predictions: Sequence[Prediction]) -> dict[str, float | None]:
    """Returns the fraction of responses that equal their reference."""
    return {"exact_match": fmean(prediction.matches for prediction in predictions)}


def rouge(predictions: Sequence[Prediction]) -> dict[str, float | None]:
    """Returns the mean F1 of ROUGE-1, ROUGE-2 and ROUGE-L, from 0 to 1."""
    require_extra("rouge_score", "metrics", "--eval_metrics rouge")
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(ROUGES, tokenizer=_WordTokenizer())
    scores = [
        scorer.score(reference, response) for response, reference in (prediction.compared for prediction in predictions)
    ]
    return {name: fmean(score[name].fmeasure for score in scores) for name in ROUGES}


def bleu(predictions: Sequence[Prediction]) -> dict[str, float | None]:
    """Returns sacreBLEU's corpus BLEU, from 0 to 100."""
    responses, labels = zip(*(prediction.compared for prediction in predictions), strict=True)
    return {"bleu": _bleu_scorer(labels).corpus_score(responses, [labels]).score}


def resample_bleu(predictions: Sequence[Prediction]) -> Statistic:
    """Returns `bleu` for resamples, from each row's lengths and n-gram counts."""
    pairs = [prediction.compared for prediction in predictions]
    scorer = _bleu_scorer([label for _, label in pairs])
    scores = (scorer.corpus_score([response], [[label]]) for response, label in pairs)
    table = np.array([[score.sys_len, score.ref_len, *score.counts, *score.totals] for score in scores])

    def statistic(indices: np.ndarray) -> Metrics:
        length, reference_length, *counts = table[indices].sum(0).tolist()
        correct, total = counts[: len(counts) // 2], counts[len(counts) // 2 :]
        return {"bleu": scorer.compute_bleu(correct, total, length, reference_length, scorer.smooth_method).score}

    return statistic


def _bleu_scorer(labels: Sequence[str]) -> Any:
    require_extra("sacrebleu", "metrics", "--eval_metrics bleu")
    from sacrebleu.metrics import BLEU

    return BLEU(tokenize="zh" if any(re.search(f"[{UNSPACED}]", label) for label in labels) else "13a", force=True)


class _WordTokenizer:
    """A tokenizer for any script: rouge-score's own drops every letter outside a to z."""

    def tokenize(self, text: str) -> list[str]:
        return WORD.findall(text.lower())
