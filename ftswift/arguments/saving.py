"""Options for a run's folder and its checkpoints."""

from dataclasses import dataclass

from ftswift.arguments.option import INTERVALS, Resume, option
from ftswift.utils.errors import InputError


@dataclass(frozen=True, kw_only=True)
class SaveOptions:
    """Saving and resuming."""

    output_dir: str | None = option(
        None, "The run's folder; output/<model>/v<N>-<time> if unset.", resume=Resume.PER_COMMAND
    )
    add_version: bool | None = option(
        None,
        "Put the run in a new v<N>-<time> inside --output_dir. If unset, only without --output_dir.",
        aliases=["add_output_dir_suffix"],
        resume=Resume.PER_COMMAND,
    )
    create_checkpoint_symlink: bool = option(
        False, "When the run ends, link last and best in its folder to those checkpoints.", resume=Resume.FREE
    )
    overwrite_output_dir: bool = option(
        False, "Replace the run in that folder. Other files are kept.", resume=Resume.PER_COMMAND
    )
    resume_from_checkpoint: str | None = option(
        None,
        "A checkpoint, a run's folder, hf:owner/name, or auto: this run's newest intact checkpoint, if any.",
        resume=Resume.PER_COMMAND,
    )
    repeat_run: str | None = option(
        None,
        "A run's sft_args.json, or its folder: train again with its flags, except those given. --config takes one too.",
        resume=Resume.PER_COMMAND,
    )
    ignore_data_skip: bool | None = option(
        None, "On resuming, start the epoch's data again.", upstream=True, resume=Resume.PER_COMMAND
    )
    save_strategy: str = option(
        "steps", "When to save. The last step is always saved.", choices=INTERVALS, upstream=True, resume=Resume.FREE
    )
    save_steps: float | None = option(
        None, "Steps between saves: 50 for LoRA, 200 for full training.", minimum=0, resume=Resume.FREE
    )
    save_total_limit: int = option(
        2,
        "Checkpoints to keep, the best and the last among them; 0 or -1 for all.",
        minimum=-1,
        upstream=True,
        resume=Resume.FREE,
    )
    save_only_model: bool = option(
        False,
        "Save no optimizer, scheduler or RNG state, so the run cannot resume.",
        aliases=["only_save_model"],
        upstream=True,
        resume=Resume.FREE,
    )

    def __post_init__(self) -> None:
        if self.overwrite_output_dir and self.add_version:
            raise InputError("--overwrite_output_dir has no effect with --add_version, whose folder is new; give one.")
        if self.resume_from_checkpoint == "":
            raise InputError("--resume_from_checkpoint is empty; name a checkpoint, a run's folder or auto.")
        if self.save_steps == 0:
            raise InputError("--save_steps is 0; to save only at the end, use --save_strategy no.")


@dataclass(frozen=True, kw_only=True)
class ExtraSaveOptions:
    """Checkpoints."""

    save_minutes: float | None = option(
        None, "Also save when this many minutes have passed without a save.", resume=Resume.FREE
    )
    checkpoint_format: str = option(
        "auto",
        "single: rank 0 writes the usual files. sharded: each rank writes its own part of a full model. auto shards "
        "only if rank 0's memory could not hold a single one.",
        choices=["auto", "single", "sharded"],
        resume=Resume.FREE,
    )
    async_save: bool | None = option(
        None,
        "Write checkpoints in the background, from a copy in host memory. If unset, sft does where memory allows.",
        resume=Resume.FREE,
    )
    save_safetensors: bool = option(
        True, "false writes the weights as .bin files.", aliases=["safe_serialization"], resume=Resume.FREE
    )
    additional_saved_files: tuple[str, ...] = option(
        (), "Files and folders to copy into each checkpoint, from the model's folder or by path.", resume=Resume.FREE
    )
    save_eos_token: str | None = option(
        None,
        "The EOS token of the saved config, tokenizer and generation config. Training keeps its own.",
        resume=Resume.FREE,
    )
    adapters: str | None = option(
        None,
        "An adapter to train further: short for --resume_from_checkpoint with --resume_only_model.",
        resume=Resume.PER_COMMAND,
    )
    resume_only_model: bool = option(
        False,
        "Take only the checkpoint's weights; the optimizer, schedule and step count start afresh.",
        resume=Resume.PER_COMMAND,
    )

    def __post_init__(self) -> None:
        if self.checkpoint_format == "sharded" and not self.save_safetensors:
            raise InputError("Sharded checkpoints have no .bin files; drop --save_safetensors or --checkpoint_format.")
        if self.save_minutes is not None and self.save_minutes <= 0:
            raise InputError(f"--save_minutes is {self.save_minutes:g}; it must be above 0.")


@dataclass(frozen=True, kw_only=True)
class CheckpointListOptions:
    """Listing."""

    ckpt_dir: str | None = option(None, "A run's folder, or one checkpoint.")
    verify: bool = option(False, "Check every file's hash, and exit with 1 on damage.")
    json: bool = option(False, "Print JSON in place of the table.")
