"""Renders a conversation as text, through the model's chat template or a built-in one."""

import json
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
import xxhash

from ftswift.data.conversation import IMAGE_PLACEHOLDER, Message, Tool
from ftswift.data.templates.reasoning_dialect import ReasoningDialect
from ftswift.data.templates.tool_dialect import SAMPLE_CALL, SAMPLE_NAME, SAMPLE_TOOLS, ToolDialect
from ftswift.utils.errors import InputError, one_line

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
        "{%- set listed = ('Tools that you may call:\\n' + tools | map('tojson') | join('\\n')) if tools else '' -%}"
        "{%- if tools and messages[0].role != 'system' -%}"
        "{{ '<|im_start|>system\\n' + listed + '<|im_end|>\\n' }}{%- endif -%}"
        "{%- for message in messages -%}{{ '<|im_start|>' + message.role + '\\n' + (message.content or '') }}"
        "{%- if tools and loop.first and message.role == 'system' -%}{{ '\\n\\n' + listed }}{%- endif -%}"
        "{%- for call in message.tool_calls or [] -%}"
        "{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{%- endfor -%}"
        "{{ '<|im_end|>\\n' }}{%- endfor -%}"
        "{%- if add_generation_prompt -%}{{ '<|im_start|>assistant\\n' }}{%- endif -%}"
    ),
}
CURRENT_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(?P<format>[^"'\\]*)\1\s*\)""")
SAMPLE_EXCHANGE: list[Message] = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]


class ChatTemplateError(Exception):
    """The template cannot handle one conversation. The caller adds which."""


def install_template(
    tokenizer: Any, template_type: str, *, is_encoder_decoder: bool, model_name: str, needs_chat: bool = True
) -> str:
    """Sets the chosen template on the tokenizer, so that it is saved with it, and returns the type in use."""
    if template_type == "auto":
        if tokenizer.chat_template:
            return template_type
        if needs_chat and not is_encoder_decoder:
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
    """Tells whether the tokenizer starts a text with its BOS token."""
    return tokenizer.bos_token_id is not None and tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]


