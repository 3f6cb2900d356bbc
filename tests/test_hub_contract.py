"""What both hubs must do, through their real clients.

It runs against loopback servers. `FTSWIFT_LIVE_HUBS="hf xet ms"` points it at the live hubs with your tokens, where it
leaves private repos named ftswift-contract-*.
"""

import os
import random
import subprocess
import sys
import uuid
from dataclasses import replace

import pytest

from ftswift_hub import HubRefusedError, Repo, RepoUnavailableError, open_hub
from ftswift_hub.file_hashes import LocalFile
from ftswift_hub.repo_setup import prepare_repo
from ftswift_hub.upload_queue import Target

LIVE = os.environ.get("FTSWIFT_LIVE_HUBS", "").split()


@pytest.fixture(params=LIVE or ["hf", "xet", "ms"])
def client(request, monkeypatch):
    """`hf` is Hugging Face over LFS, and `xet` the same over Xet."""
    if LIVE:
        monkeypatch.delenv("MODELSCOPE_ENDPOINT")
    else:
        request.getfixturevalue("hubs")
    if request.param == "xet":
        request.getfixturevalue("xet_on" if LIVE else "xet")
    return open_hub("ms" if request.param == "ms" else "hf")


def new_repo(client, kind="model"):
    repo = Repo(client.name, f"ftswift-contract-{uuid.uuid4().hex[:8]}", kind=kind)
    return prepare_repo(client, Target(repo), print).repo


def commit(client, repo, folder, files, deletes=()):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    reports = []
    client.commit(repo, {name: folder / name for name in files}, deletes, "Test", lambda *news: reports.append(news))
    return reports


def test_a_bare_name_becomes_a_private_repo_of_the_tokens_user(client):
    repo = new_repo(client)

    assert repo.repo_id.startswith(f"{client.username()}/")
    assert client.is_private(repo) is True
    assert prepare_repo(client, Target(repo), print).repo == repo
    assert client.is_private(replace(repo, repo_id=f"{repo.repo_id}-absent")) is None
    with pytest.raises(RepoUnavailableError):
        client.list_files(replace(repo, repo_id=f"{repo.repo_id}-absent"))


def test_a_wrong_token_is_refused_and_not_quoted(client):
    with pytest.raises(HubRefusedError, match="refused the token") as refusal:
        open_hub(client.name, "not-a-real-token").username()

    assert "not-a-real-token" not in str(refusal.getrepr(chain=True).chain[0][1])


@pytest.mark.parametrize("kind", ["model", "dataset"])
def test_large_and_small_files_arrive_list_download_and_go(client, kind, tmp_path):
    repo, weights = new_repo(client, kind), random.Random(0).randbytes(3 * 2**20) + b"\0"
    files = {"model.safetensors": b"\0" + weights, "a b/名 [1].json": b"{}", "empty.txt": b"", "old.txt": b"old"}

    reports = commit(client, repo, tmp_path / "sent", files)
    commit(client, repo, tmp_path / "sent", {"new.txt": b"new"}, ["old.txt"])

    listing, expected = client.list_files(repo), [*files.keys() - {"old.txt"}, "new.txt"]
    assert "old.txt" not in listing
    assert listing["model.safetensors"].sha256
    assert LIVE or ("sent", "model.safetensors", len(weights) + 1) in reports
    fetched = client.fetch(repo, expected, tmp_path / "fetched")
    for name in expected:
        assert LocalFile(tmp_path / "sent" / name).matches(listing[name])
        assert (fetched / name).read_bytes() == (tmp_path / "sent" / name).read_bytes()
    assert not LocalFile(tmp_path / "sent/old.txt").matches(listing["new.txt"])


def test_equal_large_files_arrive_in_one_commit(client, tmp_path):
    repo, weights = new_repo(client), b"\0" + random.Random(1).randbytes(8 * 2**20)
    files = dict.fromkeys(["model.safetensors", "last-checkpoint/model.safetensors"], weights)

    commit(client, repo, tmp_path, files)

    assert all(LocalFile(tmp_path / name).matches(client.list_files(repo)[name]) for name in files)


def test_a_listing_of_several_pages_is_whole(client, tmp_path):
    repo, files = new_repo(client, "dataset"), {f"part{n % 3}/{n}.txt": b"%d" % n for n in range(230)}

    commit(client, repo, tmp_path, files)

    assert files.keys() <= client.list_files(repo).keys()


def test_a_branch_is_made_or_its_absence_explained(client, tmp_path):
    repo = new_repo(client)
    branch = replace(repo, revision="trial")
    if client.name == "ms":
        with pytest.raises(HubRefusedError, match="has no branch 'trial'"):
            client.require_branch(branch)
        return

    client.require_branch(branch)
    client.require_branch(branch)
    commit(client, branch, tmp_path, {"a.txt": b"a"})

    assert "a.txt" in client.list_files(branch)
    assert "a.txt" not in client.list_files(repo)


STOCK = {
    "hf": "source = sys.argv[1]; from huggingface_hub import snapshot_download; snapshot_download(source)",
    "ms": "from modelscope import snapshot_download; source = snapshot_download(sys.argv[1])",
}
COMPARE = """
import torch, transformers
theirs, ours = (transformers.AutoModelForCausalLM.from_pretrained(each).state_dict() for each in (source, sys.argv[2]))
torch.testing.assert_close(theirs, ours, rtol=0, atol=0)
"""


@pytest.mark.slow
def test_the_stock_libraries_load_what_was_pushed(client, cli, model_folder):
    repo = new_repo(client)

    cli("hub", "push", model_folder, repo)

    subprocess.run(
        [sys.executable, "-c", f"import sys; {STOCK[client.name]}{COMPARE}", repo.repo_id, model_folder], check=True
    )


def test_a_tag_keeps_its_files_when_the_branch_moves_on(client, tmp_path):
    repo = new_repo(client)
    commit(client, repo, tmp_path, {"a.txt": b"one"})

    client.set_tag(replace(repo, revision=client.head(repo)), "v1", exists=False)
    commit(client, repo, tmp_path, {"a.txt": b"three"})

    assert client.list_refs(repo)[1] == ["v1"]
    assert client.list_files(replace(repo, revision="v1"))["a.txt"].size == 3
    if client.can_move_tags:
        client.set_tag(repo, "v1", exists=True)
        assert client.list_files(replace(repo, revision="v1"))["a.txt"].size == 5
