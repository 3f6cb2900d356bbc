"""Reading and checking a run's input, before torch is imported or any weights load."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ftswift.arguments.data import ReaderOptions
from ftswift.arguments.evaluation import MetricOptions
from ftswift.arguments.train import TrainArguments
from ftswift.checkpoint.resume.inherited import InheritedState
from ftswift.data.conversation_reader import ConversationReader
from ftswift.data.dataset_splits import DatasetSplits
from ftswift.data.readers.sources import parse_spec
from ftswift.evaluation.evaluator import GenerationEvaluator
from ftswift.evaluation.trajectories import read_trajectories
from ftswift.models.source import ModelSource
from ftswift.run.recipe import Recipe
from ftswift.utils.errors import InputError
from ftswift.utils.text_files import read_text
from ftswift_backends.choice import Engine


@dataclass(frozen=True, kw_only=True)
class RunInputs:
    """A run's flags, rows and model, all of which have proved good."""

    recipe: Recipe
    args: TrainArguments
    engine: Engine
    rows: DatasetSplits
    new_tokens: Sequence[str]
    source: ModelSource
    evaluator: GenerationEvaluator | None
    inherited: InheritedState
    resume_notes: Sequence[str] = ()
    """What a resume says of its flags, once nothing is left to refuse."""


def build_evaluator(args: TrainArguments, rows: DatasetSplits) -> GenerationEvaluator | None:
    """Returns what scores generated answers during validation, if the flags ask for any."""
    if not (args.predict_with_generate or args.eval_trajectories):
        return None
    steps = read_trajectories(args.eval_trajectories, ConversationReader(args.group(ReaderOptions), args.system))
    return GenerationEvaluator(args.group(MetricOptions), rows.validation if args.predict_with_generate else {}, steps)


def input_paths(args: TrainArguments) -> list[Path]:
    """Returns the files and folders that the run reads, which `--overwrite_output_dir` must not delete."""
    named = [Path(name).expanduser() for name in (args.model, *args.additional_saved_files)]
    flags = args.to_dict()
    others = [flags.get(name) for name in ("ref_model", "ref_adapters", "teacher_model", "teacher_adapters")]
    for name in filter(None, [*others, *flags.get("reward_model", ()), args.pretrain_mm_mlp_adapter]):
        path = Path(name).expanduser()
        named += [path, *path.glob("checkpoint-*")]  # a run stands for one of its checkpoints
    return named + [parse_spec(spec)[0] for spec in args.dataset + args.val_dataset + args.eval_trajectories]


def read_new_tokens(given: Sequence[str]) -> list[str]:
    """Returns the tokens of `--new_special_tokens`, each of whose words is a token or a .txt file of them."""
    tokens = [
        token
        for word in given
        for token in (read_text(Path(word)).split() if word.lower().endswith(".txt") else [word])
    ]
    if given and not (tokens and all(token.strip() for token in tokens)):
        raise InputError("--new_special_tokens has an empty token or file; give tokens such as '<tool>'.")
    if joined := next((token for token in tokens if ">,<" in token), None):
        raise InputError(f"--new_special_tokens {joined!r} would be one token; put spaces between them, not commas.")
    return [*dict.fromkeys(tokens)]
