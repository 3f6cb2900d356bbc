"""Real processes that are killed, signalled, or left without disk space."""

import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

import runs
from ftswift import FtswiftError, InputError, TrainingInterrupted, sft_main
from ftswift.storage.checkpoint_list import list_checkpoint_folders
from ftswift_cli.main import main

pytestmark = pytest.mark.slow

FLAGS = (
    "--batch_size 3 --gradient_accumulation_steps 2 --lora_dropout 0.2 --learning_rate 0.01 --num_train_epochs 3 "
    "--token_budget 60 --dataset_test_ratio 0.1 --eval_steps 4 --save_steps 2 --logging_steps 3 --output_dir out"
)
AUTO = ["--resume_from_checkpoint", "auto"]

# Each is the file operation that a phase begins or ends with: Python's audit event, and text in its arguments.
PHASES = {
    "the probe": ("os.rename", "/after"),
    "writing weights": ("open", "saving/checkpoint-4/adapter_config.json"),
    "writing state": ("open", "saving/checkpoint-4/trainer_state.json"),
    "flushing and hashing": ("open", "saving/checkpoint-4/optimizer.pt"),
    "writing the manifest": ("os.rename", "checkpoint-4/ftswift_manifest.json"),
    "publishing": ("os.rename", "saving/checkpoint-4', 'out/checkpoint-4"),
    "published, not yet rotated": ("os.rename", "removing/checkpoint-2"),
    "deleting the old one": ("os.remove", "optimizer.pt"),
    "the final save": ("os.rename", "saving/checkpoint-12', 'out/checkpoint-12"),
    "after the final save": ("open", "loss.png"),
}


