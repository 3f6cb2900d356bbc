"""`ftswift env`."""

import os
import re
import subprocess
import sys
import threading

import pytest
import torch

import loopback


def fact(shown, name):
    return re.search(rf"^  {name}  +(.*)", shown, re.MULTILINE)[1]


def test_it_shows_versions_devices_and_users_but_no_token(hubs, cli, monkeypatch):
    monkeypatch.setenv("USE_HF", "1")

    shown = cli("env")

    assert fact(shown.out, "torch").startswith(torch.__version__.partition("+")[0])
    assert fact(shown.out, "cpu").startswith(f"{os.cpu_count()} cores")
    assert (fact(shown.out, "DDP and FSDP2"), fact(shown.out, "USE_HF")) == ("available", "1")
    assert fact(shown.out, "Hugging Face") == fact(shown.out, "ModelScope") == f"logged in as {loopback.USER}"
    assert not any(secret in shown.out + shown.err for secret in (hubs.hf.token, hubs.ms.token, hubs.hf.url))


@pytest.mark.parametrize("token", ["wrong-secret", "wrong secret"])
def test_a_bad_token_is_reported_and_not_quoted(token, hubs, cli, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token)
    monkeypatch.setenv("MODELSCOPE_API_TOKEN", token)

    shown = cli("env")

    assert "HF_TOKEN" in fact(shown.out, "Hugging Face")
    assert "MODELSCOPE_API_TOKEN" in fact(shown.out, "ModelScope")
    assert "secret" not in shown.out + shown.err


@pytest.mark.slow
def test_a_hub_that_is_silent_or_down_is_said_to_be(hubs, cli):
    answered = threading.Event()
    hubs.hf.faults.append(loopback.Fault(".*", before=answered.wait))
    hubs.ms.go_down()

    shown = cli("env").out
    answered.set()

    assert "cannot be reached (no answer in" in fact(shown, "Hugging Face")
    assert "cannot be reached (HTTP 503)" in fact(shown, "ModelScope")


def test_without_a_token_no_hub_is_asked_and_a_broken_torch_is_reported(hubs, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudnn.so.9: cannot open shared object file')")
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.delenv("MODELSCOPE_API_TOKEN")

    shown = subprocess.check_output([sys.executable, "-m", "ftswift_cli", "env"], cwd=tmp_path, text=True)

    assert "failed: libcudnn.so.9" in shown
    assert fact(shown, "Hugging Face") == "not logged in (set HF_TOKEN)"
    assert fact(shown, "ModelScope") == "not logged in (set MODELSCOPE_API_TOKEN)"
    assert hubs.hf.requests == hubs.ms.requests == []
