"""Runs a request's jobs, and answers with their result or with a stream of server-sent events."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from ftswift.generation.generator import Generator
from ftswift.generation.jobs import Job
from ftswift.generation.scheduler import ClosedError
from ftswift.serve.choices import ChatChoice, TextChoice
from ftswift.serve.errors import ApiError
from ftswift.serve.prompts import Order
from ftswift.serve.schema import ChatBody


class Answer:
    """The response to one request, while it is generated. Its methods belong to the event loop's thread."""

    def __init__(self, order: Order, generator: Generator, loop: asyncio.AbstractEventLoop) -> None:
        self._order, self._changed = order, asyncio.Event()
        self._wake = partial(loop.call_soon_threadsafe, self._changed.set)
        self.jobs = [Job(generator, request, self._on_change, order.top_logprobs) for request in order.requests]
        is_chat, self.is_stream = isinstance(order.body, ChatBody), order.body.stream
        kind = ChatChoice if is_chat else TextChoice
        self._choices = [kind(order, index, job) for index, job in enumerate(self.jobs)]
        self._is_cancelled = False
        self._head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": "chat.completion" + ".chunk" * self.is_stream if is_chat else "text_completion",
            "created": int(time.time()),
            "model": order.model,
        }

    def cancel(self) -> None:
        """Ends whatever is still being generated."""
        self._is_cancelled = True
        for job in self.jobs:
            job.cancel()
        self._changed.set()

    async def whole(self) -> dict[str, Any]:
        """Waits for every choice, and returns the response's body."""
        while not all(job.is_done for job in self.jobs):
            await self._wait()
        self._raise_if_failed()
        return self._head | {"choices": [choice.take() for choice in self._choices], "usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        """Yields the stream. Its status has been sent by then, so a failure is an event."""
        try:
            while unsent := [choice for choice in self._choices if not choice.is_sent]:
                await self._wait()
                pieces = [choice.take() for choice in unsent]
                self._raise_if_failed()
                yield "".join(_event(self._head | {"choices": [piece]}) for piece in pieces if piece)
        except ApiError as error:
            yield _event(error.as_json())
            return
        if self._order.body.stream_options.include_usage:
            yield _event(self._head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    def _on_change(self) -> None:
        # Waking the loop takes time from the thread that generates.
        if not self._is_cancelled and (self.is_stream or any(job.is_done for job in self.jobs)):
            self._wake()

    async def _wait(self) -> None:
        await self._changed.wait()
        self._changed.clear()
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        error = next((job.error for job in self.jobs if job.error), None)
        if isinstance(error, ClosedError):
            raise ApiError("The server is shutting down.", status=503)
        if error:
            raise ApiError(f"Generation failed ({type(error).__name__}); the server's log says why.", status=500)
        if self._is_cancelled:
            raise ApiError("The request was cancelled.", status=499)

    def _usage(self) -> dict[str, int]:
        prompt = sum(len(request.prompt_ids) for request in self._order.requests) // self._order.body.n
        completion = sum(len(job.ids) for job in self.jobs)
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _event(body: dict[str, Any]) -> str:
    return f"data: {json.dumps(body)}\n\n"
