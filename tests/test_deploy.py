"""`ftswift deploy` as a process, asked through OpenAI's own client."""

import base64
import http.client
import io
import json
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import urlsplit

import openai
import pytest
import torch
import transformers
from PIL import Image

import tiny
import tiny_vlm
from chat_templates import QWEN3_TOOLS
from ftswift import DeployArguments, InputError, SftArguments, sft_main
from ftswift.arguments.command_line import as_arguments
from ftswift.arguments.serving import ServerOptions
from ftswift.serve.main import exposure_warning
from served import LONG_TEXT, chat_ids, save_adapter, serving, stock_ids, stock_model, wait_until

KEY = "sk-loopback-only"
TOOLS = [{"type": "function", "function": {"name": "look"}}]
CALL = {"type": "function", "function": {"name": "look", "arguments": {"at": "sky"}}}
TAUGHT = [
    {"role": "user", "content": "Colour of sky"},
    {"role": "assistant", "content": "", "reasoning_content": "Tell me", "tool_calls": [CALL]},
    {"role": "tool", "content": "blue"},
    {"role": "assistant", "content": "blue 雨", "reasoning_content": "snow"},
]
ENDLESS = {"model": "base", "prompt": "sun sun sun sun", "max_tokens": 30000}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, dataset):
    """A base that has learnt `TAUGHT` and `ENDLESS` by heart, two random adapters, and a run with its own prompts."""
    folder, tokenizer = tmp_path_factory.mktemp("served"), tiny.tokenizer(QWEN3_TOOLS)
    model = tiny.model("llama", max_position_embeddings=32768)
    rows = [{"input_ids": (ids := tokenizer("sun" + " sun" * 60)["input_ids"]), "labels": ids}]
    for end in (2, 4):
        start = len(chat_ids(tokenizer, TAUGHT[: end - 1], tools=TOOLS))
        ids = tokenizer.apply_chat_template(TAUGHT[:end], tools=TOOLS)["input_ids"]
        rows.append({"input_ids": ids, "labels": [-100] * start + ids[start:]})
    batch, optimizer = tiny.padded(rows), torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(120):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    model.save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    for seed, name in enumerate("ab"):
        save_adapter(folder / "base", folder / name, seed)
    flags = {"template_type": "default", "max_steps": 2, "learning_rate": 0.02, "report_to": "none"}
    sft_main(SftArguments(model=folder / "base", dataset=dataset, output_dir=folder / "run", **flags))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    adapters = [f"{name}={folder / name}" for name in ("a", "b", "run")]
    limits = ["--max_queue_size", 20, "--max_body_mib", 1, "--max_length", 30100]
    with serving(folder, "--model", folder / "base", "--adapters", *adapters, "--api_key", KEY, *limits) as server:
        yield server
    assert KEY not in server.log.read_text() and "warning" not in server.log.read_text()


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=server.url, api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder / "base")


def ask(client, question, model="a", **settings):
    settings = {"max_tokens": 12} | settings
    return client.chat.completions.create(model=model, messages=tiny.chat(question), **settings)


def post(server, body, path="/chat/completions", **headers):
    """Sends a request as it is, and returns the open connection."""
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc)
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"} | headers
    connection.request("POST", f"/v1{path}", json.dumps(body) if isinstance(body, dict) else body, headers)
    return connection


