"""Writing Ollama's Modelfile.

Ollama may ignore a GGUF's chat template, so a Go template is derived from a rendering.
"""

import json
import re
from collections.abc import Sequence

from ftswift.data.templates.chat_template import ChatTemplate, ChatTemplateError, adds_bos
from ftswift.export.serving_settings import ServingSettings
from ftswift.utils.errors import InputError

MARK = "\ue000"


def render_modelfile(serving: ServingSettings) -> str:
    """Returns the Modelfile's text after its first line, which names the GGUF file."""
    if serving.template is None:
        raise InputError("--to_ollama needs a chat template, and this model has none. Use --to_gguf alone.")
    try:
        opening, before_answer, before_question, prompt = _text_around_turns(
            serving.template, ["user", "assistant", "user"]
        )
    except (ChatTemplateError, ValueError) as error:
        raise InputError("--to_ollama cannot follow this chat template. Use --to_gguf alone.") from error
    start, system = _literal(opening), serving.system
    try:
        before_system, after_system, _ = _text_around_turns(serving.template, ["system", "user"])
    except (ChatTemplateError, ValueError):
        system = None  # the template has no system turn
    else:
        if system and '""' in system:  # a Modelfile cannot quote it, and a template can
            start, system = _literal(before_system + system + after_system), None
        given = _literal(before_system) + "{{ .System }}" + _literal(after_system)
        start = "{{ if .System }}" + given + "{{ else }}" + start + "{{ end }}"
    is_last = "eq (len (slice $.Messages $i)) 1"
    template = (
        start
        + '{{ range $i, $m := .Messages }}{{ if eq .Role "user" }}{{ .Content }}'
        + f"{{{{ if {is_last} }}}}{_literal(prompt)}{{{{ else }}}}{_literal(before_answer)}{{{{ end }}}}"
        + '{{ else if eq .Role "assistant" }}{{ .Content }}'
        + f"{{{{ if not ({is_last}) }}}}{_literal(before_question)}{{{{ end }}}}"
        + "{{ end }}{{ end }}"
    )
    stops = dict.fromkeys(filter(None, (serving.end_of_turn, serving.tokenizer.eos_token)))
    lines = [f'TEMPLATE """{template}"""', *([f'SYSTEM """{system}"""'] if system else [])]
    return "\n".join([*lines, *(f'PARAMETER stop """{stop}"""' for stop in stops)]) + "\n"


def _text_around_turns(template: ChatTemplate, roles: Sequence[str]) -> list[str]:
    """Returns the text before, between and after these turns. Ollama adds the BOS token itself."""
    text = template.render([{"role": role, "content": MARK} for role in roles], add_generation_prompt=True)
    return (text.removeprefix(template.tokenizer.bos_token) if adds_bos(template.tokenizer) else text).split(MARK)


def _literal(text: str) -> str:
    """Escapes text for a Go template inside triple quotes."""
    if not re.search(r'["{}]', text):
        return text
    return '{{ "' + json.dumps(text, ensure_ascii=False)[1:-1].replace('\\"', "\\x22") + '" }}'
