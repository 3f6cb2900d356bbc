"""Answering conversations with a loaded model."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any

import torch

from ftswift.arguments.inference import SamplingOptions
from ftswift.data.bad_rows import BadRowError
from ftswift.data.collation import pad
from ftswift.data.conversation import Conversation, Message
from ftswift.data.formats.attachments import with_images
from ftswift.data.images import tokens
from ftswift.data.preprocessor import Preprocessor
from ftswift.data.templates.chat_template import ChatTemplateError
from ftswift.models.stop_tokens import drop_unused_sampling_settings, stop_at_end_of_turn, stop_ids
from ftswift.utils.errors import InputError


class Generator:
    def __init__(
        self,
        model: Any,
        text: Preprocessor,
        sampling: SamplingOptions,
        system: str | None,
        *,
        kept_tokens: Sequence[str] = (),
        images: Sequence[str] = (),
    ) -> None:
        """`kept_tokens` are special tokens that belong to an answer. `images` go with every conversation."""
        self._images = images
        self.model = model.eval()
        self.text = text
        self._sampling = sampling
        self._system = system
        self._wanted: set[int] = set()
        special = {index for index, token in text.tokenizer.added_tokens_decoder.items() if token.special}
        shown = text.tokenizer.convert_tokens_to_ids(list(kept_tokens))
        self._hidden = special.union(text.tokenizer.all_special_ids) - set(shown)
        try:
            end_of_turn = text.encoder.end_of_turn_ids
        except ChatTemplateError as fault:
            raise InputError(f"For a plain conversation, {fault}. Choose a --template_type.") from fault
        stop_at_end_of_turn(model, end_of_turn)
        self._stop_string = text.encoder.answers.end_of_turn if len(end_of_turn) > 1 else None
        # The flags alone decide how to sample, not the model's own settings.
        model.generation_config.do_sample = False
        model.generation_config.max_length = None
        drop_unused_sampling_settings(model.generation_config)
        torch.manual_seed(sampling.seed)

    def keep_special_tokens_in(self, texts: Iterable[str]) -> None:
        """Special tokens that true answers have are then left in the model's, even one that ends it."""
        hidden, joined = self._hidden.union(stop_ids(self.model)), "\n".join(texts)
        self._wanted = {token for token in hidden if (name := self.text.tokenizer.decode([token])) and name in joined}
        self._hidden -= self._wanted

    def fit_max_new_tokens(self, references: Iterable[str]) -> None:
        self._sampling = replace(self._sampling, max_new_tokens=default_max_new_tokens(references, self.text))

    def render_tool_calls(self, question: Conversation, answer: Message) -> str:
        """The answer of a model that made just these calls. Empty if the template has no form for them."""
        calls = {"role": "assistant", "content": None, "tool_calls": answer["tool_calls"]}
        try:
            text, spans = self.text.encoder.rendered([*question.messages, calls], question.tools)
        except ChatTemplateError:
            return ""
        span = spans[len(question.messages)]
        return self._decode(self.text.tokenizer.encode(text[span.start : span.end], add_special_tokens=False))

    def stream(self, conversation: Conversation, write: Callable[[str], None]) -> str:
        """Hands `write` the answer in pieces as they come, and returns it."""
        streamer = _Streamer(self._decode, self._stop_string or "", write)
        (answer,) = self.generate([conversation], streamer)
        streamer.show(answer)
        return answer

    def generate(self, conversations: Sequence[Conversation], streamer: Any = None) -> list[str]:
        prompts = [self._prompt(conversation) for conversation in conversations]
        if len({limit_new_tokens(len(prompt), self.text, self._sampling.max_new_tokens) for prompt in prompts}) > 1:
            return [answer for row in conversations for answer in self.generate([row])]  # or the longest would cut all
        is_encoder_decoder = self.text.encoder.is_encoder_decoder
        side, device = "right" if is_encoder_decoder else "left", self.model.device
        ids = pad(prompts, self.text.pad_token_id, side).to(device)
        mask = pad([[1] * len(prompt) for prompt in prompts], 0, side).to(device)
        inputs = self._with_pixels({"input_ids": ids, "attention_mask": mask}, conversations)
        length = inputs["input_ids"].shape[1]
        output = self.model.generate(**inputs, streamer=streamer, **self._settings(length))
        return [self._decode(row) for row in output[:, 1 if is_encoder_decoder else length :].tolist()]

    def _with_pixels(self, text: dict[str, Any], conversations: Sequence[Conversation]) -> dict[str, Any]:
        if (vision := self.text.vision) is None:
            return text
        images = vision.image_inputs([image for row in conversations for image in self._images or row.images])
        return to_model_device(self.model, vision.merge_inputs(text, images, padding_side="left"))

    def _prompt(self, conversation: Conversation) -> list[int]:
        return prompt_ids(conversation.with_default_system(self._system), self.text, self._images)

    def _settings(self, prompt_length: int) -> dict[str, Any]:
        sampling = self._sampling
        settings: dict[str, Any] = {
            "max_new_tokens": limit_new_tokens(prompt_length, self.text, sampling.max_new_tokens),
            "repetition_penalty": sampling.repetition_penalty,
            "pad_token_id": self.text.pad_token_id,
            "use_cache": True,
        }
        if self.text.vision is not None:  # BLIP-2 generates by its language model's settings, and not its own
            settings |= {"eos_token_id": stop_ids(self.model) or None, "do_sample": False}
        if sampling.temperature > 0:
            settings |= {"do_sample": True, "temperature": sampling.temperature}
            settings |= {"top_k": sampling.top_k, "top_p": sampling.top_p}
        if self._stop_string:
            settings |= {"stop_strings": [self._stop_string], "tokenizer": self.text.tokenizer}
        return settings

    def _decode(self, ids: list[int]) -> str:
        stops = stop_ids(self.model)
        said = list(takewhile(lambda token: token not in stops, ids))
        kept = [token for token in said if token not in self._hidden]
        kept += self._wanted.intersection(ids[len(said) :][:1])
        answer = self.text.tokenizer.decode(kept)
        return (answer.partition(self._stop_string)[0] if self._stop_string else answer).strip()


