"""Options for pushing to the hubs, and for the `hub` commands."""

import re
from dataclasses import dataclass

from ftswift.arguments.option import Resume, check_values, option
from ftswift.utils.errors import InputError
from ftswift_hub.tags import Tag

STRATEGIES = ("end", "push_best", "push_last", "checkpoint", "all_checkpoints")
DEFAULT_STRATEGY = "push_best"
TAG_NAME = re.compile(r"(?![0-9a-f]{40}$|HEAD$|.*\.\.)\w[\w.-]{0,99}(?<!\.)(?<!\.lock)", re.ASCII)
"""What git, both hubs' addresses and a cache's folder names all allow, and what is not taken for a commit."""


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
class TagOptions:
    """Hubs."""

    hub_tag: str | None = option(None, "A tag for the result's commit; owner/name@TAG names it.", resume=Resume.FREE)
    overwrite_hub_tag: bool = option(
        False, "Move the tag if it exists. ModelScope's client cannot.", resume=Resume.PER_COMMAND
    )

    def __post_init__(self) -> None:
        if self.hub_tag is None and self.overwrite_hub_tag:
            raise InputError("--overwrite_hub_tag has no effect without --hub_tag; name the tag to move.")
        if self.hub_tag is not None and not TAG_NAME.fullmatch(self.hub_tag):
            raise InputError(
                f"--hub_tag is {self.hub_tag!r}; use up to 100 letters, digits, _, - and single dots, as in week-01."
            )

    @property
    def tag(self) -> Tag | None:
        """Returns the tag to place, if any."""
        return Tag(self.hub_tag, self.overwrite_hub_tag) if self.hub_tag else None


@dataclass(frozen=True, kw_only=True)
class RepoOptions(TagOptions):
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
class HubOptions(PushStrategyOptions, PushTimeoutOptions, HubChoiceOptions, TagOptions):
    """The options that `PushToHubMixin` takes as `hub_options=`. Each field is the `sft` flag of that name."""

    def __post_init__(self) -> None:
        check_values(self)
        PushTimeoutOptions.__post_init__(self)
        TagOptions.__post_init__(self)


@dataclass(frozen=True, kw_only=True)
class OperandOptions:
    """Operands."""

    operands: tuple[str, ...] = option((), "The folders and repos of the usage line; the flag itself can be left out.")


@dataclass(frozen=True, kw_only=True)
class JsonOptions:
    """Output."""

    json: bool = option(False, "Print the result as JSON.")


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
