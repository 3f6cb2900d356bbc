"""Keeping each token to its own hub."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ftswift_hub.base import TITLES, HubRefusedError

TOKEN_PREFIXES = {"hf_": "hf", "ms-": "ms"}
_given: ContextVar[tuple[str, str] | None] = ContextVar("given_token", default=None)


@contextmanager
def using_token(token: str | None, hubs: Collection[str]) -> Iterator[None]:
    """Uses `token` for the one hub among `hubs` during the block. Any other hub keeps its client's own."""
    if token is None:
        yield
        return
    if len(set(hubs)) != 1:
        raise HubRefusedError(
            "--hub_token cannot serve two hubs. Set HF_TOKEN and MODELSCOPE_API_TOKEN, or log in with each client"
        )
    hub = next(iter(hubs))
    owner = next((owner for prefix, owner in TOKEN_PREFIXES.items() if token.strip().startswith(prefix)), hub)
    if owner != hub:
        raise HubRefusedError(
            f"--hub_token is a {TITLES[owner]} token, and would go to {TITLES[hub]}. Write {owner}:owner/name"
        )
    if not (cleaned := clean_token(token, "--hub_token")):
        raise HubRefusedError("--hub_token is empty. Give the token, or leave the flag out")
    previous = _given.set((hub, cleaned))
    try:
        yield
    finally:
        _given.reset(previous)


def given_token(hub: str) -> str | None:
    """Returns the token that `using_token` set for this hub, if any."""
    given = _given.get()
    return given[1] if given and given[0] == hub else None


def clean_token(token: str | None, source: str) -> str | None:
    """Strips a token, and refuses one that cannot go into an HTTP header: both clients would print it."""
    token = (token or "").strip()
    if not token.isascii() or not token.isprintable() or " " in token:
        raise HubRefusedError(f"{source} has a space or an odd character in it. Copy the token again")
    return token or None
