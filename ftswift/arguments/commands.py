"""The arguments of `sft`, `infer`, `export`, `data` and `checkpoints`. Their keywords are the commands' flags."""

from pathlib import Path
from typing import Any

from typing_extensions import override

from ftswift.arguments import accepted, unsupported
from ftswift.arguments.base import Arguments
from ftswift.arguments.data import (
    DatasetOptions,
    LabelOptions,
    LengthOptions,
    OverlapOptions,
    PreviewOptions,
    PromptOptions,
    ReaderOptions,
    RowExportOptions,
    TokenizerWorkerOptions,
    ValidationOptions,
)
from ftswift.arguments.evaluation import EvalGenerationOptions
from ftswift.arguments.export import ExportOutputOptions, MergeOptions
from ftswift.arguments.hub import HubTokenOptions, PushOptions, PushTimeoutOptions, RepoOptions
from ftswift.arguments.inference import CheckpointOptions, InferInputOptions, SamplingOptions
from ftswift.arguments.model import (
    CONTEXT_FLAGS,
    LoadOptions,
    ModelSourceOptions,
    QuantizationOptions,
)
from ftswift.arguments.option import option_names
from ftswift.arguments.saving import CheckpointListOptions
from ftswift.arguments.shared_checks import check_quantization
from ftswift.arguments.task import ClassifierOptions, PreferenceDataOptions, SftLossOptions
from ftswift.arguments.train import TrainArguments
from ftswift.arguments.vision import InputImageOptions, PixelOptions
from ftswift.utils.errors import InputError
from ftswift.utils.hubs import HUB_ID, translate_hub_errors
from ftswift_hub import choose_hub


class SftArguments(TrainArguments):
    """The arguments of `sft_main`: `SftArguments(model=..., dataset=[...], sft_type="lora")`."""

    option_groups = (*TrainArguments.option_groups, SftLossOptions, ClassifierOptions)
    unsupported_flags = unsupported.SFT

    @override
    def check_all(self) -> None:
        super().check_all()
        self.group(ClassifierOptions).check()
        if self.task_type == "seq_cls":
            generating = option_names(LabelOptions, SftLossOptions, EvalGenerationOptions)
            self.reject_if_given([*generating, "save_eos_token"], "on a classifier, which generates nothing")


class InferArguments(Arguments):
    """The arguments of `infer_main`: `InferArguments(ckpt_dir=..., prompt=...)`."""

    option_groups = (
        CheckpointOptions,
        ModelSourceOptions,
        LoadOptions,
        QuantizationOptions,
        InferInputOptions,
        InputImageOptions,
        PixelOptions,
        ReaderOptions,
        PromptOptions,
        SamplingOptions,
    )
    unsupported_flags, accepted_flags = unsupported.INFER, accepted.INFER

    @override
    def _translate(self, given: dict[str, Any]) -> dict[str, Any]:
        return super()._translate(_with_model_as_checkpoint(given) if given.get("load_dataset_config") else given)

    @override
    def check(self) -> None:
        check_quantization(self)
        if not self.ckpt_dir and not self.model:
            raise InputError("Name the model: --ckpt_dir for a run or checkpoint, or --model.")
        if self.load_dataset_config and not self.ckpt_dir:
            raise InputError("--load_dataset_config needs the run that saved the rows; add --ckpt_dir.")
        if not self.group(InferInputOptions).from_file:
            self.reject_if_given(["result_path", "max_batch_size"], "without --val_dataset")
        else:
            self.reject_if_given(["images"], "on a file, whose rows name their own")
        if not self.val_dataset:
            self.reject_if_given(option_names(ReaderOptions), "without --val_dataset")


