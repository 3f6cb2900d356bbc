"""Failures whose message is written for the user: what, where, and how to fix it."""

from importlib.util import find_spec


class FtswiftError(Exception):
    """The job failed for a reason that ftswift can explain. Exit code 1 on the command line."""


class InputError(FtswiftError, ValueError):
    """A flag, file or model name is wrong. Exit code 2 on the command line."""


class GateError(FtswiftError):
    """An evaluation finished, and missed a threshold. Exit code 3; `eval_main` returns `failures` instead."""


class RankError(FtswiftError):
    """One of several processes died. The message may hold its traceback."""


class TrainingInterrupted(FtswiftError):
    """A signal stopped the run, and `checkpoint` holds its last step. Exit code 128 + `signal` on the command line."""

    def __init__(self, message: str, signal: int, checkpoint: str) -> None:
        super().__init__(message, signal, checkpoint)
        self.signal, self.checkpoint = signal, checkpoint

    def __str__(self) -> str:
        return self.args[0]


def require_extra(package: str, extra: str, needed_by: str, distribution: str | None = None) -> None:
    """Raises `InputError`, saying what to install, if an optional package is missing."""
    if find_spec(package) is None:
        name = distribution or package
        raise InputError(f"{needed_by} needs {name}. Run: pip install {name}  (ftswift's extra {extra!r}).")


def one_line(error: BaseException, limit: int = 300) -> str:
    """Shortens another library's error to one line, to quote inside one of ours."""
    reason = str(error)
    if isinstance(error, OSError) and error.strerror:  # without Python's "[Errno 2]"
        reason = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    text = " ".join(reason.split()) or type(error).__name__
    return (text if len(text) <= limit else text[:limit] + "...").rstrip(".")
