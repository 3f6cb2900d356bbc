"""Generates a model's responses to conversations."""

import copy
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

import torch
from transformers import LogitsProcessorList

from ftswift.arguments.inference import SamplingOptions
from ftswift.arguments.option import check_values
from ftswift.data.bad_rows import BadRowError
from ftswift.data.collation import pad
from ftswift.data.conversation import Conversation, Message, Tool
from ftswift.data.formats.attachments import with_images
from ftswift.data.images import tokens
from ftswift.data.preprocessor import Preprocessor
from ftswift.data.templates.chat_template import ChatTemplateError
from ftswift.generation.prefill import Prefill, can_share_prefill, prefill_shared
from ftswift.generation.prefix_attention import shared_prefix_attention
from ftswift.generation.prompts import Prompt, to_conversation
from ftswift.generation.replies import ReplyMarks, ReplyParser, without_partial
from ftswift.generation.requests import Completion, Request
from ftswift.generation.sampling import SeededSampler
from ftswift.models.experts import without_router_aux_loss
from ftswift.models.stop_tokens import drop_unused_sampling_settings, stop_at_end_of_turn, stop_ids
from ftswift.utils.errors import InputError

SAMPLING_FLAGS = ("max_new_tokens", "temperature", "top_k", "top_p", "repetition_penalty", "num_beams", "stop_words")


