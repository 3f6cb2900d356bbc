"""Options for inference: the checkpoint, the input and sampling."""

from dataclasses import dataclass

from ftswift.arguments.dataset_values import read_dataset_names
from ftswift.arguments.option import Resume, option
from ftswift.utils.errors import InputError


@dataclass(frozen=True, kw_only=True)
class CheckpointOptions:
    """Checkpoint."""

    ckpt_dir: str | None = option(
        None,
        "A checkpoint, a run's folder (its best, else its last), or hf:owner/name. --model then replaces its base.",
        aliases=["adapters"],
    )


@dataclass(frozen=True, kw_only=True)
class InferInputOptions:
    """What to answer (with none of these, a chat in the terminal)."""

    prompt: str | None = option(None, "One question.")
    val_dataset: tuple[str, ...] = option((), "Files to answer; FILE#50 samples 50 rows.", reader=read_dataset_names)
    load_dataset_config: bool = option(
        False, "Answer the validation rows that were saved with the run.", aliases=["load_data_args"]
    )
    result_path: str | None = option(None, "Write a file's answers to this new JSONL file, not to stdout.")
    max_batch_size: int = option(8, "Rows in a generation batch.", aliases=["batch_size"], minimum=1)

    def __post_init__(self) -> None:
        if (self.prompt is not None) + bool(self.val_dataset) + self.load_dataset_config > 1:
            raise InputError("Give only one of --prompt, --val_dataset and --load_dataset_config.")
        if self.prompt is not None and not self.prompt.strip():
            raise InputError("--prompt is empty; type a question after it, in quotes.")

    @property
    def from_file(self) -> bool:
        """Says whether the prompts come from a file, and not from `--prompt` or a chat."""
        return bool(self.val_dataset) or self.load_dataset_config


@dataclass(frozen=True, kw_only=True)
class DecodingOptions:
    """Generation."""

    temperature: float = option(
        0.0,
        "0 is greedy decoding; above 0 samples. --top_k or --top_p without it samples at 1.",
        minimum=0,
        resume=Resume.FREE,
    )
    top_k: int = option(50, "Sample among this many tokens; 0 or -1 for all.", minimum=-1, resume=Resume.FREE)
    top_p: float = option(1.0, "Nucleus sampling: the probability mass to sample from.", minimum=0, resume=Resume.FREE)
    repetition_penalty: float = option(1.0, "Above 1 discourages repeats.", minimum=0.01, resume=Resume.FREE)
    num_beams: int = option(1, "Above 1, beam search with this many beams.", minimum=1, below=1025, resume=Resume.FREE)
    do_sample: bool | None = option(
        None, "true samples, at --temperature or else 1; false is greedy, whatever that is.", resume=Resume.FREE
    )
    stop_words: tuple[str, ...] = option((), "Texts that also end an answer, and stay in it.", resume=Resume.FREE)

    def __post_init__(self) -> None:
        if not 0 < self.top_p <= 1:
            raise InputError(f"--top_p is {self.top_p}; it must be above 0 and at most 1.")
        if not all(self.stop_words):
            raise InputError("--stop_words has an empty text; remove it.")


@dataclass(frozen=True, kw_only=True)
class SamplingOptions(DecodingOptions):
    """Generation."""

    max_new_tokens: int = option(
        512, "The maximum tokens in an answer. If not given, it is raised to twice the longest true answer.", minimum=1
    )
    seed: int = option(42, "Seed for sampling.", minimum=0, below=2**32)
