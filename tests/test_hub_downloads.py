"""Choosing a hub and downloading from it, with the real clients against loopback servers."""

import hashlib
import json
import socket
from pathlib import Path

import pytest

from ftswift import FtswiftError, InputError
from ftswift.arguments.model import ModelSourceOptions
from ftswift.models.source import locate_model
from ftswift.storage.hub_checkpoints import fetch_model
from loopback.server import Fault

REPO, KNOWN = "acme/tiny", "HuggingFaceTB/tiny"
FROM_HF, FROM_MS = f"hf {hashlib.sha1(b'1').hexdigest()} True", "ms master True"


@pytest.fixture
def hubs(hubs, model_folder, monkeypatch, tmp_path):
    def locate(environment=None, **options):
        for name, value in (environment or {}).items():
            monkeypatch.setenv(name, value)
        try:
            source = locate_model(ModelSourceOptions(**{"model": REPO} | options))
            source.fetch_weights()
        except FtswiftError as error:
            return f"{'bad input' if isinstance(error, InputError) else 'failed'}: {error}"
        return f"{source.identity.hub} {source.identity.revision} {(source.folder / 'model.safetensors').is_file()}"

    files = {path.name: path.read_bytes() for path in model_folder.iterdir()}
    files |= {"pytorch_model.bin": b"the same weights", "onnx/config.json": b"{}", "code.py": b"pass"}
    for name in (REPO, KNOWN):
        hubs.hf.seed(name, files)
    for branch in ("master", "v1"):
        hubs.ms.seed(REPO, files, branch=branch)
    monkeypatch.chdir(tmp_path)
    hubs.locate = locate
    return hubs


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


@pytest.mark.parametrize("outage", ["refuses", "errs", pytest.param("hangs", marks=pytest.mark.slow)])
def test_with_no_choice_made_an_outage_is_announced_and_hugging_face_serves(hubs, outage, caplog):
    hubs.ms.go_down()
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if outage == "hangs":
            silent.listen()
        endpoint = hubs.ms.url if outage == "errs" else f"http://127.0.0.1:{silent.getsockname()[1]}"

        assert hubs.locate({"MODELSCOPE_ENDPOINT": endpoint}, model=KNOWN) == FROM_HF
    assert "ModelScope cannot be reached" in caplog.text


@pytest.mark.parametrize(
    ("environment", "options"),
    [({"USE_HF": "0"}, {}), ({}, {"use_hf": False}), ({}, {"model": f"ms:{KNOWN}"}), ({}, {"trust_remote_code": True})],
    ids=str,
)
def test_an_outage_never_overrides_a_choice_or_brings_other_code(hubs, environment, options):
    hubs.ms.go_down()

    assert hubs.locate(environment, **{"model": KNOWN} | options).startswith("failed: ModelScope cannot be reached")
    assert hubs.hf.requests == []


def test_an_outage_never_brings_an_unknown_publishers_namesake(hubs):
    hubs.ms.go_down()

    outcome = hubs.locate()

    assert outcome.startswith("failed: ModelScope cannot be reached")
    assert "USE_HF=1" in outcome
    assert hubs.hf.requests == []


def test_not_found_is_final(hubs):
    assert "bad input: The model acme/none" in hubs.locate(model="acme/none")
    assert hubs.hf.requests == []
    assert "not found on Hugging Face" in hubs.locate(model="hf:acme/none")
    assert "no revision 'v9'" in hubs.locate(use_hf=True, model_revision="v9")
    assert "Give a tag with --model_revision" in hubs.locate(model=f"hf:{REPO}@v1")


@pytest.mark.parametrize(("use_hf", "expected"), [(True, FROM_HF), (False, FROM_MS)])
def test_a_whole_cached_model_outlasts_an_outage(hubs, use_hf, expected):
    hubs.locate(use_hf=use_hf)
    hubs.ms.go_down()
    hubs.hf.go_down()

    assert hubs.locate(use_hf=use_hf) == expected
    for weights in hubs.home.rglob("model.safetensors"):
        weights.unlink()
    assert hubs.locate(use_hf=use_hf).startswith("failed:")


def test_a_mirror_without_folder_listings_serves_every_download(hubs, cli, dataset, model_folder):
    hubs.hf.faults.append(Fault("GET .*/tree/", float("inf"), 404))
    hubs.hf.seed("acme/rows", {"data/train.jsonl": dataset.read_bytes()}, kind="datasets")

    assert hubs.locate(use_hf=True) == FROM_HF
    assert hubs.hf.downloaded == {path.name for path in model_folder.iterdir()}
    assert not hubs.hf.sent("/tree/")
    assert cli("data", "hf:acme/rows").out == dataset.read_text()
    assert (fetch_model(f"hf:{REPO}") / "model.safetensors").is_file()
    cli("hub", "pull", f"hf:{REPO}", "pulled")
    assert all(Path("pulled", name).read_bytes() == body for name, body in hubs.hf.repo(REPO).files().items())

    hubs.hf.go_down()
    assert hubs.locate(use_hf=True) == FROM_HF
    assert cli("data", "hf:acme/rows").out == dataset.read_text()


