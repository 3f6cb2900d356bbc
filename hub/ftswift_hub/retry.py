"""Retrying a push: after an outage it is sent again with exponential backoff, and after a refusal it stays queued."""

import random
import time
from collections.abc import Callable
from contextlib import suppress

from ftswift_hub.base import HubError, HubUnreachableError
from ftswift_hub.upload_queue import Push, UploadQueue

IDLE_SECONDS = 0.2
MAX_BACKOFF_SECONDS = 60.0
MAX_REQUESTED_PAUSE_SECONDS = 3600.0


def send_with_retries(upload_queue: UploadQueue, send: Callable[[Push], None], report: Callable[..., None]) -> None:
    """Sends each push in the queue until it arrives, and waits for more. Returns only when the hub refuses one."""
    failures = 0
    while True:
        if (push := upload_queue.claim()) is None:
            time.sleep(IDLE_SECONDS)
            continue
        try:
            send(push)
            failures = 0
        except HubError as error:
            with suppress(OSError):  # on a full disk, the report below must do
                upload_queue.record_error(str(error))
            if not isinstance(error, HubUnreachableError):
                report(refused=str(error))
                return
            report(retrying=str(error))
            backoff = min(2.0 ** min(failures, 10), MAX_BACKOFF_SECONDS) * random.uniform(0.5, 1)
            time.sleep(max(backoff, min(error.retry_after or 0, MAX_REQUESTED_PAUSE_SECONDS)))
            failures += 1
