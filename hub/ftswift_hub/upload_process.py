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
from pathlib import Path
from typing import Any

from filelock import FileLock

from ftswift_hub.choice import open_hub
from ftswift_hub.push_attempt import PushSender
from ftswift_hub.repo_setup import prepare_repo
from ftswift_hub.retry import IDLE_SECONDS, send_with_retries
from ftswift_hub.upload_queue import Push, UploadQueue

REPORT_MARK = "ftswift:"
STALLED_EXIT_CODE = 75
REPORT_SECONDS = 0.25


class Uploader:
    """Sends one queue's pushes, and reports their progress to the parent."""

    def __init__(self, upload_queue: UploadQueue, token: str | None, stall_seconds: float) -> None:
        self._queue, self._stall_seconds = upload_queue, stall_seconds
        self._hub = open_hub(upload_queue.target.repo.hub, token)
        self._is_prepared = False
        self._current: tuple[int, PushSender] | None = None
        self._reached: dict[tuple[str, str], float] = {}
        self._active_at: float | None = None
        self._reported_at = 0.0

    def run(self) -> None:
        """Sends pushes until the hub refuses one."""
        send_with_retries(self._queue, self._send, _report)

    def watch(self, parent: int) -> None:
        """Ends this process when its parent has died, or when a call hangs: Hugging Face's have no time limit."""
        while os.getppid() == parent:
            if (active_at := self._active_at) is not None and time.monotonic() - active_at > self._stall_seconds:
                _report(retrying=f"{self._hub.title} gave no answer in {self._stall_seconds:.0f} s")
                os._exit(STALLED_EXIT_CODE)
            time.sleep(IDLE_SECONDS)
        os._exit(1)

    def _send(self, push: Push) -> None:
        self._active_at = time.monotonic()
        try:
            target = self._queue.target
            if not self._is_prepared:
                target = prepare_repo(self._hub, target, _notify)
                if target != self._queue.target:
                    self._queue.write_target(target)
                self._is_prepared = True
            identity = (push.folder / "files").stat().st_mtime_ns
            if self._current is None or self._current[0] != identity:
                self._current, self._reached = (identity, PushSender(self._hub, target, self._on_progress, _notify)), {}
            self._current[1].attempt(push, lambda total: _report(total=total))
        finally:
            self._active_at = None
        self._current = None
        with suppress(OSError):  # removing the push is what frees space on a full disk
            self._queue.record_delivery(push)
        _report(delivered=push.message)
        self._queue.remove(push)

    def _on_progress(self, stage: str, name: str, amount: float) -> None:
        """Records progress. Only getting further than any earlier attempt counts."""
        self._active_at = now = time.monotonic()
        if amount > self._reached.get((stage, name), 0):
            self._reached[stage, name] = amount
            if now - self._reported_at > REPORT_SECONDS:
                self._reported_at = now
                _report(sent=sum(done for (kind, _), done in list(self._reached.items()) if kind == "sent"))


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
    uploader = Uploader(upload_queue, settings["token"], settings["stall_seconds"])
    threading.Thread(target=uploader.watch, args=(settings["parent"],), daemon=True).start()
    with FileLock(upload_queue.folder / "sending.lock"):
        uploader.run()


if __name__ == "__main__":
    main()
