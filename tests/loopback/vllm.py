"""A stand-in for vLLM's OpenAI-style server, written from its docs. It samples with stock transformers and PEFT."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch
import transformers
from peft import PeftModel


class Vllm(HTTPServer):
    request_queue_size = 128

    def __init__(self, model):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.model, self.adapters, self.loads, self.keys = model, {}, [], set()
        self.missing_routes, self.delay, self.ignores_adapters = (), 0, False
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, client_address):
        """A client that gave up has closed its connection."""

    def answer(self, route, body):
        if route in self.missing_routes:
            return 404, {}
        if route == "/v1/load_lora_adapter":
            base = transformers.AutoModelForCausalLM.from_pretrained(self.model)
            self.adapters[body["lora_name"]] = (
                base if self.ignores_adapters else PeftModel.from_pretrained(base, body["lora_path"])
            )
            self.loads.append(body["lora_name"])
        elif route == "/v1/unload_lora_adapter":
            del self.adapters[body["lora_name"]]
        elif route == "/v1/completions":
            time.sleep(self.delay)
            return 200, {"choices": [self._complete(body)]}
        return 200, {}

    @torch.no_grad()
    def _complete(self, body):
        model, generator, ids, logprobs = (
            self.adapters[body["model"]],
            torch.Generator().manual_seed(body["seed"]),
            [],
            [],
        )
        while len(ids) < body["max_tokens"] and not set(ids) & set(body["stop_token_ids"]):
            scores = (
                model(input_ids=torch.tensor([body["prompt"] + ids])).logits[0, -1] / body["temperature"]
            ).log_softmax(0)
            ids.append(int(torch.multinomial(scores.exp(), 1, generator=generator)))
            logprobs.append(float(scores[ids[-1]]))
        return {"token_ids": ids if body["return_token_ids"] else None, "logprobs": {"token_logprobs": logprobs}}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.keys.add(self.headers["Authorization"])
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        status, answer = self.server.answer(self.path, json.loads(body or "{}"))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass
