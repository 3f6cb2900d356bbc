"""One function over many batches, in order, on all cores. Chat templates run in Python, so threads would not help."""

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
"""In a worker, its function, which is inherited because it may not pickle."""


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_order(work: Callable[[Any], Result], batches: Iterable[Any], processes: int) -> Iterator[Result]:
    # Only by fork: a fresh process would import for longer than it works, and run the user's script again.
    if processes < 2 or sys.platform != "linux" or multiprocessing.current_process().daemon:
        yield from map(work, batches)
        return
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start, (work,))
    waiting: deque[Future[Result]] = deque()
    try:
        for batch in batches:
            waiting.append(pool.submit(_run, batch))
            if len(waiting) > 2 * processes:  # so that memory does not grow with the data
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    except BrokenProcessPool as error:
        raise FtswiftError(
            "A tokenizing process died, perhaps for lack of memory. Lower --dataset_num_proc."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start(work: Callable[[Any], Any]) -> None:
    _work.append(work)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):  # an image processor may use it, and its thread pool does not survive a fork
        torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_the_parent, daemon=True).start()


def _run(batch: Any) -> Any:
    return _work[0](batch)


def _end_with_the_parent() -> None:
    """A worker that outlived a killed run would hold that run's locks for ever."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)
