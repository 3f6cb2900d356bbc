"""A `ftswift deploy` process on loopback, adapters to serve, and stock transformers' answers to compare with."""

import json
import re
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from peft import PeftModel

import tiny

LONG_TEXT = " ".join(f"{thing} {number}" for number in range(15) for thing in tiny.COLOURS)
"""Over 256 tokens, which fill a page of transformers' cache."""


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log: Path

    def health(self):
        with urllib.request.urlopen(self.url.removesuffix("/v1") + "/health") as response:
            return json.load(response)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


@contextmanager
def serving(folder, *flags, command="deploy"):
    log = folder / "server.log"
    with log.open("w") as output:
        words = [sys.executable, "-m", "ftswift_cli", command, "--port", "0", *map(str, flags)]
        process = subprocess.Popen(words, stdout=output, stderr=output)

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"Serving .* at (\S+/v1)\n", log.read_text())

    try:
        yield Server(wait_until(address)[1], process, log)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 128 + signal.SIGINT
        assert "Traceback" not in log.read_text()
    finally:
        process.kill()
        process.wait()


def save_adapter(base, folder, seed, **settings):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    torch.manual_seed(seed)
    adapted = tiny.with_lora(model, **settings)
    for name, weight in adapted.named_parameters():
        if "modules_to_save" in name:
            weight.data.normal_(1, 0.5)
    adapted.save_pretrained(folder)
    return folder


def stock_model(base, adapter=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    return (PeftModel.from_pretrained(model, adapter) if adapter else model).eval()


def stock_ids(model, prompt_ids, max_new_tokens, **settings):
    ids = torch.tensor([list(prompt_ids)])
    output = model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_new_tokens, do_sample=False, **settings
    )
    return output[0, 1 if model.config.is_encoder_decoder else ids.shape[1] :].tolist()


def chat_ids(tokenizer, messages, **settings):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **settings)["input_ids"]
