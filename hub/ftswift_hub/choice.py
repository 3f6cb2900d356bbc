"""Choosing the hub that a repo comes from, and falling back in an outage."""

import logging
import os
import re
from collections.abc import Callable

from ftswift_hub.base import TITLES, Hub, HubError, HubUnreachableError, Repo, Snapshot
from ftswift_hub.tokens import given_token

logger = logging.getLogger(__name__)

DEFAULT_HUB = "ms"
FALLBACK_HUB = "hf"
# On the fallback hub, each of these accounts is the publisher's own. Any other may be a stranger's namesake.
KNOWN_PUBLISHERS = (
    *("allenai", "deepseek-ai", "distilbert", "eleutherai", "facebook", "google", "google-t5", "huggingfacem4"),
    *("huggingfacetb", "ibm-granite", "llava-hf", "meta-llama", "microsoft", "mistralai", "openai"),
    *("openai-community", "qwen"),
)
REFERENCE = re.compile(r"(?P<id>\w[\w.-]*(?:/\w[\w.-]*)?)(?:/(?P<inside>[^@]*?))?/?(?:@(?P<revision>\S+))?", re.ASCII)


class HubChoiceError(HubError):
    """The user's choice of hub cannot be understood."""


def open_hub(name: str, token: str | None = None) -> Hub:
    """Returns the hub called `hf` or `ms`. Its client is imported here, so the other's need not be installed."""
    token = token or given_token(name)
    if name == "hf":
        from ftswift_hub.huggingface import HuggingFaceHub

        return HuggingFaceHub(token)
    try:
        from ftswift_hub.modelscope import ModelScopeHub
    except ModuleNotFoundError as error:
        raise HubUnreachableError("ModelScope's client is missing (pip install modelscope-hub)") from error
    return ModelScopeHub(token)


def split_hub_prefix(reference: str) -> tuple[str | None, str]:
    """Splits `hf:owner/name` into ("hf", "owner/name"). Without a prefix the hub is None."""
    prefix, colon, rest = reference.partition(":")
    return (prefix, rest) if colon and prefix in ("hf", "ms") else (None, reference)


def parse_reference(text: str, use_hf: bool | None = None, kind: str = "model") -> tuple[Repo, str]:
    """Parses `[hf:|ms:]owner/name[/path][@revision]` into the repo and the path in it."""
    prefix, rest = split_hub_prefix(text)
    match = REFERENCE.fullmatch(rest)
    if match is None or ".." in rest.split("/"):
        raise HubChoiceError(f"{text!r} is not a repo. Write it as owner/name, hf:owner/name or ms:owner/name")
    repo = Repo(prefix or choose_hub(use_hf) or DEFAULT_HUB, match["id"], match["revision"], kind)
    return repo, match["inside"] or ""


def choose_hub(use_hf: bool | None) -> str | None:
    """Returns the hub that `--use_hf`, or else USE_HF, names; None if neither is set."""
    if use_hf is not None:
        return "hf" if use_hf else "ms"
    setting = os.environ.get("USE_HF", "").strip().lower()
    if not setting:
        return None
    if setting in ("1", "true", "yes", "on"):
        return "hf"
    if setting in ("0", "false", "no", "off"):
        return "ms"
    raise HubChoiceError(f"USE_HF is {setting!r}; set it to 1 for Hugging Face or 0 for ModelScope")


def find_snapshot(
    repo_id: str,
    revision: str | None,
    *,
    chosen_hub: str | None,
    may_switch: bool,
    is_complete: Callable[[Snapshot], bool],
) -> Snapshot:
    """Finds a repo to download, on its hub or during an outage in the cache.

    The same id can belong to someone else on the other hub. So that is tried only when the user chose no hub, the
    caller allows it, the default hub is down, and the publisher is a known one.
    """
    try:
        return _on_hub_or_cached(open_hub(chosen_hub or DEFAULT_HUB), repo_id, revision, is_complete)
    except HubUnreachableError as outage:
        if chosen_hub is not None or not may_switch:
            raise
        if repo_id.rpartition("/")[0].lower() not in KNOWN_PUBLISHERS:
            doubt = f"{TITLES[FALLBACK_HUB]} was not tried, since {repo_id} there may be someone else's"
            raise HubUnreachableError(f"{outage}. {doubt}") from None
        fallback = open_hub(FALLBACK_HUB)
        logger.warning("%s; getting %s from %s. Set USE_HF=1 to go straight there.", outage, repo_id, fallback.title)
        return _on_hub_or_cached(fallback, repo_id, revision, is_complete)


def _on_hub_or_cached(
    hub: Hub, repo_id: str, revision: str | None, is_complete: Callable[[Snapshot], bool]
) -> Snapshot:
    def complete_copy() -> Snapshot | None:
        copy = hub.cached(repo_id, revision)
        return copy if copy is not None and is_complete(copy) else None

    if hub.is_immutable(revision) and (copy := complete_copy()):
        return copy
    try:
        return hub.resolve(repo_id, revision)
    except HubUnreachableError as outage:
        if (copy := complete_copy()) is None:
            raise
        logger.warning("%s; using the cached copy of %s.", outage, repo_id)
        return copy