class ExportArguments(Arguments):
    """The arguments of `export_main`: `ExportArguments(ckpt_dir=..., merge_lora=True)`."""

    option_groups = (
        CheckpointOptions,
        MergeOptions,
        ExportOutputOptions,
        ModelSourceOptions,
        QuantizationOptions,
        PushOptions,
        RepoOptions,
        PushTimeoutOptions,
        HubTokenOptions,
    )
    unsupported_flags, accepted_flags = unsupported.EXPORT, accepted.EXPORT

    @override
    def _translate(self, given: dict[str, Any]) -> dict[str, Any]:
        return super()._translate(_with_model_as_checkpoint(given))

    @override
    def check(self) -> None:
        if not self.ckpt_dir:
            raise InputError("--ckpt_dir is missing; name a checkpoint or a run's folder.")
        if not self.push_to_hub:
            self.reject_if_given(
                ["hub_model_id", *option_names(RepoOptions, PushTimeoutOptions)], "without --push_to_hub"
            )
        elif not self.hub_model_id and self.output_dir is None:
            raise InputError("--push_to_hub needs a repo; add --hub_model_id owner/name.")
        check_quantization(self)
        if self.quant_method and not self.quantization_bit:
            raise InputError("--quant_method bnb does not say how far; add --quant_bits 4 or 8.")
        if not self.writes_files():
            if not self.push_to_hub:
                raise InputError(
                    "There is nothing to export; add --merge_lora true, --to_hf, --to_gguf or --push_to_hub true."
                )
            self.reject_merge_flags("without --merge_lora")
            self.reject_if_given(
                ["output_dir", "overwrite_output_dir", "model", "model_revision"], "without --merge_lora"
            )

    def writes_files(self) -> bool:
        """Says whether the export writes a folder, and does not just push the checkpoint."""
        return bool(self.merge_lora or self.to_hf or self.to_gguf or self.to_ollama or self.quant_method)

    def reject_merge_flags(self, reason: str) -> None:
        """Raises if a flag that only affects a merge was given."""
        names = {*option_names(MergeOptions, QuantizationOptions)[1:], *CONTEXT_FLAGS}
        names -= {"dtype", "max_shard_size", *option_names(QuantizationOptions)} if self.quant_method else set()
        self.reject_if_given(sorted(names), reason)


class RowExportArguments(Arguments):
    """The arguments of `ftswift export --to_cached_dataset true`."""

    option_groups = (DatasetOptions, ReaderOptions, ValidationOptions, OverlapOptions, RowExportOptions)
    unsupported_flags, accepted_flags = unsupported.ROW_EXPORT, accepted.ROW_EXPORT

    @override
    def check(self) -> None:
        if not (self.to_cached_dataset and self.dataset and self.output_dir):
            raise InputError("To export rows, give --to_cached_dataset true, --dataset and --output_dir.")


class DataArguments(Arguments):
    """The arguments of `ftswift data`."""

    option_groups = (
        *(DatasetOptions, ReaderOptions, TokenizerWorkerOptions, ValidationOptions, OverlapOptions),
        *(ModelSourceOptions, PromptOptions, LabelOptions, LengthOptions, PixelOptions, PreviewOptions),
        *(PreferenceDataOptions, ClassifierOptions),
    )
    positional = ("dataset", "FILE...")

    @override
    def check(self) -> None:
        if not self.dataset:
            raise InputError("Name the file to show, before any flag: ftswift data FILE.")
        self.group(ClassifierOptions).check()
        if self.rlhf_type:
            self.reject_if_given(option_names(ClassifierOptions), "beside --rlhf_type")
        if not self.val_dataset:
            self.reject_if_given(["allow_val_overlap"], "without --val_dataset")
        if not self.model:
            needing_model = option_names(
                ModelSourceOptions, TokenizerWorkerOptions, LabelOptions, LengthOptions, PreviewOptions
            )
            self.reject_if_given([*needing_model, "template_type", "enable_thinking", "max_pixels"], "without --model")


class CheckpointsArguments(Arguments):
    """The arguments of `ftswift checkpoints`."""

    option_groups = (CheckpointListOptions,)
    positional = ("ckpt_dir", "DIR")

    @override
    def check(self) -> None:
        if not self.ckpt_dir:
            raise InputError("Name a run's folder or a checkpoint: ftswift checkpoints DIR.")


def _with_model_as_checkpoint(given: dict[str, Any]) -> dict[str, Any]:
    """ms-swift names a full checkpoint with `--model`."""
    if "ckpt_dir" in given or "model" not in given:
        return given
    name = given.pop("model")
    if HUB_ID.fullmatch(name) and not Path(name.partition("/")[0]).exists():
        with translate_hub_errors():
            name = f"{choose_hub(given.get('use_hf')) or 'ms'}:{name}"
    return given | {"ckpt_dir": name}
