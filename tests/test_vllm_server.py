"""Sampling over HTTP, against a loopback stand-in for vLLM."""

from pathlib import Path

import pytest

import online_runs
import runs
import tiny
from loopback.vllm import Vllm

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return online_runs.write_inputs(tmp_path_factory.mktemp("online"))


@pytest.fixture
def server(inputs):
    with Vllm(inputs / "model") as started:
        yield started
        started.shutdown()


def words(inputs, server, *more):
    more = ["--vllm_server_base_url", server.url, "--max_steps", 3, "--batch_size", 4, "--output_dir", "out", *more]
    return ["rlhf", *online_runs.flags(inputs, "grpo", *more)]


def gaps():
    return [entry["sampling/logp_difference"] for entry in tiny.read_lines(Path("out/logging.jsonl").read_text())[:3]]


def test_each_step_samples_from_its_own_adapter_and_leaves_nothing_behind(inputs, server, cli, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret-key")

    said = cli(*words(inputs, server, "--adapters", inputs / "sft")).err

    assert max(gaps()) < 1e-4 and len(set(server.loads)) == 3
    assert not server.adapters and not Path("out/_ftswift_vllm").exists()
    assert server.keys == {"Bearer secret-key"}
    assert not any(b"secret-key" in content for content in [said.encode(), *runs.contents("out").values()])


def test_stale_weights_are_noticed(inputs, server, cli):
    server.ignores_adapters = True

    said = cli(*words(inputs, server, "--learning_rate", 0.1)).err

    assert gaps()[0] < 1e-4 and "The sampler and the model in training disagree" in said


@pytest.mark.parametrize(
    ("fault", "code", "message"),
    [
        ({"missing_routes": ["/v1/models"]}, 2, "a swift rollout server"),
        ({"missing_routes": ["/v1/load_lora_adapter"]}, 1, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        ({"delay": 1.5}, 1, "did not answer /v1/completions within 1 s"),
    ],
)
def test_a_server_that_cannot_serve_is_named(inputs, server, cli, fault, code, message):
    vars(server).update(fault)

    said = cli(
        *words(inputs, server, "--vllm_server_timeout", 1, "--num_generations", 2, "--batch_size", 2), code=code
    ).err

    assert server.url in said and message in said
