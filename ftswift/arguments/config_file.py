"""`--config`: the same keys as the flags, in YAML or JSON."""

import json
import os
import re
from pathlib import Path
from typing import Any

import yaml

from ftswift.utils.errors import InputError
from ftswift.utils.text_files import read_text

MAX_DEPTH = 8
YAML_UNSAFE_CHARACTERS = re.compile("[\x7f-\x9f\u2028\u2029]")
KEY_AND_PASTED_SPACE = re.compile(r"^( *[\w-]+:)\xa0", re.MULTILINE)


def read_config_file(file: str | os.PathLike[str]) -> dict[str, Any]:
    """Returns the flags in a YAML or JSON file. A run's `sft_args.json` stands for `--repeat_run`.

    Values stay text, for their options to convert: YAML's own guesses would make `no` false and `1e-4` text.
    """
    text = read_text(Path(file))
    if text.lstrip().startswith("```"):
        raise InputError(f"{file} begins with a Markdown code fence; remove the lines of backticks.")
    if text.lstrip().startswith("{"):
        # JSON may be indented with tabs, which YAML forbids, and may hold characters that YAML takes for line ends.
        text = YAML_UNSAFE_CHARACTERS.sub(lambda match: f"\\u{ord(match.group()):04x}", text.replace("\t", " "))
    try:
        root = yaml.compose(KEY_AND_PASTED_SPACE.sub(r"\1 ", text), yaml.SafeLoader)
    except yaml.YAMLError as error:
        # Not YAML's own message: it quotes the line, which may hold a token.
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or "a bad character"
        where = f"line {mark.line + 1}, column {mark.column + 1}, " if mark else ""
        raise InputError(f"{file} is not valid YAML or JSON: {where}{problem}.") from None
    except RecursionError:
        raise InputError(f"{file} is nested too deeply to hold flags.") from None
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{file} must hold flags and their values, one `name: value` to a line.")
    if any(key.value == "ftswift" for key, _ in root.value):  # a run's record, whose flags do not count as given
        return {"repeat_run": os.fspath(file)}
    values: dict[str, Any] = {}
    for key, node in root.value:
        name, where = str(key.value).strip().lower(), f"{file}, line {key.start_mark.line + 1}"
        if name in values:
            raise InputError(f"{where}: {name} is given twice; keep one.")
        values[name] = _value(node, where)
    return values


def _value(node: yaml.Node, where: str, depth: int = 0, *, has_option: bool = True) -> Any:
    if depth > MAX_DEPTH:
        raise InputError(f"{where}: the value is nested past the limit of {MAX_DEPTH} levels; flatten it.")
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, where, depth + 1, has_option=has_option) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return {str(key.value): _value(item, where, depth + 1, has_option=False) for key, item in node.value}
    if node.tag.endswith(":null"):
        return None
    # JSON writes a character beyond the basic plane as two escapes, which YAML leaves apart.
    text = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text if has_option else _guess_type(text)


def _guess_type(text: str) -> Any:
    """A nested value has no option to say what type it is."""
    try:
        return json.loads(text or "null")
    except json.JSONDecodeError:
        return text
