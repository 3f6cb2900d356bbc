"""The child process that empties one upload queue. `retry.py` has its loop.

It is a process because neither client can be stopped in mid-call, and Hugging Face's has no timeouts. It reads its
token from stdin, and reports to its parent in JSON lines on stdout.
"""

import json
import os
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock

from ftswift_hub.choice import open_hub
from ftswift_hub.progress import storing_seconds
from ftswift_hub.push_attempt import PushSender
from ftswift_hub.repo_setup import prepare_repo
from ftswift_hub.retry import IDLE_SECONDS, send_with_retries
from ftswift_hub.upload_queue import Push, UploadQueue

REPORT_MARK = "ftswift:"
STALLED_EXIT_CODE = 75


class Uploader:
    """Sends one queue's pushes, and reports their progress to the parent."""

    def __init__(
        self, upload_queue: UploadQueue, token: str | None, stall_seconds: float, seconds_per_byte: float
    ) -> None:
        self._queue, self._stall_seconds, self._seconds_per_byte = upload_queue, stall_seconds, seconds_per_byte
        self._hub = open_hub(upload_queue.target.repo.hub, token)
        self._hub.configure_upload_process()
        self._is_prepared = False
        self._current: tuple[int, PushSender] | None = None
        self._activity: tuple[float, float] | None = None
        """During an attempt: when it last moved, and the bytes that the hub is storing since."""
        self._unreported: dict[tuple[str, str], float] = {}
        self._reporting = threading.Lock()

    def run(self) -> None:
        """Sends pushes until the hub refuses one."""
        send_with_retries(self._queue, self._send, _report)

    def watch(self, parent: int) -> None:
        """Ends this process when its parent has died, or when a call hangs: Hugging Face's have no time limit."""
        while os.getppid() == parent:
            self._report_progress()
            if (activity := self._activity) is not None:
                moved_at, storing = activity
                if time.monotonic() - moved_at > (limit := self._silence_limit(storing)):
                    _report(retrying=f"{self._hub.title} gave no answer in {limit:.0f} s")
                    os._exit(STALLED_EXIT_CODE)
            time.sleep(IDLE_SECONDS)
        os._exit(1)

    def _silence_limit(self, storing: float) -> float:
        """Returns how long a call may be silent before it counts as hung, while the hub stores so many bytes."""
        if not storing:
            return self._stall_seconds
        return max(
            self._stall_seconds + storing_seconds(storing, self._seconds_per_byte), self._hub.min_storing_seconds
        )

    def _send(self, push: Push) -> None:
        identity = (push.folder / "files").stat().st_mtime_ns
        _report(attempt=identity)
        self._activity = (time.monotonic(), 0)
        try:
            target = self._queue.target
            if not self._is_prepared:
                target = prepare_repo(self._hub, target, _notify)
                if target != self._queue.target:
                    self._queue.write_target(target)
                self._is_prepared = True
            if self._current is None or self._current[0] != identity:
                self._current = (identity, PushSender(self._hub, target, self._on_progress, _notify))
            delivery = self._current[1].attempt(push, lambda total: _report(total=total))
        finally:
            with self._reporting:
                self._activity = None
            self._report_progress()
        self._current = None
        with suppress(OSError):  # removing the push is what frees space on a full disk
            self._queue.record_delivery(push, delivery)
        _report(delivered=push.message, **asdict(delivery))
        self._queue.remove(push)

    def _on_progress(self, stage: str, name: str, amount: float) -> None:
        with self._reporting:
            if self._activity is not None:  # a client's thread may outlive a failed attempt
                self._activity = (time.monotonic(), amount if stage == "storing" else 0)
                self._unreported.pop((stage, name), None)  # so that the latest is reported last
                self._unreported[stage, name] = amount

    def _report_progress(self) -> None:
        """Tells the parent where each file stands. Only the parent knows how far earlier processes came."""
        with self._reporting:
            for (stage, name), amount in self._unreported.items():
                _report(progress=(stage, name, amount))
            self._unreported.clear()


def _notify(notice: str) -> None:
    _report(notice=notice)


def _report(**event: Any) -> None:
    os.write(sys.stdout.fileno(), f"\n{REPORT_MARK}{json.dumps(event)}\n".encode())


def main() -> None:
    """Reads the settings from stdin, takes the queue's sending lock, and sends."""
    settings = json.loads(sys.stdin.readline())
    if hasattr(os, "nice"):
        os.nice(10)  # training comes first
    upload_queue = UploadQueue(Path(settings["queue"]))
    uploader = Uploader(upload_queue, settings["token"], settings["stall_seconds"], settings["seconds_per_byte"])
    threading.Thread(target=uploader.watch, args=(settings["parent"],), daemon=True).start()
    with FileLock(upload_queue.folder / "sending.lock"):
        uploader.run()


if __name__ == "__main__":
    main()