class Generator:
    """A generator answers conversations with a loaded model, in batches or as a stream."""

    def __init__(
        self,
        model: Any,
        preprocessor: Preprocessor,
        sampling: SamplingOptions,
        system: str | None,
        *,
        kept_tokens: Sequence[str] = (),
        images: Sequence[str] = (),
        suppressed_tokens: Sequence[int] = (),
        shares_prefill: bool = True,
        adapters: "Mapping[str, Generator] | None" = None,
        activate: Callable[[], None] = lambda: None,
    ) -> None:
        """Puts the model in eval mode, resets its generation config and seeds torch.

        `kept_tokens` are special tokens that belong in a response. `images` go with every conversation.
        `suppressed_tokens` are never generated. Sharded weights rule out `shares_prefill`, whose passes vary by rank.
        `adapters` are generators over the same model, each of which `activate`s its own weights before a batch.
        """
        self.adapters, self.activate = dict(adapters or {}), activate
        self._images, self._suppressed_tokens = images, suppressed_tokens
        self._shares_prefill = shares_prefill and can_share_prefill(model)
        self.model = model.eval()
        self.preprocessor = preprocessor
        self._sampling = sampling
        self._system = system
        self._reference_tokens: set[int] = set()
        special = {index for index, token in preprocessor.tokenizer.added_tokens_decoder.items() if token.special}
        kept_ids = preprocessor.tokenizer.convert_tokens_to_ids(list(kept_tokens))
        self._skipped_tokens = special.union(preprocessor.tokenizer.all_special_ids) - set(kept_ids)
        try:
            end_of_turn = preprocessor.encoder.end_of_turn_ids
        except ChatTemplateError as error:
            raise InputError(f"For a plain conversation, {error}. Choose a --template_type.") from error
        stop_at_end_of_turn(model, end_of_turn)
        self.stop_ids = stop_ids(model)
        self._stop_string = preprocessor.encoder.answers.end_of_turn if len(end_of_turn) > 1 else None
        # The flags alone decide how to sample, not the model's own settings.
        model.generation_config.do_sample = False
        model.generation_config.max_length = None
        drop_unused_sampling_settings(model.generation_config)
        torch.manual_seed(sampling.seed)

    @property
    def system(self) -> str | None:
        """The system prompt of a conversation that has none."""
        return self._system

    @property
    def sampling(self) -> SamplingOptions:
        """How a request is completed unless it says otherwise."""
        return self._sampling

    def for_adapter(self, name: str | None) -> "Generator":
        """Returns the generator with that adapter's weights, template, system prompt and stops. None is this one."""
        if name is not None and name not in self.adapters:
            raise InputError(f"There is no adapter {name!r}; those loaded are: {', '.join(self.adapters) or 'none'}.")
        return self if name is None else self.adapters[name]

    def keep_special_tokens_in(self, texts: Iterable[str]) -> None:
        """Keeps in responses the special tokens that occur in these reference texts, even one that ends generation."""
        hidden, all_text = self._skipped_tokens.union(self.stop_ids), "\n".join(texts)
        self._reference_tokens = {
            token for token in hidden if (name := self.preprocessor.tokenizer.decode([token])) and name in all_text
        }
        self._skipped_tokens -= self._reference_tokens

    def fit_max_new_tokens(self, references: Iterable[str]) -> None:
        """Sets `max_new_tokens` so that none of the reference answers would be cut off."""
        self._sampling = replace(self._sampling, max_new_tokens=default_max_new_tokens(references, self.preprocessor))

    def render_tool_calls(self, question: Conversation, answer: Message) -> str:
        """Returns the response of a model that made exactly these tool calls, or "" if the template has no form for
        them.
        """
        calls = {"role": "assistant", "content": None, "tool_calls": answer["tool_calls"]}
        try:
            text, spans = self.preprocessor.encoder.render_with_spans([*question.messages, calls], question.tools)
        except ChatTemplateError:
            return ""
        span = spans[len(question.messages)]
        return self.decode(self.preprocessor.tokenizer.encode(text[span.start : span.end], add_special_tokens=False))

    def stream(self, prompt: Prompt, write: Callable[[str], None], **settings: Any) -> str:
        """Passes the response to `write` in pieces as they are generated, and returns it."""
        request = self.request(prompt, **settings)
        decode = partial(self.for_adapter(request.adapter).decode, sampling=request.sampling, is_final=False)
        streamer = _Streamer(decode, write)
        # Which beam wins is known only at the end.
        (completion,) = self.complete([request], streamer if request.sampling.num_beams == 1 else None)
        streamer.show(completion.text)
        return completion.text

    def generate(self, prompts: Sequence[Prompt], **settings: Any) -> list[str]:
        """Returns the text of the response to each prompt."""
        if isinstance(prompts, str):
            raise InputError("generate takes a list of prompts; put this one in a list, or call chat.")
        return [completion.text for completion in self.complete([self.request(each, **settings) for each in prompts])]

    def chat(self, prompt: Prompt, *, tools: Sequence[Tool] = (), **settings: Any) -> Message:
        """Returns the assistant's next message, with any `reasoning_content` and `tool_calls` parsed."""
        conversation = to_conversation(prompt, tools)
        request = self.request(conversation, **settings)
        parser = ReplyParser(self.for_adapter(request.adapter), request, conversation.tools)
        return parser.parse(self.complete([request])[0].ids).as_message()

    def request(self, prompt: Prompt, **settings: Any) -> Request:
        """Renders a question or a conversation. `settings` are the request's other fields, and sampling flags."""
        generator, conversation = self.for_adapter(settings.get("adapter")), to_conversation(prompt)
        ids = prompt_ids(conversation.with_default_system(generator.system), generator.preprocessor, self._images)
        sampling = settings.pop("sampling", self._sampling)
        if flags := {name: settings.pop(name) for name in SAMPLING_FLAGS if name in settings}:
            sampling = with_sampling_flags(sampling, flags)
        return replace(
            Request(prompt_ids=ids, images=self._images or conversation.images, sampling=sampling), **settings
        )

    def complete(self, requests: Sequence[Request], streamer: Any = None) -> list[Completion]:
        """Completes the requests. Those with the same adapter and settings run as one batch, on a new cache."""
        batches: dict[tuple[Generator, SamplingOptions, bool], list[int]] = {}
        for index, request in enumerate(requests):
            # Each has its own limit, or the longest prompt would limit all.
            limit = limit_new_tokens(len(request.prompt_ids), self.preprocessor, request.sampling.max_new_tokens)
            sampling, is_seeded = replace(request.sampling, max_new_tokens=limit), request.seed is not None
            key = self.for_adapter(request.adapter), sampling, is_seeded or request.logprobs
            batches.setdefault(key, []).append(index)
        done: dict[int, Completion] = {}
        for (generator, sampling, is_seeded), indices in batches.items():
            batch = [requests[index] for index in indices]
            completions = Generator._complete_batch(generator, batch, sampling, is_seeded, streamer)
            done.update(zip(indices, completions, strict=True))
        return [done[index] for index in range(len(requests))]

    def completion(self, ids: list[int], sampling: SamplingOptions, logprobs: list[float] | None = None) -> Completion:
        """Cuts generated tokens after the one that ended them, and decodes them."""
        stop_tokens, stop_strings = self.stop_ids, self.stop_strings(sampling)
        end = next((at + 1 for at, token in enumerate(ids) if token in stop_tokens), len(ids) + 1)
        if stop_strings:

            def has_stopped(length: int) -> bool:
                text = self.preprocessor.tokenizer.decode(ids[:length])
                return any(stop in text for stop in stop_strings)

            end = min(end, bisect_left(range(len(ids) + 1), True, key=has_stopped))
        return Completion(
            ids=ids[:end],
            text=self.decode(ids[:end], sampling),
            finish_reason="stop" if end <= len(ids) else "length",
            logprobs=logprobs and logprobs[:end],
        )

    def stop_strings(self, sampling: SamplingOptions) -> list[str]:
        """Returns the texts that end a completion: an end of turn of several tokens, and the stop words."""
        return [*filter(None, [self._stop_string]), *sampling.stop_words]

    def decode(self, ids: Sequence[int], sampling: SamplingOptions | None = None, *, is_final: bool = True) -> str:
        """Returns a response's text, up to its stop and without special tokens or outer white space."""
        text = self.preprocessor.tokenizer.decode(self.shown_ids(ids))
        return self.cut_at_stop(text, sampling or self._sampling, is_final=is_final).strip()

    def shown_ids(self, ids: Sequence[int], kept: Set[int] = frozenset()) -> list[int]:
        """Returns the generated tokens that belong in a response's text. `kept` are special tokens that stay."""
        generated = list(takewhile(lambda token: token not in self.stop_ids, ids))
        shown = [token for token in generated if token not in self._skipped_tokens or token in kept]
        return [*shown, *self._reference_tokens.intersection(ids[len(generated) :][:1])]

    def cut_at_stop(self, text: str, sampling: SamplingOptions, stops: Sequence[str] = (), *, is_final: bool) -> str:
        """Cuts a text after its first stop word, and before an end of turn or any of `stops`.

        Unless it is final, a last character or a stop that is not yet whole is held back.
        """
        stops = [*filter(None, [self._stop_string]), *stops]
        ends = [text.index(word) + len(word) for word in sampling.stop_words if word in text]
        ends += [text.index(stop) for stop in stops if stop in text]
        return text[: min(ends, default=None)] if ends or is_final else without_partial(text.rstrip("\ufffd"), stops)

    @cached_property
    def reply_marks(self) -> ReplyMarks:
        """How the chat template sets reasoning and tool calls apart from an answer."""
        return ReplyMarks.from_template(self.preprocessor.encoder)

    def run_model(self, requests: Sequence[Request], sampling: SamplingOptions, **settings: Any) -> list[list[int]]:
        """Returns the new ids of transformers' `generate` on one batch. It is greedy unless `settings` differ."""
        self.activate()
        with without_router_aux_loss(self.model):
            inputs, shared = self._prefill(requests, may_share=self._shares_prefill and sampling.num_beams == 1)
            start = 1 if self.preprocessor.encoder.is_encoder_decoder else inputs["input_ids"].shape[1]
            with shared_prefix_attention(self.model, shared, len(requests)):
                return self.model.generate(**inputs, **self._generate_kwargs(sampling) | settings)[:, start:].tolist()

    def _complete_batch(
        self, requests: Sequence[Request], sampling: SamplingOptions, is_seeded: bool, streamer: Any
    ) -> list[Completion]:
        settings, sampler = {"streamer": streamer}, None
        if is_seeded and sampling.num_beams > 1:
            raise InputError("Beam search has neither a seed for each request nor log-probabilities; give one beam.")
        if is_seeded:
            sampler = SeededSampler(sampling, [request.seed for request in requests])
            settings |= {"logits_processor": LogitsProcessorList([sampler])}
        elif sampling.temperature > 0:
            settings |= {"do_sample": True, "temperature": sampling.temperature}
            settings |= {"top_k": max(sampling.top_k, 0), "top_p": sampling.top_p}
        if stops := self.stop_strings(sampling):
            settings |= {"stop_strings": stops, "tokenizer": self.preprocessor.tokenizer}
        rows = self.run_model(requests, sampling, **settings)
        logprobs = sampler.logprobs if sampler else [None] * len(rows)
        return [
            self.completion(ids, sampling, each if request.logprobs else None)
            for request, ids, each in zip(requests, rows, logprobs, strict=True)
        ]

    def _prefill(self, requests: Sequence[Request], *, may_share: bool) -> Prefill:
        prompts, pad_token_id = [request.prompt_ids for request in requests], self.preprocessor.pad_token_id
        if may_share and (prefill := prefill_shared(self.model, prompts, pad_token_id)):
            return prefill
        side = "right" if self.preprocessor.encoder.is_encoder_decoder else "left"
        mask = pad([[1] * len(prompt) for prompt in prompts], 0, side)
        inputs = {"input_ids": pad(prompts, pad_token_id, side), "attention_mask": mask}
        if (vision := self.preprocessor.vision) is not None:
            images = vision.image_inputs([image for request in requests for image in request.images])
            inputs = vision.merge_inputs(inputs, images, padding_side="left")
        return Prefill(to_model_device(self.model, inputs))

    def _generate_kwargs(self, sampling: SamplingOptions) -> dict[str, Any]:
        settings: dict[str, Any] = {
            "max_new_tokens": sampling.max_new_tokens,
            "repetition_penalty": sampling.repetition_penalty,
            "num_beams": sampling.num_beams,
            "pad_token_id": self.preprocessor.pad_token_id,
            "eos_token_id": self.stop_ids or None,
            "use_cache": True,
        }
        if self.preprocessor.vision is not None:  # BLIP-2 generates by its language model's settings, and not its own
            settings |= {"do_sample": False}
        if self._suppressed_tokens:
            settings |= {"suppress_tokens": list(self._suppressed_tokens)}
        return settings


