"""Options of the training loop. Those marked `upstream` are `TrainingArguments` fields."""

from dataclasses import dataclass
from typing import Any

from ftswift.arguments.optimizer import GaLoreConfig, LearningRateOptions
from ftswift.arguments.option import INTERVALS, Resume, check_values, option
from ftswift.arguments.saving import ExtraSaveOptions
from ftswift.arguments.vision import ModalityGroupOptions
from ftswift.utils.errors import InputError

DEFAULT_STEP_ROWS = 16


@dataclass(frozen=True, kw_only=True)
class TunedPathOptions:
    """The tuned path."""

    fast_path: bool = option(True, "Use the tuned path: the same gradients in less time.", resume=Resume.FREE)
    token_budget: int | None = option(
        None, "The maximum tokens in a micro-batch; chosen from free memory if unset.", minimum=1, resume=Resume.FREE
    )
    gradient_checkpointing: bool | None = option(
        None,
        "Recompute activations to save memory. If unset, the tuned path does so in as few layers as a row needs.",
        aliases=["activation_checkpointing"],
        resume=Resume.FREE,
    )

    def __post_init__(self) -> None:
        if self.token_budget is not None and not self.fast_path:
            raise InputError("--token_budget has no effect with --fast_path false; leave it out.")


@dataclass(frozen=True, kw_only=True)
class SwiftOptions(TunedPathOptions, ExtraSaveOptions, LearningRateOptions, ModalityGroupOptions):
    """The options that `SwiftMixin` takes as `swift_options=`.

    Each field but `galore_config` is the `sft` flag of that name.
    """

    galore_config: GaLoreConfig | None = None
    objective: Any = None
    """An `ftswift.Objective` to train on, in place of cross-entropy."""

    def __post_init__(self) -> None:
        check_values(self)
        TunedPathOptions.__post_init__(self)
        ExtraSaveOptions.__post_init__(self)
        LearningRateOptions.__post_init__(self)
        if not isinstance(self.galore_config, GaLoreConfig | None):
            raise InputError("galore_config must be an ftswift.GaLoreConfig.")


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    """Batches."""

    batch_size: int | None = option(
        None,
        "Rows on a device. A step has batch_size x gradient_accumulation_steps x devices rows; 16 if neither is given.",
        aliases=["per_device_train_batch_size"],
        minimum=1,
        resume=Resume.FREE,
    )
    gradient_accumulation_steps: int | None = option(
        None, "Batches in an optimizer step.", minimum=1, resume=Resume.FREE
    )
    eval_batch_size: int | None = option(
        None,
        "Rows in a validation batch; as in training if unset.",
        aliases=["per_device_eval_batch_size"],
        minimum=1,
        resume=Resume.FREE,
    )
    train_sampler_random: bool = option(True, "Shuffle the rows each epoch.", aliases=["train_dataloader_shuffle"])
    group_by_length: bool = option(False, "Put rows of similar length in one step.")
    train_sampling_strategy: str | None = option(
        None,
        "transformers' name for the two flags above.",
        choices=["random", "sequential", "group_by_length"],
    )
    dataloader_drop_last: bool | None = option(None, "Skip an epoch's incomplete last batch.", upstream=True)
    dataloader_num_workers: int | None = option(
        None, "Processes that prepare batches.", minimum=0, upstream=True, resume=Resume.FREE
    )
    dataloader_prefetch_factor: int | None = option(
        None, "Batches that each worker prepares ahead.", minimum=1, upstream=True, resume=Resume.FREE
    )
    dataloader_persistent_workers: bool | None = option(
        None, "Keep workers between epochs.", upstream=True, resume=Resume.FREE
    )
    dataloader_pin_memory: bool | None = option(
        None, "Pin batches for faster copies to a GPU.", upstream=True, resume=Resume.FREE
    )

    def __post_init__(self) -> None:
        if self.group_by_length and not self.train_sampler_random:
            raise InputError("--group_by_length shuffles, so it cannot go with --train_sampler_random false.")
        if self.train_sampling_strategy and (self.group_by_length or not self.train_sampler_random):
            raise InputError(
                "--train_sampling_strategy replaces --group_by_length and --train_sampler_random; give one."
            )
        if self.dataloader_persistent_workers and not self.dataloader_num_workers:
            raise InputError("--dataloader_persistent_workers needs --dataloader_num_workers of 1 or more.")

    def per_device(self, devices: int) -> tuple[int, int]:
        """Returns each device's batch size and gradient accumulation steps."""
        if self.batch_size is None and self.gradient_accumulation_steps is None:
            return 1, -(-DEFAULT_STEP_ROWS // devices)
        return self.batch_size or 1, self.gradient_accumulation_steps or 1

    @property
    def sampling(self) -> str:
        """Returns the order of the rows, as transformers' `train_sampling_strategy` names it."""
        if self.group_by_length:
            return "group_by_length"
        return self.train_sampling_strategy or ("random" if self.train_sampler_random else "sequential")


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    """Optimizer and schedule."""

    learning_rate: float | None = option(None, "Peak learning rate: 1e-4 for LoRA, 1e-5 for full training.", minimum=0)
    num_train_epochs: float = option(1.0, "Passes over the data.", minimum=0, upstream=True, resume=Resume.FREE)
    max_steps: int | None = option(
        None, "Train this many steps, whatever the epochs.", minimum=-1, upstream=True, resume=Resume.FREE
    )
    lr_scheduler_type: str = option("cosine", "cosine, linear, constant, ...", upstream=True, resume=Resume.FREE)
    lr_scheduler_kwargs: dict[str, Any] | None = option(
        None, "Keyword arguments of the scheduler.", upstream=True, resume=Resume.FREE
    )
    warmup_ratio: float = option(0.05, "The share of the steps that warm up.", minimum=0, below=1, resume=Resume.FREE)
    warmup_steps: float | None = option(None, "Warm-up as a number of steps.", minimum=0, resume=Resume.FREE)
    optim: str | None = option(
        None,
        "muon, or one of transformers' optimizers, such as adamw_8bit; AdamW if unset.",
        aliases=["optimizer"],
        upstream=True,
    )
    optim_args: str | None = option(None, "That optimizer's settings: a=1,b=2.", upstream=True)
    weight_decay: float = option(0.1, "Weight decay, for all but norms and biases.", minimum=0, upstream=True)
    adam_beta1: float = option(0.9, "Adam's first beta.", minimum=0, below=1, upstream=True)
    adam_beta2: float = option(0.95, "Adam's second beta.", minimum=0, below=1, upstream=True)
    adam_epsilon: float = option(1e-8, "Adam's epsilon.", minimum=0, upstream=True)
    max_grad_norm: float = option(
        1.0, "Clip the gradient to this norm; 0 for none.", minimum=0, upstream=True, resume=Resume.FREE
    )
    label_smoothing_factor: float = option(
        0.0, "Label smoothing.", aliases=["label_smoothing"], minimum=0, below=1, upstream=True, resume=Resume.FREE
    )
    neftune_noise_alpha: float | None = option(
        None, "NEFTune's embedding noise.", minimum=0, upstream=True, resume=Resume.FREE
    )

    def __post_init__(self) -> None:
        if self.max_steps == 0 or (self.num_train_epochs == 0 and (self.max_steps or -1) < 0):
            raise InputError("The run would have no steps: --max_steps and --num_train_epochs must be above 0.")


@dataclass(frozen=True, kw_only=True)
class EvaluationOptions:
    """Validation."""

    eval_strategy: str | None = option(
        None,
        "When to validate; as often as saving if unset.",
        aliases=["evaluation_strategy"],
        choices=INTERVALS,
        resume=Resume.FREE,
    )
    eval_steps: float | None = option(
        None, "Steps between validations; --save_steps if unset.", minimum=0, resume=Resume.FREE
    )
    eval_delay: float | None = option(
        None, "Steps (or epochs) before the first validation.", minimum=0, upstream=True, resume=Resume.FREE
    )
    eval_on_start: bool | None = option(None, "Also validate before step 1.", upstream=True, resume=Resume.FREE)
    metric_for_best_model: str | None = option(
        None, "loss (if unset), acc, a metric of --eval_metrics, or one file's, as in NAME_loss."
    )
    greater_is_better: bool | None = option(None, "Whether a higher value of that metric is better.", upstream=True)
    load_best_model_at_end: bool | None = option(
        None, "End with the best weights in memory.", upstream=True, resume=Resume.FREE
    )
    early_stopping_patience: int | None = option(
        None,
        "Stop after this many validations with no improvement.",
        aliases=["early_stop_interval"],
        minimum=1,
        resume=Resume.FREE,
    )


@dataclass(frozen=True, kw_only=True)
class LoggingOptions:
    """Logging."""

    logging_strategy: str = option("steps", "When to log.", choices=INTERVALS, upstream=True, resume=Resume.FREE)
    logging_steps: float = option(5, "Steps between logs.", minimum=0, upstream=True, resume=Resume.FREE)
    report_to: tuple[str, ...] = option(
        ("tensorboard",), "Trackers, such as tensorboard or wandb; or none.", resume=Resume.FREE
    )
    run_name: str | None = option(None, "The run's name in trackers.", upstream=True, resume=Resume.FREE)
    project: str | None = option(None, "The project's name in Trackio.", upstream=True, resume=Resume.FREE)
    disable_tqdm: bool = option(False, "Plain lines in place of the progress bar.", upstream=True, resume=Resume.FREE)
    log_level: str | None = option(
        None,
        "transformers' own verbosity.",
        choices=["debug", "info", "warning", "error", "passive"],
        upstream=True,
        resume=Resume.FREE,
    )
    include_num_input_tokens_seen: str | None = option(
        None,
        "Also log the tokens seen.",
        choices=["no", "all", "non_padding"],
        synonyms={"true": "all", "false": "no"},
        upstream=True,
        resume=Resume.FREE,
    )
    skip_memory_metrics: bool | None = option(
        None, "false adds transformers' memory report.", upstream=True, resume=Resume.FREE
    )


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions:
    """Runtime."""

    dry_run: bool = option(
        False,
        "Print the run's steps, tokens, memory and disk. No weights load, and nothing trains.",
        resume=Resume.PER_COMMAND,
    )
    defaults: str | None = option(
        None,
        "Whose defaults the flags that are not given take. If unset, FTSWIFT_DEFAULTS decides, else ours.",
        choices=["ftswift", "ms-swift", "llama-factory", "llama-factory-v1"],
        resume=Resume.PER_COMMAND,
    )
    seed: int = option(42, "Seed for the adapter, dropout and row order.", minimum=0, below=2**32, upstream=True)
    data_seed: int | None = option(None, "A separate seed for row order.", minimum=0, below=2**32, upstream=True)
    full_determinism: bool | None = option(None, "Use only deterministic kernels.", upstream=True, resume=Resume.FREE)
    use_cpu: bool = option(False, "Ignore any accelerator.", upstream=True, resume=Resume.FREE)
    bf16: bool = option(False, "The same as --dtype bf16.", resume=Resume.FREE)
    fp16: bool = option(False, "The same as --dtype fp16.", resume=Resume.FREE)
    tf32: bool | None = option(None, "Allow TF32 matrix products on CUDA.", upstream=True, resume=Resume.FREE)
    torch_compile: bool | None = option(
        None,
        "Compile the layers. If unset, only in a long run of a small model on CUDA.",
        upstream=True,
        resume=Resume.FREE,
    )
    torch_compile_backend: str | None = option(None, "torch.compile's backend.", upstream=True, resume=Resume.FREE)
    torch_compile_mode: str | None = option(None, "torch.compile's mode.", upstream=True, resume=Resume.FREE)
    torch_empty_cache_steps: int | None = option(
        None, "Empty the device's memory cache every this many steps.", minimum=1, upstream=True, resume=Resume.FREE
    )
