"""The arguments that all training recipes share."""

from typing import Any, ClassVar, Self

from typing_extensions import override

from ftswift.arguments import accepted, unsupported
from ftswift.arguments.backend import BackendOptions
from ftswift.arguments.base import Arguments
from ftswift.arguments.data import (
    DatasetOptions,
    LabelOptions,
    LengthOptions,
    MixOptions,
    OverlapOptions,
    PromptOptions,
    ReaderOptions,
    StreamOptions,
    TokenizerWorkerOptions,
    ValidationOptions,
)
from ftswift.arguments.evaluation import EvalGenerationOptions, MetricOptions
from ftswift.arguments.hub import HubTokenOptions, PushOptions, PushStrategyOptions, PushTimeoutOptions, RepoOptions
from ftswift.arguments.inference import DecodingOptions
from ftswift.arguments.model import (
    FreezeOptions,
    LoadOptions,
    LoraOptions,
    ModelSourceOptions,
    QuantizationOptions,
    RouterOptions,
    TunerOptions,
)
from ftswift.arguments.optimizer import GaLoreOptions, LearningRateOptions
from ftswift.arguments.option import option_names
from ftswift.arguments.saving import ExtraSaveOptions, SaveOptions
from ftswift.arguments.shared_checks import check_eval_generation, check_quantization
from ftswift.arguments.trainer import (
    BatchOptions,
    EvaluationOptions,
    LoggingOptions,
    OptimizerOptions,
    RuntimeOptions,
    SwiftOptions,
    TunedPathOptions,
)
from ftswift.arguments.vision import ModalityGroupOptions, PixelOptions, VisionOptions
from ftswift.utils.errors import InputError

DEFAULT_LEARNING_RATES = {"lora": 1e-4, "full": 1e-5}
VALIDATION_SCHEDULE = ("eval_strategy", "eval_steps", "eval_batch_size")
MS_SWIFT_ROUGES = {"rouge-1": "rouge1", "rouge-2": "rouge2", "rouge-l": "rougeL"}
STREAM_WORKER_FLAGS = ("num_workers", "prefetch_factor", "persistent_workers")


