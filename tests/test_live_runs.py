"""Commands that read a checkpoint while its run goes on saving and rotating."""

import errno
import fcntl
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import runs
from ftswift.checkpoint.save.store import CheckpointStore
from ftswift.models.adapter import SavedAdapter
from ftswift.publishing import file_selection
from ftswift.storage import checkpoint_list, holds, lookup
from ftswift.storage.checkpoint_list import SavedCheckpoint
from ftswift.storage.holds import hold_checkpoint

READERS = {
    "export": ["export", "--merge_lora", "--output_dir", "merged"],
    "infer": ["infer", "--prompt", "Hi", "--max_new_tokens", 1],
    "eval": ["eval", "--val_dataset", "rows.jsonl#2", "--max_new_tokens", 1],
}
OF_THE_RUN = ["--ckpt_dir", "run", "--model", "base"]


@pytest.fixture(autouse=True)
def stored_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(Path(__file__).parent / "format_1", ".", dirs_exist_ok=True)


def save_and_rotate():
    """What the run does at its next save, under a limit of 1."""
    store, last = CheckpointStore(Path("run")), runs.steps("run")[-1]
    with store.open():
        with store.staging() as staging:
            staged = shutil.copytree(f"run/checkpoint-{last}", staging / f"checkpoint-{last + 1}")
            store.publish(staged, step=last + 1, resumable=True, metric=None)
        store.rotate(1, ())


def once_after(monkeypatch, owner, name, action):
    """Lets `action` happen as the first call of a function returns."""
    function, pending = getattr(owner, name), [action]

    def followed(*args, **keywords):
        result = function(*args, **keywords)
        if pending:
            pending.pop()()
        return result

    monkeypatch.setattr(owner, name, followed)


@pytest.mark.slow
@pytest.mark.parametrize("command", READERS)
def test_a_checkpoint_stays_while_it_is_read_and_goes_at_the_next_save(command, cli, monkeypatch):
    once_after(monkeypatch, SavedAdapter, "from_folder", save_and_rotate)

    assert "run/checkpoint-3" in cli(*READERS[command], *OF_THE_RUN).err
    assert runs.steps("run") == [3, 4]

    save_and_rotate()
    assert runs.steps("run") == [5]


@pytest.mark.slow
@pytest.mark.parametrize("command", READERS)
def test_a_checkpoint_that_goes_all_the_same_is_named_and_not_sought_on_a_hub(command, hubs, cli, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hubs.hf.url)
    template = hubs.hf.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
    once_after(monkeypatch, SavedAdapter, "from_folder", lambda: shutil.rmtree("run/checkpoint-3"))

    refusal = cli(*READERS[command], *OF_THE_RUN, code=1).err

    assert "run/checkpoint-3 was deleted or replaced while it was read" in refusal
    assert hubs.hf.requests == hubs.ms.requests == []
    assert not Path("merged").exists()


@pytest.mark.parametrize(
    ("owner", "name"), [(lookup, "resolve_model_folder"), (checkpoint_list, "_is_folder")], ids=["chosen", "listed"]
)
def test_a_checkpoint_that_goes_before_it_is_held_gives_way_to_the_next(owner, name, monkeypatch):
    once_after(monkeypatch, owner, name, save_and_rotate)

    with lookup.open_checkpoint("run") as checkpoint:
        assert checkpoint.folder == Path("run/checkpoint-4")


def test_a_run_that_rotates_before_it_is_held_is_listed_again(monkeypatch):
    once_after(monkeypatch, holds, "list_checkpoints", save_and_rotate)

    with holds.hold_run(Path("run")) as checkpoints:
        assert [saved.step for saved in checkpoints] == [4]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "folder", "place"),
    [("push", "run", ""), ("push", "run/checkpoint-3", ""), ("sync", "run", "checkpoint-3/")],
)
def test_a_checkpoint_stays_while_it_is_pushed(command, folder, place, hubs, cli, monkeypatch):
    weights = Path("run/checkpoint-3/adapter_model.safetensors").read_bytes()
    repo = hubs.hf.seed("me/x", {"notes.txt": b"mine"})
    once_after(monkeypatch, file_selection, "model_files", save_and_rotate)

    cli("hub", command, folder, "hf:me/x")

    assert repo.files()[f"{place}adapter_model.safetensors"] == weights
    assert runs.steps("run") == [3, 4]


def test_verifying_a_live_run_finds_no_damage(cli, monkeypatch):
    once_after(monkeypatch, SavedCheckpoint, "find_damage", save_and_rotate)

    assert cli("checkpoints", "run", "--verify").out.endswith("verified\n")
    assert runs.steps("run") == [3, 4]


@pytest.mark.slow
def test_another_process_holds_a_checkpoint_until_it_dies():
    script = (
        "from ftswift.storage.lookup import open_checkpoint\nwith open_checkpoint('run'): print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        reader.stdout.readline()
        save_and_rotate()
        save_and_rotate()
        assert runs.steps("run") == [3, 5]
        reader.kill()
        reader.wait()

    save_and_rotate()
    assert runs.steps("run") == [6]


def test_a_file_system_without_locks_still_reads_and_rotates(monkeypatch):
    def unsupported(*args):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", unsupported)

    with hold_checkpoint(Path("run/checkpoint-3")) as is_there:
        assert is_there
    save_and_rotate()

    assert runs.steps("run") == [4]
