"""One interface over Hugging Face and ModelScope. Internal to ftswift; imports no torch."""

from ftswift_hub.base import Hub, HubError, HubUnreachableError, RepoUnavailableError, Snapshot
from ftswift_hub.choice import HubChoiceError, choose_hub, find_snapshot, open_hub, split_hub_prefix

__all__ = [
    "Hub",
    "HubChoiceError",
    "HubError",
    "HubUnreachableError",
    "RepoUnavailableError",
    "Snapshot",
    "choose_hub",
    "find_snapshot",
    "open_hub",
    "split_hub_prefix",
]