@pytest.mark.slow
def test_greedy_answers_equal_stock_transformers_alone_and_among_16(client, folder, tokenizer):
    stock = {
        name: stock_model(folder / "base", folder / name if name != "base" else None) for name in ("base", "a", "b")
    }
    cases = [(list(stock)[at % 3], LONG_TEXT * (at % 2) + "sky? " * (1 + at // 6), 6 + at) for at in range(16)]
    expected = []
    for name, question, limit in cases:
        ids = stock_ids(stock[name], prompt := chat_ids(tokenizer, tiny.chat(question)), limit)
        text = tokenizer.decode(ids, skip_special_tokens=True)
        expected.append((text, len(prompt), len(ids), "stop" if ids[-1] == 2 else "length"))

    def answer(case):
        name, question, limit = case
        chat = ask(client, question, name, max_tokens=limit)
        prompt = chat_ids(tokenizer, tiny.chat(question))
        text = client.completions.create(model=name, prompt=prompt, max_tokens=limit).choices[0].text
        assert "think>" in text or chat.choices[0].message.content == text.strip()
        return text, chat.usage.prompt_tokens, chat.usage.completion_tokens, chat.choices[0].finish_reason

    assert len({text for text, *_ in expected}) > 12 and max(length for _, length, *_ in expected) > 256
    assert list(map(answer, cases)) == expected
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(answer, cases)) == expected


@pytest.mark.slow
def test_a_run_answers_as_infer_does_with_its_own_template_and_system_prompt(client, folder, tokenizer, cli):
    printed = cli("infer", "--ckpt_dir", folder / "run", "--prompt", "Why?", "--max_new_tokens", 12).out
    response = ask(client, "Why?", "run")

    assert printed == response.choices[0].message.content + "\n" != "\n"
    prompt = f"{tiny.SYSTEM}\n\n### Human:\nWhy?\n\n### Assistant:\n"
    assert response.usage.prompt_tokens == len(tokenizer(prompt)["input_ids"])
    assert [model.id for model in client.models.list()] == ["base", "a", "b", "run"]
    assert client.models.retrieve("run").owned_by == "ftswift"


@pytest.mark.slow
def test_seeds_n_and_stops_whole_and_streamed(client):
    settings = {"n": 3, "seed": 7, "temperature": 1.5, "max_tokens": 20}
    whole = ask(client, "Why?", **settings)
    texts = [choice.message.content for choice in whole.choices]
    assert (
        len(set(texts)) == 3 and ask(client, "Why?", **settings | {"seed": 8}).choices[0].message.content not in texts
    )
    assert ask(client, "Why?", **settings | {"n": 1}).choices[0].message.content == texts[0]
    stop = next(texts[0][at : at + 3] for at in range(5, 40) if texts[0][at : at + 3].isascii())

    chunks = list(ask(client, "Why?", **settings, stop=stop, stream=True, stream_options={"include_usage": True}))

    for index, text in enumerate(texts):
        pieces = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
        assert "".join(piece.delta.content or "" for piece in pieces) == text.partition(stop)[0].rstrip()
        assert pieces[0].delta.role == "assistant" and not any(piece.finish_reason for piece in pieces[:-1])
        assert pieces[-1].finish_reason == ("stop" if stop in text else whole.choices[index].finish_reason)
    assert chunks[-1].usage.prompt_tokens == whole.usage.prompt_tokens
    assert 0 < chunks[-1].usage.completion_tokens < whole.usage.completion_tokens


@pytest.mark.slow
def test_log_probabilities_and_plain_completions_equal_stock_transformers(client, folder, tokenizer):
    model = stock_model(folder / "base", folder / "a")

    def stock(prompt):
        ids = stock_ids(model, prompt, 6)
        logprobs = model(input_ids=torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        ids = [token for token in ids if token != tokenizer.eos_token_id]
        return ids, logprobs[: len(ids)].topk(3).values.tolist()

    ids, top = stock(chat_ids(tokenizer, tiny.chat("Why?")))
    entries = ask(client, "Why?", max_tokens=6, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert [entry.logprob for entry in entries] == pytest.approx([each[0] for each in top], abs=1e-4)
    assert [[each.logprob for each in entry.top_logprobs] for entry in entries] == [
        pytest.approx(t, abs=1e-4) for t in top
    ]
    assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == tokenizer.decode(ids)

    prompts = ["What colour is", "Tell me,"]
    whole = client.completions.create(model="a", prompt=prompts, max_tokens=6, logprobs=1)
    chunks = list(client.completions.create(model="a", prompt=prompts, max_tokens=6, logprobs=1, stream=True))
    for prompt, choice in zip(prompts, whole.choices, strict=True):
        ids, top = stock(tokenizer(prompt)["input_ids"])
        pieces = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
        assert choice.text == tokenizer.decode(ids, skip_special_tokens=True) == "".join(each.text for each in pieces)
        assert choice.logprobs.token_logprobs == pytest.approx([each[0] for each in top], abs=1e-4)
        assert [token for each in pieces for token in each.logprobs.tokens] == choice.logprobs.tokens


@pytest.mark.slow
def test_a_tool_is_called_and_its_reply_read_with_reasoning_in_its_own_field(client):
    first = ask(client, "Colour of sky", "base", tools=TOOLS, max_tokens=80).choices[0]
    (call,) = first.message.tool_calls
    assert (first.finish_reason, first.message.content, first.message.reasoning_content) == (
        "tool_calls",
        None,
        "Tell me",
    )
    assert (call.function.name, json.loads(call.function.arguments)) == ("look", {"at": "sky"})

    chunks = ask(client, "Colour of sky", "base", tools=TOOLS, max_tokens=80, stream=True)
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Tell me"
    assert not any(delta.content for delta in deltas)
    assert deltas[-1].tool_calls[0].function.arguments == call.function.arguments

    messages = [TAUGHT[0], first.message, {"role": "tool", "tool_call_id": call.id, "content": "blue"}]
    with client.chat.completions.stream(model="base", messages=messages, extra_body={"tools": TOOLS}) as stream:
        last = stream.get_final_completion().choices[0]
    assert (last.finish_reason, last.message.content, last.message.reasoning_content) == ("stop", "blue 雨", "snow")


@pytest.mark.slow
def test_bad_requests_get_openais_errors_and_the_server_goes_on(server, client):
    good = {"model": "a", "messages": tiny.chat("?"), "max_tokens": 1}

    def asking(content):
        return good | {"messages": [{"role": "user", "content": content}]}

    bad_call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}
    cases = [
        (400, "not valid JSON", b"{"),
        (400, "not valid JSON", b"[" * 100000),
        (400, "not valid JSON", asking("\ud800")),
        (400, "not valid JSON", good | {"temperature": float("nan")}),
        (400, "JSON object", b"[]"),
        (400, "messages: Field required", {"model": "a"}),
        (400, "model is missing", good | {"model": None}),
        (404, "base, a, b, run", good | {"model": "../a"}),
        (400, "temperature", good | {"temperature": -1}),
        (400, "max_tokens", good | {"max_tokens": "5"}),
        (400, "limit is 20", good | {"n": 21}),
        (400, "limit is 20", good | {"logprobs": True, "top_logprobs": 21}),
        (400, "stop", good | {"stop": [""]}),
        (400, "'images' is not offered", good | {"images": ["a.png"]}),
        (400, "response_format is not offered", good | {"response_format": {"type": "json_object"}}),
        (400, "tool_choice", good | {"tools": TOOLS, "tool_choice": "required"}),
        (400, "name", good | {"tools": [{}]}),
        (400, "not valid JSON", good | {"messages": [bad_call, *tiny.chat("?")]}),
        (400, "last message", good | {"messages": tiny.chat("?", "!")}),
        (400, "no content", asking(None)),
        (400, "messages.0.content.0.type", asking([{"type": "video_url"}])),
        (400, "cannot be given", asking([{"type": "image_url", "image_url": {"url": "data:,"}}])),
        (400, "tokens, and with its answer may have 30100", asking("9" * 30100)),
        (400, "far more than the 30100", asking("9" * 900000)),
        (400, "characters", asking("9" * 10**6)),
        (413, "1 MiB", asking("9" * 2**20)),
        (413, "1 MiB", iter([b" " * 2**19] * 3)),
    ]
    cases = [(status, advice, body, {}) for status, advice, body in cases] + [
        (401, "API key", good, {"Authorization": "Bearer wröng"}),
        (415, "Content-Type", good, {"Content-Type": "text/plain"}),
        (404, "Not Found", good, {"path": "/embeddings"}),
        (405, "Not Allowed", good, {"path": "/models"}),
        *((400, "prompt", {"model": "a", "prompt": p}, {"path": "/completions"}) for p in ([], [[]], [-1], [9999], {})),
    ]
    for status, advice, body, settings in cases:
        with closing(post(server, body, **settings)) as connection:
            error = json.load(response := connection.getresponse())["error"]
        assert (response.status, advice in error["message"]) == (status, True), error
        assert error.keys() == {"message", "type", "param", "code"}
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="other").models.list()
    harmless = {"presence_penalty": 0, "user": "me", "top_p": 1, "stop": None, "temperature": 1e-40}
    assert ask(client, "?", **harmless).choices == ask(client, "?").choices


@pytest.mark.slow
def test_a_full_queue_refuses_and_a_client_that_leaves_is_cancelled(server, client):
    def load():
        health = server.health()
        return health["running"], health["waiting"]

    whole = post(server, ENDLESS | {"n": 16}, "/completions")
    wait_until(lambda: load() == (16, 0))
    stream = client.completions.create(**ENDLESS, n=4, stream=True)
    assert load() == (16, 4)
    with pytest.raises(openai.RateLimitError, match="holds 20"):
        ask(client, "?")

    whole.close()
    assert next(stream).choices[0].text.startswith(" sun") and load() == (4, 0)
    assert ask(client, "?").choices[0].finish_reason and sum(load()) == 4  # another adapter gets a turn meanwhile
    stream.close()
    wait_until(lambda: load() == (0, 0), seconds=10)


@pytest.mark.slow
def test_images_come_only_as_bytes_over_https(tmp_path, cli):
    folder, certificate, key = tiny_vlm.save(tmp_path / "vlm", "llava"), tmp_path / "cert.pem", tmp_path / "key.pem"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(
        ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject], check=True, capture_output=True
    )
    expected, urls = [], []
    for colour in ("red", "blue"):
        Image.new("RGB", (20, 30), colour).save(path := tmp_path / f"{colour}.png")
        urls.append("data:image/png;base64," + base64.b64encode(path.read_bytes()).decode())
        expected.append(cli("infer", "--model", folder, "--images", path, "--prompt", "?", "--max_new_tokens", 12).out)
    Image.effect_noise((64, 64), 50).save(noise := io.BytesIO(), "PNG")
    cut_off = "data:image/png;base64," + base64.b64encode(noise.getvalue()[:900]).decode()

    flags = ["--ckpt_dir", folder, "--served_model_name", "eye", "--ssl_certfile", certificate, "--ssl_keyfile", key]
    trusting = openai.DefaultHttpxClient(verify=ssl.create_default_context(cafile=certificate))
    with (
        serving(tmp_path, *flags, command="serve") as server,
        socket.create_server(("127.0.0.1", 0)) as bystander,
        openai.OpenAI(base_url=server.url, api_key="none", http_client=trusting, max_retries=0) as client,
        ThreadPoolExecutor(2) as pool,
    ):

        def about(url):
            parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "?"}]
            return ask(client, parts, "eye").choices[0].message.content + "\n"

        assert list(pool.map(about, urls)) == expected and expected[0] != expected[1]
        for url in (str(path), path.as_uri(), f"http://127.0.0.1:{bystander.getsockname()[1]}/red.png"):
            with pytest.raises(openai.BadRequestError, match="nothing is fetched or opened"):
                about(url)
        with pytest.raises(openai.BadRequestError, match="broken"):
            about(cut_off)
        tagged = [ask(client, f"<img>{tmp_path}/{name}.png</img>", "eye").usage for name in ("red", "der")]
        assert abs(tagged[0].prompt_tokens - tagged[1].prompt_tokens) < 4  # it is text, with or without such a file
        bystander.setblocking(False)
        with pytest.raises(BlockingIOError):
            bystander.accept()


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--adapters a=x y", "write NAME=CHECKPOINT"),
        ("--adapters a=x --adapters a=y", "one name twice"),
        ("--adapters a=x --ckpt_dir y", "not both"),
        ("--adapters M=x", "both named M"),
        ("--adapters a=nowhere", "--adapters nowhere: no such folder"),
        ("--num_beams 2", "ftswift infer has it"),
        ("--api_key=", "--api_key is empty"),
        ("--api_key sk secret", "A word belongs to no flag"),
        ("--ssl_keyfile k.pem", "add --ssl_certfile"),
        ("--ssl_certfile c.pem", "cannot be loaded"),
        ("--port {taken}", "--port 0 takes a free one"),
    ],
)
def test_bad_flags_are_refused_before_a_model_loads(cli, flags, advice):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        words = flags.format(taken=taken.getsockname()[1]).split()
        error = cli("deploy", "--model", "M", "--port", 0, *words, code=2).err
    assert advice in error and "secret" not in error and len(error.splitlines()) == 1


def test_an_ms_swift_command_is_taken_and_its_key_is_never_shown(monkeypatch):
    words = f"--adapters out --infer_backend vllm --vllm_max_model_len 9 --merge_lora true --api_key {KEY}".split()
    args = as_arguments(DeployArguments, words)

    assert (args.ckpt_dir, args.model_name_in_requests, args.host) == ("out", "out", "127.0.0.1")
    assert args.without_effect.keys() == {"infer_backend", "vllm_max_model_len", "merge_lora"}
    assert KEY not in f"{args!r}{args.to_dict()}{args.group(ServerOptions)!r}"
    assert exposure_warning("0.0.0.0", ServerOptions()) and not exposure_warning("::1", ServerOptions())
    monkeypatch.setenv("FTSWIFT_API_KEY", KEY)
    assert ServerOptions().key == KEY and not exposure_warning("0.0.0.0", ServerOptions())
    monkeypatch.setenv("FTSWIFT_API_KEY", "")
    with pytest.raises(InputError, match="FTSWIFT_API_KEY is empty"):
        ServerOptions()
