"""Sets up the sampler, rewards and teacher of a run that learns from its own samples."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState

from ftswift.arguments.base import Arguments
from ftswift.arguments.data import PromptOptions
from ftswift.arguments.inference import DecodingOptions, SamplingOptions
from ftswift.arguments.model import LoadOptions, ModelSourceOptions, QuantizationOptions
from ftswift.arguments.online import GrpoOptions
from ftswift.data.conversation import Conversation
from ftswift.data.formats.prompts import SOLUTION
from ftswift.data.formats.values import quoted
from ftswift.data.pipeline import PreparedData
from ftswift.data.templates.prompt_examples import ROW
from ftswift.evaluation.scoring import ScoringPredictor
from ftswift.generation.loading import load_for_inference
from ftswift.models.saved_head import with_saved_head
from ftswift.models.source import ModelSource
from ftswift.objectives.gkd import GkdObjective
from ftswift.objectives.grpo import GrpoObjective
from ftswift.rollouts.groups import GroupSampler
from ftswift.rollouts.rewards import Rewards
from ftswift.rollouts.rollout import Rollout
from ftswift.rollouts.sampler import Sampler
from ftswift.rollouts.vllm_server import VllmServer
from ftswift.run.context import RunContext
from ftswift.run.frozen_model import FrozenModel, OpenModel, locate_other_model, pin_weights
from ftswift.run.inputs import RunInputs
from ftswift.run.reference_model import ReferenceSetup, named_reference
from ftswift.storage.file_names import VLLM_FOLDER
from ftswift.storage.lookup import open_checkpoint
from ftswift.trainer.callbacks.rollout_log import CompletionsLog, RolloutWarnings
from ftswift.trainer.teacher import FrozenTeacher
from ftswift.utils.errors import FtswiftError, InputError
from ftswift.utils.hubs import is_repo_reference

logger = logging.getLogger(__name__)

REWARD_MODEL_ROWS = 8


def check_data(objective: GrpoObjective | GkdObjective, inputs: RunInputs, data: PreparedData) -> None:
    """Refuses rows or a model that cannot be sampled from, and tries the reward functions on a row."""
    args = inputs.args
    method, preprocessor, rows = f"--rlhf_type {args.rlhf_type}", data.preprocessor, data.rows.all_rows
    if preprocessor.config.is_encoder_decoder:
        raise InputError(f"{method} needs a causal language model, and this is an encoder-decoder.")
    if (limit := preprocessor.position_limit) and data.longest_example >= limit:
        raise InputError(f"A row fills the model's {limit} positions; lower --max_length to leave room for an answer.")
    if rows.metadata("is_text").any():
        raise InputError(f"{method} needs questions, and these rows are plain text. Add --columns text=question.")
    text_only = {
        method: args.rlhf_type == "gkd",
        "--vllm_server_base_url": args.vllm_server_base_url,
        "--reward_model": args.reward_model,
    }
    if (what := next(filter(text_only.get, text_only), None)) and rows.metadata("has_images").any():
        raise InputError(f"{what} takes only text, and these rows have images. Leave those rows out.")
    if isinstance(objective, GrpoObjective):
        has_base_as_reference = args.beta and not (args.ref_model or args.ref_adapters or inputs.inherited.parent)
        if (
            has_base_as_reference
            and args.sft_type != "lora"
            and len(preprocessor.tokenizer) > preprocessor.known_tokens
        ):
            raise InputError(
                "The reference lacks the run's new tokens. Add them by ftswift sft first, or give --beta 0."
            )
        if objective.rewards.needs_solutions:
            _require_solutions(data)
        objective.rewards.trainer_state = TrainerState(max_steps=1)
        objective.rewards.try_on(_trial_rollout(data))
    else:
        _teacher(args).check(inputs, data)


def other_models(inputs: RunInputs) -> list[ModelSource]:
    """Returns the teacher, reward models and reference that stay in memory beside the model in training."""
    args = inputs.args
    sources = [source for source, _ in _reward_models(args)]
    has_own_weights = args.sft_type != "lora" or args.ref_adapters or args.ref_model not in (None, args.model)
    if args.rlhf_type == "gkd" or (args.beta and has_own_weights):
        model = _teacher(args) if args.rlhf_type == "gkd" else named_reference(args)
        with model.open(inputs) as (source, _):
            sources.append(source)
    return sources


def set_up_grpo(objective: GrpoObjective, run: RunContext) -> list[Any]:
    """Gives the objective its reward models, sampler and reference, and returns the run's callbacks."""
    args, ranks, rewards = run.inputs.args, run.backend.ranks, objective.rewards
    sampler = _build_sampler(run)
    pin_weights(run, "reward_models", _reward_models(args))
    for name in args.reward_model:
        with run.backend.loading_unsharded(run.training_args):
            predictor = ranks.main_process_first(partial(_load_reward_model, name, run))
        rewards.add(Path(name).name, partial(_score_with_model, predictor))
    if args.reward_model:
        rewards.try_on(_trial_rollout(run.data))
    options, examples = args.group(GrpoOptions), run.data.examples
    objective.groups = GroupSampler(options=options, sampler=sampler, rewards=rewards, ranks=ranks, examples=examples)
    objective.collate = run.collate
    if args.beta:
        objective.reference = ReferenceSetup(run, objective.temperature).frozen()
    log = _completions_log(run, lambda: () if objective.iteration else objective.rollouts)
    return [_FollowTraining(sampler.server, rewards), RolloutWarnings(), *log]


