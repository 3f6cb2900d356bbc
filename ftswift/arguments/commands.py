"""The arguments of each command. Their keywords are the command's flags."""

from ftswift.arguments import declined
from ftswift.arguments.base import Arguments
from ftswift.arguments.data import (
    DatasetOptions,
    LabelOptions,
    LengthOptions,
    OverlapOptions,
    PreviewOptions,
    PromptOptions,
    ReadingOptions,
    TokenizingOptions,
    ValidationOptions,
)
from ftswift.arguments.export import MergeOptions, ResultOptions
from ftswift.arguments.hub import PushOptions, RepoOptions, TokenOptions, WaitingOptions
from ftswift.arguments.inference import CheckpointOptions, QuestionOptions, SamplingOptions
from ftswift.arguments.model import (
    LoadOptions,
    QuantizationOptions,
    SourceOptions,
)
from ftswift.arguments.option import names_in
from ftswift.arguments.rules import check_quantization, check_sampling
from ftswift.arguments.saving import ListingOptions
from ftswift.arguments.train import TrainArguments
from ftswift.arguments.vision import PixelOptions, ShownImageOptions
from ftswift.utils.errors import InputError


class SftArguments(TrainArguments):
    """The arguments of `sft_main`: `SftArguments(model=..., dataset=[...], sft_type="lora")`."""

    _declined = declined.SFT


class InferArguments(Arguments):
    """What `infer_main` takes: `InferArguments(ckpt_dir=..., prompt=...)`."""

    _groups = (
        CheckpointOptions,
        SourceOptions,
        LoadOptions,
        QuantizationOptions,
        QuestionOptions,
        ShownImageOptions,
        PixelOptions,
        ReadingOptions,
        PromptOptions,
        SamplingOptions,
    )
    _declined = declined.INFER

    def _check(self) -> None:
        check_quantization(self)
        if not self.ckpt_dir and not self.model:
            raise InputError("Name what should answer: --ckpt_dir for a run or checkpoint, or --model.")
        if self.load_dataset_config and not self.ckpt_dir:
            raise InputError("--load_dataset_config needs the run that saved the rows; add --ckpt_dir.")
        if not self.group(QuestionOptions).from_file:
            self.reject_if_given(["result_path", "max_batch_size"], "without --val_dataset")
        else:
            self.reject_if_given(["images"], "on a file, whose rows name their own")
        if not self.val_dataset:
            self.reject_if_given(names_in(ReadingOptions), "without --val_dataset")
        check_sampling(self)


class ExportArguments(Arguments):
    """What `export_main` takes: `ExportArguments(ckpt_dir=..., merge_lora=True)`."""

    _groups = (
        CheckpointOptions,
        MergeOptions,
        ResultOptions,
        SourceOptions,
        QuantizationOptions,
        PushOptions,
        RepoOptions,
        WaitingOptions,
        TokenOptions,
    )
    _declined = declined.EXPORT

    def _check(self) -> None:
        if not self.ckpt_dir:
            raise InputError("--ckpt_dir is missing; name a checkpoint or a run's folder.")
        if not self.push_to_hub:
            self.reject_if_given(["hub_model_id", *names_in(RepoOptions, WaitingOptions)], "without --push_to_hub")
        elif not self.hub_model_id and self.output_dir is None:
            raise InputError("--push_to_hub needs a repo; add --hub_model_id owner/name.")
        check_quantization(self)
        if not self._writes():
            if not self.push_to_hub:
                raise InputError("There is nothing to export; add --merge_lora true, --to_gguf or --push_to_hub true.")
            self._refuse_merging_flags("without --merge_lora")
            self.reject_if_given(
                ["output_dir", "overwrite_output_dir", "model", "model_revision"], "without --merge_lora"
            )

    def _writes(self) -> bool:
        return bool(self.merge_lora or self.to_gguf or self.to_ollama)

    def _refuse_merging_flags(self, reason: str) -> None:
        self.reject_if_given(names_in(MergeOptions, QuantizationOptions)[1:], reason)


class DataArguments(Arguments):
    _groups = (
        *(DatasetOptions, ReadingOptions, TokenizingOptions, ValidationOptions, OverlapOptions),
        *(SourceOptions, PromptOptions, LabelOptions, LengthOptions, PixelOptions, PreviewOptions),
    )
    _positional = ("dataset", "FILE...")

    def _check(self) -> None:
        if not self.dataset:
            raise InputError("Name the file to show, before any flag: ftswift data FILE.")
        if not self.val_dataset:
            self.reject_if_given(["allow_val_overlap"], "without --val_dataset")
        if not self.model:
            needing_model = names_in(SourceOptions, TokenizingOptions, LabelOptions, LengthOptions, PreviewOptions)
            self.reject_if_given([*needing_model, "template_type", "enable_thinking", "max_pixels"], "without --model")


class CheckpointsArguments(Arguments):
    _groups = (ListingOptions,)
    _positional = ("ckpt_dir", "DIR")

    def _check(self) -> None:
        if not self.ckpt_dir:
            raise InputError("Name a run's folder or a checkpoint: ftswift checkpoints DIR.")
