"""Measure `ftswift deploy`: its speed beside stock `generate`, and whether it holds up under bad requests.

speed: tokens a second of stock `generate`, of one client, and of 16 clients, in rounds that take turns.
arrivals: requests of uneven length that come one by one, with continuous batching and without.
endurance: 1,000 requests, with bad ones and disconnects among them, and the server's memory on the way.
"""

import argparse
import http.client
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLIENTS = 16
TOPICS = [
    "rivers",
    "trains",
    "bees",
    "bread",
    "maps",
    "clocks",
    "whales",
    "bridges",
    "stars",
    "tea",
    "deserts",
    "music",
    "paper",
    "volcanoes",
    "chess",
    "wool",
]
KINDS = {"whole": 50, "streamed": 20, "left": 15, "bad": 15}
"""The endurance run's requests, in percent."""
BAD_BODIES = [
    b"{",
    b'{"messages": []}',
    b'{"model": "other", "messages": [{"role": "user", "content": "?"}]}',
    b'{"temperature": -1, "messages": [{"role": "user", "content": "?"}]}',
    json.dumps({"messages": [{"role": "user", "content": "word " * 100_000}]}).encode(),
]


def question(index: int) -> list[dict[str, str]]:
    """Returns a conversation whose answer is long."""
    return [{"role": "user", "content": f"Write a long, detailed essay about {TOPICS[index % len(TOPICS)]}."}]


@dataclass
class Server:
    """A running `ftswift deploy`."""

    address: str
    process: psutil.Process

    def send(self, body: dict[str, Any] | bytes, path: str = "/v1/completions") -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection(self.address)
        raw = body if isinstance(body, bytes) else json.dumps(body)
        connection.request("POST", path, raw, {"Content-Type": "application/json"})
        return connection

    def chat(self, index: int, tokens: int) -> tuple[str, int]:
        """Streams one answer, and returns it with its number of tokens."""
        body = {"messages": question(index), "max_tokens": tokens, "stream": True}
        with closing(self.send(body | {"stream_options": {"include_usage": True}}, "/v1/chat/completions")) as sent:
            *chunks, last = [json.loads(line[6:]) for line in sent.getresponse() if line.startswith(b"data: {")]
        text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
        return text, last["usage"]["completion_tokens"]

    def health(self) -> dict[str, Any]:
        with closing(http.client.HTTPConnection(self.address)) as connection:
            connection.request("GET", "/health")
            return json.load(connection.getresponse())


@contextmanager
def serving(model: str, *flags: str) -> Iterator[Server]:
    """Starts the server on a free port of loopback."""
    with tempfile.NamedTemporaryFile() as log:
        words = ["deploy", "--model", model, "--use_hf", "true", "--dtype", "fp32", "--port", "0", *flags]
        process = subprocess.Popen([sys.executable, "-m", "ftswift_cli", *words], stderr=log)
        try:
            while not (found := re.search(r"at http://(\S+)/v1\n", text := Path(log.name).read_text())):
                if process.poll() is not None:
                    sys.exit(text)
                time.sleep(0.1)
            yield Server(found[1], psutil.Process(process.pid))
            print(Path(log.name).read_text().removeprefix(text), end="")
        finally:
            process.terminate()
            process.wait()


