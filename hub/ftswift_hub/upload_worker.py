"""Supervising a queue's upload process from a background thread, and waiting for several queues to empty."""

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
from ftswift_hub.progress import ProgressClock
from ftswift_hub.upload_process import REPORT_MARK, STALLED_EXIT_CODE
from ftswift_hub.upload_queue import UploadQueue

logger = logging.getLogger(__name__)

MAX_CRASHES = 3
MIN_STALL_SECONDS, MAX_STALL_SECONDS = 30.0, 300.0
POLL_SECONDS = 0.1


class UploadWorker:
    """Keeps one upload process running for a queue, restarts it after a stall or crash, and logs its reports."""

    def __init__(self, upload_queue: UploadQueue, token: str | None, timeout: float) -> None:
        self.upload_queue, self._token, self.timeout = upload_queue, token, timeout
        self.refusal: str | None = None
        self.last_error: str | None = None
        self.tag_errors: list[str] = []
        self.clock, self.total = ProgressClock(timeout), 0
        self._process: subprocess.Popen[str] | None = None
        self._supervisor: threading.Thread | None = None
        self._stopping = False
        self._launching = threading.Lock()

    def start(self) -> None:
        """Starts the upload process, unless it is running or the hub has refused a push."""
        if self.refusal is None and not (self._supervisor and self._supervisor.is_alive()):
            self._stopping = False
            self._supervisor = threading.Thread(target=self._supervise, daemon=True)
            self._supervisor.start()

    def stop(self) -> None:
        """Kills the upload process. Its push stays in the queue."""
        with self._launching:
            self._stopping = True
            if self._process is not None:
                self._process.kill()
        if self._supervisor is not None:
            self._supervisor.join()

    def _supervise(self) -> None:
        crashes = 0
        while self.refusal is None and (process := self._launch()) is not None:
            last_output = ""
            with process:
                for line in process.stdout or ():
                    if line.startswith(REPORT_MARK):
                        self._handle_event(json.loads(line.removeprefix(REPORT_MARK)))
                    elif line.strip():
                        last_output = first_line(line, self._token)  # the clients' own output is never shown in full
            crashes += process.returncode != STALLED_EXIT_CODE
            if crashes >= MAX_CRASHES and not self._stopping and self.refusal is None:
                detail = f"; its last output was: {last_output}" if last_output else ""
                reason = f"the upload process keeps failing (exit code {process.returncode}{detail})"
                self._handle_event({"refused": reason})

    def _launch(self) -> subprocess.Popen[str] | None:
        settings = {
            "queue": str(self.upload_queue.folder.absolute()),
            "token": self._token,
            "parent": os.getpid(),
            "stall_seconds": min(max(self.timeout / 2, MIN_STALL_SECONDS), MAX_STALL_SECONDS),
            "seconds_per_byte": self.clock.seconds_per_byte,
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

    def _handle_event(self, event: dict[str, Any]) -> None:
        repo = self.upload_queue.target.repo if event.keys() & {"delivered", "retrying", "refused"} else None
        if "progress" in event:
            self.clock.record(*event["progress"])
        elif "attempt" in event:
            self.clock.start_attempt(event["attempt"])
        elif "total" in event:
            self.total = event["total"]
        elif "delivered" in event:
            self.clock.finish_push()
            self.last_error, self.total = None, 0
            logger.info("Pushed to %s: %s%s.", repo, event["delivered"], describe_commit(event["commit"], event["tag"]))
            if event["tag_error"]:
                self.tag_errors.append(f"The push reached {repo}, but not its tag: {event['tag_error']}")
        elif "retrying" in event:
            self.clock.end_attempt()
            if self.last_error is None:
                logger.warning("The push to %s waits, and will be tried again: %s.", repo, event["retrying"])
            self.last_error = event["retrying"]
        elif "refused" in event:
            logger.warning("Pushes to %s have stopped, and stay queued: %s.", repo, event["refused"])
            self.refusal = event["refused"]
        elif "notice" in event:
            logger.info("%s", event["notice"])


def describe_commit(commit: str | None, tag: str | None) -> str:
    """Returns what is known of a push's commit, in brackets after a space, or else nothing."""
    known = ", ".join(f"{kind} {name}" for kind, name in (("commit", commit), ("tag", tag)) if name)
    return known and f" ({known})"


def take_tag_errors(workers: Sequence[UploadWorker]) -> list[str]:
    """Returns a message for each push that has arrived without its tag since the last call."""
    return [worker.tag_errors.pop(0) for worker in workers for _ in range(len(worker.tag_errors))]


def wait_for_uploads(workers: Sequence[UploadWorker]) -> list[str]:
    """Waits until each queue is empty, refused, or without progress for its timeout.

    Returns a message for each failure.
    """
    waiting = [worker for worker in workers if worker.upload_queue.pending()]
    failures, left = [], {worker: len(worker.upload_queue.pending()) for worker in waiting}
    try:
        for worker in waiting:
            worker.clock.restart()
            worker.start()
        with tqdm(desc="Pushing", unit="B", unit_scale=True, disable=None if waiting else True, leave=False) as bar:
            while waiting:
                time.sleep(POLL_SECONDS)
                bar.total = sum(worker.total for worker in waiting)
                bar.update(min(sum(worker.clock.sent for worker in waiting), bar.total) - bar.n)
                for worker in list(waiting):
                    if (count := len(worker.upload_queue.pending())) < left[worker]:  # perhaps by another process
                        left[worker] = count
                        worker.clock.restart()
                    if not count or worker.refusal or worker.clock.has_expired():
                        waiting.remove(worker)
                        failures += [_failure(worker, count)] if count else []
    finally:
        for worker in workers:
            worker.stop()
    return failures


def _failure(worker: UploadWorker, count: int) -> str:
    unanswered = "a file was sent in full, and the hub has not answered" if worker.clock.is_storing else None
    cause = worker.last_error or unanswered
    stalled = f"no progress in {worker.timeout:g} s" + (f" ({cause})" if cause else "")
    pushes = "1 push" if count == 1 else f"{count} pushes"
    return f"{pushes} did not reach {worker.upload_queue.target.repo}: {worker.refusal or stalled}"
