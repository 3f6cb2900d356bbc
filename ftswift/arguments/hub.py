"""Options for pushing to the hubs, and for the `hub` commands."""

from dataclasses import dataclass

from ftswift.arguments.option import Resume, check_values, option
from ftswift.utils.errors import InputError

STRATEGIES = ("end", "push_best", "push_last", "checkpoint", "all_checkpoints")
DEFAULT_STRATEGY = "push_best"


@dataclass(frozen=True, kw_only=True)
class PushOptions:
    """Hubs."""

    push_to_hub: bool = option(False, "Push the result to a hub.", resume=Resume.FREE)
    hub_model_id: tuple[str, ...] = option(
        (),
        "The repos to push to: name, owner/name, hf:owner/name or ms:owner/name. If unset, --output_dir's name, "
        "unless that repo holds another run.",
        resume=Resume.FREE,
    )


@dataclass(frozen=True, kw_only=True)
class RepoOptions:
    """Hubs."""

    hub_private_repo: bool | None = option(
        None,
        "false creates a public repo, or lets a private run into one; true also refuses an existing public one.",
        resume=Resume.FREE,
    )
    hub_revision: str | None = option(None, "The branch to push to; on ModelScope it must exist.", resume=Resume.FREE)


@dataclass(frozen=True, kw_only=True)
class PushStrategyOptions:
    """Hubs."""

    push_hub_strategy: str | None = option(
        None,
        f"What the repo holds; {DEFAULT_STRATEGY} if unset.",
        aliases=["hub_strategy"],
        choices=STRATEGIES,
        synonyms={"every_save": "push_last"},
        resume=Resume.FREE,
    )


@dataclass(frozen=True, kw_only=True)
class PushTimeoutOptions:
    """Hubs."""

    push_timeout: float = option(
        300.0, "Stop waiting for an upload after this many seconds without progress.", resume=Resume.FREE
    )

    def __post_init__(self) -> None:
        if self.push_timeout <= 0:
            raise InputError(f"--push_timeout is {self.push_timeout:g}; it must be above 0.")


@dataclass(frozen=True, kw_only=True)
class HubTokenOptions:
    """Hubs."""

    hub_token: str | None = option(
        None,
        "One hub's token; else HF_TOKEN, MODELSCOPE_API_TOKEN or the client's stored login.",
        secret=True,
        resume=Resume.FREE,
    )


@dataclass(frozen=True, kw_only=True)
class HubChoiceOptions:
    """Hubs."""

    use_hf: bool | None = option(
        None, "The hub of a repo without hf: or ms:. true is Hugging Face; if unset, USE_HF decides, else ModelScope."
    )


@dataclass(frozen=True, kw_only=True)
class HubOptions(PushStrategyOptions, PushTimeoutOptions, HubChoiceOptions):
    """The options that `PushToHubMixin` takes as `hub_options=`. Each field is the `sft` flag of that name."""

    def __post_init__(self) -> None:
        check_values(self)
        PushTimeoutOptions.__post_init__(self)


@dataclass(frozen=True, kw_only=True)
class OperandOptions:
    """Operands."""

    operands: tuple[str, ...] = option((), "The folders and repos of the usage line; the flag itself can be left out.")


@dataclass(frozen=True, kw_only=True)
class CopyOptions:
    """Copying."""

    repo_type: str = option("model", "The kind of repo.", choices=["model", "dataset"])


@dataclass(frozen=True, kw_only=True)
class SyncOptions:
    """Copying."""

    dry_run: bool = option(False, "Only list what would change.")
    delete: bool = option(
        False, "Also delete the files that only the destination has; in a folder, only those that came from the repo."
    )
    include: tuple[str, ...] = option(
        (), "Further files of a run's folder to send: paths or patterns, from that folder."
    )
    hub_private_repo: bool | None = option(
        None,
        "false creates a public repo, or lets a private source into one; true also refuses an existing public one.",
    )
