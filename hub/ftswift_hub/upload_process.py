"""The process that empties one outbox. Only a process can be stopped in the middle of a client's upload.

It reads its token from stdin, and reports to its parent in JSON lines on stdout.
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
from ftswift_hub.push_attempt import Delivery
from ftswift_hub.repo_setup import prepare_repo
from ftswift_hub.retry import IDLE_SECONDS, send_with_retries
from ftswift_hub.upload_queue import Push, UploadQueue

REPORT_MARK = "ftswift:"
STALLED = 75
REPORT_SECONDS = 0.25


class Sender:
    def __init__(self, outbox: UploadQueue, token: str | None, stall_seconds: float) -> None:
        self._outbox, self._stall_seconds = outbox, stall_seconds
        self._hub = open_hub(outbox.target.repo.hub, token)
        self._is_prepared = False
        self._current: tuple[int, Delivery] | None = None
        self._reached: dict[tuple[str, str], float] = {}
        self._active_at: float | None = None
        self._reported_at = 0.0

    def run(self) -> None:
        send_with_retries(self._outbox, self._send, _report)

    def watch(self, parent: int) -> None:
        """Ends this process when its parent has died, or when a call hangs: Hugging Face's have no time limit."""
        while os.getppid() == parent:
            if (active_at := self._active_at) is not None and time.monotonic() - active_at > self._stall_seconds:
                _report(retrying=f"{self._hub.title} gave no answer in {self._stall_seconds:.0f} s")
                os._exit(STALLED)
            time.sleep(IDLE_SECONDS)
        os._exit(1)

    def _send(self, push: Push) -> None:
        self._active_at = time.monotonic()
        try:
            target = self._outbox.target
            if not self._is_prepared:
                target = prepare_repo(self._hub, target, _say)
                if target != self._outbox.target:
                    self._outbox.retarget(target)
                self._is_prepared = True
            identity = (push.folder / "files").stat().st_mtime_ns
            if self._current is None or self._current[0] != identity:
                self._current, self._reached = (identity, Delivery(self._hub, target, self._note, _say)), {}
            self._current[1].attempt(push, lambda total: _report(total=total))
        finally:
            self._active_at = None
        self._current = None
        with suppress(OSError):  # removing the push is what frees space on a full disk
            self._outbox.note_delivery(push)
        _report(delivered=push.message)
        self._outbox.remove(push)

    def _note(self, stage: str, name: str, amount: float) -> None:
        """Only getting further than any earlier attempt counts as progress."""
        self._active_at = now = time.monotonic()
        if amount > self._reached.get((stage, name), 0):
            self._reached[stage, name] = amount
            if now - self._reported_at > REPORT_SECONDS:
                self._reported_at = now
                _report(sent=sum(done for (kind, _), done in list(self._reached.items()) if kind == "sent"))


def _say(notice: str) -> None:
    _report(notice=notice)


def _report(**news: Any) -> None:
    os.write(sys.stdout.fileno(), f"\n{REPORT_MARK}{json.dumps(news)}\n".encode())


def main() -> None:
    settings = json.loads(sys.stdin.readline())
    if hasattr(os, "nice"):
        os.nice(10)  # training comes first
    outbox = UploadQueue(Path(settings["outbox"]))
    sender = Sender(outbox, settings["token"], settings["stall_seconds"])
    threading.Thread(target=sender.watch, args=(settings["parent"],), daemon=True).start()
    with FileLock(outbox.folder / "sending.lock"):
        sender.run()


if __name__ == "__main__":
    main()
