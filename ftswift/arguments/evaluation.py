"""Options for evaluating a model by generation, and for reporting on runs."""

from dataclasses import dataclass

from ftswift.arguments.dataset_values import read_dataset_names
from ftswift.arguments.option import Resume, option
from ftswift.utils.errors import InputError


@dataclass(frozen=True, kw_only=True)
class MetricOptions:
    """Scoring by generation."""

    eval_metrics: tuple[str, ...] = option(
        ("exact_match",),
        "exact_match, rouge, bleu, action, grounding, or your own module:function.",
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


@dataclass(frozen=True, kw_only=True)
class ReportOptions:
    """Report."""

    runs: tuple[str, ...] = option((), "The runs' folders.")
    output: str = option("report.html", "The page to write. An earlier report there is replaced.")
