"""Writes a run's system prompt and thinking switch into a full model's chat template, as its defaults."""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ftswift.data.templates.chat_template import SAMPLE_EXCHANGE, ChatTemplate, ChatTemplateError
from ftswift.utils import compat

Source = str | Mapping[str, str]
"""A tokenizer's `chat_template`: one template, or several by name."""


class ServedTemplate(NamedTuple):
    """A chat template with a run's defaults written into it."""

    source: Source
    supplies: Collection[str]
    """Those of `system` and `enable_thinking` that a caller may now leave out."""


def with_serving_defaults(trained: ChatTemplate, system: str | None) -> ServedTemplate:
    """Returns the tokenizer's template with each default that makes it render as training did."""
    source = trained.tokenizer.chat_template
    supplies: list[str] = []
    for name, preamble in _preambles(system, trained.enable_thinking):
        candidate = _prepend(source, preamble)
        if name not in supplies and _renders_like_training(trained, system, candidate, name):
            source, supplies = candidate, [*supplies, name]
    return ServedTemplate(source, supplies)


def remove_serving_defaults(tokenizer: Any, system: str | None, enable_thinking: bool | None) -> None:
    """Restores the template that the run trained with, so that a row without a system prompt stays without."""
    for _, preamble in _preambles(system, enable_thinking):
        if isinstance(source := tokenizer.chat_template, str):
            tokenizer.chat_template = source.replace(preamble, "", 1)
        elif source:
            tokenizer.chat_template = {name: text.replace(preamble, "", 1) for name, text in source.items()}


def _preambles(system: str | None, enable_thinking: bool | None) -> list[tuple[str, str]]:
    """Returns the Jinja preambles that set each default.

    Jinja drops one line break after a tag. Each preamble ends in one, or the template's own would be lost.
    """
    preambles = []
    for content in (system, [{"type": "text", "text": system}]) if system else ():  # vision templates may need parts
        turn = json.dumps([{"role": "system", "content": content}], ensure_ascii=False)
        condition = "not messages or messages[0]['role'] not in ['system', 'developer']"
        preambles.append(("system", f"{{% if {condition} %}}{{% set messages = {turn} + messages %}}{{% endif %}}\n"))
    if enable_thinking is not None:
        setting = f"{{% set enable_thinking = {json.dumps(enable_thinking)} %}}"
        preambles.append(("enable_thinking", f"{{% if enable_thinking is not defined %}}{setting}{{% endif %}}\n"))
    return preambles


def _prepend(source: Source, preamble: str) -> Source:
    return preamble + source if isinstance(source, str) else {name: preamble + text for name, text in source.items()}


def _renders_like_training(trained: ChatTemplate, system: str | None, source: Source, name: str) -> bool:
    """Tells whether `source` renders as training did when a caller leaves `name` out."""
    leading = [{"role": "system", "content": system}] if system else []
    try:
        expected = _render_samples(replace(trained), leading)
        with compat.override_attr(trained.tokenizer, "chat_template", source):
            if name == "system":
                return _render_samples(replace(trained), []) == expected
            return _render_samples(replace(trained, enable_thinking=None), leading) == expected
    except ChatTemplateError:
        return False


def _render_samples(template: ChatTemplate, leading: list[Any]) -> list[str]:
    """Renders a sample prompt and exchange. `template` must be a new object, since it caches the tokenizer's source."""
    question = template.render([*leading, SAMPLE_EXCHANGE[0]], add_generation_prompt=True)
    return [question, template.render([*leading, *SAMPLE_EXCHANGE])]
