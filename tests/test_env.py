"""`ftswift env`."""

import os
import re
import subprocess
import sys
import threading

import pytest
import torch

import loopback


def fact(output, name):
    return re.search(rf"^  {name}  +(.*)", output, re.MULTILINE)[1]


def test_it_shows_versions_devices_and_users_but_no_token(hubs, cli, monkeypatch):
    monkeypatch.setenv("USE_HF", "1")

    output = cli("env")

    assert fact(output.out, "torch").startswith(torch.__version__.partition("+")[0])
    assert fact(output.out, "cpu").startswith(f"{os.cpu_count()} cores")
    assert (fact(output.out, "DDP and FSDP2"), fact(output.out, "USE_HF")) == ("available", "1")
    assert fact(output.out, "Hugging Face") == fact(output.out, "ModelScope") == f"logged in as {loopback.USER}"
    assert not any(secret in output.out + output.err for secret in (hubs.hf.token, hubs.ms.token, hubs.hf.url))


@pytest.mark.parametrize("token", ["wrong-secret", "wrong secret"])
def test_a_bad_token_is_reported_and_not_quoted(token, hubs, cli, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setenv("MODELSCOPE_API_TOKEN", token)

    output = cli("env")

    assert "HF_TOKEN" in fact(output.out, "Hugging Face")
    assert "MODELSCOPE_API_TOKEN" in fact(output.out, "ModelScope")
    assert "secret" not in output.out + output.err


@pytest.mark.slow
def test_a_hub_that_is_silent_or_down_is_said_to_be(hubs, cli):
    answered = threading.Event()
    hubs.hf.faults.append(loopback.Fault(".*", before=answered.wait))
    hubs.ms.go_down()

    output = cli("env").out
    answered.set()

    assert "cannot be reached (no answer in" in fact(output, "Hugging Face")
    assert "cannot be reached (HTTP 503)" in fact(output, "ModelScope")


def test_without_a_token_no_hub_is_asked_and_a_broken_torch_is_reported(hubs, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudnn.so.9: cannot open shared object file')")
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.delenv("MODELSCOPE_API_TOKEN")

    output = subprocess.check_output([sys.executable, "-m", "ftswift_cli", "env"], cwd=tmp_path, text=True)

    assert "failed: libcudnn.so.9" in output
    assert fact(output, "Hugging Face") == "not logged in (set HF_TOKEN)"
    assert fact(output, "ModelScope") == "not logged in (set MODELSCOPE_API_TOKEN)"
    assert hubs.hf.requests == hubs.ms.requests == []