@pytest.fixture
def words(model_folder, dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ["sft", "--model", str(model_folder), "--dataset", str(dataset), *FLAGS.split()]


@pytest.fixture(scope="module")
def uninterrupted(model_folder, dataset, tmp_path_factory):
    run = tmp_path_factory.mktemp("uninterrupted")
    words = ["sft", "--model", str(model_folder), "--dataset", str(dataset), *FLAGS.split(), "--output_dir", str(run)]
    assert runs.finish(runs.start(main, words)) == 0
    return outcome(run)


def outcome(run="out"):
    return Path(run, "checkpoint-12/adapter_model.safetensors").read_bytes(), runs.logged(run)


def assert_all_whole():
    assert [saved.find_damage() for saved in list_checkpoint_folders(Path("out"))] == [None] * len(runs.steps("out"))
    assert all(saved.manifest for saved in list_checkpoint_folders(Path("out")))


def resume(words):
    code = runs.finish(runs.start(main, [*words, *AUTO], output="resumed.txt"))
    assert code == 0, Path("resumed.txt").read_text()
    assert {path.name for path in Path("out").glob("_*")} <= {"_ftswift_rows"}


def killed_on(words, event, text, delay=0.0):
    def kill():
        os.kill(os.getpid(), signal.SIGKILL)

    def watch(name, arguments):
        if name == event and text in repr(tuple(map(str, arguments))):
            threading.Timer(delay, kill).start() if delay else kill()

    sys.addaudithook(watch)
    main(words)
    time.sleep(delay)


@pytest.mark.parametrize("phase", PHASES)
def test_a_kill_in_each_phase_of_a_save_loses_nothing(phase, words, uninterrupted):
    assert runs.finish(runs.start(killed_on, words, *PHASES[phase])) == -signal.SIGKILL

    assert_all_whole()
    resume(words)
    assert outcome() == uninterrupted
    assert Path("out/images/loss.png").exists()


def test_a_kill_between_the_two_renames_of_a_replacement_puts_the_old_one_back(words, uninterrupted):
    resume([*words, "--save_total_limit", "0"])
    again = [*words, "--resume_from_checkpoint", "out/checkpoint-10"]

    runs.finish(runs.start(killed_on, again, *PHASES["the final save"]))

    assert 12 not in runs.steps("out")
    resume(words)
    assert "nothing is left to resume" in Path("resumed.txt").read_text()
    assert outcome() == uninterrupted


def test_kills_at_seeded_moments_under_a_retry_loop(words, uninterrupted):
    rng = random.Random(0)
    for _ in range(6):
        killed = runs.start(killed_on, [*words, *AUTO], "os.mkdir", "scratch/saving", rng.uniform(0.001, 0.1))
        assert runs.finish(killed) in (-signal.SIGKILL, 0)
        assert_all_whole()

    resume(words)
    assert outcome() == uninterrupted


def without_a_reader(words, kind):
    reader, writer = os.pipe() if kind == "pipe" else os.openpty()
    os.close(reader)
    for descriptor in (1, 2):
        os.dup2(writer, descriptor)
    sys.stdout, sys.stderr = os.fdopen(1, "w", closefd=False), os.fdopen(2, "w", buffering=1, closefd=False)
    return main(words)


@pytest.mark.parametrize("kind", ["pipe", "terminal"])
def test_a_run_trains_on_when_the_reader_of_its_log_has_gone(kind, words, uninterrupted):
    assert runs.finish(runs.start(without_a_reader, words, kind)) == 0
    assert outcome() == uninterrupted
    assert runs.finish(runs.start(without_a_reader, words, kind)) == 2  # the folder is taken


def signalled_in_step_3(words, numbers):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # as nohup does this one
    logs = []

    def watch(name, arguments):
        if name == "open" and str(arguments[0]).endswith("logging.jsonl") and "a" in str(arguments[1]):
            logs.append(name)
            for number in numbers if len(logs) == 2 else []:
                os.killpg(0, number)
                time.sleep(0.2)

    sys.addaudithook(watch)
    return main(words)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_to_the_whole_job_saves_and_prints_a_command_that_finishes_it(number, workers, words, uninterrupted):
    words += ["--dataloader_num_workers", str(workers), "--overwrite_output_dir", "--run_name", "it's -a $name"]

    assert runs.finish(runs.start(signalled_in_step_3, words, [number], output="stopped.txt")) == 128 + number

    shown = Path("stopped.txt").read_text()
    assert f"Stopped by {number.name} after step 3" in shown
    assert "Traceback" not in shown
    assert runs.steps("out") == [2, 3]
    assert runs.finish(runs.start(main, shlex.split(shown.splitlines()[-1])[1:])) == 0
    assert outcome() == uninterrupted


def test_a_second_ctrl_c_stops_at_once(words):
    assert runs.finish(runs.start(signalled_in_step_3, words, [signal.SIGINT] * 2)) == 130
    assert runs.steps("out") == [2]


def test_a_programs_own_handler_runs_after_the_save_and_is_put_back(tmp_path):
    seen = []
    handler = lambda *_: seen.append(runs.steps(tmp_path))  # noqa: E731
    earlier = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(TrainingInterrupted) as stop:
            runs.trained(
                tmp_path, callbacks=[runs.At({2: lambda: signal.raise_signal(signal.SIGUSR1)})], save_strategy="no"
            )
    finally:
        assert signal.signal(signal.SIGUSR1, earlier) is handler

    assert (seen, stop.value.checkpoint) == ([[2]], str(tmp_path / "checkpoint-2"))


def waits_in_step_3(words):
    def wait():
        if os.fork():  # the child stands for a loader's worker, which outlives a kill for a while
            Path("waiting").touch()
        time.sleep(300)

    sft_main(words[1:], callbacks=[runs.At({3: wait})])


def test_a_second_process_is_refused_until_the_first_is_dead(words, uninterrupted, cli):
    first = runs.start(waits_in_step_3, words)
    try:
        while first.is_alive() and not Path("waiting").exists():
            time.sleep(0.05)
        before = runs.contents("out/checkpoint-2")
        for flags in (AUTO, ["--overwrite_output_dir"]):
            assert "Another process is working in out" in cli(*words, *flags, code=2).err
        with pytest.raises(InputError, match="Another process"):
            runs.trained("out")
        assert runs.contents("out/checkpoint-2") == before
        first.kill()
        while psutil.pid_exists(first.pid):
            time.sleep(0.05)

        resume(words)
    finally:
        os.killpg(first.pid, signal.SIGKILL)
    assert outcome() == uninterrupted


def test_a_disk_that_really_fills(tmp_path):
    """A small tmpfs, in a mount namespace of the child's own."""
    mount = f'mount -t tmpfs -o size=4m none "$1" && exec "$0" -c "import {__name__} as t; t.on_a_small_disk()" "$1"'
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    if not os.environ.get("CI") and subprocess.run("unshare -rm true", shell=True, check=False).returncode:
        pytest.skip("this system does not let a user mount a file system")

    child = subprocess.run(
        ["unshare", "-rm", "sh", "-c", mount, sys.executable, tmp_path], env=environment, capture_output=True, text=True
    )

    assert child.returncode == 0, child.stderr
    assert child.stderr.count("Training goes on, and the next save tries again") == 4
    assert "A checkpoint needs about 40" in child.stderr
    assert "Older checkpoints are kept, up to checkpoint-3" in child.stderr
    assert "TensorBoard is off" in child.stderr
    assert "later saves will fail" in child.stderr


def on_a_small_disk():
    disk = Path(sys.argv[1])
    run, filler = disk / "run", disk / "filler"

    def leave(free):
        filler.unlink(missing_ok=True)
        filler.write_bytes(bytes(shutil.disk_usage(disk).free - free))

    settings = {"model": "full", "save_total_limit": 1, "logging_steps": 1, "report_to": ["tensorboard"]}
    whole = runs.trained(run, **settings)
    expected = runs.logged(run)
    shutil.rmtree(run)

    # The weights fail at step 4, the optimizer at 5, and at 6 and 7 the logs too.
    def fill_to_the_last_page():
        leave(0)
        trainer.log({f"long name {index}": 0.0 for index in range(400)})
        trainer.control.should_log = True

    actions = {4: lambda: leave(40_000), 5: lambda: leave(250_000), 6: fill_to_the_last_page, 8: filler.unlink}
    trainer = runs.trainer(run, callbacks=[runs.At(actions)], **settings | {"save_steps": 1})
    trainer.train()
    runs.assert_identical(trainer, whole)
    assert [entry for entry in runs.logged(run) if "loss" in entry] == expected
    assert [saved.find_damage() for saved in list_checkpoint_folders(run)] == [None]
    shutil.rmtree(run)

    with pytest.raises(FtswiftError, match=r"Step 12 could not be saved.*up to checkpoint-9"):
        runs.trained(run, callbacks=[runs.At({11: lambda: leave(100_000)})], **settings)
    with pytest.raises(InputError, match="A checkpoint needs about"):
        runs.trained(run, resume="auto", **settings)
    filler.unlink()
    runs.assert_identical(runs.trained(run, resume="auto", **settings), whole)

    leave(600_000)
    runs.killed_at(0, disk / "keeps all", "full")
