"""Starts a job's ranks with torchrun, and collects their result or error.

On a signal torchrun kills its ranks after 30 s, and on a failure it prints pages of its own. So it runs with the stop
signals blocked and its stderr in a file. Signals go straight to the ranks, and each rank reports through a file.
"""

import atexit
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

REPORTS_VARIABLE, LAUNCHER_PID_VARIABLE = "FTSWIFT_REPORTS", "FTSWIFT_LAUNCHER"
STOP_SIGNALS = tuple(
    signal.Signals[name] for name in ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGINT") if hasattr(signal, name)
)
FAILURE = re.compile(r"rank +: (\d+) \(local_rank: \d+\)\s+exitcode +: (-?\d+) \(pid: (\d+)\)")
TERMINATED = re.compile(r"Sending process (\d+) closing signal")
KILLED = re.compile(r"Unable to shutdown process (\d+) ")


class RankFailedError(Exception):
    """A rank ended with an unexpected error, or died without reporting."""


@dataclass(frozen=True)
class _Report:
    rank: int
    time: float
    result: Any = None
    error: BaseException | None = None
    is_original: bool = True
    is_expected: bool = True


def launch(job: Job, module: str, arguments: Sequence[str], environment: Mapping[str, str]) -> Any:
    """Runs `python -m module arguments` on each rank, and returns their result or raises their error.

    The module must call `run_rank`.
    """
    if os.name == "nt":
        raise BackendError("On Windows, start the ranks with torchrun: torchrun --nproc_per_node N -m ftswift_cli sft")
    with tempfile.TemporaryDirectory(prefix="ftswift-ranks-") as folder, Path(folder, "log").open("wb") as log:
        rank_environment = (
            _environment(job) | dict(environment) | {REPORTS_VARIABLE: folder, LAUNCHER_PID_VARIABLE: str(os.getpid())}
        )
        with _stop_signals_blocked():
            # torchrun reads each word as a template.
            command = [
                *_torchrun_command(job),
                "--module",
                module,
                *(argument.replace("$", "$$") for argument in arguments),
            ]
            torchrun = subprocess.Popen(command, env=rank_environment, stdin=subprocess.DEVNULL, stdout=2, stderr=log)
        with _forwarding_signals(torchrun) as received:
            torchrun.wait()
        reports = [pickle.loads(file.read_bytes()) for file in Path(folder).glob("*.report")]
        torchrun_log = Path(folder, "log").read_text(errors="replace")
    if received and torchrun.returncode and not any(report.is_expected for report in reports):
        signal.raise_signal(received[0])  # it came before training began, so there was nothing to save
    return _result_or_raise(job, reports, torchrun_log)


def run_rank(work: Callable[[], Any], *, expected_errors: tuple[type, ...], clean_exit_errors: tuple[type, ...]) -> int:
    """Runs `work` as one launched rank, reports its outcome to the launcher, and returns the exit code.

    `expected_errors` are reported as they are, and others with their traceback. `clean_exit_errors` are raised on all
    ranks alike, so they exit with 0 and torchrun kills none.
    """
    os.dup2(1, 2)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    threading.Thread(target=_exit_with_launcher, args=(int(os.environ[LAUNCHER_PID_VARIABLE]),), daemon=True).start()
    rank = int(os.environ["RANK"])
    atexit.register(_exit_before_teardown)  # now, so that it runs after the handlers that `work` adds
    try:
        result = work()
        report = _Report(rank, time.time(), result)
    except BaseException as error:  # noqa: BLE001 - the launcher raises it
        is_expected = isinstance(error, expected_errors)
        reported = error if is_expected else RankFailedError(f"Rank {rank} failed:\n{traceback.format_exc().rstrip()}")
        report = _Report(rank, time.time(), None, reported, not hasattr(error, RELAYED), is_expected)
    temporary = Path(os.environ[REPORTS_VARIABLE], f"{rank}.draft")
    temporary.write_bytes(pickle.dumps(report))
    temporary.rename(temporary.with_suffix(".report"))
    if isinstance(report.error, (type(None), *clean_exit_errors)):
        atexit.unregister(_exit_before_teardown)  # the teardown closes any file that the user's code left open
        return 0
    return 1


def _exit_before_teardown() -> None:
    """A failed rank's process group may live on. Its threads would abort the process as the interpreter shuts down."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)


def _exit_codes(torchrun_log: str) -> dict[int, int]:
    """Returns the exit code of each failed rank that torchrun did not end itself.

    Its own "root cause" is no guide: of ranks that end between two of its polls, it names the lowest.
    """
    terminated, killed = TERMINATED.findall(torchrun_log), KILLED.findall(torchrun_log)
    return {
        int(rank): int(code)
        for rank, code, pid in FAILURE.findall(torchrun_log)
        if pid not in (killed if int(code) == -signal.SIGKILL else terminated)
    }


def _result_or_raise(job: Job, reports: list[_Report], torchrun_log: str) -> Any:
    codes = _exit_codes(torchrun_log)
    if unreported := codes.keys() - {report.rank for report in reports}:  # its peers' errors only follow from this
        rank = min(unreported)
        code = codes[rank]
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        advice = " The machine may have run out of memory." if code == -signal.SIGKILL else ""
        raise RankFailedError(f"Rank {rank} {how}, so all were stopped.{advice}")
    errors = sorted(
        (r for r in reports if r.error is not None), key=lambda report: (not report.is_original, report.time)
    )
    if errors and errors[0].error is not None:
        raise errors[0].error
    if len(reports) < job.processes:  # or else the work is done, even if a rank then crashed in its teardown
        last_line = torchrun_log.strip().rpartition("\n")[2]
        raise RankFailedError(f"torchrun failed ({last_line}). Check MASTER_ADDR, MASTER_PORT and NNODES.")
    return min(reports, key=lambda report: report.rank).result


def _torchrun_command(job: Job) -> list[str]:
    flags = {"nproc-per-node": job.processes, "nnodes": job.nodes, "node-rank": job.node_rank}
    arguments = [f"--{name}={value}" for name, value in flags.items()]
    rendezvous = [f"--master-addr={job.address}", f"--master-port={job.port or _free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", *arguments, *rendezvous]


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
def _stop_signals_blocked() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _forwarding_signals(torchrun: subprocess.Popen[bytes]) -> Iterator[list[int]]:
    received: list[int] = []

    def forward(number: int, _: Any) -> None:
        received.append(number)
        with suppress(psutil.NoSuchProcess):  # it has just ended
            ranks = psutil.Process(torchrun.pid).children()
            for rank in ranks:
                rank.send_signal(number)
            if not ranks:
                torchrun.kill()

    is_main_thread = threading.current_thread() is threading.main_thread()
    handled = [
        number for number in STOP_SIGNALS if is_main_thread and signal.getsignal(number) not in (signal.SIG_IGN, None)
    ]
    previous = {number: signal.signal(number, forward) for number in handled}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _exit_with_launcher(launcher: int) -> None:
    """Exits when the launcher does: an orphaned rank would keep training, with the run's folder locked."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(launcher)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)
