"""Options that pick rows and turn them into tokens."""

from dataclasses import dataclass

from ftswift.arguments.option import option
from ftswift.errors import InputError

TEMPLATE_TYPES = ("auto", "default", "default-generation", "chatml")


@dataclass(frozen=True, kw_only=True)
class DatasetOptions:
    """Data."""

    dataset: tuple[str, ...] = option(
        (), 'JSONL files of {"messages": [...]} rows, or hf:owner/name; FILE#500 samples 500.'
    )
    dataset_seed: int = option(42, "Seed for sampling rows and for the validation split.")


@dataclass(frozen=True, kw_only=True)
class ValidationOptions:
    """Validation data."""

    val_dataset: tuple[str, ...] = option((), "Validation files; each gets its own loss.")
    dataset_test_ratio: float = option(
        0.0,
        "The share of --dataset held out for validation, and saved with the run.",
        aliases=["split_dataset_ratio"],
        minimum=0,
        below=1,
    )

    def __post_init__(self) -> None:
        if self.val_dataset and self.dataset_test_ratio:
            raise InputError("--val_dataset and --dataset_test_ratio both choose validation rows; give one.")

    @property
    def validates(self) -> bool:
        return bool(self.val_dataset or self.dataset_test_ratio)


@dataclass(frozen=True, kw_only=True)
class PromptOptions:
    """Prompt format."""

    system: str | None = option(None, "The system prompt of rows that have none.")
    template_type: str = option(
        "auto",
        "auto is the model's own chat template; the others serve base models that have none.",
        aliases=["template"],
        choices=TEMPLATE_TYPES,
    )


@dataclass(frozen=True, kw_only=True)
class LengthOptions:
    """Row length."""

    max_length: int = option(2048, "The most tokens in a row.", minimum=2)
    truncation_strategy: str = option(
        "delete",
        "For a longer row: drop it, cut off its start (left), or cut off its end (right).",
        choices=["delete", "left", "right"],
        synonyms={"truncation_left": "left", "truncation_right": "right"},
    )


@dataclass(frozen=True, kw_only=True)
class PreviewOptions:
    """Output."""

    tokens: bool = option(False, 'With --model: print {"input_ids", "labels"} rows.')
