"""Keeping a data loader's worker processes from spoiling a stop or a resume."""

import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from ftswift_backends.launcher import STOP_SIGNALS


def protect_workers(loader: Any, seed: int) -> None:
    """Makes a loader's workers survive a stop signal, and keeps their seeds from shifting a resumed run's dropout."""
    plain = getattr(loader, "base_dataloader", loader)
    if not isinstance(plain, DataLoader) or not plain.num_workers or isinstance(plain.worker_init_fn, _WorkerInit):
        return
    plain.worker_init_fn = _WorkerInit(plain.worker_init_fn, os.getpid())
    if plain.persistent_workers and plain.generator is None:
        # They draw their seed once in a process. From the global generator, that would shift a resumed run's dropout.
        plain.generator = torch.Generator().manual_seed(seed)


@dataclass(frozen=True)
class _WorkerInit:
    """Terminals and schedulers signal every process of a job. A worker that died would end the run unsaved."""

    user_init: Callable[[int], None] | None
    trainer_process: int

    def __call__(self, worker: int) -> None:
        for number in STOP_SIGNALS:
            if number != signal.SIGTERM:
                signal.signal(number, signal.SIG_IGN)
        if hasattr(signal, "sigwaitinfo"):
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
            threading.Thread(target=self._exit_when_the_trainer_asks, daemon=True).start()
        if self.user_init is not None:
            self.user_init(worker)

    def _exit_when_the_trainer_asks(self) -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != self.trainer_process:
            pass
        os._exit(0)
