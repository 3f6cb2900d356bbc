"""ms-swift's flags and values that ask for what other flags of ours do."""

from collections.abc import Collection, Mapping
from typing import Any

from ftswift.arguments.option import FALSE_WORDS, TRUE_WORDS
from ftswift.utils.errors import InputError

EMPTY_THINK = "ignore_empty_think"
SWITCHES: Mapping[tuple[str, bool], tuple[str, Any]] = {
    ("use_chat_template", False): ("template_type", "default-generation"),
    ("strict", False): ("skip_bad_rows", True),
}
"""A flag of ms-swift's with its value, and the flag of ours that says the same."""


def reworded(values: Mapping[str, Any], options: Collection[str]) -> dict[str, Any]:
    """Returns the typed flags in our words, where the command has the `options` for that."""
    result: dict[str, Any] = {}
    for key, value in values.items():
        name, text = key.replace("-", "_"), str(value).strip().lower()
        switch = SWITCHES.get((name, text in TRUE_WORDS)) if text in TRUE_WORDS + FALSE_WORDS else None
        if switch and switch[0] in options:
            if str(values.get(switch[0], switch[1])).lower() != str(switch[1]).lower():
                raise InputError(f"--{key} {text} means --{switch[0]} {str(switch[1]).lower()}; give only one.")
            result[switch[0]] = switch[1]
        elif name == "loss_scale" and EMPTY_THINK in (parts := text.split("+")) and EMPTY_THINK in options:
            rest = "+".join(part for part in parts if part != EMPTY_THINK)
            result |= {EMPTY_THINK: True} | ({key: rest} if rest else {})
        else:
            result[key] = value
    return result
