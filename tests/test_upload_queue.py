"""Pushes under outages, throttling, dropped connections and kills."""

import json
import shutil
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest

import runs
from ftswift import sft_main
from ftswift_cli.main import main
from ftswift_hub import Repo
from ftswift_hub.upload_queue import Target, UploadQueue
from loopback import Fault
from test_pushing import WEIGHTS, inside, weights

COMMIT, UPLOAD = "POST .*/commit/", "PUT /blobs|POST /v1/xorbs/"
every_transfer = pytest.mark.parametrize("hub", ["hf", "xet", "ms"], indirect=True)


@pytest.fixture
def words(model_folder, dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = "--output_dir out --batch_size 4 --learning_rate 0.01 --save_steps 1 --report_to none --push_to_hub"
    return ["--model", str(model_folder), "--dataset", str(dataset), *flags.split()]


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def pending():
    return [
        push.message
        for upload_queue in UploadQueue.list_in(Path("out/_ftswift_uploads"))
        for push in upload_queue.pending()
    ]


def at_root(hub):
    return hub.repo("me/x").files().get(WEIGHTS)


@pytest.mark.slow
@pytest.mark.parametrize(("down", "up"), [("hf", "ms"), ("ms", "hf")])
def test_an_outage_holds_up_neither_training_nor_the_other_hub_nor_fills_the_disk(down, up, hubs, words):
    down, up, queued = getattr(hubs, down), getattr(hubs, up), []

    def recover():
        until(lambda: at_root(up) == weights(5))
        assert at_root(down) == weights(1)
        queued.extend(pending())
        down.faults.clear()

    def fail():
        until(lambda: not pending())
        down.go_down()

    sft_main(
        [*words, "--hub_model_id", "hf:x", "ms:x", "--save_total_limit", "0"],
        callbacks=[runs.At({2: fail, 6: recover})],
    )

    assert "Step 5" in queued
    assert len(set(queued) - {"Step 5"}) <= 1  # the one being sent
    assert at_root(down) == at_root(up) == weights(6)


@pytest.mark.slow
def test_a_hub_that_is_down_throughout_leaves_the_results_and_a_command(hub, words, cli):
    hub.go_down()
    words += ["--hub_model_id", f"{hub.name}:x", "--hub_private_repo", "--push_timeout", "2"]

    failed = cli("sft", *words, code=1).err

    assert failed.splitlines()[-1].endswith("To finish: ftswift hub push out")
    assert all(Path("out", name).exists() for name in ("README.md", "images/loss.png", "checkpoint-6"))
    assert "Step 6" in cli("hub", "status", "out").out.partition("pending:")[2]
    hub.faults.clear()

    again = cli("sft", *words, "--resume_from_checkpoint", "auto", "--push_timeout", 60)

    assert "nothing is left to resume" in again.err
    assert at_root(hub) == weights(6)
    assert hub.repo("me/x").private
    status = cli("hub", "status", "out").out
    assert status.count(f"{hub.name}:") == 1
    assert "delivered: Step 6" in status
    assert "pending:   nothing" in status


@pytest.mark.slow
@every_transfer
@pytest.mark.parametrize(
    ("fault", "commits_sent"),
    [
        ({"on": COMMIT, "status": 429, "headers": {"Retry-After": "3"}}, 2),
        ({"on": COMMIT, "status": 502, "times": 2}, 3),
        ({"on": UPLOAD, "drops": "midway", "times": 2}, 1),
        ({"on": COMMIT, "drops": "after"}, 1),
        ({"on": COMMIT, "ignores": True}, 2),
        ({"on": COMMIT, "status": 409, "message": "commit lock busy, please try again"}, 2),
    ],
    ids=["throttled", "5xx", "dropped mid-file", "landed unseen", "accepted and lost", "busy"],
)
def test_a_transient_fault_ends_in_the_right_bytes_and_one_commit(fault, commits_sent, hub, cli, model_folder):
    hub.faults.append(active := Fault(**fault))

    cli("hub", "push", model_folder, f"{hub.name}:x")

    assert active.times == 0
    assert hub.repo("me/x").files()["model.safetensors"] == (model_folder / "model.safetensors").read_bytes()
    assert len(hub.repo("me/x").messages) == 1
    times = [request.time for request in hub.sent(COMMIT)]
    assert len(times) == commits_sent
    assert times[-1] - times[0] >= float(active.headers.get("Retry-After", 0))


@pytest.mark.slow
@pytest.mark.parametrize(("status", "shown"), [(401, "refused the token"), (403, "storage quota is full")])
def test_a_refusal_is_not_retried_and_stays_queued(status, shown, hub, words, cli):
    hub.faults.append(Fault(COMMIT, times=99, status=status, message="storage quota is full"))

    assert shown in cli("sft", *words, "--hub_model_id", f"{hub.name}:x", code=1).err.splitlines()[-1]

    assert len(hub.sent(COMMIT)) == 1
    assert shown in cli("hub", "status", "out").out
    hub.faults.clear()
    cli("hub", "push", "out")
    assert at_root(hub) == weights(6)


@pytest.mark.slow
@every_transfer
def test_a_hub_that_never_answers_ends_in_the_timeout(hub, cli, model_folder):
    release = threading.Event()
    hub.faults.append(Fault(COMMIT, before=release.wait))
    try:
        failed = cli("hub", "push", model_folder, f"{hub.name}:x", "--push_timeout", 4, code=1)
    finally:
        release.set()

    assert "no progress in 4 s" in failed.err
    assert f"To finish: ftswift hub push {model_folder} {hub.name}:me/x" in failed.err


@pytest.mark.slow
@every_transfer
def test_a_kill_in_the_middle_of_an_upload_is_finished_by_one_command(hub, words, cli):
    uploading, release = threading.Event(), threading.Event()
    hub.faults.append(Fault(UPLOAD, drops="midway", before=lambda: (uploading.set(), release.wait())))
    trainer = runs.start(main, ["sft", *words, "--hub_model_id", f"{hub.name}:x", "--hub_strategy", "checkpoint"])
    assert uploading.wait(120)
    until(lambda: "Step 6" in pending())
    senders = psutil.Process(trainer.pid).children()

    trainer.kill()

    assert runs.finish(trainer) == -signal.SIGKILL
    until(lambda: not any(sender.is_running() and sender.status() != "zombie" for sender in senders))
    release.set()
    assert at_root(hub) is None
    cli("hub", "push", "out")
    assert inside(hub.repo("me/x").files(), "last-checkpoint") == runs.contents("out/checkpoint-6")
    assert at_root(hub) == weights(6)


@pytest.mark.slow
def test_rotation_behind_a_slow_hub_loses_no_checkpoint(hub, words):
    release, saved = threading.Event(), {}
    hub.faults.append(Fault(COMMIT, before=release.wait))

    def remember(step):
        saved[step] = runs.contents(f"out/checkpoint-{step}")
        assert runs.steps("out") == [step]
        if step == 5:
            release.set()

    actions = {step + 1: lambda step=step: remember(step) for step in range(1, 6)}
    flags = ["--hub_model_id", f"{hub.name}:x", "--hub_strategy", "all_checkpoints", "--save_total_limit", "1"]
    sft_main([*words, *flags], callbacks=[runs.At(actions)])

    repo = hub.repo("me/x")
    assert {step: inside(repo.files(), f"checkpoint-{step}") for step in range(1, 6)} == saved
    assert list(dict.fromkeys(repo.messages)) == [f"Step {step}" for step in range(1, 7)]
    assert at_root(hub) == weights(6)


@pytest.mark.slow
def test_a_signal_delivers_its_checkpoint_before_the_run_ends(hub, words, cli):
    words += ["--hub_model_id", f"{hub.name}:x", "--hub_strategy", "checkpoint", "--save_steps", "50"]

    with pytest.raises(Exception, match="Stopped by SIGTERM"):
        sft_main(words, callbacks=[runs.At({2: lambda: signal.raise_signal(signal.SIGTERM)})])

    assert inside(hub.repo("me/x").files(), "last-checkpoint") == runs.contents("out/checkpoint-2")


@pytest.mark.slow
def test_finishing_a_queue_keeps_the_runs_terms_and_leaves_a_finished_repo_alone(hubs, words, cli, monkeypatch):
    for hub in (hubs.hf, hubs.ms):
        hub.go_down()
    flags = ["--hub_model_id", "hf:x", "ms:x", "--hub_private_repo", "--hub_strategy", "checkpoint"]
    cli("sft", *words, *flags, "--push_timeout", 1, code=1)
    for hub in (hubs.hf, hubs.ms):
        hub.faults.clear()

    with monkeypatch.context() as wrong:
        wrong.setenv("HF_TOKEN", "hf_wrongwrong")
        assert "refused the token" in cli("hub", "push", "out", code=1).err
    assert at_root(hubs.ms) == weights(6)
    hubs.ms.seed("me/x", {WEIGHTS: b"\0newer"})
    cli("hub", "push", "out", "hf:me/x", "hf:other")
    cli("hub", "push", "out")

    assert at_root(hubs.ms) == b"\0newer"
    assert hubs.hf.repo("me/x").private
    assert hubs.hf.repo("me/other").private
    assert inside(hubs.hf.repo("me/x").files(), "last-checkpoint") == runs.contents("out/checkpoint-6")


@pytest.mark.slow
def test_a_run_killed_before_its_only_push_is_finished_too(hubs, words, cli):
    with pytest.raises(runs.Killed):
        sft_main([*words, "--hub_model_id", "ms:x", "--hub_strategy", "end"], callbacks=[runs.KillAt(2)])

    cli("hub", "push", "out")

    assert at_root(hubs.ms) == weights(2)


def test_a_push_that_has_lost_a_file_is_not_sent(hubs, cli):
    upload_queue = UploadQueue.open(Path("run/_ftswift_uploads"), Target(Repo("ms", "me/x")))
    upload_queue.add({"model.safetensors": b"weights", "config.json": b"{}"}, "Step 1", places=("",))
    upload_queue.pending()[0].files()["model.safetensors"].unlink()
    (upload_queue.folder / "news.json").write_text("")

    assert "Step 1" in cli("hub", "status", "run").out
    assert "has lost model.safetensors" in cli("hub", "push", "run", code=1).err


def test_only_a_push_whose_places_are_all_filled_later_is_dropped(tmp_path):
    upload_queue = UploadQueue.open(tmp_path, Target(Repo("hf", "me/x")))
    upload_queue.add({}, "being sent", places=("",))
    upload_queue.claim()

    for message, places in {"a": ("", "checkpoint-1"), "b": ("",), "c": ("", "last"), "d": ("", "last")}.items():
        upload_queue.add({"file": b"x"}, message, places=places)

    assert [push.message for push in upload_queue.pending()] == ["being sent", "a", "d"]
    assert upload_queue.claim().message == "a"


def test_a_queue_of_format_1_is_delivered(hubs, cli):
    """Written out here as the docs describe it, and never to be changed."""
    upload_queue = Path("run/_ftswift_uploads/ms-1")
    (upload_queue / "000003.sending/files").mkdir(parents=True)
    repo = {"hub": "ms", "repo_id": "x", "revision": None, "kind": "model"}
    target = {"format_version": 1, "repo": repo, "private": True, "strategy": "push_last"}
    (upload_queue / "target.json").write_text(json.dumps(target))
    (upload_queue / "000003.sending/push.json").write_text('{"message": "Step 3", "places": [""], "deletes": []}')
    (upload_queue / "000003.sending/files/model.safetensors").write_bytes(b"weights")
    shutil.move("run", "moved")

    cli("hub", "push", "moved")

    assert hubs.ms.repo("me/x").files()["model.safetensors"] == b"weights"
    Path("moved/_ftswift_uploads/ms-1/target.json").write_text(json.dumps(target | {"format_version": 2}))
    assert "newer ftswift" in cli("hub", "status", "moved", code=2).err
