"""The routes of OpenAI's API, with the API key and the limits that apply before a body is parsed."""

import asyncio
import secrets
import time
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ftswift.arguments.serving import DeployArguments, ServerLimitOptions, ServerOptions
from ftswift.generation.generator import Generator
from ftswift.generation.scheduler import Scheduler
from ftswift.serve.errors import ApiError
from ftswift.serve.prompts import Order, OrderReader
from ftswift.serve.responses import Answer

BODY_SECONDS = 60


def create_app(generator: Generator, scheduler: Scheduler, reading_thread: Executor, args: DeployArguments) -> FastAPI:
    """Returns the ASGI application. Requests are parsed and tokenized in `reading_thread`."""
    server, limits, started = args.group(ServerOptions), args.group(ServerLimitOptions), int(time.time())
    reader = OrderReader(generator, args.model_name_in_requests, limits)
    desk, key = _Desk(generator, scheduler, reading_thread, limits), server.key

    async def require_key(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if key and not (scheme.lower() == "bearer" and secrets.compare_digest(given.strip().encode(), key.encode())):
            message = "The API key is missing or wrong; send it as Authorization: Bearer KEY."
            raise ApiError(message, status=401, code="invalid_api_key")

    def describe(name: str) -> dict[str, Any]:
        model = {"id": name, "object": "model", "created": started, "owned_by": server.owned_by}
        return model | {"max_model_len": reader.max_length}

    app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys([ApiError, HTTPException, 500], _error_response))
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(require_key)])

    @app.get("/health")
    async def health() -> Response:
        running, waiting = scheduler.load()
        return JSONResponse({"status": "ok", "running": running, "waiting": waiting})

    @v1.get("/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": list(map(describe, reader.adapters))})

    @v1.get("/models/{name:path}")
    async def show_model(name: str) -> Response:
        return JSONResponse(describe(reader.model_name(name)))

    @v1.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return await desk.answer(request, reader.chat)

    @v1.post("/completions")
    async def complete(request: Request) -> Response:
        return await desk.answer(request, reader.text)

    app.include_router(v1)
    return app


class _Desk:
    """Takes requests while the queue has room, and cancels those whose client leaves."""

    def __init__(
        self, generator: Generator, scheduler: Scheduler, reading_thread: Executor, limits: ServerLimitOptions
    ) -> None:
        self._generator, self._scheduler, self._reading_thread = generator, scheduler, reading_thread
        self._limits = limits
        self._arriving = 0
        self._watchers: set[asyncio.Task[None]] = set()  # the loop keeps only weak references to tasks

    async def answer(self, request: Request, read: Callable[[bytes], Order]) -> Response:
        loop = asyncio.get_running_loop()
        self._require_room(1)
        self._arriving += 1
        try:
            body = await self._receive(request)
            answer = await loop.run_in_executor(self._reading_thread, lambda: Answer(read(body), self._generator, loop))
        finally:
            self._arriving -= 1
        self._require_room(len(answer.jobs))
        self._watchers.add(watcher := asyncio.create_task(_cancel_on_disconnect(request, answer)))
        watcher.add_done_callback(self._watchers.discard)
        self._scheduler.submit(answer.jobs)
        if answer.is_stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(answer.events(), media_type="text/event-stream", headers=headers)
        return JSONResponse(await answer.whole())

    def _require_room(self, completions: int) -> None:
        if self._arriving + sum(self._scheduler.load()) + completions > (limit := self._limits.max_queue_size):
            message = f"The queue, which holds {limit} completions, is full; try again shortly."
            raise ApiError(message, status=429, code="queue_full")

    async def _receive(self, request: Request) -> bytes:
        # A web page can post other types to a local port without the browser asking first.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError("The body must be JSON; send Content-Type: application/json.", status=415)
        limit, body = self._limits.max_body_mib * 2**20, bytearray()
        too_large = f"The body is larger than the limit of {self._limits.max_body_mib} MiB."
        if int(request.headers.get("content-length", 0)) > limit:
            raise ApiError(too_large, status=413, code="request_too_large")
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > limit:
                        raise ApiError(too_large, status=413, code="request_too_large")
        except (TimeoutError, ClientDisconnect) as error:
            raise ApiError(f"The body did not arrive whole within {BODY_SECONDS} seconds.", status=408) from error
        return bytes(body)


async def _cancel_on_disconnect(request: Request, answer: Answer) -> None:
    """ASGI also reports a disconnect once the response has been sent, so this ends every request."""
    try:
        while (await request.receive())["type"] != "http.disconnect":
            pass
    finally:
        answer.cancel()


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(f"{error.detail}: {request.method} {request.url.path[:100]}.", status=error.status_code)
    if not isinstance(error, ApiError):
        error = ApiError("The server failed; its log says why.", status=500)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return JSONResponse(error.as_json(), error.status, headers)
