"""The driver's end of a worker: start it, ask it for one step, end it."""

import contextlib
import json
import os
import select
import signal
import subprocess
from pathlib import Path
from typing import Any

import psutil

from settings import Setting

MEMORY_RESERVE = 2**29  # bytes

# Workers read local files only, and must not report to, or look for, anything outside this machine.
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "DO_NOT_TRACK": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",
    "MODELSCOPE_ENDPOINT": "http://127.0.0.1:9",
    "TPU_SKIP_MDS_QUERY": "1",
    "USE_HF": "1",
    "WANDB_MODE": "disabled",
}


class WorkerError(Exception):
    """A worker ended early, or the machine ran out of memory."""


class WorkerProcess:
    """A tool's training process, which takes one step each time that it is asked."""

    def __init__(
        self,
        setting: Setting,
        *,
        python: Path,
        model: Path,
        data: Path,
        steps: int,
        folder: Path,
        program: str = "worker.py",
        **more: Any,
    ) -> None:
        """`more` are further fields of the worker's `Job`."""
        folder.mkdir()
        job = {
            "tool": setting.tool,
            "model": str(model),
            "data": str(data),
            "output_dir": str(folder / "output"),
            "max_steps": steps + 1,  # one to spare, so that no timed step includes the end of training
            "options": setting.options,
            **more,
        }
        caches = dict.fromkeys(["HF_DATASETS_CACHE", "MODELSCOPE_CACHE"], str(folder / "cache"))
        self._log = folder / "log.txt"
        read_end, write_end = os.pipe()
        self._reports = os.fdopen(read_end)
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [python, Path(__file__).resolve().with_name(program), json.dumps(job), str(write_end)],
                cwd=folder,
                env=os.environ | ENVIRONMENT | caches,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                pass_fds=[write_end],
                process_group=0,  # so that close() also ends its data loader processes
            )
        os.close(write_end)

    def step(self) -> dict[str, Any]:
        """Lets the worker take one step, and returns its report."""
        with contextlib.suppress(BrokenPipeError):  # receive() says why it has gone
            self._process.stdin.write(b"\n")
        return self.receive()

    def receive(self) -> dict[str, Any]:
        """Waits for the worker's next report."""
        while not select.select([self._reports], [], [], 0.25)[0]:
            if self._process.poll() is not None:  # its children may still hold the pipe open
                raise self._ended()
            # Give up before the kernel evicts the other workers' pages, or picks one to kill.
            if psutil.virtual_memory().available < MEMORY_RESERVE:
                raise WorkerError("out of memory; pick fewer --tools or --settings")
        line = self._reports.readline()
        if not line:
            raise self._ended()
        return json.loads(line)

    def close(self) -> None:
        """Kills the worker and its child processes."""
        if self._reports.closed:
            return
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._process.stdin.close()
        self._reports.close()

    def _ended(self) -> WorkerError:
        tail = self._log.read_text(errors="replace").splitlines()[-25:]
        return WorkerError("\n".join(["the worker ended early", *tail]))
