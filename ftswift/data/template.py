"""A conversation as text, through the model's chat template or one of ours."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

import jinja2

from ftswift.data.conversation import Message
from ftswift.errors import InputError, one_line

BUILT_IN_TEMPLATES = {
    "default": (
        "{%- for message in messages -%}"
        "{%- if message.role == 'system' -%}{{ message.content + '\\n\\n' }}"
        "{%- elif message.role == 'user' -%}{{ '### Human:\\n' + message.content + '\\n\\n' }}"
        "{%- else -%}{{ '### Assistant:\\n' + message.content + eos_token }}"
        "{%- endif -%}{%- endfor -%}"
        "{%- if add_generation_prompt -%}{{ '### Assistant:\\n' }}{%- endif -%}"
    ),
    "default-generation": (
        "{%- for message in messages -%}"
        "{{ message.content + (eos_token if message.role == 'assistant' else '\\n') }}"
        "{%- endfor -%}"
    ),
    "chatml": (
        "{%- for message in messages -%}"
        "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
        "{%- endfor -%}"
        "{%- if add_generation_prompt -%}{{ '<|im_start|>assistant\\n' }}{%- endif -%}"
    ),
}
CURRENT_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(?P<format>[^"'\\]*)\1\s*\)""")
SAMPLE_EXCHANGE: list[Message] = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]


class TemplateFaultError(Exception):
    """The template cannot handle one conversation; the caller knows which."""


def install_template(tokenizer: Any, template_type: str, *, is_encoder_decoder: bool, model_name: str) -> str:
    """Put the chosen template on the tokenizer, so that it is saved with it. Returns the type in use."""
    if template_type == "auto":
        if tokenizer.chat_template:
            return template_type
        if not is_encoder_decoder:
            raise InputError(
                f"{model_name} has no chat template. Add --template_type default, or use its instruct version."
            )
        template_type = "default-generation"
    template = BUILT_IN_TEMPLATES[template_type]
    if "eos_token" in template and tokenizer.eos_token is None:
        raise InputError(f"{model_name} has no end-of-text token to end answers with. Use --template_type chatml.")
    tokenizer.chat_template = ("{{ bos_token }}" if adds_bos(tokenizer) and not is_encoder_decoder else "") + template
    return template_type


def adds_bos(tokenizer: Any) -> bool:
    return tokenizer.bos_token_id is not None and tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]


@dataclass(frozen=True)
class ChatTemplate:
    tokenizer: Any
    date: datetime
    """Some templates print today's date. It is fixed, so that a run's ids are the same tomorrow."""
    enable_thinking: bool | None = None

    def render(self, messages: Sequence[Message], *, for_answer: bool = False) -> str:
        thinking = {} if self.enable_thinking is None else {"enable_thinking": self.enable_thinking}
        try:
            return self.tokenizer.apply_chat_template(
                list(messages),
                tokenize=False,
                add_generation_prompt=for_answer,
                chat_template=self._dated_source,
                **thinking,
            )
        except jinja2.TemplateError as error:
            raise TemplateFaultError(f"the chat template refuses this row ({one_line(error)})") from error

    @cached_property
    def _dated_source(self) -> str:
        source = self.tokenizer.get_chat_template()
        return CURRENT_DATE_CALL.sub(lambda call: repr(self.date.strftime(call["format"])), source)

    @cached_property
    def generation_prompt(self) -> str:
        """What serving appends to make the model answer."""
        asked = self.render(SAMPLE_EXCHANGE[:1], for_answer=True)
        return asked[common_prefix_length(asked, self.render(SAMPLE_EXCHANGE[:1])) :]

    @cached_property
    def leading_special_token(self) -> re.Pattern[str]:
        """Matches any white space and then one whole special token."""
        tokens = {*self.tokenizer.all_special_tokens, *self.tokenizer.get_added_vocab()}
        longest_first = sorted((token for token in tokens if token.strip()), key=len, reverse=True)
        return re.compile(rf"\s*(?:{'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def matching_thinking(self, data_has_reasoning: bool) -> "ChatTemplate":
        """With the thinking switch set as the data is, if that changes only the generation prompt."""
        switched = ChatTemplate(self.tokenizer, self.date, data_has_reasoning)
        only_prompt_differs = (
            switched.render(SAMPLE_EXCHANGE) == self.render(SAMPLE_EXCHANGE)
            and switched.generation_prompt != self.generation_prompt
        )
        return switched if only_prompt_differs else self


def common_prefix_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
