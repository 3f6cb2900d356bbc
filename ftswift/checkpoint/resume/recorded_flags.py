"""Completing a resumed run's flags from its record: each flag that is not given is the run's own."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from ftswift.arguments.backend import BackendOptions
from ftswift.arguments.dataset_values import InMemoryRows
from ftswift.arguments.hub import PushOptions, PushStrategyOptions, RepoOptions
from ftswift.arguments.model import CONTEXT_FLAGS, ModelSourceOptions
from ftswift.arguments.option import Resume, option_names
from ftswift.arguments.saving import SaveOptions
from ftswift.arguments.train import TrainArguments
from ftswift.checkpoint.resume.flag_checks import WEIGHTS_ONLY_ADVICE, changes_method, format_value
from ftswift.checkpoint.resume.resume_point import AUTO, existing_resume_folder, warm_start_folder
from ftswift.checkpoint.run_folder import choose_run_folder
from ftswift.storage.checkpoint_links import follow_checkpoint_link
from ftswift.storage.checkpoint_list import list_checkpoints
from ftswift.storage.file_names import ADAPTER_CONFIG, RECORD_FILE
from ftswift.storage.foreign_adapters import read_lora_shape
from ftswift.storage.hub_checkpoints import fetch_checkpoint, fetch_model
from ftswift.storage.lookup import try_read_record
from ftswift.storage.run_record import RunRecord
from ftswift.utils.errors import InputError
from ftswift.utils.hubs import is_repo_reference
from ftswift_backends.choice import is_engine_installed
from ftswift_hub.origin import find_origin

ENGINE_FLAGS = (*(name for name in option_names(BackendOptions) if name != "local_rank"), "use_cpu", "device_map")
# A record on a hub may be a stranger's, so it chooses nothing that is sent anywhere or imported.
UNTRUSTED_FLAGS = (
    *option_names(PushOptions, RepoOptions, PushStrategyOptions),
    "additional_saved_files",
    "report_to",
    "external_plugins",
    "vllm_server_base_url",
)
# Giving one of a group replaces the run's choice of any of them.
ALTERNATIVE_FLAGS = (
    ("num_train_epochs", "max_steps"),
    ("warmup_ratio", "warmup_steps"),
    ("dtype", "bf16", "fp16"),
    ("val_dataset", "dataset_test_ratio"),
    ("train_sampler_random", "group_by_length", "train_sampling_strategy"),
)


def with_link_followed(given: TrainArguments) -> TrainArguments:
    """Returns the flags with a run's `last` or `best` link to resume replaced by the checkpoint's own path."""
    request = given.resume_from_checkpoint
    return given.replace(resume_from_checkpoint=follow_checkpoint_link(request)) if request else given


def find_record(given: TrainArguments) -> RunRecord | None:
    """Returns the record of the run that `--resume_from_checkpoint` names. Nothing is locked or verified yet."""
    request, only_model = given.resume_from_checkpoint, given.resume_only_model
    if not request or (request == AUTO and (only_model or not (given.output_dir or given.model))):
        return None
    if is_repo_reference(request):
        return without_untrusted_flags(
            RunRecord.read(fetch_model(request) if only_model else fetch_checkpoint(request))
        )
    if only_model and (own := _earlier_attempt(given)) and not Path(request).expanduser().is_dir():
        return own  # its own saves have since pushed the parent out
    if only_model:
        return try_read_record(warm_start_folder(request))
    if request == AUTO:
        folder = choose_run_folder(given.group(SaveOptions), given.model or "", only_model=False)
    else:
        folder = existing_resume_folder(request)
    checkpoints = reversed(list_checkpoints(folder))
    intact = (saved.folder for saved in checkpoints if saved.has_intact_file(RECORD_FILE))
    record = try_read_record(folder) or next(map(RunRecord.read, intact), None)
    return without_untrusted_flags(record) if came_from_a_hub(folder) else record


def find_foreign_adapter(given: TrainArguments) -> Path | None:
    """Returns the folder of a warm start's adapter, for when that has no record: it is another tool's."""
    request = given.resume_from_checkpoint
    if not (request and given.resume_only_model) or request == AUTO:
        return None
    folder = fetch_model(request) if is_repo_reference(request) else warm_start_folder(request)
    return folder if (folder / ADAPTER_CONFIG).is_file() else None


def find_adapter_flags(given: TrainArguments) -> dict[str, Any]:
    """Returns the LoRA shape of another tool's adapter, if the run starts from one."""
    return read_lora_shape(folder) if (folder := find_foreign_adapter(given)) else {}


def with_recorded_flags(given: TrainArguments, record: RunRecord | None) -> TrainArguments:
    """Returns the completed and checked flags. A warm start is a new run, and takes only what its weights depend on."""
    if record and not given.resume_only_model and changes_method(record, given):
        raise InputError(
            f"The run to resume was trained with --rlhf_type {record.flags['rlhf_type']}, not {given.rlhf_type}. "
            f"Resume it with that, {WEIGHTS_ONLY_ADVICE}."
        )
    args = given.with_defaults(_inherited_flags(given, record)) if record else given
    args.check_all()
    return args


def with_recorded_engine(given: TrainArguments) -> TrainArguments:
    """Restores the engine's flags, all together.

    It does not if one of them is given, if the run had a launcher of its own, or if the engine is not installed here: a
    checkpoint resumes on any engine.
    """
    request = given.resume_from_checkpoint
    if not request or is_repo_reference(request) or given.resume_only_model or given.given & set(ENGINE_FLAGS):
        return given
    return with_engine_of(given, find_record(given))