def set_up_gkd(objective: GkdObjective, run: RunContext) -> list[Any]:
    """Gives the objective its teacher and sampler, and returns the run's callbacks."""
    objective.sampler, objective.collate = _build_sampler(run), run.collate
    teacher = _teacher(run.inputs.args)
    teacher.pin(run)
    objective.teacher = FrozenTeacher(teacher.load(run), run.autocast)
    log = _completions_log(run, lambda: list(chain.from_iterable(run.backend.ranks.all_gather(objective.rollouts))))
    return [_FollowTraining(objective.sampler.server, None), *log]


def _teacher(args: Arguments) -> FrozenModel:
    folder = Path(args.teacher_model or "").expanduser()
    if not args.teacher_adapters and folder.is_dir() and not (folder / "config.json").exists():  # a run or an adapter
        args.reject_if_given(["teacher_model_revision"], "on a folder")
        return FrozenModel("teacher", None, None, args.teacher_model, "--teacher_model")
    return FrozenModel(
        "teacher", args.teacher_model, args.teacher_model_revision, args.teacher_adapters, "--teacher_adapters"
    )


def _build_sampler(run: RunContext) -> Sampler:
    args, preprocessor, server = run.inputs.args, run.data.preprocessor, None
    if args.vllm_server_base_url:
        server = VllmServer(
            args.vllm_server_base_url, args.vllm_server_timeout, run.folder / VLLM_FOLDER, run.backend.ranks
        )
        run.backend.ranks.on_main_process(server.check)
    decoding = asdict(args.group(DecodingOptions))
    sampling = SamplingOptions(**decoding, max_new_tokens=args.max_completion_length, seed=args.seed)
    return Sampler(preprocessor=preprocessor, sampling=sampling, batch_size=args.sampling_batch_size, server=server)


def _require_solutions(data: PreparedData) -> None:
    for examples in (data.examples, *data.validation.values()):
        for row in (examples[index]["columns"][ROW] for index in range(len(examples))):
            if row.get(SOLUTION) is None or not str(row[SOLUTION]).strip():
                raise InputError(
                    f'The row {quoted(str(row["messages"][-1]["content"]))} has no "{SOLUTION}" to check answers '
                    f"against. Fill it in, or name your column, as in --columns YOURS={SOLUTION}."
                )


def _trial_rollout(data: PreparedData) -> Rollout:
    """Answers the first prompt with its solution."""
    prompt = data.examples[0]
    blank = Rollout(prompt=prompt, group=0, generation=0, ids=[0], text="", is_truncated=False, sampler_logps=[])
    return replace(blank, text=str(blank.row.get(SOLUTION, "An answer.")))


def _completions_log(run: RunContext, new_rollouts: Callable[[], Sequence[Rollout]]) -> list[CompletionsLog]:
    return [CompletionsLog(new_rollouts, run.data.preprocessor.tokenizer.decode)] * run.inputs.args.log_completions


def _reward_models(args: Arguments) -> Iterator[OpenModel]:
    """Yields each while its checkpoint is held."""
    for name in args.reward_model:
        with _open_reward_model(name, args) as opened:
            yield opened


@contextmanager
def _open_reward_model(name: str, args: Arguments) -> Iterator[OpenModel]:
    given = ModelSourceOptions(trust_remote_code=args.trust_remote_code)
    may_be_run = is_repo_reference(name) or Path(name).expanduser().is_dir()
    with open_checkpoint(name, "--reward_model") if may_be_run else nullcontext() as checkpoint:
        options = checkpoint.weights_source(given) if checkpoint else replace(given, model=name, use_hf=args.use_hf)
        source = with_saved_head(locate_other_model(options, "reward model"), checkpoint)
        if source.head is None or source.head.num_labels != 1:
            raise InputError(f"--reward_model {name} is no classifier with one score. Train one with ftswift rm.")
        yield source, checkpoint


def _load_reward_model(name: str, run: RunContext) -> ScoringPredictor:
    with _open_reward_model(name, run.inputs.args) as (source, checkpoint):
        assert source.head is not None
        quantization = QuantizationOptions()
        if checkpoint:
            quantization = checkpoint.quantization(quantization, base_is_quantized=bool(source.bitsandbytes_bits))
        load = LoadOptions(dtype=run.dtype, device_map=str(run.backend.device))
        loaded = load_for_inference(source, checkpoint, load, quantization, PromptOptions())
    return ScoringPredictor(loaded, source.head, skip_bad_rows=True)


def _score_with_model(predictor: ScoringPredictor, rollouts: Sequence[Rollout]) -> list[float | None]:
    """A completion that the model cannot read, such as one with a turn mark in it, gets no score."""
    scores: list[float | None] = []
    for start in range(0, len(rollouts), REWARD_MODEL_ROWS):
        conversations = [
            Conversation(
                (*each.row["messages"], {"role": "assistant", "content": each.text}), "", each.row.get("tools", ())
            )
            for each in rollouts[start : start + REWARD_MODEL_ROWS]
        ]
        scores += predictor.score_each(conversations)
    return scores


@dataclass(eq=False)
class _FollowTraining(TrainerCallback):
    """Keeps the rewards and the server in step with the Trainer."""

    server: VllmServer | None
    rewards: Rewards | None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.rewards is not None:
            self.rewards.trainer_state = state

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.server is not None:
            self.server.is_stale = True

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.server is not None and state.is_world_process_zero:
            try:
                self.server.unload()
            except FtswiftError as error:
                logger.warning("The last adapter stays loaded. %s", error)
