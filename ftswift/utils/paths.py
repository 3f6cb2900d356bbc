"""Checks on the paths that a user names."""

import os
import re
from pathlib import Path

from ftswift.utils.errors import InputError


def require_writable_folder(location: str | Path, flag: str) -> Path:
    """Returns `location` as a path if it is, or can become, a writable local folder.

    It creates nothing, and an error names `flag`.
    """
    if re.match(r"\w+://", str(location)) or not str(location).strip():
        raise InputError(f"{flag} {str(location)!r} is not a local path. Write to a folder, or mount the bucket.")
    path = Path(location).expanduser()
    existing = next(place for place in (path, *path.absolute().parents) if os.path.lexists(place))
    if not existing.is_dir():
        raise InputError(f"{flag} {location}: {existing} is not a folder. Choose another.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"{flag} {location}: {existing} cannot be written to. Choose another folder.")
    return path
