"""Saves in the background, against the same run with saves in the foreground. test_crashes.py kills them."""

import errno
import os
import signal
import threading
from pathlib import Path

import pytest
import torch
import transformers

import engine_runs
import runs
from ftswift import FtswiftError, TrainingInterrupted, sft_main
from ftswift.checkpoint.save import snapshot, store
from ftswift.checkpoint.save.policy import reads_checkpoints
from ftswift.checkpoint.save.state_json import TrainerStateWriter
from ftswift.storage.checkpoint_list import list_checkpoint_folders
from ftswift.storage.manifest import Manifest
from ftswift_backends import host_memory

ASYNC = {"async_save": True}
BEST = {"eval_strategy": "steps", "eval_steps": 3, "metric_for_best_model": "loss", "load_best_model_at_end": True}


@pytest.fixture
def published(monkeypatch):
    """For each step that is published, whether that was in the background."""
    seen, publish = {}, store.CheckpointStore.publish

    def watch(self, staged, **keywords):
        seen[keywords["step"]] = threading.current_thread() is not threading.main_thread()
        return publish(self, staged, **keywords)

    monkeypatch.setattr(store.CheckpointStore, "publish", watch)
    return seen


def before_writing(monkeypatch, actions):
    """Calls `actions[step]` in the thread that is about to write that step's tensors."""
    write = snapshot.Snapshot.write

    def act_and_write(self, folder, ranks):
        actions.get(int(folder.name.rpartition("-")[2]), lambda: None)()
        return write(self, folder, ranks)

    monkeypatch.setattr(snapshot.Snapshot, "write", act_and_write)


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("model", ["full", pytest.param("lora", marks=pytest.mark.slow)])
def test_training_goes_on_and_the_checkpoint_is_still_that_of_its_step(model, tmp_path, monkeypatch, published):
    expected = runs.trained(tmp_path / "foreground", model, **BEST)
    later, on_disk = {3: threading.Event(), 6: threading.Event()}, []
    before_writing(monkeypatch, {step: lambda event=event: event.wait(60) for step, event in later.items()})
    actions = {4: lambda: on_disk.extend(runs.steps(tmp_path / "background")), 5: later[3].set, 8: later[6].set}

    actual = runs.trained(tmp_path / "background", model, options=ASYNC, callbacks=[runs.At(actions)], **BEST)

    assert on_disk == [] and published == {3: True, 6: True, 9: True, 12: False}
    runs.assert_identical(actual, expected)
    for ours, theirs in zip(
        *map(list_checkpoint_folders, (tmp_path / "background", tmp_path / "foreground")), strict=True
    ):
        assert ours.find_damage() is None and ours.manifest.files.keys() == theirs.manifest.files.keys()
        torch.testing.assert_close(*(engine_runs.weights(saved.folder) for saved in (ours, theirs)), rtol=0, atol=0)
        optimizers = [torch.load(saved.folder / "optimizer.pt") for saved in (ours, theirs)]
        torch.testing.assert_close(*(each["state"] for each in optimizers), rtol=0, atol=0)
        assert optimizers[0]["param_groups"] == optimizers[1]["param_groups"]
        assert torch.load(ours.folder / "scheduler.pt") == torch.load(theirs.folder / "scheduler.pt")
        assert ours.read_state()["best_global_step"] == theirs.read_state()["best_global_step"]


def test_a_failed_save_warns_and_does_not_count_as_the_best(tmp_path, monkeypatch, caplog):
    before_writing(monkeypatch, {3: fill_the_disk})
    worst_is_best = BEST | {"greater_is_better": True}
    settle = runs.At({4: lambda: [thread.join() for thread in threading.enumerate() if thread.name == "ftswift-save"]})

    trainer = runs.trained(tmp_path, options=ASYNC, callbacks=[settle], max_steps=7, **worst_is_best)

    assert "Step 3 could not be saved: the disk is full" in caplog.text and "Training goes on" in caplog.text
    assert runs.steps(tmp_path) == [6, 7]
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-6")
    assert not (tmp_path / "_ftswift_scratch").exists()


