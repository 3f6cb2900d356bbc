"""`ftswift hub pull`, `sync` and `push` on folders."""

from pathlib import Path

import pytest

import runs
from test_pushing import WEIGHTS, inside, weights

FILES = {"model.safetensors": b"\0weights", "config.json": b"{}", "sub/notes.txt": b"one"}


def visible(files):
    return {str(name): body for name, body in files.items() if not str(name).startswith(".")}


def test_pull_gets_only_what_differs_and_overwrites_only_its_own(hub, cli):
    hub.seed("acme/x", FILES)
    reference = f"{hub.name}:acme/x"
    cli("hub", "pull", reference, "copy")
    assert visible(runs.contents("copy")) == FILES
    hub.seed("acme/x", {"sub/notes.txt": b"two"})
    hub.downloaded.clear()

    cli("hub", "pull", reference, "copy")

    assert hub.downloaded == {"sub/notes.txt"}
    cli("hub", "pull", f"{reference}/sub", "part")
    assert visible(runs.contents("part")) == {"notes.txt": b"two"}
    hub.seed("acme/x", {"sub/notes.txt": b"three"})
    cli("hub", "pull", f"{reference}/sub", "part")
    assert Path("part/notes.txt").read_text() == "three"
    Path("copy/config.json").write_text("edited")
    assert "would be overwritten" in cli("hub", "pull", reference, "copy", code=2).err
    Path("part/config.json").write_text("mine")
    assert "would be overwritten" in cli("hub", "pull", reference, "part", code=2).err
    assert Path("part/config.json").read_text() == "mine"


def test_a_listing_cannot_write_outside_the_folder(hub, cli, tmp_path):
    hub.seed("acme/x", {"../outside": b"x"})

    assert "outside itself" in cli("hub", "pull", f"{hub.name}:acme/x", "copy", code=2).err
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(("source", "destination"), [("hf", "ms"), ("ms", "hf")])
def test_sync_sends_what_differs_and_deletes_only_when_told(source, destination, hubs, cli):
    source, destination = getattr(hubs, source), getattr(hubs, destination)
    source.seed("acme/x", FILES | {"new.txt": b"new"})
    repo = destination.seed("me/x", FILES | {"sub/notes.txt": b"two", "extra.txt": b"x", ".gitattributes": b"mine\n"})
    command = ["hub", "sync", f"{source.name}:acme/x", f"{destination.name}:me/x"]

    planned = cli(*command, "--dry_run", "--delete").out

    assert planned.split() == ["add", "new.txt", "update", "sub/notes.txt", "delete", "extra.txt"]
    assert not destination.sent("^(POST|PUT)")
    cli(*command)
    assert visible(repo.files()) == FILES | {"new.txt": b"new", "extra.txt": b"x"}
    assert "model.safetensors" not in source.downloaded
    cli(*command, "--delete")
    assert visible(repo.files()) == FILES | {"new.txt": b"new"}
    assert repo.files()[".gitattributes"] == b"mine\n"
    assert cli(*command, "--delete").out == ""
    assert len(repo.messages) == 2


@pytest.mark.slow
def test_sync_between_a_folder_and_a_data_set(hub, cli):
    for name, body in {"a.jsonl": b"{}", ".env": b"secret", "back/old.txt": b"x", "back/.git/HEAD": b"x"}.items():
        path = Path(name if name.startswith("back") else f"rows/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(body)
    reference, kind = f"{hub.name}:me/rows", ["--repo_type", "dataset"]

    assert cli("hub", "sync", "rows", reference, *kind, "--dry_run").out.split() == ["add", "a.jsonl"]
    assert not hub.repos
    cli("hub", "sync", "rows", reference, *kind, "--delete")
    hub.seed("me/rows", {"b.jsonl": b"{}", "edited.jsonl": b"{}"}, kind="datasets")
    cli("hub", "sync", reference, "back", *kind)
    Path("back/edited.jsonl").write_text("mine")
    cli("hub", "sync", "rows", reference, *kind, "--delete")
    cli("hub", "pull", reference, "back", *kind)

    assert cli("hub", "sync", reference, "back", *kind, "--delete").out.split() == ["delete", "b.jsonl"]
    assert hub.repos["datasets", "me/rows"].files() == {"a.jsonl": b"{}"}
    assert visible(runs.contents("back")) == {"a.jsonl": b"{}", "old.txt": b"x", "edited.jsonl": b"mine"}
    assert Path("back/.git/HEAD").exists()


@pytest.mark.slow
def test_a_synced_run_keeps_its_checkpoints_whole_and_its_data_at_home(hubs, sft, cli):
    sft("--dataset_test_ratio", 0.2)
    Path("out/answers.jsonl").write_text("{}")
    hubs.hf.seed("me/x", {".gitignore": b"x"})

    cli("hub", "sync", "out", "hf:me/x")
    cli("hub", "pull", "hf:me/x", "copy")

    files = hubs.hf.repo("me/x").files()
    assert inside(files, "checkpoint-2") == runs.contents("out/checkpoint-2")
    assert [name for name in files if name.endswith(".jsonl") or name.startswith("runs")] == ["logging.jsonl"]
    assert cli("hub", "sync", "copy", "hf:me/x", "--delete").out == ""


@pytest.mark.slow
def test_more_files_than_modelscope_takes_in_a_commit_all_arrive(hubs, cli):
    Path("many").mkdir()
    for number in range(2001):
        Path("many", f"{number}.txt").write_text("x")

    cli("hub", "sync", "many", "ms:me/rows", "--repo_type", "dataset")

    assert sum(name.endswith(".txt") for name in hubs.ms.repos["datasets", "me/rows"].files()) == 2001


@pytest.mark.slow
def test_a_run_that_never_pushed_can_be_pushed_afterwards(hubs, sft, cli):
    sft("--save_steps", 1)
    assert "name a repo" in cli("hub", "push", "out", code=2).err

    cli("hub", "push", "out", "hf:x", "ms:x", "--push_hub_strategy", "all_checkpoints")
    cli("hub", "push", "out/checkpoint-1", "hf:first")

    for hub in (hubs.hf, hubs.ms):
        assert hub.repo("me/x").files()[WEIGHTS] == weights(2)
        assert inside(hub.repo("me/x").files(), "checkpoint-1") == runs.contents("out/checkpoint-1")
    assert "optimizer.pt" not in hubs.hf.repo("me/first").files()
    assert "at step 2 of 3" in sft("--output_dir", "b", "--max_steps", 3, "--resume_from_checkpoint", "ms:me/x").err
    runs.damage(Path("out/checkpoint-2", WEIGHTS), "altered")
    assert "is damaged" in cli("hub", "push", "out", "hf:y", code=2).err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("pusg", "Did you mean hub push?"),
        ("push", "takes DIR [REPO...]"),
        ("push gone hf:x", "no such folder"),
        ("push . hf:x", "holds no run or model"),
        ("pull hf:me/x", "takes REPO DIR"),
        ("pull hf:me/none copy", "not found"),
        ("sync a b", "at least one side"),
        ("sync hf:me/x ms:me/x --hub_token abc", "two hubs"),
        ("status .", "no upload queue"),
    ],
)
def test_bad_input_gets_one_line(words, message, hubs, cli, tmp_path):
    (line,) = cli("hub", *words.split(), code=2).err.splitlines()

    assert message in line
    assert not list(tmp_path.iterdir())
