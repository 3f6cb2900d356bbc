"""The bodies of OpenAI's requests. A field that would change the answer is honoured or refused, never ignored."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from ftswift.data.formats.values import quoted
from ftswift.serve.errors import ApiError

MAX_MESSAGES, MAX_TOOLS, MAX_PARTS = 2048, 128, 256
MAX_STOPS, MAX_STOP_CHARACTERS = 16, 256

WITHOUT_EFFECT = ("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key")
ONLY_AS: dict[str, Any] = {
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "logit_bias": {},
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "echo": False,
    "best_of": 1,
    "suffix": "",
    "num_beams": 1,
}
"""Fields that clients send unasked, each with the value at which it does nothing."""


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class ImageUrl(_Object):
    """Where an image part has its `data:` URL."""

    url: str


class Part(_Object):
    """A piece of a message's content."""

    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: ImageUrl | None = None


class ChatMessage(_Object):
    """A message. Clients send an answer back with whatever fields it came with, so others are let through."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[Part], BeforeValidator(_as_parts), Field(max_length=MAX_PARTS)] | None = None
    reasoning_content: str = ""
    tool_calls: list[dict[str, Any]] = Field([], max_length=MAX_TOOLS)
    tool_call_id: str = ""
    name: str = ""


class StreamOptions(_Object):
    """What a stream has beside its text."""

    include_usage: bool = False


class Body(_Object):
    """What both kinds of request have."""

    model_config = ConfigDict(extra="forbid")

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1, lt=2**31)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    n: int = Field(1, ge=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]], BeforeValidator(_as_list)
    ] = Field([], max_length=MAX_STOPS)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def from_bytes(cls, body: bytes) -> Self:
        """Parses and checks a request's body, or raises `ApiError` for the first field at fault."""
        try:
            fields = from_json(body, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(f"The body is not valid JSON: {error}.") from error
        if not isinstance(fields, dict):
            raise ApiError("The body must be a JSON object.")
        for name, neutral in ONLY_AS.items():
            if fields.pop(name, None) not in (None, neutral):
                raise ApiError(f"{name} is not offered; leave it out.", param=name, code="unsupported_parameter")
        try:
            return cls.model_validate({name: value for name, value in fields.items() if name not in WITHOUT_EFFECT})
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
            param = ".".join(map(str, first["loc"]))[:100]
            if first["type"] == "extra_forbidden":
                message = f"The field {quoted(param)} is not offered; leave it out."
                raise ApiError(message, param=param, code="unsupported_parameter") from error
            raise ApiError(f"{param}: {first['msg']}.", param=param) from error


class ChatBody(Body):
    """The body of /v1/chat/completions."""

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1, lt=2**31)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    tools: list[dict[str, Any]] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True


class TextBody(Body):
    """The body of /v1/completions."""

    prompt: Any
    logprobs: int | None = Field(None, ge=0)