def test_a_failure_after_the_rename_leaves_the_checkpoint_saved_and_the_best(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(store.CheckpointStore, "rotate", lambda *_: fill_the_disk())

    trainer = runs.trained(tmp_path, options=ASYNC, max_steps=4, **BEST | {"greater_is_better": True})

    assert "checkpoint-3 is saved, but older ones could not be rotated" in caplog.text
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-3")


class AfterSave(transformers.TrainerCallback):
    def __init__(self, action):
        self.action = action

    def on_save(self, args, state, control, **_):
        self.action(Path(args.output_dir, f"checkpoint-{state.global_step}"), control)


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("ending", ["signal", "stop"])
def test_a_run_that_ends_during_a_save_waits_for_it_and_fails_with_it(ending, fails, tmp_path, monkeypatch, published):
    def end(folder, control):
        control.should_training_stop = ending == "stop"
        if ending == "signal":
            signal.raise_signal(signal.SIGUSR1)

    before_writing(monkeypatch, {3: fill_the_disk if fails else lambda: threading.Event().wait(0.2)})
    trainer = runs.trainer(tmp_path, options=ASYNC, callbacks=[AfterSave(end)])

    if fails:
        with pytest.raises(FtswiftError, match=r"Step 3 could not be saved.*then resume"):
            trainer.train()
    elif ending == "signal":
        with pytest.raises(TrainingInterrupted, match="checkpoint-3"):
            trainer.train()
    else:
        trainer.train()
    assert (runs.steps(tmp_path), published) == (([], {}) if fails else ([3], {3: True}))


def test_an_error_in_training_lets_the_save_in_flight_finish(tmp_path, monkeypatch):
    before_writing(monkeypatch, {3: lambda: threading.Event().wait(0.2)})

    runs.killed_at(3, tmp_path, options=ASYNC)

    assert [saved.find_damage() for saved in list_checkpoint_folders(tmp_path)] == [None]


def test_what_on_save_writes_joins_the_manifest(tmp_path):
    def write(folder, control):
        folder.mkdir(exist_ok=True)
        (folder / "mine.txt").write_text(folder.name)

    runs.trained(tmp_path, options=ASYNC, callbacks=[AfterSave(write)], max_steps=4)

    assert ["mine.txt" in saved.manifest.files for saved in list_checkpoint_folders(tmp_path)] == [True, True]
    assert {path.name for path in tmp_path.glob("checkpoint-*")} == {"checkpoint-3", "checkpoint-4"}


@pytest.mark.slow
def test_it_is_on_by_default_only_in_a_run_without_callbacks_and_with_memory(
    model_folder, dataset, tmp_path, monkeypatch, published, caplog
):
    def in_background(name, *flags, callbacks=()):
        words = ["--model", model_folder, "--dataset", dataset, "--output_dir", tmp_path / name, *flags]
        sft_main([*map(str, words), "--max_steps", "2", "--save_steps", "1"], callbacks=callbacks)
        return published[1]

    assert in_background("default")
    assert not in_background("off", "--async_save", "false")
    assert not in_background("callbacks", callbacks=[transformers.TrainerCallback()])
    runs.trained(tmp_path / "own", max_steps=2, save_steps=1)
    assert not published[1]
    monkeypatch.setattr(host_memory, "available", lambda: 0)
    assert not in_background("tight", "--token_budget", 100, "--max_length", 100)


def test_a_tracker_that_uploads_checkpoints_keeps_saves_in_the_foreground(monkeypatch):
    from transformers.integrations import ClearMLCallback, TensorBoardCallback, WandbCallback

    board, wandb, clearml = map(object.__new__, (TensorBoardCallback, WandbCallback, ClearMLCallback))
    monkeypatch.delenv("WANDB_LOG_MODEL", raising=False)
    assert not reads_checkpoints([board, wandb]) and reads_checkpoints([clearml])
    monkeypatch.setenv("WANDB_LOG_MODEL", "checkpoint")
    assert reads_checkpoints([wandb])


def test_the_state_file_is_the_stock_trainers_as_its_log_grows_and_changes(tmp_path):
    state, writer = transformers.TrainerState(stateful_callbacks=[transformers.TrainerControl()]), TrainerStateWriter()
    log = state.log_history
    for change in (
        lambda: None,
        lambda: log.append({"loss": float("nan"), "step": 1, "text": 'a\n  "log_history": []'}),
        lambda: log.extend([{"nested": {"b": [1, 2], "a": {}}}, {}]),
        lambda: log[0].update(step=2),
        lambda: log.pop(),
    ):
        change()
        writer.write(state, tmp_path / "ours")
        state.save_to_json(tmp_path / "stock")
        assert (tmp_path / "ours").read_bytes() == (tmp_path / "stock").read_bytes()


def test_a_save_reads_no_manifest_of_an_older_checkpoint_again(tmp_path, monkeypatch):
    reads, read = [], Manifest.read
    trainer = runs.trainer(tmp_path, save_steps=1, max_steps=6)
    monkeypatch.setattr(Manifest, "read", lambda folder: reads.append(folder.name) or read(folder))

    trainer.train()

    assert 1 <= reads.count("checkpoint-1") == reads.count("checkpoint-5")
