"""Turns a request's body into the generator's requests, within the server's limits.

A data file's messages may name files. A request's are read here instead, where an image can only be its own bytes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import xxhash

from ftswift.arguments.serving import ServerLimitOptions
from ftswift.data.bad_rows import BadRowError
from ftswift.data.conversation import IMAGE_PLACEHOLDER, Conversation, Message, Tool
from ftswift.data.formats.tools import json_text, parse_tool_calls, parse_tools
from ftswift.data.formats.values import MAX_CONVERSATION_BYTES, quoted
from ftswift.data.images.references import DATA_URL_PREFIX, open_image
from ftswift.generation.generator import Generator, with_sampling_flags
from ftswift.generation.requests import Request
from ftswift.models.introspection import embedding_shape
from ftswift.models.rope import context_length
from ftswift.serve.errors import ApiError
from ftswift.serve.schema import Body, ChatBody, ChatMessage, TextBody
from ftswift.utils.errors import InputError

MAX_IMAGES = 16
DEFAULT_MAX_LENGTH = 8192
CHARACTERS_PER_TOKEN = 32
"""A longer text is refused without being tokenized."""
CHARACTERS_AT_ONCE = 16384
LEAST_TEMPERATURE = 1e-5
"""Below it, decoding is greedy, since dividing by it could overflow."""


@dataclass(frozen=True, kw_only=True)
class Order:
    """A checked request: each prompt with its `n` samples, in the order of the response's choices."""

    body: Body
    model: str
    requests: list[Request]
    tools: Sequence[Tool] = ()
    top_logprobs: int = 0


class OrderReader:
    """Reads requests for the served models. Call it from one thread at a time."""

    def __init__(self, generator: Generator, name: str, limits: ServerLimitOptions) -> None:
        self._generator, self._limits = generator, limits
        self.adapters: Mapping[str, str | None] = {name: None} | {each: each for each in generator.adapters}
        """The adapter behind each name that a request may give."""
        context = context_length(generator.preprocessor.config)
        self.max_length = min(filter(None, [limits.max_length, context]), default=DEFAULT_MAX_LENGTH)
        self._vocabulary_size = min(embedding_shape(generator.model)[0], len(generator.preprocessor.tokenizer))

    def chat(self, raw: bytes) -> Order:
        """Reads the body of /v1/chat/completions."""
        body = ChatBody.from_bytes(raw)
        model = self.model_name(body.model)
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        self._check_counts(body, 1, body.top_logprobs, "top_logprobs")
        try:
            conversation = _conversation(body)
            self._check_characters(len(json_text([conversation.messages, conversation.tools], "messages")), "messages")
            # A template may leave out parts of earlier answers.
            asked = "\n".join(turn["content"] for turn in conversation.messages if turn["role"] != "assistant")
            self._check_start(asked, model, "messages")
            request = self._generator.request(conversation, adapter=self.adapters[model], logprobs=body.logprobs)
            self._check_tokens(request, "messages")
            for image in request.images:
                open_image(image)  # so far only its header has been read
        except BadRowError as error:
            raise ApiError(f"The request: {error}.") from error
        except InputError as error:
            raise ApiError(str(error), param="messages") from error
        requests = self._samples([request], body, body.max_completion_tokens or body.max_tokens)
        return Order(
            body=body, model=model, requests=requests, tools=conversation.tools, top_logprobs=body.top_logprobs
        )

    def text(self, raw: bytes) -> Order:
        """Reads the body of /v1/completions, whose prompts get no template."""
        body = TextBody.from_bytes(raw)
        model, given = self.model_name(body.model), body.prompt
        prompts = given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
        self._check_counts(body, len(prompts), body.logprobs or 0, "logprobs")
        self._check_characters(max(len(each) if isinstance(each, str) else 0 for each in prompts), "prompt")
        if sum(len(each) for each in prompts if isinstance(each, str)) > MAX_CONVERSATION_BYTES:
            raise ApiError(f"The prompts have over {MAX_CONVERSATION_BYTES:,} characters; send fewer.", param="prompt")
        settings: dict[str, Any] = {"adapter": self.adapters[model], "logprobs": body.logprobs is not None}
        requests = []
        for prompt in prompts:
            self._check_start(prompt if isinstance(prompt, str) else "", model, "prompt")
            ids = self._token_ids(prompt, self._generator.for_adapter(settings["adapter"]))
            requests.append(Request(prompt_ids=ids, sampling=self._generator.sampling, **settings))
            self._check_tokens(requests[-1], "prompt")
        requests = self._samples(requests, body, body.max_tokens)
        return Order(body=body, model=model, requests=requests, top_logprobs=body.logprobs or 0)

    def model_name(self, name: str | None) -> str:
        """Returns the name if it is served. A request may leave it out where there is only one."""
        if name is None and len(self.adapters) == 1:
            return next(iter(self.adapters))
        if name is None:
            raise ApiError(f"model is missing; name one of: {', '.join(self.adapters)}.", param="model")
        if name not in self.adapters:
            message = f"The model {quoted(name)} is not served; name one of: {', '.join(self.adapters)}."
            raise ApiError(message, status=404, param="model", code="model_not_found")
        return name

    def _token_ids(self, prompt: Any, generator: Generator) -> list[int]:
        ids = (
            generator.preprocessor.tokenizer(prompt, verbose=False)["input_ids"] if isinstance(prompt, str) else prompt
        )
        if not (isinstance(ids, list) and ids and all(type(token) is int for token in ids)):
            raise ApiError("prompt must be a text or token ids, or a list of such, and not empty.", param="prompt")
        if not isinstance(prompt, str) and not 0 <= min(ids) <= max(ids) < self._vocabulary_size:
            raise ApiError(f"prompt has a token id outside 0 to {self._vocabulary_size - 1}.", param="prompt")
        return ids

    def _check_counts(self, body: Body, prompts: int, top_logprobs: int, param: str) -> None:
        if (count := prompts * body.n) > self._limits.max_queue_size:
            message = f"The request asks for {count} completions, and the limit is {self._limits.max_queue_size}."
            raise ApiError(message, param="n")
        if top_logprobs > (limit := min(self._limits.max_logprobs, self._vocabulary_size)):
            raise ApiError(f"{param} is {top_logprobs}, and the limit is {limit}.", param=param)

    def _check_characters(self, count: int, param: str) -> None:
        if count > (limit := min(CHARACTERS_PER_TOKEN * self.max_length, MAX_CONVERSATION_BYTES)):
            message = f"The prompt has {count:,} characters, and the limit is {limit:,}; shorten it."
            raise ApiError(message, param=param, code="context_length_exceeded")

    def _check_start(self, text: str, model: str, param: str) -> None:
        """Refuses a text far over the limit from its first pieces, since all other requests wait for the tokenizer."""
        tokenizer, count = self._generator.for_adapter(self.adapters[model]).preprocessor.tokenizer, 0
        for start in range(0, len(text) - CHARACTERS_AT_ONCE, CHARACTERS_AT_ONCE):
            count += len(tokenizer.encode(text[start : start + CHARACTERS_AT_ONCE], verbose=False))
            if count > 2 * self.max_length:  # the cuts add a few
                message = f"The prompt has far more than the {self.max_length} tokens that it may have; shorten it."
                raise ApiError(message, param=param, code="context_length_exceeded")

    def _check_tokens(self, request: Request, param: str) -> None:
        if (count := len(request.prompt_ids)) >= self.max_length:
            message = f"The prompt has {count} tokens, and with its answer may have {self.max_length}; shorten it."
            raise ApiError(message, param=param, code="context_length_exceeded")

    def _samples(self, prompts: Sequence[Request], body: Body, max_tokens: int | None) -> list[Request]:
        flags = body.model_dump(include={"temperature", "top_k", "top_p", "repetition_penalty"}, exclude_none=True)
        if flags.get("top_p") == 1 and self._generator.sampling.top_p == 1:  # clients send it unasked
            del flags["top_p"]
        if flags.get("temperature", 1) < LEAST_TEMPERATURE:
            flags["temperature"] = 0.0
        defaults = self._generator.sampling
        sampling = with_sampling_flags(defaults, flags | {"stop_words": (*defaults.stop_words, *body.stop)})
        limit = max_tokens or sampling.max_new_tokens
        return [
            replace(
                prompt,
                sampling=replace(sampling, max_new_tokens=min(limit, self.max_length - len(prompt.prompt_ids))),
                seed=_seed_of_sample(body.seed, index),
            )
            for prompt in prompts
            for index in range(body.n)
        ]


