"""The arguments of `ftswift hub`'s commands."""

from typing import ClassVar

from typing_extensions import override

from ftswift.arguments.base import Arguments
from ftswift.arguments.hub import (
    CopyOptions,
    HubChoiceOptions,
    HubTokenOptions,
    JsonOptions,
    OperandOptions,
    PushStrategyOptions,
    PushTimeoutOptions,
    RepoOptions,
    SyncOptions,
    TagOptions,
)
from ftswift.utils.errors import InputError


class _HubArguments(Arguments):
    positional: ClassVar[tuple[str, str]]

    @override
    def check(self) -> None:
        usage = self.positional[1]
        needed, given = sum(not word.startswith("[") for word in usage.split()), len(self.operands)
        if given < needed or (given > needed and "..." not in usage):
            raise InputError(f"This command takes {usage}, before any flag.")


class HubPushArguments(_HubArguments):
    """The arguments of `ftswift hub push`."""

    option_groups = (
        OperandOptions,
        HubChoiceOptions,
        RepoOptions,
        PushStrategyOptions,
        PushTimeoutOptions,
        HubTokenOptions,
        JsonOptions,
    )
    positional = ("operands", "DIR [REPO...]")

    @override
    def check(self) -> None:
        super().check()
        if len(self.operands) == 1:
            self.reject_if_given(["use_hf", "hub_private_repo", "hub_revision"], "without a REPO")


class HubPullArguments(_HubArguments):
    """The arguments of `ftswift hub pull`."""

    option_groups = (OperandOptions, CopyOptions, HubChoiceOptions, HubTokenOptions, JsonOptions)
    positional = ("operands", "REPO DIR")


class HubSyncArguments(_HubArguments):
    """The arguments of `ftswift hub sync`."""

    option_groups = (
        OperandOptions,
        CopyOptions,
        SyncOptions,
        TagOptions,
        PushTimeoutOptions,
        HubTokenOptions,
        JsonOptions,
    )
    positional = ("operands", "SRC DST")


class HubStatusArguments(_HubArguments):
    """The arguments of `ftswift hub status`."""

    option_groups = (OperandOptions, JsonOptions)
    positional = ("operands", "RUN_DIR")