def speed(server: Server, model_name: str, tokens: int, rounds: int) -> None:
    """Prints tokens a second, prompts included, as medians over the rounds."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32, device_map="auto")

    def stock(index: int, limit: int) -> tuple[str, int]:
        inputs = tokenizer.apply_chat_template(question(index), add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**inputs.to(model.device), max_new_tokens=limit, do_sample=False)
        ids = ids[0, inputs["input_ids"].shape[1] :]
        return tokenizer.decode(ids, skip_special_tokens=True).strip(), len(ids)

    def together(index: int, limit: int) -> tuple[str, int]:
        with ThreadPoolExecutor(CLIENTS) as pool:
            answers = list(pool.map(server.chat, range(index, index + CLIENTS), [limit] * CLIENTS))
        return answers[0][0], sum(count for _, count in answers)

    ways = {"stock generate": stock, "1 client": server.chat, f"{CLIENTS} clients": together}
    rates: dict[str, list[float]] = {name: [] for name in ways}
    for way in ways.values():
        way(0, 2)
    equal = 0
    for index in range(rounds):
        texts = set()
        for name, way in ways.items():
            start = time.perf_counter()
            text, count = way(index, tokens)
            rates[name].append(count / (time.perf_counter() - start))
            texts.add(text)
        equal += len(texts) == 1
    for name, each in rates.items():
        ratios = [rate / base for rate, base in zip(each, rates["stock generate"], strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name}: {statistics.median(each):.1f} tokens/s, {statistics.median(ratios):.2f}x stock ({spread})")
    print(f"The three answers were equal in {equal} of {rounds} rounds.")


def arrivals(server: Server, tokens: int, gap: float) -> str:
    """Sends 16 requests `gap` seconds apart, each for a quarter of `tokens` to all of them."""
    limits = random.Random(0).choices(range(max(tokens // 4, 1), tokens + 1), k=CLIENTS)

    def client(index: int) -> tuple[float, int]:
        time.sleep(index * gap)
        start = time.perf_counter()
        count = server.chat(index, limits[index])[1]
        return time.perf_counter() - start, count

    server.chat(0, 2)
    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        waits, counts = zip(*pool.map(client, range(CLIENTS)), strict=True)
    return f"{sum(counts) / (time.perf_counter() - start):.1f} tokens/s, {statistics.mean(waits):.1f} s a request"


def endurance(server: Server, requests: int) -> None:
    """Prints the statuses by kind of request, and the server's memory after each fifth of them."""

    def client(index: int) -> tuple[str, int]:
        rng = random.Random(index)
        (kind,) = rng.choices(list(KINDS), list(KINDS.values()))
        body = {"prompt": f"On {rng.choice(TOPICS)}:", "max_tokens": rng.randint(1, 4), "stream": kind != "whole"}
        if kind == "bad":
            connection = server.send(rng.choice(BAD_BODIES), "/v1/chat/completions")
        else:
            connection = server.send(body | ({"max_tokens": 200} if kind == "left" else {}))
        with closing(connection), connection.getresponse() as response:
            received = response.readline() if kind == "left" else response.read()
            is_whole = kind != "streamed" or received.endswith(b"[DONE]\n\n")
            return kind if is_whole else "broken off", response.status

    before, statuses, memory = server.chat(0, 8), Counter(), []
    with ThreadPoolExecutor(CLIENTS) as pool:
        for part in range(5):
            statuses.update(pool.map(client, range(part * requests // 5, (part + 1) * requests // 5)))
            memory.append(server.process.memory_info().rss / 2**20)
    print("; ".join(f"{kind}, status {status}: {count}" for (kind, status), count in sorted(statuses.items())))
    print(f"Memory after each {requests // 5} requests: {', '.join(f'{mib:.0f}' for mib in memory)} MiB")
    print(f"It answers as before: {server.chat(0, 8) == before}. {server.health()}")


def main() -> None:
    """Runs the chosen parts."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--parts", nargs="+", choices=["speed", "arrivals", "endurance"], default=["speed", "endurance"]
    )
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, default=64, help="the most tokens in an answer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--gap", type=float, default=1.0, help="seconds between arrivals")
    parser.add_argument("--requests", type=int, default=1000)
    args = parser.parse_args()
    if {"speed", "endurance"} & set(args.parts):
        with serving(args.model) as server:
            if "speed" in args.parts:
                speed(server, args.model, args.tokens, args.rounds)
            if "endurance" in args.parts:
                endurance(server, args.requests)
    for setting in ("true", "false") if "arrivals" in args.parts else ():
        with serving(args.model, "--continuous_batching", setting) as server:
            print(f"--continuous_batching {setting}: {arrivals(server, args.tokens, args.gap)}")


if __name__ == "__main__":
    main()
