"""The data cache keeps to its limit and can be cleared, and neither touches a live run's entry or a user's file."""

import errno
import fcntl
import os
import pickle
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from PIL import Image

import tiny
import tiny_vlm
from ftswift.data import cache
from ftswift.data.cache_holds import LOCK_FILE

DAY = 24 * 3600
OTHER_PROCESS = """
import sys
from ftswift.data import cache
def build(folder):
    (folder / "rows").write_text("half")
    print(flush=True)
    input()
    return {}
entry = cache.get_or_build(sys.argv[1] or None, build)
print(flush=True)
input()
"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FTSWIFT_CACHE", "cache")


def use(name, days_ago=0.0):
    """Builds or finds an entry of 10 kB, as if that long ago."""

    def build(folder):
        (folder / "rows").write_text(name.ljust(10_000))
        return {"description": f"rows named {name}"}

    entry, moment = cache.get_or_build(name, build), time.time() - days_ago * DAY
    for path in entry.folder.parent.glob(f"{entry.folder.name}*") if days_ago else ():
        os.utime(path, (moment, moment))
    return entry


def cached():
    return sorted(path.read_text().strip() for path in Path("cache").rglob("rows"))


def leftovers():
    return {path.name for path in Path("cache/data").iterdir()} - {LOCK_FILE}


def test_the_least_recently_used_entries_go_past_the_limit(monkeypatch):
    monkeypatch.setenv("FTSWIFT_CACHE_SIZE", "35KB")
    for days_ago, name in zip((3, 2, 1), "abc", strict=True):
        use(name, days_ago)

    use("a")
    use("d")

    assert cached() == ["a", "c", "d"]


def test_an_entry_unused_for_a_month_goes_under_the_limit_too(monkeypatch):
    monkeypatch.setenv("FTSWIFT_CACHE_SIZE", "500KB")
    use("recent", 29)
    use("stale", 31)

    use("new")

    assert cached() == ["new", "recent"]


def test_an_entry_stays_over_the_limit_while_it_or_its_copy_is_referenced(monkeypatch):
    monkeypatch.setenv("FTSWIFT_CACHE_SIZE", "0")
    entry = pickle.loads(pickle.dumps(use("a")))

    use("b")
    assert cached() == ["a", "b"]

    del entry
    use("c")
    assert cached() == ["c"]


@pytest.mark.parametrize("key", ["named", ""])
@pytest.mark.parametrize("is_built", [False, True])
def test_another_processes_entry_or_draft_stays_until_it_dies(key, is_built, cli, monkeypatch):
    monkeypatch.setenv("FTSWIFT_CACHE_SIZE", "0")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", OTHER_PROCESS, key], text=True, **pipes) as other:
        other.stdout.readline()
        if is_built:
            print(file=other.stdin, flush=True)
            other.stdout.readline()
        use("a")
        assert " yes " in cli("cache", "--clear").out
        assert cached() == ["half"]
        other.kill()
        other.wait()

    cli("cache", "--clear")
    assert not leftovers()


@pytest.mark.slow
def test_a_run_trains_and_resumes_though_the_cache_is_cleared_meanwhile(sft, monkeypatch):
    from ftswift.run import training

    def cleared_first(function):
        def call(*args, **keywords):
            subprocess.run([sys.executable, "-m", "ftswift_cli", "cache", "--clear"], check=True, capture_output=True)
            assert leftovers()
            return function(*args, **keywords)

        return call

    monkeypatch.setenv("FTSWIFT_CACHE_SIZE", "0")
    monkeypatch.setattr(training, "train", cleared_first(training.train))
    sft("--max_steps", 1, "--dataset_test_ratio", 0.25)
    shutil.rmtree("cache")  # by hand, under a process that has its lock file open

    assert "checkpoint-2" in sft("--max_steps", 2, "--resume_from_checkpoint", "auto").out


@pytest.mark.slow
def test_every_kind_of_entry_is_shown_and_cleared():
    Image.new("RGB", (8, 8)).save("a.png")
    Path("rows.jsonl").write_text('{"question": "a", "answer": "b", "images": ["a.png"]}\nbroken\n')
    command = [sys.executable, "-m", "ftswift_cli"]
    flags = ["--model", tiny_vlm.save(Path("model"), "llava"), "--skip_bad_rows"]
    subprocess.run([*command, "data", "rows.jsonl", *flags], check=True, capture_output=True)

    shown, cleared = (subprocess.check_output([*command, "cache", *more], text=True) for more in ([], ["--clear"]))

    for content in ("  1 rows of question/answer in rows.jsonl", "tokens of 1 ex", "check of the images", "1 skipped"):
        assert content in shown
    assert "Removed 4 entries" in cleared
    assert not leftovers()


def test_the_listing_gives_sizes_and_the_limit_and_creates_nothing(cli):
    assert "0 entries" in cli("cache").out + cli("cache", "--clear").out
    assert not Path("cache").exists()
    use("new")
    use("old", 1)

    _, old, new, total = cli("cache").out.splitlines()

    assert old.endswith("9.8 KiB  -       rows named old") and new.endswith("rows named new")
    assert total == f"{Path('cache/data').absolute()}: 2 entries, 19.7 KiB, of at most 20.0 GiB."


def test_clearing_leaves_what_ftswift_did_not_write(cli):
    ours = use("a").folder
    elsewhere = shutil.copytree(ours, Path("elsewhere").absolute())
    names = ["train.jsonl", "0" * 32, f"{'1' * 32}/rows", f"{'2' * 32}.lock", f"{'3' * 32}.draft-12345678/notes"]
    theirs = [*(ours.parent / name for name in names), ours / "notes.txt", Path("cache/notes.txt")]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    (ours.parent / ("4" * 32)).symlink_to(elsewhere)

    assert "Removed 1 entry" in cli("cache", "--clear").out

    assert all(path.read_text() == "mine" for path in theirs)
    assert (elsewhere / "rows").exists() and not (ours / "rows").exists()


def test_without_locks_nothing_is_removed_and_the_commands_say_so(cli, monkeypatch, caplog):
    def unsupported(*args):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "lockf", unsupported)
    monkeypatch.setenv("FTSWIFT_CACHE_SIZE", "0")
    use("a")
    use("b")

    assert "cannot be trimmed (No locks available)" in caplog.text
    assert "cannot be cleared (No locks available)" in cli("cache", "--clear", code=1).err
    assert " ? " in cli("cache").out
    assert cached() == ["a", "b"]


def test_a_limit_that_is_no_size_is_refused(cli, monkeypatch):
    monkeypatch.setenv("FTSWIFT_CACHE_SIZE", "20")
    tiny.write_rows(Path("rows.jsonl"), [tiny.chat("a", "b")])

    assert "FTSWIFT_CACHE_SIZE is '20'; write it like 20GiB" in cli("data", "rows.jsonl", code=2).err
