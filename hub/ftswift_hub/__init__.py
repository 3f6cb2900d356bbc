"""One interface over Hugging Face and ModelScope, and the upload queue. Internal to ftswift; imports no torch."""

from ftswift_hub.base import (
    Hub,
    HubError,
    HubRefusedError,
    HubUnreachableError,
    RemoteFile,
    Repo,
    RepoUnavailableError,
    Snapshot,
)
from ftswift_hub.choice import HubChoiceError, choose_hub, find_snapshot, open_hub, parse_reference, split_hub_prefix
from ftswift_hub.tokens import using_token

__all__ = [
    "Hub",
    "HubChoiceError",
    "HubError",
    "HubRefusedError",
    "HubUnreachableError",
    "RemoteFile",
    "Repo",
    "RepoUnavailableError",
    "Snapshot",
    "choose_hub",
    "find_snapshot",
    "open_hub",
    "parse_reference",
    "split_hub_prefix",
    "using_token",
]
