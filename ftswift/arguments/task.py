"""Options that say what a model learns to do: generate, prefer one answer to another, or classify."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from ftswift.arguments.option import Resume, option
from ftswift.utils.errors import InputError

ONLINE_TYPES = ("grpo", "gkd")
"""The methods that sample as they train."""
RLHF_TYPES = ("dpo", "kto", "orpo", "simpo", "cpo", "rm", *ONLINE_TYPES)
SINGLE_LABEL, MULTI_LABEL, REGRESSION = PROBLEM_TYPES = (
    "single_label_classification",
    "multi_label_classification",
    "regression",
)
CLASS_SUFFIX = "ForSequenceClassification"
HEAD_NAMES = ("score", "classifier", "pre_classifier", "pooler")
"""What transformers calls a classifier's own layers, at the top of the model. Under LoRA they train whole."""


@dataclass(frozen=True, kw_only=True)
class ClassifierHead:
    """The head of a sequence classifier. The field names are keys in `sft_args.json` and in `config.json`."""

    num_labels: int
    problem_type: str | None = None
    """None for a reward model, whose one score has no target."""

    @classmethod
    def as_saved(cls, num_labels: int, problem_type: str | None) -> Self:
        """Returns a saved model's head. Without a problem type, one score is a reward, and several are classes."""
        return cls(num_labels=num_labels, problem_type=problem_type or (SINGLE_LABEL if num_labels > 1 else None))

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self | None:
        """Returns the head that the content of a `config.json` describes, if it is a classifier's."""
        if not any(name.endswith(CLASS_SUFFIX) for name in config.get("architectures") or ()):
            return None
        num_labels = len(config.get("id2label") or ()) or config.get("num_labels", 2)
        return cls.as_saved(num_labels, config.get("problem_type"))


@dataclass(frozen=True)
class Task:
    """What a command's rows hold, and the head that scores them if the model is a classifier."""

    rows: Literal["conversations", "pairs", "rated", "classified", "prompts"] = "conversations"
    """Pairs have a chosen and a rejected answer. A rated row has one answer, marked good or bad."""
    head: ClassifierHead | None = None

    @property
    def is_regression(self) -> bool:
        """Whether the labels are values, so that a row is neither right nor wrong."""
        return self.head is not None and self.head.problem_type == REGRESSION

    @classmethod
    def for_head(cls, head: ClassifierHead) -> "Task":
        """Returns the task that trains this head."""
        return cls("classified" if head.problem_type else "pairs", head)

    @classmethod
    def of(cls, flags: Mapping[str, Any]) -> "Task":
        """Returns the task that a command's flags, or a run's recorded ones, ask for."""
        if (rlhf_type := flags.get("rlhf_type")) == "rm":
            return cls.for_head(ClassifierHead(num_labels=1))
        if rlhf_type in ONLINE_TYPES:
            return cls("prompts" if rlhf_type == "grpo" or flags.get("lmbda") == 1 else "conversations")
        if rlhf_type:
            return cls("rated" if rlhf_type == "kto" else "pairs")
        if flags.get("task_type") != "seq_cls":
            return cls()
        problem_type = flags["problem_type"] or (REGRESSION if flags["num_labels"] == 1 else SINGLE_LABEL)
        return cls.for_head(ClassifierHead(num_labels=flags["num_labels"], problem_type=problem_type))


@dataclass(frozen=True, kw_only=True)
class ClassifierOptions:
    """Classification."""

    task_type: str = option(
        "causal_lm",
        "Train a model that generates, or a sequence classifier that predicts each row's label.",
        choices=["causal_lm", "seq_cls"],
        resume=Resume.FIXED_BY_WEIGHTS,
    )
    num_labels: int | None = option(
        None, "The number of classes, or of values to regress.", minimum=1, resume=Resume.FIXED_BY_WEIGHTS
    )
    problem_type: str | None = option(
        None,
        "What a label is. If unset, a class's number, or with --num_labels 1 a value to regress.",
        choices=PROBLEM_TYPES,
        resume=Resume.FIXED_BY_WEIGHTS,
    )

    def check(self) -> None:
        """Raises if the flags do not describe a head."""
        if self.task_type != "seq_cls":
            if name := "num_labels" if self.num_labels else "problem_type" if self.problem_type else None:
                raise InputError(f"--{name} has no effect without --task_type seq_cls; leave it out.")
        elif self.num_labels is None:
            raise InputError("--task_type seq_cls needs --num_labels: the number of classes, or 1 to regress a value.")
        elif self.num_labels == 1 and self.problem_type == SINGLE_LABEL:
            raise InputError("One class leaves nothing to choose; for yes or no, give --num_labels 2.")


@dataclass(frozen=True, kw_only=True)
class SftLossOptions:
    """Loss."""

    enable_dft_loss: bool = option(False, "Dynamic fine-tuning: weight each label's loss by its own probability.")


@dataclass(frozen=True, kw_only=True)
class PreferenceDataOptions:
    """Data."""

    rlhf_type: str | None = option(None, "Read the rows as this method of ftswift rlhf does.", choices=RLHF_TYPES)
