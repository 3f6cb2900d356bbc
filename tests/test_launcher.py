"""`ftswift sft` starting its own ranks."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

import ranks
import runs
from engine_runs import STEPS, assert_same_logs, flags
from ftswift_backends.launcher import RankFailedError, launch
from ftswift_backends.placement import Job

pytestmark = pytest.mark.slow

FAULTY_RANK = """
import atexit, os, signal, sys, time
import psutil
from ftswift_backends.launcher import run_rank

rank, torchrun = int(os.environ["RANK"]), psutil.Process().parent()

def wait_for(condition):
    while not condition():
        time.sleep(0.01)

def raises():
    time.sleep(600) if rank == 0 else 1 / 0

def killed_unseen():
    # torchrun is paused until both have ended, as when they end between two of its polls.
    wait_for(lambda: len(torchrun.children()) == 2)
    (other,) = (child for child in torchrun.children() if child.pid != os.getpid())
    if rank == 1:
        time.sleep(600)
    torchrun.suspend()
    other.kill()
    wait_for(lambda: other.status() == psutil.STATUS_ZOMBIE)
    # The pipe closes when this rank ends.
    psutil.Popen(["sh", "-c", f"read end; sleep 0.2; kill -CONT {torchrun.pid}"], stdin=os.pipe()[0])
    raise ConnectionError("closed by peer")

