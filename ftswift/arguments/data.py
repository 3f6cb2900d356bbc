"""Options that select rows and tokenize them."""

import codecs
from dataclasses import dataclass, replace
from typing import Self

from ftswift.arguments.dataset_values import read_column_pairs, read_dataset_names, read_weights
from ftswift.arguments.option import Resume, option
from ftswift.utils.errors import InputError

TEMPLATE_TYPES = ("auto", "default", "default-generation", "chatml")


@dataclass(frozen=True, kw_only=True)
class DatasetOptions:
    """Data."""

    dataset: tuple[str, ...] = option(
        (),
        "Files, folders, globs or hf:owner/name[:subset[:split]]; FILE#500 samples 500 rows.",
        aliases=["custom_train_dataset_path", "cached_dataset"],
        reader=read_dataset_names,
        resume=Resume.FREE,
    )
    max_samples: int | None = option(
        None, "Train on at most this many rows of each data set, its first.", minimum=1, resume=Resume.SHAPES_DATA
    )
    dataset_seed: int = option(42, "Seed for sampling rows and for the validation split.", resume=Resume.SHAPES_DATA)
    dataset_shuffle: bool = option(
        True,
        "false makes FILE#500 a file's first rows, and keeps the rows' order unless another flag sets one.",
        resume=Resume.SHAPES_DATA,
    )
    enable_channel_loss: bool = option(False, 'Also log the loss of each value of the rows\' "channel", as loss_NAME.')


@dataclass(frozen=True, kw_only=True)
class MixOptions:
    """Data."""

    interleave_prob: tuple[float, ...] = option(
        (), "Mix the data sets anew in each epoch, with these shares: one for each, as in 0.8 0.2.", reader=read_weights
    )
    stopping_strategy: str = option(
        "first_exhausted",
        "An epoch of such a mix ends when one data set is used up, or when all are, the others being repeated.",
        choices=["first_exhausted", "all_exhausted"],
    )

    @property
    def shares(self) -> tuple[float, ...]:
        """Returns `--interleave_prob`, scaled to a sum of 1."""
        return tuple(weight / sum(self.interleave_prob) for weight in self.interleave_prob)


@dataclass(frozen=True, kw_only=True)
class ReaderOptions:
    """Data."""

    columns: tuple[str, ...] = option(
        (),
        "Renames columns, as in Frage=question Antwort=answer; NAME=_ drops one.",
        reader=read_column_pairs,
        resume=Resume.SHAPES_DATA,
    )
    encoding: str | None = option(
        None, "The encoding of text files that are not Unicode, such as gbk or cp1252.", resume=Resume.SHAPES_DATA
    )
    skip_bad_rows: bool = option(False, "Skip rows that cannot be used, and list them in a file.", resume=Resume.FREE)
    model_name: tuple[str, ...] = option(
        (),
        "Replaces {{NAME}} in the rows. Of two names, the first is for rows whose tag is zh.",
        resume=Resume.SHAPES_DATA,
    )
    model_author: tuple[str, ...] = option((), "Replaces {{AUTHOR}} in the same way.", resume=Resume.SHAPES_DATA)

    def __post_init__(self) -> None:
        for name in ("model_name", "model_author"):
            if len(getattr(self, name)) > 2:
                raise InputError(f"--{name} takes one name, or a Chinese and an English one; quote a name with spaces.")
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
                codecs.getincrementaldecoder(self.encoding)
            except (LookupError, ValueError) as error:
                raise InputError(f"--encoding {self.encoding} is unknown; try gbk, cp1252 or shift_jis.") from error


@dataclass(frozen=True, kw_only=True)
class TokenizerWorkerOptions:
    """Data."""

    dataset_num_proc: int | None = option(
        None,
        "Processes that tokenize; one for each core if unset.",
        aliases=["preprocess_num_proc"],
        minimum=1,
        resume=Resume.FREE,
    )


@dataclass(frozen=True, kw_only=True)
class StreamOptions:
    """Data."""

    streaming: bool = option(False, "Read and tokenize the rows as training takes them. Needs --max_steps.")
    shuffle_buffer_size: int = option(
        1000,
        "With --streaming: the number of rows in the shuffle buffer.",
        aliases=["streaming_buffer_size"],
        minimum=1,
    )


