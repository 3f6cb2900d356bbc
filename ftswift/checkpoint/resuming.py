"""What a resumed run must keep from the one that it continues."""

from ftswift.arguments.commands import SftArguments
from ftswift.arguments.model import SourceOptions, TunerOptions
from ftswift.arguments.option import options_of
from ftswift.checkpoint.record import RunRecord
from ftswift.errors import InputError

# The saved weights, optimizer state and place in the data would override these, or be wrong for them.
FIXED_FLAGS = (
    *(option.name for option in options_of(TunerOptions)),
    "batch_size",
    "gradient_accumulation_steps",
    "learning_rate",
    "optim",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
)


def refuse_changed_flags(record: RunRecord, args: SftArguments) -> None:
    for name in FIXED_FLAGS:
        now = getattr(args, name)
        before = record.flags.get(name, now)
        if before != (list(now) if isinstance(now, tuple) and isinstance(before, list) else now):
            raise InputError(
                f"--{name} is {_shown(now)}, but the run to resume had it {_shown(before)}. Repeat the run's own flags."
            )


def pinned_source(record: RunRecord, given: SourceOptions) -> SourceOptions:
    """The same name means the same hub and revision, even if the branch has moved since."""
    same_name = (given.model, given.model_revision) == (
        record.flags.get("model"),
        record.flags.get("model_revision"),
    )
    if same_name and record.base_model.hub is not None:
        return record.base_model.as_options(trust_remote_code=given.trust_remote_code)
    return given


def _shown(value: object) -> str:
    return "unset" if value is None else " ".join(value) if isinstance(value, list | tuple) else str(value)
