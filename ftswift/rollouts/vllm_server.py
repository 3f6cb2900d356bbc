"""Samples from a stock vLLM server, which loads each step's adapter from a folder that both can see."""

import os
import shutil
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import requests

from ftswift.generation.generator import Generator
from ftswift.generation.requests import Completion, Request
from ftswift.utils.errors import FtswiftError, InputError, one_line
from ftswift_backends.ranks import Ranks

KEY_VARIABLE = "VLLM_API_KEY"
CONCURRENT_REQUESTS = 64


class VllmServer:
    """Talks to the server's OpenAI-style routes. Each version of the adapter gets a new name, so none can be stale."""

    def __init__(self, url: str, timeout: float, folder: Path, ranks: Ranks) -> None:
        """`folder` is the run's own, for the adapter's files."""
        self._url, self._timeout, self._folder, self._ranks = (
            url.rstrip("/").removesuffix("/v1"),
            timeout,
            folder,
            ranks,
        )
        self._adapter: str | None = None
        self.is_stale = True
        """Whether the weights have changed since the server last loaded them."""

    def check(self) -> None:
        """Raises unless a stock vLLM server answers there."""
        try:
            if self._call("GET", "/v1/models", missing_ok=True) is not None:
                return
            is_swift = self._call("GET", "/get_world_size/", missing_ok=True) is not None
        except FtswiftError as error:
            raise InputError(f"{error} Check --vllm_server_base_url.") from error
        what = "a swift rollout server, which is not offered" if is_swift else "no OpenAI-style server"
        raise InputError(
            f"{self._url} is {what}. Start: VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve MODEL --enable-lora"
        )

    def complete(self, batch: Sequence[Request], generator: Generator) -> list[Completion]:
        """Completes the requests with the generator's adapter as it is now. Every rank must call it."""
        if self.is_stale:
            self._adapter, self.is_stale = self._ranks.on_main_process(partial(self._load, generator.model)), False
        with self._ranks.together(), ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
            return list(pool.map(partial(self._complete, generator), batch))

    def unload(self) -> None:
        """Has the server forget the last adapter, and deletes its files. Only the main process calls it."""
        if self._adapter is not None:
            self._call("POST", "/v1/unload_lora_adapter", {"lora_name": self._adapter}, missing_ok=True)
            self._adapter = None
        shutil.rmtree(self._folder, ignore_errors=True)

    def _load(self, model: Any) -> str:
        self.unload()
        name = f"ftswift-{uuid.uuid4().hex[:12]}"
        model.save_pretrained(path := str((self._folder / name).absolute()), save_embedding_layers=False)
        if self._call("POST", "/v1/load_lora_adapter", {"lora_name": name, "lora_path": path}, missing_ok=True) is None:
            raise FtswiftError(
                f"The vLLM server at {self._url} cannot load {path}. Start it with --enable-lora and "
                "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, where it sees that folder."
            )
        return name

    def _complete(self, generator: Generator, request: Request) -> Completion:
        sampling = request.sampling
        body = {
            **{"model": self._adapter, "prompt": list(request.prompt_ids), "max_tokens": sampling.max_new_tokens},
            **{"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k or -1},
            **{"min_p": 0, "repetition_penalty": sampling.repetition_penalty, "seed": request.seed},
            **{"stop": generator.stop_strings(sampling), "stop_token_ids": generator.stop_ids},
            **{"logprobs": 0, "return_token_ids": True, "skip_special_tokens": False},
        }
        try:
            (choice,) = self._call("POST", "/v1/completions", body).json()["choices"]
            ids, logprobs = list(map(int, choice["token_ids"])), list(map(float, choice["logprobs"]["token_logprobs"]))
            if not ids or len(ids) != len(logprobs):
                raise ValueError
        except (KeyError, TypeError, ValueError) as error:
            raise FtswiftError(
                f"The vLLM server at {self._url} answered without token ids and their log-probabilities. It needs "
                "vLLM 0.10.2 or newer."
            ) from error
        return generator.completion(ids, sampling, logprobs)

    def _call(self, method: str, route: str, body: Any = None, *, missing_ok: bool = False) -> Any:
        headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get(KEY_VARIABLE)) else {}
        try:
            response = requests.request(method, self._url + route, json=body, headers=headers, timeout=self._timeout)
        except requests.Timeout as error:
            raise FtswiftError(
                f"The vLLM server at {self._url} did not answer {route} within {self._timeout:g} s "
                "(--vllm_server_timeout)."
            ) from error
        except requests.RequestException as error:
            raise FtswiftError(f"The vLLM server at {self._url} cannot be reached ({type(error).__name__}).") from error
        if response.status_code == 404 and missing_ok:
            return None
        if not response.ok:
            reason = one_line(RuntimeError(response.text), 200)
            raise FtswiftError(f"The vLLM server at {self._url} refused {route} with {response.status_code}: {reason}.")
        return response
