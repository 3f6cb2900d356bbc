"""Time limits, so that a hub that is down fails quickly."""

import threading
import urllib.error
import urllib.request
from collections.abc import Callable
from concurrent.futures import Future, wait
from http.client import HTTPException
from typing import TypeVar

from ftswift_hub.base import HubUnreachableError, describe_network_error, first_line

PROBE_SECONDS = 4.0
Result = TypeVar("Result")


def call_with_timeout(seconds: float, title: str, call: Callable[[], Result]) -> Result:
    """Returns `call()`, or raises `HubUnreachableError` after `seconds`.

    A socket timeout covers neither a name lookup nor a client's retries, so the call runs in a daemon thread that can
    be left behind.
    """
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:  # noqa: BLE001 - raised again in the caller's thread
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if not wait([outcome], seconds).done:
        raise HubUnreachableError(f"{title} cannot be reached (no answer in {seconds:g} s)")
    return outcome.result()


def require_reachable(url: str, title: str) -> None:
    """Fails within a few seconds if `url` gives no usable answer. Sends no token."""
    if reason := call_with_timeout(PROBE_SECONDS, title, lambda: _probe(url)):
        raise HubUnreachableError(f"{title} cannot be reached ({reason})")


def _probe(url: str) -> str | None:
    try:
        urllib.request.urlopen(url, timeout=2 * PROBE_SECONDS).close()
    except urllib.error.HTTPError as error:
        return f"HTTP {error.code}" if error.code >= 500 else None
    except urllib.error.URLError as error:
        return first_line(error.reason)
    except (OSError, HTTPException, ValueError) as error:
        return describe_network_error(error)
    return None
