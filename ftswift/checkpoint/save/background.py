"""Running one job in a thread of its own."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


def run_in_background(job: Callable[[], Result]) -> Future[Result]:
    """Starts the job in a daemon thread. An executor's thread would keep a repeated Ctrl-C from ending the process."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(job())
        except BaseException as error:  # noqa: BLE001 (raised again by `result`)
            future.set_exception(error)

    threading.Thread(target=run, name="ftswift-save", daemon=True).start()
    return future
