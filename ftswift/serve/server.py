"""Runs the application under uvicorn, beside the threads that read requests and generate."""

import asyncio
import logging
import socket
from concurrent.futures import ThreadPoolExecutor

import uvicorn
from typing_extensions import override

from ftswift.arguments.serving import DeployArguments
from ftswift.generation.generator import Generator
from ftswift.generation.scheduler import Scheduler
from ftswift.serve.app import create_app

logger = logging.getLogger(__name__)

SHUTDOWN_SECONDS = 10
"""How long a signal waits for the requests in progress."""


def serve(generator: Generator, listener: socket.socket, args: DeployArguments) -> None:
    """Listens on a bound socket until SIGINT or SIGTERM."""
    scheduler = Scheduler(generator, args.max_batch_size, continuous_batching=args.continuous_batching)
    with scheduler, ThreadPoolExecutor(1, "ftswift-requests") as reading_thread:
        config = uvicorn.Config(
            create_app(generator, scheduler, reading_thread, args),
            ssl_certfile=args.ssl_certfile,
            ssl_keyfile=args.ssl_keyfile,
            log_config=None,
            access_log=False,
            ws="none",
            lifespan="off",
            timeout_graceful_shutdown=SHUTDOWN_SECONDS + 2,  # for a client that neither sends nor reads
        )
        listener.listen(config.backlog)
        address, port, *_ = listener.getsockname()
        names, host = [args.model_name_in_requests, *generator.adapters], f"[{address}]" if ":" in address else address
        logger.info("Serving %s at http%s://%s:%d/v1", ", ".join(names), "s" * config.is_ssl, host, port)
        _Server(config, scheduler).run([listener])


class _Server(uvicorn.Server):
    """Ends the requests that outlast a shutdown with an error for their clients. uvicorn would cut them off."""

    def __init__(self, config: uvicorn.Config, scheduler: Scheduler) -> None:
        super().__init__(config)
        self._scheduler = scheduler

    @override
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(SHUTDOWN_SECONDS, self._scheduler.close)
        await super().shutdown(sockets)
        self._scheduler.close()  # a second Ctrl-C does not wait
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=1)
