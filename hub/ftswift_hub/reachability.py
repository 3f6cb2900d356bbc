"""A quick check that something answers at an endpoint."""

import queue
import threading
import urllib.error
import urllib.request
from http.client import HTTPException

PROBE_SECONDS = 4.0


def why_unreachable(url: str) -> str | None:
    """Why `url` gives no usable answer within a few seconds, or None if it does. Sends no token."""
    outcome: queue.Queue[str | None] = queue.Queue()
    # A socket timeout does not cover a name lookup that hangs; a daemon thread can be left behind.
    threading.Thread(target=lambda: outcome.put(_probe(url)), daemon=True).start()
    try:
        return outcome.get(timeout=PROBE_SECONDS)
    except queue.Empty:
        return f"no answer in {PROBE_SECONDS:.0f} s"


def _probe(url: str) -> str | None:
    try:
        urllib.request.urlopen(url, timeout=2 * PROBE_SECONDS).close()
    except urllib.error.HTTPError as error:
        return f"HTTP {error.code}" if error.code >= 500 else None
    except urllib.error.URLError as error:
        return str(error.reason)
    except (OSError, HTTPException, ValueError) as error:
        return str(error) or type(error).__name__
    return None