def _seed_of_sample(seed: int | None, index: int) -> int | None:
    """The first has the request's seed. Adding the index would give the second that of the next seed's first."""
    if seed is None:
        return None
    return xxhash.xxh3_64_intdigest(str(index).encode(), seed % 2**64) if index else seed % 2**64


def _conversation(body: ChatBody) -> Conversation:
    images: list[str] = []
    messages = tuple(_message(message, f"messages.{index}", images) for index, message in enumerate(body.messages))
    if messages[-1]["role"] not in ("user", "tool"):
        raise ApiError("The last message must be the user's or a tool's.", param="messages")
    if len(images) > MAX_IMAGES:
        raise ApiError(f"The request has {len(images)} images, and the limit is {MAX_IMAGES}.", param="messages")
    tools = parse_tools(body.tools) if body.tool_choice == "auto" else []
    return Conversation(messages, "The request", tools, images=tuple(images))


def _message(given: ChatMessage, param: str, images: list[str]) -> Message:
    if given.content is None and given.role != "assistant":
        raise ApiError(f"{param} has no content.", param=param)
    pieces = []
    for part in given.content or ():
        if part.type == "text" and part.text is not None:
            pieces.append(part.text)
        elif part.type == "text" or part.image_url is None:
            raise ApiError(f"{param} has a part of type {part.type} without that field.", param=param)
        elif not part.image_url.url.startswith(DATA_URL_PREFIX):
            message = f"{param} names an image, and nothing is fetched or opened; send it as a base64 data: URL."
            raise ApiError(message, param=param)
        else:
            images.append(part.image_url.url)
            pieces.append(IMAGE_PLACEHOLDER)
    turn: Message = {"role": "system" if given.role == "developer" else given.role, "content": "".join(pieces)}
    if given.role == "tool":
        return turn | given.model_dump(include={"tool_call_id", "name"}, exclude_defaults=True)
    if given.role == "assistant" and given.reasoning_content:
        turn["reasoning_content"] = given.reasoning_content
    if given.role == "assistant" and given.tool_calls:
        turn |= {"content": turn["content"] or None, "tool_calls": parse_tool_calls(given.tool_calls, param)}
    return turn
