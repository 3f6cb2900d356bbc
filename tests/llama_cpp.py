"""llama.cpp's server on loopback, as the independent reader of a GGUF file."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress

import pytest
import requests


def require(name):
    if (program := shutil.which(name)) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not on PATH; conda-forge has llama.cpp")
    return program


@contextmanager
def serving(gguf, *more_flags):
    """Yields a function that posts to the server."""
    program = require("llama-server")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --offline -c 256 -np 1 -t 1 -fa off -ctk f32 -ctv f32".split()
    session = requests.Session()
    session.trust_env = False

    def post(path, **body):
        answer = session.post(f"http://127.0.0.1:{port}/{path}", json=body, timeout=120)
        assert answer.ok, answer.text
        return answer.json()

    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen([program, "-m", gguf, *flags, *more_flags], stdout=log, stderr=log) as server,
    ):
        try:
            for _ in range(1200):
                assert server.poll() is None, (log.seek(0), log.read()[-2000:])
                with suppress(requests.ConnectionError):
                    if session.get(f"http://127.0.0.1:{port}/health", timeout=10).ok:
                        break
                time.sleep(0.1)
            yield post
        finally:
            server.kill()
