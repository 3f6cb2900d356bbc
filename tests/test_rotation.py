"""Checkpoint rotation: which checkpoints stay, whatever the file system says about their times."""

import os
import tempfile
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import runs
from ftswift.checkpoint.save.store import CheckpointStore
from ftswift.storage.checkpoint_list import list_checkpoints

STRANGERS = ("checkpoint-3-merged", "checkpoint-best", "checkpoint-999", "notes")
saves = st.tuples(st.integers(1, 12), st.sampled_from(["", "best", "uploading"]))


def stock_checkpoint(run, step, time):
    (folder := run / f"checkpoint-{step}").mkdir()
    (folder / "trainer_state.json").write_text("{}")
    os.utime(folder, (time, time))


def save(store, step):
    with store.staging() as staging:
        (staged := staging / f"checkpoint-{step}").mkdir()
        (staged / "trainer_state.json").write_text("{}")
        store.publish(staged, step=step, resumable=True, metric=None)


@given(
    stock=st.lists(st.integers(1, 20), unique=True, max_size=4),
    history=st.lists(saves, min_size=1, max_size=8),
    limit=st.integers(0, 4),
    rng=st.randoms(use_true_random=False),
)
def test_rotation_keeps_the_newest_saves_the_protected_and_all_else(stock, history, limit, rng):
    with tempfile.TemporaryDirectory() as place:
        run, best, uploading = Path(place), set(), set()
        for name in STRANGERS:
            (run / name).mkdir()
        for age, step in enumerate(stock):
            stock_checkpoint(run, step, 1000 + 10 * age)
        alive, store = [f"checkpoint-{step}" for step in stock], CheckpointStore(run)

        for step, role in history:
            name = f"checkpoint-{step}"
            best, uploading = {name} if role == "best" else best, {name} if role == "uploading" else uploading
            before = [*(other for other in alive if other != name), name]
            save(store, step)
            store.rotate(limit, best | uploading)
            for folder in run.iterdir():  # as a copy, a touch or an odd mount would
                os.utime(folder, (time := rng.randrange(2**32), time))

            alive = [saved.folder.name for saved in list_checkpoints(run)]
            protected = (best | uploading | {name}) & set(before)
            spare = [other for other in before if other not in protected]
            kept_spare = [other for other in spare if other in alive]
            assert alive == [other for other in before if other in alive]
            assert protected <= set(alive)
            assert len(alive) == (min(len(before), max(limit, len(protected))) if limit else len(before))
            assert kept_spare == spare[len(spare) - len(kept_spare) :]
            assert {folder.name for folder in run.iterdir()} == {*alive, *STRANGERS}


@pytest.mark.parametrize("ours", [True, False], ids=["with a manifest", "stock"])
@pytest.mark.slow
def test_a_restarted_runs_checkpoints_outlive_a_higher_step(ours, tmp_path):
    save(CheckpointStore(tmp_path), 500) if ours else stock_checkpoint(tmp_path, 500, 2**32)

    runs.trained(tmp_path, max_steps=6, save_total_limit=2)

    assert runs.steps(tmp_path) == [3, 6, 500]


@pytest.mark.slow
def test_auto_resumes_the_last_save_whatever_its_step_and_time(tmp_path):
    runs.killed_at(6, tmp_path)
    runs.killed_at(4, tmp_path, save_steps=4)  # started over
    for path in (tmp_path / "checkpoint-4", *(tmp_path / "checkpoint-4").iterdir()):
        os.utime(path, (1, 1))
    ran = []

    runs.killed_at(7, tmp_path, resume="auto", callbacks=[runs.At({n: partial(ran.append, n) for n in range(8)})])

    assert ran == [5, 6, 7]


def test_a_damaged_checkpoint_goes_before_the_one_that_the_run_fell_back_on(tmp_path):
    runs.killed_at(7, tmp_path)
    runs.damage(tmp_path / "checkpoint-6/optimizer.pt", "altered")

    runs.killed_at(4, tmp_path, resume="auto", save_steps=4, save_total_limit=2)

    assert runs.steps(tmp_path) == [3, 4]


def test_a_linked_checkpoint_is_never_deleted(tmp_path):
    runs.trained(tmp_path / "elsewhere", max_steps=1)
    (tmp_path / "run").mkdir()
    (tmp_path / "run/checkpoint-1").symlink_to(tmp_path / "elsewhere/checkpoint-1")

    runs.trained(tmp_path / "run", resume="auto", max_steps=6, save_total_limit=1)

    assert runs.steps(tmp_path / "run") == [1, 6]
    assert (tmp_path / "elsewhere/checkpoint-1/optimizer.pt").exists()