class TrainArguments(Arguments):
    """The flags of any training recipe, and the checks that span their groups.

    A recipe subclasses it, appends its own groups to `option_groups`, and extends `check_all` with their checks.
    """

    option_groups: ClassVar[tuple[type, ...]] = (
        ModelSourceOptions,
        LoadOptions,
        QuantizationOptions,
        DatasetOptions,
        MixOptions,
        ReaderOptions,
        TokenizerWorkerOptions,
        StreamOptions,
        ValidationOptions,
        OverlapOptions,
        PromptOptions,
        LabelOptions,
        LengthOptions,
        TunerOptions,
        LoraOptions,
        FreezeOptions,
        RouterOptions,
        PixelOptions,
        VisionOptions,
        BatchOptions,
        ModalityGroupOptions,
        OptimizerOptions,
        LearningRateOptions,
        GaLoreOptions,
        TunedPathOptions,
        EvaluationOptions,
        EvalGenerationOptions,
        DecodingOptions,
        MetricOptions,
        SaveOptions,
        ExtraSaveOptions,
        PushOptions,
        RepoOptions,
        PushStrategyOptions,
        PushTimeoutOptions,
        HubTokenOptions,
        LoggingOptions,
        RuntimeOptions,
        BackendOptions,
    )
    unsupported_flags, accepted_flags = unsupported.TRAIN, accepted.TRAIN

    @override
    def check(self) -> None:
        request = self.resume_from_checkpoint
        if self.overwrite_output_dir and request and (request == "auto" or not self.resume_only_model):
            raise InputError("--overwrite_output_dir would delete the run to be resumed; give one of the two.")
        if self.repeat_run:
            self.reject_if_given(["defaults"], "in a repeat, whose defaults are the original's flags")
        if not (self.resume_from_checkpoint or self.repeat_run):  # these first take the missing flags from a record
            self.check_all()

    def check_all(self) -> None:
        """Raises `InputError` if a flag is missing or flags conflict.

        A resume calls it once the run's record has filled them in.
        """
        if not self.model:
            raise InputError("--model is missing; name a folder or a hub id.")
        if not self.dataset:
            raise InputError("--dataset is missing; name one or more data files.")
        self._check_streaming()
        self._check_mix()
        self._check_tuner()
        self._check_vision()
        self._check_galore()
        if self.optim == "muon":
            self.reject_if_given(["optim_args", *["use_galore"] * self.use_galore], "with --optim muon")
        if self.warmup_steps is not None:
            self.reject_if_given(["warmup_ratio"], "beside --warmup_steps")
        if self.lr_scheduler_type == "constant":
            warm_up = [name for name in ("warmup_ratio", "warmup_steps") if getattr(self, name)]
            self.reject_if_given(warm_up, "with --lr_scheduler_type constant (constant_with_warmup has one)")
        if self.save_strategy != "steps":
            self.reject_if_given(["save_steps"], f"with --save_strategy {self.save_strategy}")
        if len(self.requested_dtypes()) > 1:
            raise InputError("--dtype, --bf16 and --fp16 disagree; give only --dtype.")
        if not self.resume_from_checkpoint:
            resuming = [name for name in ("resume_only_model", "ignore_data_skip") if getattr(self, name)]
            self.reject_if_given(resuming, "without --resume_from_checkpoint")
        if not self.push_to_hub:
            self.reject_if_given(
                ["hub_model_id", *option_names(RepoOptions, PushStrategyOptions)], "without --push_to_hub"
            )
            if self.resume_from_checkpoint != "auto":
                self.reject_if_given(["push_timeout"], "without --push_to_hub")
        elif not self.hub_model_id and self.output_dir is None:
            raise InputError("--push_to_hub needs a repo; add --hub_model_id owner/name.")
        elif self.save_only_model and self.push_hub_strategy == "checkpoint":
            raise InputError("--save_only_model leaves --push_hub_strategy checkpoint nothing to resume; give one.")
        self._check_validation()
        check_eval_generation(self, has_rows=self.group(ValidationOptions).has_validation_set)

    def with_method_defaults(self) -> Self:
        """Returns a new run's flags with the defaults that depend on its method. Its record holds them for a resume."""
        return self

    def fitted_to(self, devices: int) -> Self:
        """Returns the flags with a step size that the method can take on this many devices."""
        return self

    def peak_learning_rate(self) -> float:
        """Returns `--learning_rate`, or else the tuner's default."""
        return DEFAULT_LEARNING_RATES[self.sft_type] if self.learning_rate is None else self.learning_rate

    def has_projector_flag(self) -> bool:
        """Tells whether one of the projector's own flags asks for it to be trained."""
        return bool(self.tune_mm_mlp_adapter or self.pretrain_mm_mlp_adapter or self.mm_projector_lr is not None)

    def swift_options(self) -> SwiftOptions:
        """Returns the flags that `SwiftMixin` takes."""
        flags = {name: getattr(self, name) for name in option_names(SwiftOptions)}
        return SwiftOptions(**flags, galore_config=self.group(GaLoreOptions).config)

    @override
    def _flags_without_effect(self) -> dict[str, str]:
        validates = self.group(ValidationOptions).has_validation_set or self.eval_trajectories
        idle = [name for name in VALIDATION_SCHEDULE if name in self.given and getattr(self, name) != "no"]
        typed = [] if validates else [self.spellings.get(name, name) for name in idle]
        generates = self.predict_with_generate or self.eval_trajectories
        decoding = [name for name in option_names(DecodingOptions) if name in self.given and not generates]
        unused = dict.fromkeys(typed, accepted.NO_VALIDATION) | dict.fromkeys(decoding, accepted.NO_GENERATION)
        if "stopping_strategy" in self.given and not self.interleave_prob:
            unused["stopping_strategy"] = "without --interleave_prob, an epoch has each row once"
        return super()._flags_without_effect() | unused

    @override
    def _translate(self, given: dict[str, Any]) -> dict[str, Any]:
        if adapter := given.pop("adapters", None):
            if "resume_from_checkpoint" in given:
                raise InputError(
                    "--adapters starts a new run from an adapter, so drop --resume_from_checkpoint. Repeating the "
                    "command continues that run."
                )
            given |= {"resume_from_checkpoint": adapter, "resume_only_model": True}
        if (metric := given.get("metric_for_best_model", "").removeprefix("eval_")) in MS_SWIFT_ROUGES:
            given["metric_for_best_model"] = MS_SWIFT_ROUGES[metric]
            given.setdefault("eval_metrics", ("rouge",))
        if given.get("streaming"):
            workers = ["dataset_num_proc", *(f"dataloader_{name}" for name in STREAM_WORKER_FLAGS)]
            self._set_aside(given, workers, "a stream is read by the training process itself")
            self._set_aside(given, ["stopping_strategy"], "a stream starts each data set over when it ends")
        return super()._translate(given)

    def _check_mix(self) -> None:
        if not self.interleave_prob:
            return
        if len(self.interleave_prob) != len(self.dataset):
            raise InputError(
                f"--interleave_prob has {len(self.interleave_prob)} share(s) for {len(self.dataset)} data set(s); "
                "give one for each name after --dataset."
            )
        if self.group_by_modality_length or self.group(BatchOptions).sampling == "group_by_length":
            raise InputError("--interleave_prob orders the rows itself, so they cannot be grouped by length; give one.")

    def _check_tuner(self) -> None:
        if self.target_regex:
            self.reject_if_given(["lora_target_modules"], "beside --target_regex")
        if self.checkpoint_format == "sharded" and self.sft_type != "full":
            raise InputError(
                "--checkpoint_format sharded is for --sft_type full: an adapter is small, and saved whole."
            )
        check_quantization(self)
        if self.sft_type == "full":
            self.reject_if_given(
                [*option_names(LoraOptions), "lora_lr_ratio", "lora_embedding_lr"], "with --sft_type full"
            )
            if self.quantization_bit:
                raise InputError(
                    "Quantized weights cannot be trained. Use --sft_type lora, or drop --quantization_bit."
                )
            return
        self.reject_if_given(option_names(FreezeOptions), "with --sft_type lora, which freezes the base")
        if self.quantization_bit and self.group(LoraOptions).modifies_base_weights:
            raise InputError(
                f"--init_lora_weights {self.init_lora_weights} rewrites the base's weights, which "
                "--quantization_bit has quantized; give one of the two."
            )

    def _check_vision(self) -> None:
        if self.tune_mm_mlp_adapter:
            unused = [*option_names(TunerOptions, LoraOptions), "lora_lr_ratio", "lora_embedding_lr"]
            self.reject_if_given(unused + ["freeze_vit"] * (not self.freeze_vit), "with --tune_mm_mlp_adapter")
        if self.freeze_aligner and self.has_projector_flag():
            raise InputError(
                "--freeze_aligner true freezes the projector, which another flag trains; drop one of them."
            )
        if self.group_by_modality_length and (self.streaming or self.group(BatchOptions).sampling != "random"):
            raise InputError("--group_by_modality_length orders all rows itself; drop --streaming and other orders.")

    def _check_streaming(self) -> None:
        if not self.streaming:
            self.reject_if_given(["shuffle_buffer_size"], "without --streaming")
            return
        if (self.max_steps or 0) < 1:
            raise InputError("--streaming does not know how many rows there are; add --max_steps.")
        sampling = self.group(BatchOptions).sampling
        if sampling == "group_by_length" or self.dataset_test_ratio:
            raise InputError("--streaming never sees all rows, so it can neither group them by length nor split them.")
        self.reject_if_given(["max_samples"], "with --streaming")
        if sampling == "sequential":
            self.reject_if_given(["shuffle_buffer_size"], "without shuffling")
        unused = [
            "num_train_epochs",
            "dataset_num_proc",
            *["dataloader_num_workers"] * bool(self.dataloader_num_workers),
        ]
        self.reject_if_given(unused, "with --streaming")
        if "epoch" in (self.save_strategy, self.eval_strategy):
            raise InputError("--streaming has no epochs; save and validate by steps.")

    def _check_galore(self) -> None:
        if not self.use_galore:
            self.reject_if_given(option_names(GaLoreOptions)[1:], "without --use_galore")
        elif self.sft_type != "full":
            raise InputError("--use_galore trains the model's own weights; add --sft_type full.")
        elif self.galore_optim_per_parameter:
            reason = "with --galore_optim_per_parameter, which updates during a step's one backward pass"
            self.reject_if_given(["max_grad_norm"] if self.max_grad_norm else [], reason)
            if (self.gradient_accumulation_steps or 1) > 1:
                raise InputError("--galore_optim_per_parameter cannot accumulate; give the whole step as --batch_size.")

    def _check_validation(self) -> None:
        if not self.group(ValidationOptions).has_validation_set:
            self.reject_if_given(["allow_val_overlap"], "without --val_dataset or --dataset_test_ratio")
        settings = [*option_names(EvaluationOptions)[1:], "eval_batch_size"]
        settings = [name for name in settings if getattr(self, name) is not False]
        if self.group(ValidationOptions).has_validation_set or self.eval_trajectories:
            if self.eval_strategy == "no":
                self.reject_if_given(settings, "with --eval_strategy no")
            elif self.eval_strategy == "epoch":
                self.reject_if_given(["eval_steps"], "with --eval_strategy epoch")
            return
        settings = [name for name in settings if name not in VALIDATION_SCHEDULE]
        self.reject_if_given(settings, "without --val_dataset or --dataset_test_ratio")

    def requested_dtypes(self) -> set[str]:
        """Returns the precisions that `--dtype`, `--bf16` and `--fp16` ask for."""
        return {self.dtype, *(name for name in ("bf16", "fp16") if getattr(self, name))} - {"auto"}