def with_sampling_flags(sampling: SamplingOptions, flags: Mapping[str, Any]) -> SamplingOptions:
    """Returns `sampling` with checked changes. As in `infer`, top-k or top-p without a temperature samples at 1."""
    implied: dict[str, Any] = (
        {"temperature": 1.0} if flags.keys() & {"top_k", "top_p"} and not sampling.temperature else {}
    )
    check_values(changed := replace(sampling, **implied | dict(flags)))
    return changed


@contextmanager
def preserving_training_state(model: Any, device: torch.device) -> Iterator[None]:
    """Lets a model in training generate: a `Generator` reseeds torch, and changes settings that checkpoints hold."""
    settings, modes = copy.deepcopy(vars(model.generation_config)), {each: each.training for each in model.modules()}
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        vars(model.generation_config).clear()
        vars(model.generation_config).update(settings)
        for module, is_training in modes.items():
            module.training = is_training


def to_model_device(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Moves inputs to the model's device, and casts pixels to its dtype."""
    return {
        name: tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)
        for name, tensor in inputs.items()
    }


def prompt_ids(conversation: Conversation, preprocessor: Preprocessor, images: Sequence[str] = ()) -> list[int]:
    """Returns a conversation's prompt ids, with each image's tokens.

    It needs no weights, so it can reject a row early.
    """
    try:
        preprocessor.encoder.require_tools_shown(conversation.tools)
        row = with_images(conversation, images)
        image_tokens, ids = (
            tokens.tokenize_images(row, preprocessor.encoder),
            preprocessor.encoder.prompt_ids(row.messages, row.tools),
        )
        tokens.check_image_token_count(preprocessor.tokenizer.decode(ids), len(image_tokens), preprocessor.vision)
    except ChatTemplateError as error:
        raise InputError(f"{conversation.origin}: {error}. Change it, or choose a --template_type.") from error
    except BadRowError as error:
        raise InputError(f"{conversation.origin}: {error}.") from error
    ids = tokens.expand_image_tokens(ids, ids, image_tokens, preprocessor.vision)[0]["input_ids"]
    if (limit := preprocessor.position_limit) is not None and len(ids) >= limit:
        raise InputError(f"{conversation.origin} has {len(ids)} tokens, and the model holds {limit}; shorten it.")
    return ids


