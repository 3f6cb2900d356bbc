"""Choosing a hub and downloading from it, with the real clients against loopback servers."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from loopback_hub import COMMIT, REPO, serving

# In a new process, because huggingface_hub reads its endpoint when it is imported.
LOCATE = """
import json, sys
from ftswift import FtswiftError, InputError
from ftswift.arguments.model import SourceOptions
from ftswift.models.source import locate_model
try:
    source = locate_model(SourceOptions(**json.loads(sys.argv[1])))
    source.fetch_weights()
    print(source.identity.hub, source.identity.revision, (source.folder / "model.safetensors").is_file())
except FtswiftError as error:
    print("bad input:" if isinstance(error, InputError) else "failed:", error)
"""
FROM_HF, FROM_MS = f"hf {COMMIT} True", "ms master True"


class Hubs:
    def __init__(self, ms, hf, home):
        self.ms, self.hf, self.home = ms, hf, home
        self.environment = {
            "MODELSCOPE_ENDPOINT": ms.url,
            "MODELSCOPE_CACHE": str(home / "ms"),
            "MODELSCOPE_HOME": str(home / "ms-home"),
            "HF_ENDPOINT": hf.url,
            "HF_HOME": str(home / "hf"),
            "HF_HUB_CACHE": str(home / "hf/hub"),
            "HF_HUB_DISABLE_XET": "1",
        }

    def locate(self, environment=None, **options):
        command = [sys.executable, "-c", LOCATE, json.dumps({"model": REPO} | options)]
        environment = os.environ | self.environment | (environment or {})
        finished = subprocess.run(command, env=environment, cwd=self.home, capture_output=True, text=True, check=False)
        assert finished.returncode == 0, finished.stderr
        self.said = finished.stderr
        return finished.stdout.strip()


@pytest.fixture
def hubs(model_folder, tmp_path_factory):
    with serving(model_folder) as ms, serving(model_folder) as hf:
        yield Hubs(ms, hf, tmp_path_factory.mktemp("home"))


@pytest.mark.parametrize(
    ("environment", "options", "expected"),
    [
        ({}, {}, FROM_MS),
        ({}, {"model_revision": "v1"}, "ms v1 True"),
        ({"USE_HF": "1"}, {}, FROM_HF),
        ({}, {"use_hf": True}, FROM_HF),
        ({"USE_HF": "yes"}, {"model": f"ms:{REPO}"}, FROM_MS),
    ],
    ids=str,
)
def test_only_the_chosen_hub_is_asked_and_only_for_the_files_needed(hubs, environment, options, expected, model_folder):
    assert hubs.locate(environment, **options) == expected

    used, other = (hubs.hf, hubs.ms) if expected == FROM_HF else (hubs.ms, hubs.hf)
    assert used.downloaded == {path.name for path in model_folder.iterdir()}
    assert other.requests == []


@pytest.mark.parametrize("outage", ["refuses", "errs", "hangs"])
def test_with_no_choice_made_an_outage_is_announced_and_hugging_face_serves(hubs, outage):
    hubs.ms.status = 503
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if outage == "hangs":
            silent.listen()
        endpoint = hubs.ms.url if outage == "errs" else f"http://127.0.0.1:{silent.getsockname()[1]}"

        assert hubs.locate({"MODELSCOPE_ENDPOINT": endpoint}) == FROM_HF
    assert "ModelScope cannot be reached" in hubs.said


@pytest.mark.parametrize(
    ("environment", "options"),
    [({"USE_HF": "0"}, {}), ({}, {"use_hf": False}), ({}, {"model": f"ms:{REPO}"}), ({}, {"trust_remote_code": True})],
    ids=str,
)
def test_an_outage_never_overrides_a_choice_or_brings_other_code(hubs, environment, options):
    hubs.ms.status = 503

    assert hubs.locate(environment, **options).startswith("failed: ModelScope cannot be reached")
    assert hubs.hf.requests == []


def test_not_found_is_final(hubs):
    assert "bad input: The model acme/none" in hubs.locate(model="acme/none")
    assert hubs.hf.requests == []
    assert "not found on Hugging Face" in hubs.locate(model="hf:acme/none")
    assert "no revision 'v9'" in hubs.locate(use_hf=True, model_revision="v9")


@pytest.mark.parametrize(("use_hf", "expected"), [(True, FROM_HF), (False, FROM_MS)])
def test_a_whole_cached_model_outlasts_an_outage(hubs, use_hf, expected):
    hubs.locate(use_hf=use_hf)
    hubs.ms.status = hubs.hf.status = 503

    assert hubs.locate(use_hf=use_hf) == expected
    for weights in hubs.home.rglob("model.safetensors"):
        weights.unlink()
    assert hubs.locate(use_hf=use_hf).startswith("failed:")


def test_a_run_records_its_hub_and_infer_returns_there(hubs, sft, cli, monkeypatch):
    for name, value in hubs.environment.items():
        monkeypatch.setenv(name, value)

    assert "not found on ModelScope" in sft("--model", "acme/none", code=2).err
    assert not Path("out").exists()
    sft("--model", REPO, "--model_revision", "v1")
    hubs.ms.requests.clear()
    cli("infer", "--ckpt_dir", "out", "--prompt", "Hi", "--max_new_tokens", 1)

    record = json.loads(Path("out/checkpoint-2/sft_args.json").read_text())
    assert record["ftswift"]["base_model"] == {"name": REPO, "hub": "ms", "revision": "v1"}
    assert any("Revision=v1" in request for request in hubs.ms.requests)
