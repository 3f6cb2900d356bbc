"""The arguments of `ftswift hub`'s commands."""

from typing import ClassVar

from ftswift.arguments.base import Arguments
from ftswift.arguments.hub import (
    CopyOptions,
    HubChoiceOptions,
    OperandOptions,
    RepoOptions,
    StrategyOptions,
    SyncOptions,
    TokenOptions,
    WaitingOptions,
)
from ftswift.utils.errors import InputError


class _HubArguments(Arguments):
    _positional: ClassVar[tuple[str, str]]

    def _check(self) -> None:
        usage = self._positional[1]
        needed, given = sum(not word.startswith("[") for word in usage.split()), len(self.operands)
        if given < needed or (given > needed and "..." not in usage):
            raise InputError(f"This command takes {usage}, before any flag.")


class HubPushArguments(_HubArguments):
    _groups = (OperandOptions, HubChoiceOptions, RepoOptions, StrategyOptions, WaitingOptions, TokenOptions)
    _positional = ("operands", "DIR [REPO...]")

    def _check(self) -> None:
        super()._check()
        if len(self.operands) == 1:
            self.reject_if_given(["use_hf", "hub_private_repo", "hub_revision"], "without a REPO")


class HubPullArguments(_HubArguments):
    _groups = (OperandOptions, CopyOptions, HubChoiceOptions, TokenOptions)
    _positional = ("operands", "REPO DIR")


class HubSyncArguments(_HubArguments):
    _groups = (OperandOptions, CopyOptions, SyncOptions, WaitingOptions, TokenOptions)
    _positional = ("operands", "SRC DST")


class HubStatusArguments(_HubArguments):
    _groups = (OperandOptions,)
    _positional = ("operands", "RUN_DIR")
