"""Starting a job's ranks with torchrun, and learning how they ended.

torchrun answers a signal by killing its ranks after 30 s, and a failure with pages of its own. So it runs with the
stop signals blocked and its stderr in a file; signals go straight to the ranks, and each reports through a file.
"""

import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from ftswift_backends.errors import BackendError
from ftswift_backends.placement import LOOPBACK, Job
from ftswift_backends.ranks import RELAYED

REPORTS, LAUNCHER = "FTSWIFT_REPORTS", "FTSWIFT_LAUNCHER"
STOP_SIGNALS = tuple(
    signal.Signals[name] for name in ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGINT") if hasattr(signal, name)
)
FIRST_FAILURE = re.compile(r"failed \(exitcode: (?P<code>-?\d+)\) local_rank: (?P<rank>\d+)")


class RankFailedError(Exception):
    """A rank ended with an error that nobody foresaw, or without a word."""


@dataclass(frozen=True)
class _Report:
    rank: int
    time: float
    result: Any = None
    error: BaseException | None = None
    is_own: bool = True
    is_foreseen: bool = True


def launch(job: Job, module: str, words: Sequence[str], environment: Mapping[str, str]) -> Any:
    """Runs `python -m module words` as each rank, which calls `run_rank`. Returns their result, or raises their error."""
    if os.name == "nt":
        raise BackendError("On Windows, start the ranks with torchrun: torchrun --nproc_per_node N -m ftswift_cli sft")
    with tempfile.TemporaryDirectory(prefix="ftswift-ranks-") as folder, Path(folder, "log").open("wb") as log:
        settings = _environment(job) | dict(environment) | {REPORTS: folder, LAUNCHER: str(os.getpid())}
        with _blocked():
            # torchrun reads each word as a template.
            command = [*_torchrun(job), "--module", module, *(word.replace("$", "$$") for word in words)]
            torchrun = subprocess.Popen(command, env=settings, stdin=subprocess.DEVNULL, stdout=2, stderr=log)
        with _forwarding(torchrun) as received:
            torchrun.wait()
        reports = [pickle.loads(file.read_bytes()) for file in Path(folder).glob("*.report")]
        complaint = Path(folder, "log").read_text(errors="replace")
    if received and torchrun.returncode and not any(report.is_foreseen for report in reports):
        signal.raise_signal(received[0])  # it came before training began, so there was nothing to save
    return _conclude(job, reports, complaint, failed=bool(torchrun.returncode))


def run_rank(work: Callable[[], Any], *, expected_errors: tuple[type, ...], clean_exit_errors: tuple[type, ...]) -> int:
    """Runs as one rank, and returns its exit code. `clean_exit_errors` errors come on all ranks, which then end by themselves."""
    os.dup2(1, 2)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    threading.Thread(target=_end_with, args=(int(os.environ[LAUNCHER]),), daemon=True).start()
    rank = int(os.environ["RANK"])
    try:
        result = work()
        report = _Report(rank, time.time(), result)
    except BaseException as error:  # noqa: BLE001 - the launcher raises it
        is_foreseen = isinstance(error, expected_errors)
        told = error if is_foreseen else RankFailedError(f"Rank {rank} failed:\n{traceback.format_exc().rstrip()}")
        report = _Report(rank, time.time(), None, told, not hasattr(error, RELAYED), is_foreseen)
    draft = Path(os.environ[REPORTS], f"{rank}.draft")
    draft.write_bytes(pickle.dumps(report))
    draft.rename(draft.with_suffix(".report"))
    return int(not isinstance(report.error, (type(None), *clean_exit_errors)))


def _conclude(job: Job, reports: list[_Report], complaint: str, *, failed: bool) -> Any:
    if first := FIRST_FAILURE.search(complaint):
        rank, code = job.node_rank * job.processes + int(first["rank"]), int(first["code"])
        if rank not in {report.rank for report in reports}:
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            advice = " The machine may have run out of memory." if code == -signal.SIGKILL else ""
            raise RankFailedError(f"Rank {rank} {how}, so all were stopped.{advice}")
    errors = sorted((r for r in reports if r.error is not None), key=lambda report: (not report.is_own, report.time))
    if errors and errors[0].error is not None:
        raise errors[0].error
    if failed or not reports:
        last_words = complaint.strip().rpartition("\n")[2]
        raise RankFailedError(f"torchrun failed ({last_words}). Check MASTER_ADDR, MASTER_PORT and NNODES.")
    return min(reports, key=lambda report: report.rank).result


def _torchrun(job: Job) -> list[str]:
    flags = {"nproc-per-node": job.processes, "nnodes": job.nodes, "node-rank": job.node_rank}
    words = [f"--{name}={value}" for name, value in flags.items()]
    meeting = [f"--master-addr={job.address}", f"--master-port={job.port or _free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", *words, *meeting]


def _environment(job: Job) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(cores, psutil.cpu_count(logical=False) or cores)
    defaults = {"OMP_NUM_THREADS": str(max(cores // job.processes, 1))}
    defaults["PYTHONSAFEPATH"] = "1"  # or a folder named datasets/ would pass for that package
    if sys.platform == "linux" and job.address in (LOOPBACK, "localhost"):
        defaults["GLOO_SOCKET_IFNAME"] = "lo"  # or gloo looks the machine's name up, and listens there
    return defaults | dict(os.environ)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]


@contextmanager
def _blocked() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _forwarding(torchrun: subprocess.Popen[bytes]) -> Iterator[list[int]]:
    received: list[int] = []

    def forward(number: int, _: Any) -> None:
        received.append(number)
        with suppress(psutil.NoSuchProcess):  # it has just ended
            ranks = psutil.Process(torchrun.pid).children()
            for rank in ranks:
                rank.send_signal(number)
            if not ranks:
                torchrun.kill()

    may_listen = threading.current_thread() is threading.main_thread()
    wanted = [
        number for number in STOP_SIGNALS if may_listen and signal.getsignal(number) not in (signal.SIG_IGN, None)
    ]
    earlier = {number: signal.signal(number, forward) for number in wanted}
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _end_with(launcher: int) -> None:
    """An orphan would train on and keep the run's folder locked."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(launcher)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)
