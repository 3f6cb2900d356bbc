"""Implements `ftswift deploy`. The address and the certificate are checked before the model loads."""

import ipaddress
import logging
import socket
import ssl
from collections.abc import Sequence

from ftswift.arguments.command_line import as_arguments
from ftswift.arguments.serving import API_KEY_VARIABLE, DeployArguments, ServerOptions
from ftswift.serve.models import load_from_arguments
from ftswift.utils.errors import InputError, one_line, require_extra
from ftswift.utils.hubs import translate_hub_errors

logger = logging.getLogger(__name__)


def deploy_main(arguments: DeployArguments | Sequence[str]) -> None:
    """Serves a model over OpenAI's API until SIGINT or SIGTERM."""
    args = as_arguments(DeployArguments, arguments)
    options = args.group(ServerOptions)
    for package in ("fastapi", "uvicorn"):
        require_extra(package, "serve", "ftswift deploy", "fastapi uvicorn")
    _check_certificate(options)
    with args.flags_as_typed(), translate_hub_errors(), _bind(options) as listener:
        if warning := exposure_warning(listener.getsockname()[0], options):
            logger.warning(warning)
        generator = load_from_arguments(args)

        from ftswift.serve.server import serve

        serve(generator, listener, args)


def exposure_warning(address: str, options: ServerOptions) -> str | None:
    """Returns the warning for a server that other machines can use without a key."""
    if options.key or ipaddress.ip_address(address).is_loopback:
        return None
    return (
        f"Anyone who can reach {address} can use the model, since it has no key. Set {API_KEY_VARIABLE} or --api_key."
    )


def _bind(options: ServerOptions) -> socket.socket:
    """Takes the port without listening yet, so that a client is refused, and does not hang, while the model loads."""
    listener = None
    try:
        found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda each: each[0])  # IPv4, if the name has both
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        raise InputError(
            f"Cannot listen on {options.host}, port {options.port} ({one_line(error)}). Change --host or --port; "
            "--port 0 takes a free one."
        ) from error
    return listener


def _check_certificate(options: ServerOptions) -> None:
    if options.ssl_certfile is None:
        return
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(options.ssl_certfile, options.ssl_keyfile, password="")
    except OSError as error:
        raise InputError(
            f"--ssl_certfile and --ssl_keyfile cannot be loaded ({one_line(error)}). Give PEM files without a password."
        ) from error
