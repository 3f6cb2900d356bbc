"""What ftswift writes follows the umask, and a file that cannot be read is never taken for a damaged one."""

import ctypes
import os
import shutil
import stat
import sys
from pathlib import Path

import pytest
from safetensors.numpy import save_file

import runs
from ftswift import InputError
from ftswift.checkpoint.save.store import CheckpointStore
from test_rotation import save

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def shared_umask():
    before = os.umask(0o007)
    yield
    os.umask(before)


@pytest.fixture
def bound_by_modes(tmp_path):
    """Root reads any file, so it gives up the two capabilities that let it, for the length of the test."""
    if os.geteuid() == 0 and sys.platform != "linux":
        pytest.skip("root reads any file")
    is_root, libc = os.geteuid() == 0, ctypes.CDLL(None)
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    if is_root:
        assert libc.capget(header, sets) == 0
        without = (ctypes.c_uint32 * 6)(sets[0] & ~0b110, *sets[1:])  # CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH
        assert libc.capset(header, without) == 0
    yield
    if is_root:
        assert libc.capset(header, sets) == 0
    for folder in tmp_path.glob("*/checkpoint-*"):
        folder.chmod(0o700)


@pytest.fixture
def stored_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(Path(__file__).parent / "format_1", ".", dirs_exist_ok=True)


def unexpected_modes(*folders):
    """Those that `shared_umask` would not give."""
    paths = [path for folder in map(Path, folders) for path in (folder, *folder.rglob("*"))]
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in paths}
    return {str(path): oct(mode) for path, mode in modes.items() if mode != (0o770 if path.is_dir() else 0o660)}


@pytest.mark.slow
@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_a_run_and_all_that_is_made_of_it_follow_the_umask(tuner, sft, cli, shared_umask):
    sft("--sft_type", tuner, "--max_steps", 1, "--dataset_test_ratio", 0.25)
    cli("eval", "--ckpt_dir", "out", "--max_new_tokens", 1)
    cli("report", "out", "--output", "out/report.html")

    assert list(Path("out/checkpoint-1").glob("*.safetensors"))
    assert unexpected_modes("out") == {}


@pytest.mark.slow
def test_a_merge_through_peft_follows_the_umask(cli, stored_run, shared_umask):
    import torch
    from safetensors.torch import load_file

    torch.save(load_file("base/model.safetensors"), "base/pytorch_model.bin")
    Path("base/model.safetensors").unlink()

    merge = cli("export", "--ckpt_dir", "run", "--model", "base", "--merge_lora", "--output_dir", "merged")

    assert "through PEFT" in merge.err
    assert unexpected_modes("merged") == {}


@pytest.mark.slow
def test_a_trainers_own_saves_follow_the_umask_and_leave_other_files_alone(tmp_path, shared_umask):
    class SavesMore(runs.MyTrainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            if "checkpoint" in Path(output_dir).name:
                save_file({}, Path(output_dir, "ema.safetensors"))

    (run := tmp_path / "run").mkdir()
    (run / "mine.safetensors").touch(0o600)

    runs.trained(run, kind=SavesMore, max_steps=1).save_model()

    assert (run / WEIGHTS).exists() and (run / "checkpoint-1/ema.safetensors").exists()
    assert unexpected_modes(run) == {str(run / "mine.safetensors"): "0o600"}


def test_a_copied_checkpoint_follows_the_umask(stored_run, shared_umask):
    Path("run/checkpoint-3", WEIGHTS).chmod(0o600)
    Path("run/checkpoint-3").chmod(0o700)

    with (store := CheckpointStore(Path("other"))).open():
        store.copy_in(Path("run/checkpoint-3"), "checkpoint-3")

    assert unexpected_modes("other") == {}


@pytest.mark.slow
def test_pulled_files_follow_the_umask(hub, cli, shared_umask):
    hub.seed("me/x", {"config.json": b"{}", "more/model.safetensors": b"weights"})

    cli("hub", "pull", f"{hub.name}:me/x", "pulled")

    assert Path("pulled/more/model.safetensors").exists()
    assert unexpected_modes("pulled") == {}


@pytest.mark.parametrize("name", [WEIGHTS, "ftswift_manifest.json", "trainer_state.json", "."])
@pytest.mark.parametrize("has_manifest", [True, False])
def test_an_unreadable_checkpoint_is_called_so(name, has_manifest, cli, stored_run, bound_by_modes):
    for ours in [] if has_manifest or name.startswith("ftswift") else Path("run/checkpoint-3").glob("ftswift_*"):
        ours.unlink()
    Path("run/checkpoint-3", name).chmod(0)

    listing = cli("checkpoints", "run", "--verify", code=1)
    refusals = [
        cli("export", "--ckpt_dir", "run", "--model", "base", "--merge_lora", code=2).err,
        cli("sft", "--config", "run.yaml", "--output_dir", "run", "--resume_from_checkpoint", "auto", code=2).err,
    ]

    assert "unreadable" in listing.out and "unreadable" in cli("checkpoints", "run").out
    assert all("cannot be read (Permission denied)" in refusal for refusal in refusals)
    assert "damaged" not in "".join([listing.out, listing.err, *refusals]).lower()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
def test_an_unreadable_model_is_called_so(name, cli, stored_run, bound_by_modes):
    Path("base", name).chmod(0)

    refusal = cli("infer", "--model", "base", "--prompt", "Hi", code=2).err

    assert "Permission denied" in refusal and "not valid" not in refusal


@pytest.mark.slow
def test_auto_does_not_pass_over_an_unreadable_checkpoint(tmp_path, bound_by_modes):
    runs.killed_at(7, run := tmp_path / "run")
    (run / "checkpoint-6/optimizer.pt").chmod(0)

    with pytest.raises(InputError, match=r"checkpoint-6/optimizer\.pt cannot be read"):
        runs.trained(run, resume="auto", save_total_limit=1)

    assert runs.steps(run) == [3, 6]


@pytest.mark.parametrize("name", ["ftswift_manifest.json", "."])
def test_an_unreadable_checkpoint_is_neither_rotated_nor_replaced(name, tmp_path, bound_by_modes):
    store = CheckpointStore(run := tmp_path / "run")
    for step in (1, 2, 3):
        save(store, step)
    (run / "checkpoint-1" / name).chmod(0)

    store.rotate(1, ())
    assert runs.steps(run) == [1, 3]

    save(store, 1)
    assert (run / "checkpoint-1-kept").is_dir()


def test_a_new_run_keeps_earlier_checkpoints_that_it_cannot_read(stored_run, bound_by_modes):
    Path("run/checkpoint-3", WEIGHTS).chmod(0)

    assert CheckpointStore(Path("run")).begin(None) == ["checkpoint-3"]
