"""Failures whose message is written for the user: what, where, and how to fix it."""


class FtswiftError(Exception):
    """The job failed for a reason that ftswift can explain. Exit code 1 on the command line."""


class InputError(FtswiftError, ValueError):
    """A flag, file or model name is wrong. Exit code 2 on the command line."""


def one_line(error: BaseException, limit: int = 300) -> str:
    """Another library's error, short enough to quote inside one of ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    return (text if len(text) <= limit else text[:limit] + "...").rstrip(".")
