"""What is particular to XLA. test_engines.py holds it to the other engines' results."""

from pathlib import Path

import pytest
import torch

import runs
import xla
from engine_runs import STEPS, assert_same_logs, assert_same_weights, flags, seen, sft
from ftswift.models.consolidation import consolidate

pytestmark = pytest.mark.slow

FIRST_SAVE, LOG_STEPS = 10, 5


def test_after_warm_up_nothing_compiles_and_only_logs_read_from_the_device(one_process, tmp_path):
    printed = xla.run("xla_runs", "long_run", str(one_process), str(tmp_path), devices=2)

    saw = seen(tmp_path / "long")
    assert "TorchAcc is not installed, so the run uses plain XLA" in printed
    assert len({shape[1] for step in saw["passes"][FIRST_SAVE + 1 :] for shape in step}) > 1
    # Counted as each step begins, so index N has all that followed step N.
    assert saw["compiles"][1] > 0 and set(saw["compiles"][FIRST_SAVE + 1 :]) == {saw["compiles"][-1]}
    reading = [step for step in range(2, 40) if saw["reads"][step] > saw["reads"][step - 1]]
    assert set(reading) <= {19, 38, *range(LOG_STEPS, 40, LOG_STEPS)} and LOG_STEPS in reading
    logs = [entry for entry in saw["result"]["log_history"] if "loss" in entry]
    assert all(entry["memory(GiB)"] > 0.1 and entry["tokens/s"] > 0 for entry in logs)


def test_a_nan_stops_the_run_at_the_next_log_and_recomputing_and_shards_change_no_loss(one_process, tmp_path):
    sft(flags(one_process, tmp_path / "given", "full", 1, "--checkpoint_format", "sharded"))

    xla.run("xla_runs", "diverging", str(one_process), str(tmp_path))

    assert "NaN or infinite at step" in (tmp_path / "error.txt").read_text()
    assert runs.steps(tmp_path / "nan") == []
    assert_same_logs(tmp_path / "recomputed", one_process / "full")
    assert_same_logs(tmp_path / "shards", one_process / "full")
    consolidate(tmp_path / f"shards/checkpoint-{STEPS}", tmp_path / "plain")
    assert_same_weights(tmp_path / "plain", one_process / f"full/checkpoint-{STEPS}", 1e-3)


def test_our_side_of_torchacc_runs_over_a_stand_in(one_process, tmp_path):
    stand_in = Path(__file__).parent / "torchacc_stand_in"
    printed = xla.run("xla_runs", "through_torchacc", str(one_process), str(tmp_path), path=[stand_in])

    assert "(TorchAcc" in printed
    assert seen(tmp_path / "sharded")["wrapper"] == "XlaFullyShardedDataParallel"
    assert_same_logs(tmp_path / "whole", one_process / "lora")
    assert_same_logs(tmp_path / "sharded", one_process / "full")
    ours, plain = (run / f"checkpoint-{STEPS}" for run in (tmp_path / "sharded", one_process / "full"))
    assert_same_weights(ours, plain, 1e-3)
    torch.testing.assert_close(
        *(torch.load(run / "optimizer.pt")["state"] for run in (ours, plain)), rtol=1e-3, atol=1e-6
    )
