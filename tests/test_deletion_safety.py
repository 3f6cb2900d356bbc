"""A command deletes only what it wrote, and never reports a broken push as done."""

import shutil
from pathlib import Path

import pytest

import runs
from ftswift import FtswiftError, sft_main
from ftswift.storage.lock import lock_folder
from test_pushing import RUN, WEIGHTS, weights


def write(files):
    for name in files:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("mine")


@pytest.mark.slow
def test_overwriting_a_scored_run_removes_only_what_ftswift_wrote(sft, cli):
    sft("--dataset_test_ratio", 0.25, "--max_steps", 1)
    cli("eval", "--ckpt_dir", "out", "--max_new_tokens", 1, "--baseline", "base", "--eval_metrics", "classification")
    mine = ["logging.jsonl.2025-keep", "logging.jsonl.7", "checkpoint-100/notes.md", "eval_results/chkpt_1/review.md"]
    write(f"out/{name}" for name in [*mine, "checkpoint-1/added.md", "checkpoint-2/notes.md"])

    sft("--overwrite_output_dir")

    left = runs.contents("out")
    moved = ["checkpoint-1-kept/added.md", "checkpoint-2-kept/notes.md"]
    assert {str(name) for name, body in left.items() if body == b"mine"} == {*mine, *moved}
    assert runs.steps("out") == [2, 100]
    assert [name.name for name in left if name.parts[0] in ("eval_results", "val_dataset.jsonl")] == ["review.md"]
    write(["out/val_dataset.jsonl"])
    assert "is not this run's" in sft("--overwrite_output_dir", code=2).err


def test_rotation_keeps_a_file_that_was_added_to_a_checkpoint(tmp_path):
    adding = runs.At({2: lambda: write([tmp_path / "checkpoint-1/merged/notes.md"])})

    runs.trained(tmp_path, max_steps=2, save_steps=1, save_total_limit=1, callbacks=[adding])

    assert runs.steps(tmp_path) == [2]
    assert runs.contents(tmp_path / "checkpoint-1-kept") == {Path("merged/notes.md"): b"mine"}


@pytest.mark.slow
def test_a_new_run_keeps_the_earlier_best_and_last_also_after_a_resume(tmp_path):
    scored = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
    first = runs.trained(tmp_path, max_steps=7, save_steps=1, **scored)
    best = first.state.best_global_step
    assert best < 7
    kept = [runs.contents(tmp_path / f"checkpoint-{step}") for step in (best, 7)]
    second = {"max_steps": 6, "save_steps": 1, "save_total_limit": 1, "learning_rate": 0.02}

    runs.killed_at(1, tmp_path, **second)
    runs.trained(tmp_path, resume="auto", **second)

    assert runs.steps(tmp_path) == [6, 7]
    assert [runs.contents(tmp_path / name) for name in (f"checkpoint-{best}-kept", "checkpoint-7")] == kept


@pytest.mark.slow
def test_a_warm_start_in_the_same_folder_keeps_its_parent(sft):
    sft()
    parent = runs.contents("out/checkpoint-2")

    sft("--resume_from_checkpoint", "out/checkpoint-2", "--resume_only_model", "--save_steps", 1, "--max_steps", 4)

    assert runs.steps("out") == [3, 4]
    assert runs.contents("out/checkpoint-2-kept") == parent


def test_no_export_or_download_goes_where_rotation_or_a_run_would_meet_it(hubs, cli):
    shutil.copytree(Path(__file__).parent / "format_1", ".", dirs_exist_ok=True)
    hubs.hf.seed("me/x", {"a.txt": b"a", "run/logging.jsonl": b"theirs"})
    before = runs.contents("run")

    for place in ("run/checkpoint-3/merged", "run/checkpoint-9"):
        words = ["export", "--ckpt_dir", "run", "--model", "base", "--merge_lora", "--output_dir", place]
        assert "rotation removes" in cli(*words, code=2).err
        assert "rotation removes" in cli("hub", "pull", "hf:me/x", place, code=2).err
    assert "holds a run" in cli("hub", "sync", "hf:me/x", "run", "--delete", code=2).err
    assert "would be overwritten" in cli("hub", "sync", "hf:me/x", ".", "--delete", code=2).err
    assert runs.contents("run") == before

    cli("hub", "sync", "hf:me/x/run", "pulled")
    with lock_folder(Path("pulled")):
        assert "Another process" in cli("hub", "sync", "hf:me/x/run", "pulled", "--delete", code=2).err


@pytest.mark.slow
def test_a_damaged_best_checkpoint_fails_the_push(hubs, cli, model_folder, dataset):
    words = ["--model", model_folder, "--dataset", dataset, "--output_dir", "out", *RUN.split(), "--push_to_hub"]
    words += ["--hub_model_id", "hf:x", "--learning_rate", 0.003, "--greater_is_better", "true"]
    hubs.hf.go_down()  # so that the push is still queued when the damage comes

    def damage():
        runs.damage(Path("out/checkpoint-2", WEIGHTS), "altered")
        hubs.hf.faults.clear()

    with pytest.raises(FtswiftError, match="checkpoint-2 is damaged"):
        sft_main(list(map(str, words)), callbacks=[runs.At({6: damage})])

    assert "is damaged" in cli("hub", "push", "out", code=2).err
    assert all(repo.files().get(WEIGHTS) != weights(2) for repo in hubs.hf.repos.values())


@pytest.mark.slow
def test_a_worse_checkpoint_never_stands_in_for_a_best_that_is_gone(hubs, sft, cli):
    words = [*RUN.split(), "--learning_rate", 0.003, "--greater_is_better", "true", "--push_to_hub"]
    sft(*words, "--hub_model_id", "hf:x")
    best = weights(2)
    shutil.rmtree("out/checkpoint-2")

    assert "it is gone" in cli("hub", "push", "out", "hf:x", code=1).err
    more = ["--resume_from_checkpoint", "auto", "--max_steps", 7]
    assert "it is gone" in sft(*words, "--hub_model_id", "hf:x", *more, code=1).err

    assert hubs.hf.repo("me/x").files()[WEIGHTS] == best
    assert 7 in runs.steps("out")


def test_a_folder_of_notes_that_appears_during_a_run_is_not_rotated_away(tmp_path):
    adding = runs.At({1: lambda: write([tmp_path / "checkpoint-2/notes.md"])})

    runs.trained(tmp_path, max_steps=3, save_steps=1, save_total_limit=1, callbacks=[adding])

    assert runs.contents(tmp_path / "checkpoint-2-kept") == {Path("notes.md"): b"mine"}
