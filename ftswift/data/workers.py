"""Maps a function over batches in worker processes. Chat templates run in Python, so threads would not help."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from ftswift.utils.errors import FtswiftError

Result = TypeVar("Result")

_work: list[Callable[[Any], Any]] = []
"""A worker's function, which it inherits by fork because the function may not pickle."""


def usable_cores() -> int:
    """Returns the number of CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_order(work: Callable[[Any], Result], batches: Iterable[Any], processes: int) -> Iterator[Result]:
    """Yields `work(batch)` for each batch in order, using up to `processes` forked workers."""
    # Only by fork: a fresh process would import for longer than it works, and run the user's script again.
    if processes < 2 or sys.platform != "linux" or multiprocessing.current_process().daemon:
        yield from map(work, batches)
        return
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _init_worker, (work,))
    pending: deque[Future[Result]] = deque()
    try:
        for batch in batches:
            pending.append(pool.submit(_run, batch))
            if len(pending) > 2 * processes:  # so that memory does not grow with the data
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool as error:
        raise FtswiftError(
            "A tokenizing process died, perhaps for lack of memory. Lower --dataset_num_proc."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _init_worker(work: Callable[[Any], Any]) -> None:
    _work.append(work)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):  # an image processor may use it, and its thread pool does not survive a fork
        torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _run(batch: Any) -> Any:
    return _work[0](batch)


def _exit_with_parent() -> None:
    """Exits when the parent does: a worker that outlived a killed run would hold its locks forever."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)