def killed_slowly():
    # The kill shows only after torchrun has begun to stop the job, as when a device is slow to let go.
    signal.signal(signal.SIGTERM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    ready = os.path.join(os.path.dirname(__file__), "ready")
    if rank == 1:
        os.mkdir(ready)
        time.sleep(600)
    wait_for(lambda: os.path.exists(ready))
    raise ConnectionError("closed by peer")

class AbortsInTeardown:
    def __del__(self, abort=os.abort):
        abort()

def aborts_in_teardown():
    sys.kept = AbortsInTeardown()
    ready = os.path.join(os.environ["FTSWIFT_REPORTS"], f"{1 - rank}.report")
    atexit.register(wait_for, lambda: os.path.exists(ready))  # a job's ranks finish together
    return f"result of {rank}"

def leaves_a_file_open():
    global log
    log = open(os.path.join(os.path.dirname(__file__), f"log-{rank}"), "w")
    log.write("buffered")

sys.exit(run_rank(globals()[sys.argv[1]], expected_errors=(), clean_exit_errors=()))
"""


@contextmanager
def started(words, folder=None, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    command = [sys.executable, "-P", "-m", "ftswift_cli", "sft", *words]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=environment, **pipes) as job:
        try:
            yield job
        finally:
            job.kill()


def until(job, text):
    for line in job.stderr:
        if text in line:
            return
    raise AssertionError(f"it ended without saying {text!r}")


def ranks_of(job):
    (torchrun,) = psutil.Process(job.pid).children()
    return sorted(torchrun.children(), key=lambda process: process.environ()["RANK"])


def test_two_nodes_with_folders_of_their_own_train_stop_and_resume(one_process, tmp_path):
    """Each has its own working folder, so neither finds the other's `out`."""
    folders = [tmp_path / name for name in ("first", "second")]
    for folder in folders:
        folder.mkdir()

    @contextmanager
    def nodes(*more):
        meeting = {"NNODES": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": ranks.free_port(), "OMP_NUM_THREADS": 1}
        words = flags(one_process, "out", "lora", 2, "--fsdp", *more)
        with (
            started(words, folders[0], NODE_RANK=0, **meeting) as first,
            started(words, folders[1], NODE_RANK=1, **meeting) as second,
        ):
            yield first, second

    with nodes() as (first, second):
        until(first, "step 4/")
        second.send_signal(signal.SIGTERM)
        told = [job.communicate(timeout=120)[1] for job in (first, second)]
    assert [first.returncode, second.returncode] == [128 + signal.SIGTERM] * 2, told
    assert all("Stopped by SIGTERM" in text and "Traceback" not in text for text in told)
    assert 4 <= runs.steps(folders[0] / "out")[-1] < STEPS

    with nodes("--resume_from_checkpoint", "auto") as jobs:
        told = [job.communicate(timeout=240)[1] for job in jobs]
    assert [job.returncode for job in jobs] == [0, 0], told
    assert "Resuming from" in told[0]
    assert_same_logs(folders[0] / "out", one_process / "lora")
    assert not runs.contents(folders[1])


def test_results_logs_and_pushes_come_once_and_the_token_is_on_no_ranks_command_line(one_process, tmp_path, hubs):
    pushing = ["--push_to_hub", "--hub_model_id", "hf:me/x", "--hub_token", hubs.hf.token, "--hub_strategy", "end"]
    with started(flags(one_process, tmp_path / "out", "lora", 2, *pushing), NPROC_PER_NODE=2, HF_TOKEN="") as job:
        until(job, "step 1/")
        lines = [" ".join(process.cmdline()) for process in psutil.Process(job.pid).children(recursive=True)]
        out, err = job.communicate(timeout=240)

    assert job.returncode == 0, err
    assert len(lines) >= 3 and not any(hubs.hf.token in line for line in lines)
    assert out.count("Checkpoint:") == 1 and err.count(f"step {STEPS}/{STEPS}: loss") == 1
    assert "adapter_model.safetensors" in hubs.hf.repo("me/x").files()
    assert len(hubs.hf.sent("POST .*/commit/")) == 1
    assert_same_logs(tmp_path / "out", one_process / "lora")


def test_bad_data_gets_one_message_whatever_its_name_and_neighbours(one_process, tmp_path):
    (tmp_path / "b$$d.jsonl").write_text("{\n")
    (tmp_path / "psutil.py").write_text("raise SystemExit('a file in the working folder was imported')")
    words = ["--model", one_process / "model", "--dataset", "b$$d.jsonl", "--nproc_per_node", "2"]
    with started(words, tmp_path) as job:
        _, err = job.communicate(timeout=120)

    assert job.returncode == 2
    assert err.startswith("error: b$$d.jsonl, line 1") and err.count("\n") == 1


@pytest.mark.parametrize("victim", ["rank", "launcher"])
def test_a_kill_ends_every_rank(one_process, tmp_path, victim):
    words = flags(one_process, tmp_path / "out", "lora", 2, "--max_steps", 10_000, "--nproc_per_node", 2)
    with started(words) as job:
        until(job, "step 1/")
        processes = ranks_of(job)
        (processes[1] if victim == "rank" else job).kill()
        _, err = job.communicate(timeout=120)  # which lasts while any rank holds the pipe

    assert not psutil.wait_procs(processes, timeout=60)[1]
    if victim == "rank":
        assert job.returncode == 1
        assert "error: Rank 1 was killed by SIGKILL" in err and "Traceback" not in err


def launch_faulty(folder, fault):
    (folder / "faulty.py").write_text(FAULTY_RANK)
    return launch(Job(processes=2), "faulty", [fault], {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])})


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raises", r"(?s)Rank 1 failed:.*in raises.*ZeroDivisionError"),
        ("killed_unseen", "Rank 1 was killed by SIGKILL"),
        ("killed_slowly", "Rank 1 was killed by SIGKILL"),
    ],
)
def test_the_rank_that_caused_a_failure_is_named(tmp_path, fault, message):
    with pytest.raises(RankFailedError, match=message):
        launch_faulty(tmp_path, fault)


def test_a_finished_job_cannot_fail_in_teardown(tmp_path):
    assert launch_faulty(tmp_path, "aborts_in_teardown") == "result of 0"


def test_a_finished_rank_writes_out_the_files_that_are_still_open(tmp_path):
    launch_faulty(tmp_path, "leaves_a_file_open")

    assert [path.read_text() for path in tmp_path.glob("log-*")] == ["buffered"] * 2