def default_max_new_tokens(references: Iterable[str], preprocessor: Preprocessor) -> int:
    """Returns the token limit for scored responses: twice the longest reference, and at least the usual default."""
    encode = partial(preprocessor.tokenizer.encode, add_special_tokens=False, verbose=False)
    longest = max((len(encode(reference)) for reference in references), default=0)
    return max(SamplingOptions().max_new_tokens, 2 * longest)


def limit_new_tokens(prompt_length: int, preprocessor: Preprocessor, max_new_tokens: int) -> int:
    """Lowers `max_new_tokens` to the number of tokens that fit after the prompt within the model's positions."""
    if preprocessor.position_limit is None:
        return max_new_tokens
    return min(
        max_new_tokens, preprocessor.position_limit - (1 if preprocessor.encoder.is_encoder_decoder else prompt_length)
    )


class _Streamer:
    """Streams decoded text. Unlike transformers' streamer, it holds back a partial character or stop string."""

    def __init__(self, decode: Callable[[list[int]], str], write: Callable[[str], None]) -> None:
        self._decode, self._write = decode, write
        self._ids: list[int] | None = None
        self._written = ""

    def put(self, tokens: torch.Tensor) -> None:
        if self._ids is None:  # the prompt comes first
            self._ids = []
            return
        self._ids += tokens.flatten().tolist()
        self.show(self._decode(self._ids))

    def end(self) -> None:
        """Does nothing, since `Generator.stream` writes the rest."""

    def show(self, text: str) -> None:
        if len(text) > len(self._written):
            self._write(text[len(self._written) :])
            self._written = text
