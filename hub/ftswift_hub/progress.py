"""Telling a push that is getting somewhere from one that only repeats itself."""

from time import monotonic

MAX_STORING_SECONDS = 3600.0
BYTES_PER_TIMEOUT = 1e9
"""For so many bytes that it has to store, a hub gets one more timeout."""
MAX_FREE_REPEATS = 3
BUFFERED_BYTES = 16 * 2**20
"""What sockets may hold. A client counts it as sent, so attempts that hang at the same place differ by up to this."""


def storing_seconds(size: float, seconds_per_byte: float) -> float:
    """Returns how long a hub may take to store `size` bytes after the last has been sent."""
    return min(size * seconds_per_byte, MAX_STORING_SECONDS)


class ProgressClock:
    """Measures how long a queue has gone without progress, over all attempts and upload processes.

    Only getting further than any earlier attempt at the push restarts the clock. Covering old ground stops it, since
    sending a large file again may take longer than the timeout, but only for a few attempts, so that the wait ends.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout, self.seconds_per_byte = timeout, timeout / BYTES_PER_TIMEOUT
        self.sent, self.is_storing = 0.0, False
        self._push: int | None = None
        self._furthest: dict[tuple[str, str], float] = {}
        self._sent_before: dict[str, float] = {}
        """By file, how far the attempts before this one came."""
        self._repeats = 0
        self._idle_since = monotonic()
        """In the future while the hub has time to store a file."""
        self._moved_at: float | None = None

    def has_expired(self) -> bool:
        """Says whether the timeout has passed without progress."""
        return monotonic() - self._idle_since > self.timeout

    def restart(self) -> None:
        """Gives the queue at least its whole timeout from now."""
        self._idle_since, self._repeats = max(self._idle_since, monotonic()), 0

    def start_attempt(self, push: int) -> None:
        """Notes a new attempt at the push with this identity."""
        self.end_attempt()
        if push != self._push:
            self._push, self._furthest, self._repeats, self.sent = push, {}, 0, 0
        self._sent_before = {name: amount for (stage, name), amount in self._furthest.items() if stage == "sent"}

    def end_attempt(self) -> None:
        """Notes that the attempt is over, and with it any time that the hub had for storing."""
        self._repeats += self._moved_at is not None
        self._moved_at, self._idle_since, self.is_storing = None, min(self._idle_since, monotonic()), False

    def finish_push(self) -> None:
        """Notes that the push has arrived."""
        self.end_attempt()
        self._push, self._idle_since, self.sent = None, monotonic(), 0

    def record(self, stage: str, name: str, amount: float) -> None:
        """Takes a report of the running attempt, as a `ProgressLogger`."""
        now, self.is_storing = monotonic(), stage == "storing"
        if (gain := amount - self._furthest.get((stage, name), 0)) > 0:
            self._furthest[stage, name] = amount
            self.sent += gain if stage == "sent" else 0
        is_resent = stage == "sent" and name in self._sent_before and amount <= self._sent_before[name] + BUFFERED_BYTES
        if gain > 0 and not is_resent:
            self._repeats = 0
            self._idle_since = now + (storing_seconds(amount, self.seconds_per_byte) if self.is_storing else 0)
        elif self._moved_at is not None and self._repeats <= MAX_FREE_REPEATS:
            self._idle_since = min(self._idle_since + now - self._moved_at, now)
        self._moved_at = now
