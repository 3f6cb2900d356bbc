"""Finds the Python files that belong to a model, as opposed to those that only lie in its folder."""

import re
from pathlib import Path

AUTO_MAP = re.compile(r'"auto_map"\s*:\s*\{([^}]*)\}')
NAMED_MODULE = re.compile(r'"(?:[^"]*--)?(\w+)\.\w+"')
RELATIVE_IMPORT = re.compile(r"^\s*(?:from\s+\.(\w+)\s+import|from\s+\.\s+import\s+(\w+))", re.MULTILINE)


def find_remote_code_files(folder: Path) -> set[str]:
    """Returns the files that an `auto_map` in the folder's configs names, and those that they import."""
    maps = [found for path in folder.glob("*config.json") for found in AUTO_MAP.findall(_text(path))]
    pending, files = [module for found in maps for module in NAMED_MODULE.findall(found)], set()
    while pending:
        if (name := f"{pending.pop()}.py") not in files and (folder / name).is_file():
            files.add(name)
            pending += map("".join, RELATIVE_IMPORT.findall(_text(folder / name)))
    return files


def _text(path: Path) -> str:
    return path.read_text("utf-8", "replace")
