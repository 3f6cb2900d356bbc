class BackendError(ValueError):
    """An engine cannot do what was asked. The message says what, and how to fix it."""
