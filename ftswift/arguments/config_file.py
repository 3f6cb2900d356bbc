"""`--config`: the same keys as the flags, in YAML or JSON."""

import json
import os
from pathlib import Path
from typing import Any

import yaml

from ftswift.errors import InputError
from ftswift.textfile import read_text


def read_config_file(file: str | os.PathLike[str]) -> dict[str, Any]:
    """Values stay text, to be typed by their options: YAML's own guesses make `no` false and `1e-4` text."""
    text = read_text(Path(file))
    try:
        # JSON may be indented with tabs, which YAML forbids.
        root = yaml.compose(text.replace("\t", " ") if text.lstrip().startswith("{") else text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        # Not YAML's own message: it quotes the line, which may hold a token.
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or "a bad character"
        where = f"line {mark.line + 1}, column {mark.column + 1}, " if mark else ""
        raise InputError(f"{file} is not valid YAML or JSON: {where}{problem}.") from None
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{file} must hold flags and their values, one `name: value` to a line.")
    values: dict[str, Any] = {}
    for key, node in root.value:
        name = str(key.value).strip()
        if name in values:
            raise InputError(f"{file}, line {key.start_mark.line + 1}: {name} is given twice; keep one.")
        values[name] = _value(node)
    return values


def _value(node: yaml.Node) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_scalar(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return {str(key.value): _guess_type(_scalar(item)) for key, item in node.value}
    return _scalar(node)


def _scalar(node: yaml.Node) -> Any:
    if node.tag.endswith(":null") or not isinstance(node.value, str):
        return None
    # JSON writes a character beyond the basic plane as two escapes, which YAML leaves apart.
    return node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _guess_type(text: str | None) -> Any:
    """A nested value has no option to say what type it is."""
    try:
        return json.loads(text or "null")
    except json.JSONDecodeError:
        return text