@dataclass(frozen=True, kw_only=True)
class ValidationOptions:
    """Validation data."""

    val_dataset: tuple[str, ...] = option(
        (),
        "Validation files; each gets its own loss.",
        aliases=["custom_val_dataset_path", "cached_val_dataset"],
        reader=read_dataset_names,
        resume=Resume.FREE,
    )
    dataset_test_ratio: float = option(
        0.0,
        "About this share of --dataset is held out for validation, by each row's hash, and saved with the run.",
        aliases=["split_dataset_ratio"],
        minimum=0,
        below=1,
    )

    def __post_init__(self) -> None:
        if self.val_dataset and self.dataset_test_ratio:
            raise InputError("--val_dataset and --dataset_test_ratio both choose validation rows; give one.")

    @property
    def has_validation_set(self) -> bool:
        """Says whether the run has a validation set, from files or split off the training set."""
        return bool(self.val_dataset or self.dataset_test_ratio)


@dataclass(frozen=True, kw_only=True)
class OverlapOptions:
    """Validation data."""

    allow_val_overlap: bool = option(
        False, "Also score the validation rows that are training rows.", resume=Resume.SHAPES_DATA
    )


@dataclass(frozen=True, kw_only=True)
class PromptOptions:
    """Prompt format."""

    system: str | None = option(None, "The system prompt of rows that have none.", resume=Resume.SHAPES_DATA)
    template_type: str = option(
        "auto",
        "auto is the model's own chat template; the others serve base models that have none.",
        aliases=["template"],
        choices=TEMPLATE_TYPES,
        resume=Resume.SHAPES_DATA,
    )
    enable_thinking: bool | None = option(
        None,
        "The chat template's thinking mode. If unset, training follows the data, and inference follows the run.",
    )


@dataclass(frozen=True, kw_only=True)
class LabelOptions:
    """Prompt format."""

    train_on: str = option(
        "assistant",
        "Which tokens get labels: each of the assistant's turns, its last, or every token.",
        aliases=["loss_scale"],
        choices=["assistant", "last", "all"],
        synonyms={"default": "assistant", "last_round": "last"},
        resume=Resume.SHAPES_DATA,
    )
    ignore_empty_think: bool = option(
        False,
        "Give no labels to an empty think block that begins an answer; also --loss_scale ignore_empty_think.",
        resume=Resume.SHAPES_DATA,
    )
    split_turns: bool | None = option(
        None,
        "Make a row of each assistant turn, with the history that serving would show. If unset, only the rows "
        "whose reasoning or system prompt the chat template would otherwise drop are split.",
        resume=Resume.SHAPES_DATA,
    )

    def __post_init__(self) -> None:
        if self.split_turns and self.train_on != "assistant":
            raise InputError(f"--split_turns trains each answer once, so it cannot go with --train_on {self.train_on}.")


@dataclass(frozen=True, kw_only=True)
class LengthOptions:
    """Row length."""

    max_length: int | None = option(
        None,
        "The maximum tokens in a row. If unset, the model's context, and a longer row is a bad row.",
        minimum=2,
        resume=Resume.SHAPES_DATA,
    )
    truncation_strategy: str | None = option(
        None,
        "For a longer row: drop it (as --max_length alone does), cut off its start (left), or cut off its end (right).",
        choices=["delete", "left", "right"],
        synonyms={"truncation_left": "left", "truncation_right": "right"},
        resume=Resume.SHAPES_DATA,
    )

    def for_model(self, *, context: int | None, position_limit: int | None) -> Self:
        """Returns these options with a model's limits applied.

        In the result, no `truncation_strategy` means that a longer row is a bad row.
        """
        if self.max_length is None:
            return replace(self, max_length=context)
        max_length = min(self.max_length, position_limit or self.max_length)
        return replace(self, max_length=max_length, truncation_strategy=self.truncation_strategy or "delete")


@dataclass(frozen=True, kw_only=True)
class RowExportOptions:
    """Result."""

    to_cached_dataset: bool = option(True, "Write the checked rows into train/ and val/, for --cached_dataset.")
    output_dir: str | None = option(None, "A new folder for them.")
    system: str | None = option(None, "The system prompt of rows that have none.")
    use_hf: bool | None = option(None, "The hub of a bare owner/name: true is Hugging Face, and false ModelScope.")


@dataclass(frozen=True, kw_only=True)
class PreviewOptions:
    """Output."""

    tokens: bool = option(False, 'With --model: print {"input_ids", "labels"} rows.')
