"""The error that an engine raises for a setting that it cannot run with."""


class BackendError(ValueError):
    """An engine cannot do what was asked. The message says what, and how to fix it."""