def to_model_device(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Pixels also take its precision."""
    return {name: t.to(model.device, model.dtype if t.is_floating_point() else None) for name, t in inputs.items()}


def prompt_ids(conversation: Conversation, text: Preprocessor, images: Sequence[str] = ()) -> list[int]:
    """With each image's tokens. It needs no weights, so it also serves to refuse a row early."""
    try:
        text.encoder.require_tools_shown(conversation.tools)
        row = with_images(conversation, images)
        shown, ids = tokens.shown_in(row, text.vision), text.encoder.prompt_ids(row.messages, row.tools)
        if text.vision is not None:
            tokens.require_places(text.vision.token * ids.count(text.vision.token_id), len(shown), text.vision)
    except ChatTemplateError as fault:
        raise InputError(f"{conversation.origin}: {fault}. Change it, or choose a --template_type.") from fault
    except BadRowError as fault:
        raise InputError(f"{conversation.origin}: {fault}.") from fault
    ids = tokens.expanded(ids, ids, shown, text.vision)[0]["input_ids"]
    if (limit := text.position_limit) is not None and len(ids) >= limit:
        raise InputError(f"{conversation.origin} has {len(ids)} tokens, and the model holds {limit}; shorten it.")
    return ids


def default_max_new_tokens(references: Iterable[str], text: Preprocessor) -> int:
    """The limit on an answer that is scored, unless the user gives one: a right answer must never be cut off."""
    encode = partial(text.tokenizer.encode, add_special_tokens=False, verbose=False)
    longest = max((len(encode(reference)) for reference in references), default=0)
    return max(SamplingOptions().max_new_tokens, 2 * longest)


def limit_new_tokens(prompt_length: int, text: Preprocessor, wanted: int) -> int:
    """The tokens that an answer can have, where the model's positions end."""
    if text.position_limit is None:
        return wanted
    return min(wanted, text.position_limit - (1 if text.encoder.is_encoder_decoder else prompt_length))


class _Streamer:
    """Holds back half a character and what may be the start of the stop string, which transformers' own would show."""

    def __init__(self, decode: Callable[[list[int]], str], stop: str, write: Callable[[str], None]) -> None:
        self._decode, self._stop, self._write = decode, stop, write
        self._ids: list[int] | None = None
        self._shown = ""

    def put(self, tokens: torch.Tensor) -> None:
        if self._ids is None:  # the prompt comes first
            self._ids = []
            return
        self._ids += tokens.flatten().tolist()
        text = self._decode(self._ids).rstrip("\ufffd")
        begun = max((n for n in range(len(self._stop)) if text.endswith(self._stop[:n].rstrip())), default=0)
        self.show(text.removesuffix(self._stop[:begun].rstrip()).rstrip())

    def end(self) -> None:
        """`Generator.stream` shows the rest."""

    def show(self, text: str) -> None:
        if len(text) > len(self._shown):
            self._write(text[len(self._shown) :])
            self._shown = text
