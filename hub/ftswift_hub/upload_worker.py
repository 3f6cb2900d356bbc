"""Running an outbox's sender in the background, and waiting for several."""

import json
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from ftswift_hub.base import first_line
from ftswift_hub.upload_process import REPORT_MARK, STALLED
from ftswift_hub.upload_queue import UploadQueue

logger = logging.getLogger(__name__)

MOST_CRASHES = 3
SHORTEST_STALL, LONGEST_STALL = 30.0, 300.0
POLL_SECONDS = 0.1


class UploadWorker:
    def __init__(self, outbox: UploadQueue, token: str | None, timeout: float) -> None:
        self.outbox, self._token, self.timeout = outbox, token, timeout
        self.refusal: str | None = None
        self.trouble: str | None = None
        self.moved_at = time.monotonic()
        self.sent = self.total = 0
        self._process: subprocess.Popen[str] | None = None
        self._supervisor: threading.Thread | None = None
        self._stopping = False
        self._launching = threading.Lock()

    def start(self) -> None:
        """Does nothing if the sender is running, or has been refused."""
        if self.refusal is None and not (self._supervisor and self._supervisor.is_alive()):
            self._stopping = False
            self._supervisor = threading.Thread(target=self._supervise, daemon=True)
            self._supervisor.start()

    def stop(self) -> None:
        with self._launching:
            self._stopping = True
            if self._process is not None:
                self._process.kill()
        if self._supervisor is not None:
            self._supervisor.join()

    def _supervise(self) -> None:
        crashes = 0
        while self.refusal is None and (process := self._launch()) is not None:
            last_words = ""
            with process:
                for line in process.stdout or ():
                    if line.startswith(REPORT_MARK):
                        self._hear(json.loads(line.removeprefix(REPORT_MARK)))
                    elif line.strip():
                        last_words = first_line(line, self._token)  # the clients' own output is never shown whole
            crashes += process.returncode != STALLED
            if crashes >= MOST_CRASHES and not self._stopping and self.refusal is None:
                self._hear({"refused": f"the uploader keeps failing ({last_words or process.returncode})"})

    def _launch(self) -> subprocess.Popen[str] | None:
        settings = {
            "outbox": str(self.outbox.folder.absolute()),
            "token": self._token,
            "parent": os.getpid(),
            "stall_seconds": min(max(self.timeout / 2, SHORTEST_STALL), LONGEST_STALL),
        }
        with self._launching:
            if self._stopping:
                return None
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", "-c", "from ftswift_hub.upload_process import main; main()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                text=True,
                errors="replace",
                start_new_session=True,  # a Ctrl-C is for the trainer, which then waits for the upload
            )
            assert process.stdin is not None
            print(json.dumps(settings), file=process.stdin, flush=True)
            return process

    def _hear(self, news: dict[str, Any]) -> None:
        if "sent" in news or "delivered" in news:
            self.moved_at = time.monotonic()
        self.sent, self.total = news.get("sent", self.sent), news.get("total", self.total)
        repo = self.outbox.target.repo if news.keys() & {"delivered", "retrying", "refused"} else None
        if "delivered" in news:
            self.trouble, self.sent, self.total = None, 0, 0
            logger.info("Pushed to %s: %s.", repo, news["delivered"])
        elif "retrying" in news:
            if self.trouble is None:
                logger.warning("The push to %s waits, and will be tried again: %s.", repo, news["retrying"])
            self.trouble = news["retrying"]
        elif "refused" in news:
            logger.warning("Pushes to %s have stopped, and stay queued: %s.", repo, news["refused"])
            self.refusal = news["refused"]
        elif "notice" in news:
            logger.info("%s", news["notice"])


def deliver(couriers: Sequence[UploadWorker]) -> list[str]:
    """Waits until each outbox is empty, refused, or has not moved for its timeout. Returns what went wrong."""
    waiting = [courier for courier in couriers if courier.outbox.pending()]
    failures, left = [], {courier: len(courier.outbox.pending()) for courier in waiting}
    try:
        for courier in waiting:
            courier.moved_at = time.monotonic()
            courier.start()
        with tqdm(desc="Pushing", unit="B", unit_scale=True, disable=None if waiting else True, leave=False) as bar:
            while waiting:
                time.sleep(POLL_SECONDS)
                bar.total = sum(courier.total for courier in waiting)
                bar.update(min(sum(courier.sent for courier in waiting), bar.total) - bar.n)
                for courier in list(waiting):
                    if (count := len(courier.outbox.pending())) < left[courier]:  # perhaps by another process
                        left[courier], courier.moved_at = count, time.monotonic()
                    if not count or courier.refusal or time.monotonic() - courier.moved_at > courier.timeout:
                        waiting.remove(courier)
                        failures += [_failure(courier, count)] if count else []
    finally:
        for courier in couriers:
            courier.stop()
    return failures


def _failure(courier: UploadWorker, count: int) -> str:
    stalled = f"no progress in {courier.timeout:g} s" + (f" ({courier.trouble})" if courier.trouble else "")
    pushes = "1 push" if count == 1 else f"{count} pushes"
    return f"{pushes} did not reach {courier.outbox.target.repo}: {courier.refusal or stalled}"
