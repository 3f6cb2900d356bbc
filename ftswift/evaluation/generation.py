"""Answering conversations with a loaded model."""

import logging
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

import torch

from ftswift.arguments.inference import SamplingOptions
from ftswift.data.collation import pad
from ftswift.data.conversation import Conversation
from ftswift.data.template import TemplateFaultError
from ftswift.errors import InputError
from ftswift.models.stopping import drop_unused_sampling_settings, stop_at_end_of_turn, stop_ids
from ftswift.models.text import ModelText

logger = logging.getLogger(__name__)


class Responder:
    def __init__(
        self,
        model: Any,
        text: ModelText,
        sampling: SamplingOptions,
        system: str | None,
        *,
        shown_tokens: Sequence[str] = (),
    ) -> None:
        """`shown_tokens` are special tokens that belong to an answer."""
        self._model = model.eval()
        self._text = text
        self._sampling = sampling
        self._system = system
        self._told_of_tools = False
        special = {index for index, token in text.tokenizer.added_tokens_decoder.items() if token.special}
        shown = text.tokenizer.convert_tokens_to_ids(list(shown_tokens))
        self._hidden = special.union(text.tokenizer.all_special_ids) - set(shown)
        try:
            self._stop_string = stop_at_end_of_turn(model, text.encoder)
        except TemplateFaultError as fault:
            raise InputError(f"For a plain conversation, {fault}. Choose a --template_type.") from fault
        # The flags alone decide how to sample, not the model's own settings.
        model.generation_config.do_sample = False
        model.generation_config.max_length = None
        drop_unused_sampling_settings(model.generation_config)
        torch.manual_seed(sampling.seed)

    def stream(self, conversation: Conversation, write: Callable[[str], None]) -> str:
        """Hands `write` the answer in pieces as they come, and returns it."""
        streamer = _Streamer(self._decode, self._stop_string or "", write)
        (answer,) = self.answer([conversation], streamer)
        streamer.show(answer)
        return answer

    def answer(self, conversations: Sequence[Conversation], streamer: Any = None) -> list[str]:
        prompts = [self._prompt(conversation) for conversation in conversations]
        is_encoder_decoder = self._text.encoder.is_encoder_decoder
        side, device = "right" if is_encoder_decoder else "left", self._model.device
        ids = pad(prompts, self._text.pad_token_id, side).to(device)
        mask = pad([[1] * len(prompt) for prompt in prompts], 0, side).to(device)
        output = self._model.generate(
            input_ids=ids, attention_mask=mask, streamer=streamer, **self._settings(ids.shape[1])
        )
        return [self._decode(row) for row in output[:, 1 if is_encoder_decoder else ids.shape[1] :].tolist()]

    def _prompt(self, conversation: Conversation) -> list[int]:
        encoder, tools = self._text.encoder, conversation.tools
        try:
            ids = encoder.prompt_ids(conversation.with_default_system(self._system).messages, tools)
            if tools and not self._told_of_tools and not encoder.template.shows_tools:
                logger.warning("The chat template leaves out the rows' tool lists, from %s on.", conversation.origin)
                self._told_of_tools = True
        except TemplateFaultError as fault:
            raise InputError(f"{conversation.origin}: {fault}. Change it, or choose a --template_type.") from fault
        if (limit := self._text.position_limit) is not None and len(ids) >= limit:
            raise InputError(f"{conversation.origin} has {len(ids)} tokens, and the model holds {limit}; shorten it.")
        return ids

    def _settings(self, prompt_length: int) -> dict[str, Any]:
        sampling, limit = self._sampling, self._text.position_limit
        room = sampling.max_new_tokens
        if limit is not None:
            room = min(room, limit - (1 if self._text.encoder.is_encoder_decoder else prompt_length))
        settings: dict[str, Any] = {
            "max_new_tokens": room,
            "repetition_penalty": sampling.repetition_penalty,
            "pad_token_id": self._text.pad_token_id,
            "use_cache": True,
        }
        if sampling.temperature > 0:
            settings |= {"do_sample": True, "temperature": sampling.temperature}
            settings |= {"top_k": sampling.top_k, "top_p": sampling.top_p}
        if self._stop_string:
            settings |= {"stop_strings": [self._stop_string], "tokenizer": self._text.tokenizer}
        return settings

    def _decode(self, ids: list[int]) -> str:
        stops = stop_ids(self._model)
        kept = [token for token in takewhile(lambda token: token not in stops, ids) if token not in self._hidden]
        answer = self._text.tokenizer.decode(kept)
        return (answer.partition(self._stop_string)[0] if self._stop_string else answer).strip()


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
        """`Responder.stream` shows the rest."""

    def show(self, text: str) -> None:
        if len(text) > len(self._shown):
            self._write(text[len(self._shown) :])
            self._shown = text