def test_a_file_that_is_not_served_is_no_outage(hub, hubs):
    hub.faults.append(Fault("/resolve/|/repo$", float("inf"), 404))

    outcome = hubs.locate(model=f"{hub.name}:{REPO}")

    assert outcome.startswith(f"bad input: The model {REPO} lists ")
    assert "does not serve it (HTTP 404)" in outcome


def test_a_run_records_its_hub_and_infer_returns_there(hubs, sft, cli):
    assert "not found on ModelScope" in sft("--model", "acme/none", code=2).err
    assert not Path("out").exists()
    sft("--model", REPO, "--model_revision", "v1")
    hubs.ms.requests.clear()
    cli("infer", "--ckpt_dir", "out", "--prompt", "Hi", "--max_new_tokens", 1)

    record = json.loads(Path("out/checkpoint-2/sft_args.json").read_text())
    assert record["ftswift"]["base_model"] == {"name": REPO, "hub": "ms", "revision": "v1"}
    assert any(request.query.get("Revision") == "v1" for request in hubs.ms.requests)


def test_a_cached_model_is_used_in_silence_until_a_file_differs(hub, hubs, capfd):
    name, changed = f"{hub.name}:{REPO}", hub.repo(REPO).files()["config.json"].replace(b"256", b"512")
    hubs.locate(model=name)
    capfd.readouterr()

    assert hubs.locate(model=name).endswith("True")
    assert capfd.readouterr().err == ""

    hub.seed(REPO, {"config.json": changed})
    assert (locate_model(ModelSourceOptions(model=name)).folder / "config.json").read_bytes() == changed


def test_weights_that_a_repo_has_dropped_leave_the_cache(hubs):
    hubs.locate(use_hf=False)
    repo = hubs.ms.repo(REPO)
    repo.commit("master", {"model-00001-of-00001.safetensors": b"new"}, ["model.safetensors"], "Shard")

    assert hubs.locate(use_hf=False) == "ms master False"


@pytest.mark.parametrize("how", ["cache", "pull"])
def test_a_downloaded_folder_that_is_behind_its_hub_is_named(hub, hubs, how, cli, caplog):
    hubs.locate(model=f"{hub.name}:{REPO}")
    cli("hub", "pull", f"{hub.name}:{REPO}", "pulled")
    folder = str(next(hubs.home.rglob("model.safetensors")).parent) if how == "cache" else "pulled"

    def is_named(**options):
        caplog.clear()
        assert hubs.locate(model=folder, **options) == "None None True"
        assert all("is behind" in record.message for record in caplog.records)
        return bool(caplog.records)

    assert not is_named()
    weights = hub.repo(REPO).files()["model.safetensors"]
    hub.seed(REPO, {"model.safetensors": weights[:-1] + bytes([weights[-1] ^ 1])})
    assert is_named()
    assert not is_named(check_model=False)
    hub.go_down()
    assert not is_named()


def test_a_data_set_comes_from_either_hub_and_outlasts_an_outage(hub, cli, dataset):
    rows = dataset.read_bytes().splitlines(keepends=True)
    files = {"data/train-0.jsonl": b"".join(rows[:5]), "data/train-1.jsonl": rows[5], "test.jsonl": rows[6]}
    hub.seed("acme/rows", files | {"big.parquet": b"x"}, kind="datasets", private=True)
    hub.seed("acme/odd", {"a.jsonl": rows[0], "b.jsonl": rows[1]}, kind="datasets")

    assert cli("data", f"{hub.name}:acme/rows").out.encode() == b"".join(rows[:6])
    assert hub.downloaded == {"data/train-0.jsonl", "data/train-1.jsonl"}
    assert cli("data", f"{hub.name}:acme/rows/test.jsonl#2").out.encode() == rows[6] * 2
    assert f"as in {hub.name}:acme/odd/a.jsonl" in cli("data", f"{hub.name}:acme/odd", code=2).err
    assert "not found" in cli("data", f"{hub.name}:acme/none", code=2).err
    hub.go_down()
    assert cli("data", f"{hub.name}:acme/rows").out.encode() == b"".join(rows[:6])
