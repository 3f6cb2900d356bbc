"""The model that `infer` or `eval` runs: what it is, and how to load it. torch is imported only to load it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, Self

from ftswift.arguments.base import Arguments
from ftswift.arguments.data import PromptOptions
from ftswift.arguments.evaluation import BASE_MODEL
from ftswift.arguments.inference import SamplingOptions
from ftswift.arguments.model import CONTEXT_FLAGS, LoadOptions, ModelSourceOptions, QuantizationOptions
from ftswift.arguments.option import option_names
from ftswift.arguments.task import Task
from ftswift.data.conversation import Conversation
from ftswift.evaluation.predictions import Prediction, Predictor
from ftswift.models.saved_head import with_saved_head
from ftswift.models.source import ModelSource, locate_model
from ftswift.storage.file_names import is_weights_file
from ftswift.storage.holds import hold_checkpoint
from ftswift.storage.lookup import Checkpoint
from ftswift.utils.errors import InputError
from ftswift.utils.hubs import is_repo_reference

if TYPE_CHECKING:
    from ftswift.generation.generator import Generator
    from ftswift.generation.loading import LoadedModel

ANSWER_FLAGS = (*option_names(LoadOptions, QuantizationOptions, PromptOptions, SamplingOptions), "max_pixels")
"""With the model and the rows, these decide the answers."""


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """An open checkpoint, or else `--model`, with the flags that say how to run it."""

    args: Arguments
    given: ModelSourceOptions
    checkpoint: Checkpoint | None = None
    location: str | None = None
    """How the user named the checkpoint."""
    as_saved: bool = False
    """Whether the rows are those that a run saved, which have their system prompts already."""

    @classmethod
    def from_arguments(cls, args: Arguments, checkpoint: Checkpoint | None, *, as_saved: bool = False) -> Self:
        """Returns the model that `--ckpt_dir` and `--model` name."""
        given = args.group(ModelSourceOptions)
        return cls(args=args, given=given, checkpoint=checkpoint, location=args.ckpt_dir, as_saved=as_saved)

    def other_checkpoint(self, checkpoint: Checkpoint, location: str) -> Self:
        """Returns another checkpoint under the same flags. `--model` replaces its base only if both had the same."""
        records = [each.record for each in (self.checkpoint, checkpoint) if each and each.is_adapter and each.record]
        shares_base = len(records) == 2 and len({PurePath(record.base_model.name).name for record in records}) == 1
        given = self.given if shares_base else replace(self.given, model=None, model_revision=None)
        if checkpoint.is_adapter and not shares_base:
            advice = f"Merge it first: ftswift export --ckpt_dir {location} --model FOLDER --merge_lora true."
            _require_local_base(checkpoint, location, advice)
        return replace(self, given=given, checkpoint=checkpoint, location=location)

    def base_model(self) -> Self:
        """Returns the model that the checkpoint was trained from, to be prompted and loaded as the checkpoint is."""
        assert self.checkpoint is not None
        checkpoint, record = self.checkpoint, self.checkpoint.record
        flags: dict[str, Any] = {"system": self.system}
        if checkpoint.is_adapter:
            given = checkpoint.weights_source(self.given)
            flags |= asdict(self.quantization)
        elif record is not None:
            _require_local_base(checkpoint, BASE_MODEL, "Give that folder as the baseline.")
            given = record.base_model.as_options(trust_remote_code=self.given.trust_remote_code)
        else:
            raise InputError(f"--baseline {BASE_MODEL}: {checkpoint.folder} does not name its base. Name that model.")
        if record is not None:
            flags |= {"template_type": record.template_type, "max_pixels": record.image_settings().max_pixels}
            flags |= {"enable_thinking": record.enable_thinking}
        return replace(self, args=self.args.with_defaults(flags), given=given, checkpoint=None, location=None)

    @property
    def system(self) -> str | None:
        """The system prompt for the rows that have none."""
        inherits = self.args.system is None and not self.as_saved
        return self.checkpoint.system if self.checkpoint and inherits else self.args.system

    @cached_property
    def source(self) -> ModelSource:
        """The full model's files: the checkpoint's own, or its base's."""
        source = locate_model(self.checkpoint.weights_source(self.given) if self.checkpoint else self.given)
        return with_saved_head(source, self.checkpoint)

    @property
    def task(self) -> Task:
        """How to read its rows: as a classifier's, or as the preference data that its run saved."""
        if self.source.head is not None:
            return Task.for_head(self.source.head)
        record = self.checkpoint.record if self.checkpoint and self.as_saved else None
        return Task.of(record.flags) if record else Task()

    def to_prediction(self, row: Conversation) -> Prediction:
        """Returns a row as this model is asked it, with its reference if it has one."""
        if self.source.head is not None:
            return Prediction.for_classifier(row)
        asked = Prediction.from_conversation(replace(row, rejected=None), needs_answer=False)
        return Prediction(asked.question, "") if row.extras.get("label") is False else asked

    @cached_property
    def description(self) -> dict[str, Any]:
        """What a result says of the model. Ask while the checkpoint is held."""
        checkpoint, base = self.checkpoint, self.source.identity
        if checkpoint is None:
            return {"checkpoint": None, "step": None, "run_id": None, "weights": None, "base_model": asdict(base)}
        record, is_on_hub = checkpoint.record, is_repo_reference(self.location or "")
        return {
            "checkpoint": self.location if is_on_hub else str(checkpoint.folder.resolve()),
            "step": checkpoint.step,
            "run_id": record.run_id if record else None,
            "weights": checkpoint.hash_weights(),
            "base_model": asdict(base if checkpoint.is_adapter or record is None else record.base_model),
        }

    @property
    def settings(self) -> dict[str, Any]:
        """The flags that decide its answers."""
        flags = {name: getattr(self.args, name) for name in ANSWER_FLAGS} | asdict(self.quantization)
        return flags | {name: getattr(self.source, name) for name in CONTEXT_FLAGS}

    def fingerprint(self) -> Any:
        """Returns a value that changes with the model or its settings. A local base is too large to hash for it."""
        files = [] if self.source.identity.hub else sorted(self.source.folder.iterdir())
        stamps = [(file.name, file.stat().st_mtime_ns) for file in files if is_weights_file(file.name)]
        return self.description, stamps, self.settings, self.as_saved, "max_new_tokens" in self.args.given

    def load_predictor(
        self, questions: Sequence[Conversation], images: Sequence[str] = (), *, scores: bool
    ) -> Predictor:
        """Loads the model for `infer`, or with `scores` for `eval`. `questions` are checked before the weights load."""
        if (head := self.source.head) is not None:
            unused = [name for name in option_names(SamplingOptions) if name != "seed"]
            self.args.reject_if_given([*unused, "images", "fast_path", "skip_loss_eval"], "on a classifier")
            loaded = self.load()

            from ftswift.evaluation.scoring import ScoringPredictor

            return ScoringPredictor(loaded, head, skip_bad_rows=self.args.skip_bad_rows)
        generator = self.load_generator(questions, images)

        from ftswift.evaluation.generative import GenerativePredictor

        record = self.checkpoint.record if self.checkpoint else None
        return GenerativePredictor(generator, self.args, record.flags if record else {}, scores=scores)

    def load_generator(self, questions: Sequence[Conversation] = (), images: Sequence[str] = ()) -> "Generator":
        """Loads the model as a generator. `images` go with every question."""
        loaded = self.load(questions, images)

        from ftswift.generation.loading import make_generator

        return make_generator(loaded, self.args.group(SamplingOptions), images=images)

    def load(self, questions: Sequence[Conversation] = (), images: Sequence[str] = ()) -> "LoadedModel":
        """Loads the weights, once `questions` have been checked."""
        args, quantization = self.args, self.quantization
        with hold_checkpoint(self.source.folder):  # --model may name a live run's checkpoint too
            from ftswift.generation.loading import load_for_inference

            return load_for_inference(
                self.source,
                self.checkpoint,
                args.group(LoadOptions),
                quantization,
                args.group(PromptOptions),
                max_pixels=args.max_pixels,
                images=images,
                questions=questions,
                as_saved=self.as_saved,
            )

    @cached_property
    def quantization(self) -> QuantizationOptions:
        """The flags' quantization, or else the one that an adapter was trained on."""
        given = self.args.group(QuantizationOptions)
        if self.checkpoint is None:
            return given
        return self.checkpoint.quantization(given, base_is_quantized=bool(self.source.bitsandbytes_bits))


def _require_local_base(checkpoint: Checkpoint, baseline: str, advice: str) -> None:
    """The usual error advises `--model`, which does not reach this baseline."""
    base = checkpoint.record.base_model if checkpoint.record else None
    if base and base.hub is None and not Path(base.name).is_dir():
        raise InputError(f"--baseline {baseline} needs the base model {base.name}, which is not here. {advice}")
