"""Making the run's system prompt and thinking switch the defaults of a whole model's chat template."""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ftswift.data.templates.chat_template import SAMPLE_EXCHANGE, ChatTemplate, ChatTemplateError
from ftswift.utils import compat

Source = str | Mapping[str, str]
"""A tokenizer's `chat_template`: one template, or several by name."""


class ServedTemplate(NamedTuple):
    source: Source
    supplies: Collection[str]
    """Those of `system` and `enable_thinking` that a caller may now leave out."""


def with_serving_defaults(trained: ChatTemplate, system: str | None) -> ServedTemplate:
    """Returns the tokenizer's template with each default that makes it render as training did."""
    source = trained.tokenizer.chat_template
    supplies: list[str] = []
    for name, opening in _openings(system, trained.enable_thinking):
        opened = _opened(source, opening)
        if name not in supplies and _supplies(trained, system, opened, name):
            source, supplies = opened, [*supplies, name]
    return ServedTemplate(source, supplies)


def remove_serving_defaults(tokenizer: Any, system: str | None, enable_thinking: bool | None) -> None:
    """Gives back the template that the run trained with, so that a row without a system prompt stays without."""
    for _, opening in _openings(system, enable_thinking):
        if isinstance(source := tokenizer.chat_template, str):
            tokenizer.chat_template = source.replace(opening, "", 1)
        elif source:
            tokenizer.chat_template = {name: text.replace(opening, "", 1) for name, text in source.items()}


def _openings(system: str | None, enable_thinking: bool | None) -> list[tuple[str, str]]:
    """Jinja drops one line break after a tag. Each opening ends in one, or the template's own would go."""
    openings = []
    for content in (system, [{"type": "text", "text": system}]) if system else ():  # vision templates may need parts
        turn = json.dumps([{"role": "system", "content": content}], ensure_ascii=False)
        condition = "not messages or messages[0]['role'] not in ['system', 'developer']"
        openings.append(("system", f"{{% if {condition} %}}{{% set messages = {turn} + messages %}}{{% endif %}}\n"))
    if enable_thinking is not None:
        setting = f"{{% set enable_thinking = {json.dumps(enable_thinking)} %}}"
        openings.append(("enable_thinking", f"{{% if enable_thinking is not defined %}}{setting}{{% endif %}}\n"))
    return openings


def _opened(source: Source, opening: str) -> Source:
    return opening + source if isinstance(source, str) else {name: opening + text for name, text in source.items()}


def _supplies(trained: ChatTemplate, system: str | None, source: Source, name: str) -> bool:
    """Whether `source` renders as training did when a caller leaves `name` out."""
    leading = [{"role": "system", "content": system}] if system else []
    try:
        wanted = _renderings(replace(trained), leading)
        with compat.override_attr(trained.tokenizer, "chat_template", source):
            if name == "system":
                return _renderings(replace(trained), []) == wanted
            return _renderings(replace(trained, enable_thinking=None), leading) == wanted
    except ChatTemplateError:
        return False


def _renderings(template: ChatTemplate, leading: list[Any]) -> list[str]:
    """`template` must be a new one, since it caches the tokenizer's text."""
    question = template.render([*leading, SAMPLE_EXCHANGE[0]], add_generation_prompt=True)
    return [question, template.render([*leading, *SAMPLE_EXCHANGE])]
