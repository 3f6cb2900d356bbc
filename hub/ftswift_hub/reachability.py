"""Time limits, so that a hub that is down fails quickly."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from ftswift_hub.base import HubUnreachableError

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
