"""Options for evaluating a model by generation, and for reporting on runs."""

import math
from dataclasses import dataclass
from functools import partial

from ftswift.arguments.dataset_values import read_dataset_names
from ftswift.arguments.functions import read_function_names
from ftswift.arguments.option import Resume, option
from ftswift.utils.errors import InputError

BASE_MODEL = "base"
"""As `--baseline`: the model that the checkpoint was trained from."""


@dataclass(frozen=True, kw_only=True)
class MetricOptions:
    """Scoring by generation."""

    eval_metrics: tuple[str, ...] = option(
        ("exact_match",),
        "exact_match, classification, rouge, bleu, action, grounding, regression, or your own module:function.",
        reader=partial(read_function_names, flag="eval_metrics"),
        resume=Resume.FREE,
    )
    skip_loss_eval: bool = option(False, "Do not compute the validation loss.", resume=Resume.FREE)
    action_dim: int = option(7, "How many numbers an action has.", minimum=1, resume=Resume.FREE)
    action_terminator: str = option("[ea]", "The text that ends each action.", resume=Resume.FREE)
    eval_trajectories: tuple[str, ...] = option(
        (), "Files of episodes, a row for each step, to run and plot.", reader=read_dataset_names, resume=Resume.FREE
    )
    hist_len: int = option(
        0, "The earlier steps, with their true actions, that each step's prompt holds.", minimum=0, resume=Resume.FREE
    )
    only_vis_eval: bool = option(False, "Evaluate only the episodes of --eval_trajectories.", resume=Resume.FREE)

    def __post_init__(self) -> None:
        if not self.action_terminator.strip():
            raise InputError("--action_terminator is empty; give the text that ends an action, such as [ea].")
        if self.only_vis_eval and not self.eval_trajectories:
            raise InputError("--only_vis_eval runs episodes; name them with --eval_trajectories.")


@dataclass(frozen=True, kw_only=True)
class EvalGenerationOptions:
    """Scoring by generation."""

    predict_with_generate: bool = option(
        False, "At each validation, also generate answers and score them.", resume=Resume.FREE
    )
    max_new_tokens: int | None = option(
        None,
        "The maximum tokens in a generated answer. If unset, 512, or twice the longest true answer if that is more.",
        minimum=1,
        resume=Resume.FREE,
    )


@dataclass(frozen=True, kw_only=True)
class EvalDataOptions:
    """What to score."""

    val_dataset: tuple[str, ...] = option(
        (), "Files to score; the run's own validation rows if unset.", reader=read_dataset_names
    )
    eval_batch_size: int = option(
        8, "Rows in a generation batch on each device.", aliases=["batch_size", "max_batch_size"], minimum=1
    )
    output_dir: str | None = option(None, "Where eval_results/ goes: the run's folder if unset, or else here.")
    nproc_per_node: int | None = option(None, "Processes that share the rows, one for each device.", minimum=1)
    eval_labels: tuple[str, ...] = option((), "For classification: valid labels besides those of the rows.")
    fast_path: bool = option(True, "Compute the loss on the tuned path: the same numbers in less time.")


@dataclass(frozen=True, kw_only=True)
class ComparisonOptions:
    """Comparing and gating."""

    baseline: str | None = option(
        None, f"A second model to score on the same rows: a run, a checkpoint, hf:owner/name@tag, or {BASE_MODEL}."
    )
    bootstrap_samples: int = option(2000, "Resamples for the 95% interval of each difference.", minimum=100)
    fail_if_worse: bool = option(False, "Exit with 3 if the first metric is worse than the baseline's.")
    fail_below: tuple[str, ...] = option((), "Exit with 3 if a figure is lower, as in accuracy=0.9 or accuracy.high=0.")
    fail_above: tuple[str, ...] = option((), "Exit with 3 if a figure is higher, as in loss=0.5 or broken=10.")

    def __post_init__(self) -> None:
        if self.baseline is not None and not self.baseline.strip():
            raise InputError(f"--baseline is empty; name a run, a checkpoint, a repo or {BASE_MODEL}.")
        self.thresholds()

    def thresholds(self) -> list[tuple[str, str, float]]:
        """Returns each threshold's flag, figure and value."""
        parsed = []
        for flag in ("fail_below", "fail_above"):
            for pair in getattr(self, flag):
                name, _, text = pair.rpartition("=")
                try:
                    value = float(text)
                except ValueError:
                    value = math.nan
                if not (name and math.isfinite(value)):
                    raise InputError(f"--{flag} has {pair!r}; write FIGURE=NUMBER, as in --{flag} exact_match=0.5.")
                parsed.append((flag, name.strip(), value))
        return parsed


@dataclass(frozen=True, kw_only=True)
class ReportOptions:
    """Report."""

    runs: tuple[str, ...] = option((), "The runs' folders.")
    output: str = option("report.html", "The page to write. An earlier report there is replaced.")
    rank_by: str | None = option(None, "The metric to rank by; if unset, the main one of the latest evaluation.")
