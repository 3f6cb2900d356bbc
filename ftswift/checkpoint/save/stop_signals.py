"""Turning a request to stop into a flag that the training loop reads between steps."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

from ftswift_backends.launcher import STOP_SIGNALS

logger = logging.getLogger(__name__)


class StopSignals:
    """Catches SIGTERM, SIGINT and their kin, so that the run can save before it stops."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._previous_handlers: dict[int, Any] = {}
        self._process = os.getpid()
        self._ctrl_c_seen = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Installs the handlers for a block. Only the main thread can, and a signal that was ignored stays so."""
        if threading.current_thread() is threading.main_thread():
            wanted = [number for number in STOP_SIGNALS if signal.getsignal(number) not in (signal.SIG_IGN, None)]
            self._previous_handlers = {number: signal.signal(number, self._receive) for number in wanted}
        try:
            yield
        finally:
            for number, handler in self._previous_handlers.items():
                signal.signal(number, handler)

    def call_previous_handler(self) -> None:
        """Calls the program's own handler, such as a scheduler's that requeues the job."""
        handler = self._previous_handlers.get(self.received or 0)
        if callable(handler) and handler is not signal.default_int_handler:
            handler(self.received, None)

    def raise_again(self) -> None:
        """Raises again a signal that came too late to stop anything, so that it is not lost."""
        if self.received is not None:
            signal.raise_signal(self.received)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # a forked child has no step to finish
            signal.signal(number, self._previous_handlers[number])
            signal.raise_signal(number)
            return
        if number == signal.SIGINT:
            if self._ctrl_c_seen:
                raise KeyboardInterrupt
            self._ctrl_c_seen = True
        if self.received is None:
            self.received = signal.Signals(number)
            again = " Press Ctrl-C again to stop without saving." if number == signal.SIGINT else ""
            with suppress(RuntimeError):  # the signal may have come in the middle of a write to the same stream
                logger.warning("%s: finishing this step, then saving.%s", self.received.name, again)