def with_engine_of(given: TrainArguments, record: RunRecord | None) -> TrainArguments:
    """Returns the flags with the record's engine, unless that run had its own launcher or the engine is missing."""
    if record is None or (record.devices > 1 and not record.flags.get("nproc_per_node")):
        return given
    if not is_engine_installed("deepspeed" if record.flags.get("deepspeed") else record.flags.get("backend")):
        return given
    return given.replace(**_other_than_default(given, record.flags, ENGINE_FLAGS))


def describe_changes(given: TrainArguments, args: TrainArguments, record: RunRecord | None) -> list[str]:
    """Returns sentences on what was taken from the record, and on what now differs from it."""
    if record is None:
        return []
    per_command = args.flags_with(Resume.PER_COMMAND)
    flags = {name: value for name, value in args.to_dict().items() if name not in per_command}
    taken = ", ".join(f"--{name}" for name in _other_than_default(args, flags, _inherited_flags(given, record)))
    changed = "; ".join(
        f"--{name} is {format_value(now)}, and was {format_value(before)}"
        for name, now in flags.items()
        if not given.resume_only_model and format_value(before := record.flags.get(name, now)) != format_value(now)
    )
    sentences = {"From the run's record": taken, "Changed since the run began": changed}
    return [f"{opening}: {listed}." for opening, listed in sentences.items() if listed]


def repeats_warm_start(args: TrainArguments, files_digest: str) -> bool:
    """Tells whether `--output_dir` holds the run that this very command began, so that it should be resumed."""
    record = _earlier_attempt(args) if args.resume_only_model and not args.overwrite_output_dir else None
    if record is None or record.files_digest != files_digest:
        return False
    named = Path(args.resume_from_checkpoint).expanduser()
    is_inside = named.resolve().parent == Path(args.output_dir).expanduser().resolve()
    if args.save_only_model and is_inside and (own := try_read_record(named)) and own.run_id == record.run_id:
        return False  # the only way on from such a checkpoint, which took its parent's name
    ignored = {*args.flags_with(Resume.PER_COMMAND), *ENGINE_FLAGS}
    flags = {name: value for name, value in args.to_dict().items() if name not in ignored}
    return all(format_value(record.flags.get(name, value)) == format_value(value) for name, value in flags.items())


def _earlier_attempt(args: TrainArguments) -> RunRecord | None:
    """Returns the record in `--output_dir`, if its run began from the checkpoint or run that `args` name."""
    record = try_read_record(Path(args.output_dir).expanduser()) if args.output_dir else None
    if record is None or record.parent is None:
        return None
    request, parent = args.resume_from_checkpoint, Path(record.parent)
    return (
        record if request == record.parent or Path(request).expanduser().resolve() in (parent, parent.parent) else None
    )


def _inherited_flags(given: TrainArguments, record: RunRecord) -> dict[str, Any]:
    fixed_by_weights = {*option_names(ModelSourceOptions), *given.flags_with(Resume.FIXED_BY_WEIGHTS), "template_type"}
    return flags_not_given(given, record, fixed_by_weights if given.resume_only_model else given.to_dict())


def flags_not_given(given: TrainArguments, record: RunRecord, among: Collection[str]) -> dict[str, Any]:
    """Returns the record's values for those flags that the command neither gives nor replaces by another."""
    names = set(among) - {*given.given, *given.flags_with(Resume.PER_COMMAND), *ENGINE_FLAGS}
    names -= {name for group in ALTERNATIVE_FLAGS if given.given & set(group) for name in group}
    if given.model and given.model != record.flags.get("model"):
        names -= set(option_names(ModelSourceOptions)) - set(CONTEXT_FLAGS)
    if not given.fast_path:
        names.discard("token_budget")
    elif given.token_budget is not None:  # which asks for the tuned path
        names.discard("fast_path")
    flags = {name: value for name, value in record.flags.items() if name in names}
    base = record.base_model
    if flags.get("model") and base.hub is None and Path(flags["model"]).expanduser().resolve() != Path(base.name):
        flags["model"] = base.name if Path(base.name).exists() else flags["model"]  # it began in another folder
    for name, value in flags.items():
        if isinstance(value, list) and InMemoryRows(()) in value:
            raise InputError(f"The run's {name} was rows from Python, which it does not store; give them again.")
    return flags


def _other_than_default(args: TrainArguments, flags: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {
        name: value
        for name, value in flags.items()
        if name in names and format_value(value) != format_value(args.find_option(name).default)
    }


def came_from_a_hub(folder: Path) -> bool:
    """Tells whether `hub pull`, `hub sync` or a client's cache made the folder, or the run around it."""
    return folder.is_dir() and any(map(find_origin, (folder, folder.absolute().parent)))


def without_untrusted_flags(record: RunRecord | None) -> RunRecord | None:
    """Returns the record without the flags that send or import anything."""
    if record is None:
        return None
    metrics = [name for name in record.flags.get("eval_metrics", ()) if ":" not in name]
    kept = {name: value for name, value in record.flags.items() if name not in (*UNTRUSTED_FLAGS, "eval_metrics")}
    if any(":" in name for name in kept.get("reward_funcs", ())):
        del kept["reward_funcs"]  # all of them, since the others alone would be another reward
    return replace(record, flags=kept | ({"eval_metrics": metrics} if metrics else {}))