@dataclass(frozen=True)
class ChatTemplate:
    """A tokenizer's chat template, with the settings that make its output reproducible."""

    tokenizer: Any
    date: datetime
    """Some templates print today's date. It is fixed, so that a run's ids are the same tomorrow."""
    enable_thinking: bool | None = None
    image_text: str | None = None
    """For a vision-language model, the text that replaces `<image>`, unless the template writes that itself."""
    image_spacing: tuple[str, str] | None = None
    """The image token, and the same within the plain text that the model's processor adds around it."""

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), *, add_generation_prompt: bool = False
    ) -> str:
        """Renders messages and tools as text, or raises `ChatTemplateError`."""
        uses_tools = tools or any("tool_calls" in message or message["role"] == "tool" for message in messages)
        if any("reasoning_content" in each or "</think>" in (each.get("content") or "") for each in messages):
            messages = self.reasoning_dialect.messages(messages)
        return self._render(messages, tools, self._dialect if uses_tools else None, add_generation_prompt)

    def _render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        dialect: ToolDialect | None,
        add_generation_prompt: bool,
    ) -> str:
        messages = dialect.messages(messages) if dialect else messages
        if self.image_text is not None:
            messages = [self._with_images(message, self.image_text) for message in messages]
        text = self._apply(messages, dialect.tools(tools) if dialect and tools else None, add_generation_prompt)
        return text.replace(*self.image_spacing) if self.image_spacing else text

    def _with_images(self, message: Message, image_text: str) -> Message:
        if not isinstance(content := message.get("content"), str):
            return message
        # Some templates print a list of parts as Python does, or add spaces, in turns where they expect a string.
        if not self._accepts_content_parts or (IMAGE_PLACEHOLDER not in content and self._accepts_strings):
            return message | {"content": content.replace(IMAGE_PLACEHOLDER, image_text)}
        pieces = re.split(f"({IMAGE_PLACEHOLDER})", content) if image_text else [content.replace(IMAGE_PLACEHOLDER, "")]
        parts = [
            {"type": "image"} if piece == IMAGE_PLACEHOLDER else {"type": "text", "text": piece}
            for piece in pieces
            if piece
        ]
        return message | {"content": parts or [{"type": "text", "text": ""}]}

    @cached_property
    def _accepts_strings(self) -> bool:
        turns = [{"role": "user", "content": "ftswift7"}, {"role": "assistant", "content": "ftswift8"}]
        try:
            rendered = self._apply(turns, None, False)
        except ChatTemplateError:
            return False
        return all(turn["content"] in rendered for turn in turns)

    @cached_property
    def _accepts_content_parts(self) -> bool:
        try:
            rendered = self._apply([{"role": "user", "content": [{"type": "text", "text": "ftswift7"}]}], None, False)
        except ChatTemplateError:
            return False
        return "ftswift7" in rendered and "'ftswift7'" not in rendered

    def _apply(self, messages: Sequence[Message], tools: Any, add_generation_prompt: bool) -> str:
        settings = {
            "tools": tools,
            "add_generation_prompt": add_generation_prompt,
            "chat_template": self._dated_sources[bool(tools)],
            **({} if self.enable_thinking is None else {"enable_thinking": self.enable_thinking}),
        }
        try:
            if any(message["content"] is None for message in messages):  # which `apply_chat_template` would drop
                from transformers.utils.chat_template_utils import render_jinja_template  # slow to import

                (text,), _ = render_jinja_template([list(messages)], **settings, **self.tokenizer.special_tokens_map)
                return text
            return self.tokenizer.apply_chat_template(list(messages), tokenize=False, **settings)
        except (jinja2.TemplateError, TypeError, ValueError) as error:  # a template's expressions raise Python's too
            raise ChatTemplateError(f"the chat template refuses this row ({one_line(error)})") from error

    @cached_property
    def _dated_sources(self) -> tuple[str, str]:
        """The template's source with the date filled in, without tools and with them: a tokenizer may have one for
        each.
        """

        def dated(source: str) -> str:
            return CURRENT_DATE_CALL.sub(lambda call: repr(self.date.strftime(call["format"])), source)

        if not self.tokenizer.chat_template:  # a classifier of plain text
            return "", ""
        return dated(self.tokenizer.get_chat_template()), dated(self.tokenizer.get_chat_template(tools=SAMPLE_TOOLS))

    @cached_property
    def _dialect(self) -> ToolDialect:
        return ToolDialect.detect(lambda dialect: self._render_sample(SAMPLE_CALL, SAMPLE_TOOLS, dialect))

    @cached_property
    def reasoning_dialect(self) -> ReasoningDialect:
        """Where the template reads a turn's reasoning."""

        def render_turn(turn: Message) -> str:
            return self._render_sample([SAMPLE_EXCHANGE[0], turn], (), self._dialect if "tool_calls" in turn else None)

        return ReasoningDialect.detect(render_turn)

    def _render_sample(self, messages: Sequence[Message], tools: Sequence[Tool], dialect: ToolDialect | None) -> str:
        """Renders a sample that asks what the template accepts, so a refusal is an answer: no text."""
        try:
            return self._render(messages, tools, dialect, False)
        except ChatTemplateError:
            return ""

    @cached_property
    def shows_tools(self) -> bool:
        """Whether the template renders the tool list."""
        return SAMPLE_NAME in self.render(SAMPLE_EXCHANGE, SAMPLE_TOOLS)

    @cached_property
    def fingerprint(self) -> Any:
        """Everything that decides a conversation's token ids. The date counts only if the template prints it."""
        tokenizer = self.tokenizer
        if getattr(tokenizer, "is_fast", False):
            tokenizer("a")  # a call clears the stored truncation and padding, which would show in the text
            definition = tokenizer.backend_tokenizer.to_str().encode()
        else:
            folder = Path(tokenizer.name_or_path)
            files = [folder / name for name in (*tokenizer.vocab_files_names.values(), "tokenizer_config.json")]
            definition = json.dumps(sorted(tokenizer.get_vocab().items())).encode()
            definition += b"".join(file.read_bytes() for file in files if file.is_file())
        libraries = [sys.modules[name].__version__ for name in ("transformers", "tokenizers", "jinja2")]
        day = self.date.date() if any("strftime_now(" in source for source in self._dated_sources) else None
        kind = f"{type(tokenizer).__module__}.{type(tokenizer).__name__}", tokenizer.split_special_tokens
        prompting = self._dated_sources, day, self.enable_thinking, self.image_text
        return libraries, kind, xxhash.xxh3_128_hexdigest(definition), tokenizer.special_tokens_map, prompting

    @cached_property
    def generation_prompt(self) -> str:
        """The text that is appended at inference to make the model answer."""
        with_prompt = self.render(SAMPLE_EXCHANGE[:1], add_generation_prompt=True)
        return with_prompt[common_prefix_length(with_prompt, self.render(SAMPLE_EXCHANGE[:1])) :]

    @cached_property
    def leading_special_token(self) -> re.Pattern[str]:
        """A pattern for any white space followed by one special token."""
        tokens = {*self.tokenizer.all_special_tokens, *self.tokenizer.get_added_vocab()}
        longest_first = sorted((token for token in tokens if token.strip()), key=len, reverse=True)
        return re.compile(rf"\s*(?:{'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    @cached_property
    def strips_reasoning(self) -> bool:
        """Whether the template removes think tags even from the last answer, as DeepSeek R1's does."""
        answer = {"role": "assistant", "content": "<think>ftswift7</think>!"}
        return "ftswift7" not in self.render([SAMPLE_EXCHANGE[0], answer])

    def has_thinking_switch(self) -> bool:
        """Tells whether `enable_thinking` changes what the template renders."""
        on, off = (replace(self, enable_thinking=setting) for setting in (True, False))
        return on.generation_prompt != off.generation_prompt or on.render(SAMPLE_EXCHANGE) != off.render(
            SAMPLE_EXCHANGE
        )

    def with_thinking_for_data(self, data_has_reasoning: bool) -> "ChatTemplate":
        """Sets `enable_thinking` to match the data, if that changes only the generation prompt or the data needs it."""
        switched = replace(self, enable_thinking=data_has_reasoning)
        if switched.render(SAMPLE_EXCHANGE) != self.render(SAMPLE_EXCHANGE):
            return switched if data_has_reasoning else self
        return switched if switched.generation_prompt != self.generation_prompt else self


def common_prefix_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Returns the length of the longest common prefix of two sequences."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
