"""Each engine, in real processes, against one process on the plain path."""

import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import engine_runs
import ranks
import runs
import tiny
import xla
from engine_runs import BEST_STEP, RESUMED_STEP, STEPS, TUNERS, assert_same_logs, assert_same_weights, seen

pytestmark = pytest.mark.slow

ROWS = tiny.VOCABULARY
BUDGET = ["--token_budget", "100"]  # which gives the ranks different numbers of micro-batches
# For each: its flags, and what proves that it is in use.
ON_RANKS = {
    "ddp": ([], {"wrapper": "DistributedDataParallel", "rows_held": ROWS, "imported_deepspeed": False}),
    "fsdp": (["--fsdp"], {"rows_held": ROWS // 2, "imported_deepspeed": False}),
    "zero1": (["--deepspeed", "zero1"], {"stage": 1, "offloads": False}),
    "zero2": (["--deepspeed", "default-zero2"], {"stage": 2, "offloads": False}),
    "zero3": (["--deepspeed", "zero3"], {"stage": 3, "offloads": False, "rows_held": 0}),
    "zero2-offload": (["--deepspeed", "zero2-offload"], {"stage": 2, "offloads": True}),
    "zero3-offload": (["--deepspeed", "zero3-offload"], {"stage": 3, "offloads": True, "rows_held": 0}),
}
ON_XLA = {"xla": (1, []), "xla-two": (2, []), "xla-sharded": (2, ["--fsdp_num", "2"])}


@dataclass
class Engine:
    name: str
    out: Path
    tuners: tuple
    printed: list


@pytest.fixture(scope="module", params=[*ON_RANKS, *ON_XLA])
def engine(request, one_process, tmp_path_factory):
    name, out = request.param, tmp_path_factory.mktemp(request.param)
    tuners = TUNERS[:1] if name.endswith("offload") else TUNERS
    if name in ON_XLA:
        devices, flags = ON_XLA[name]
        job = str(one_process), str(out), devices, ["--backend", "xla", *flags], tuners
        printed = [xla.run("engine_runs", "first_start", *job, devices=devices, code=-signal.SIGKILL)]
        assert runs.steps(out / "killed") == [3, RESUMED_STEP]
        xla.run("engine_runs", "second_start", *job, devices=devices)
    else:
        job, uses = (one_process, out, 2, ON_RANKS[name][0] + BUDGET, tuners), {"deepspeed": "zero" in name}
        printed = ranks.run(out / "first", engine_runs.first_start, *job, codes=(1, -signal.SIGKILL), **uses)
        assert runs.steps(out / "killed") == [3, RESUMED_STEP]
        ranks.run(out / "second", engine_runs.second_start, *job, **uses)
    return Engine(name, out, tuners, printed)


def test_the_engine_is_in_use(engine):
    for tuner in engine.tuners:
        saw = seen(engine.out / tuner)
        if engine.name in ON_RANKS:
            proof = ON_RANKS[engine.name][1]
            assert {name: saw[name] for name in proof} == proof
        else:
            assert saw["device"] == "xla"
            assert ("devices=[2" in saw["input_sharding"]) == (engine.name != "xla")
            assert ["devices=[2" in each for each in saw["shardings"]] == [engine.name == "xla-sharded"] * 2


def test_each_step_and_validation_matches_one_process(engine, one_process):
    for tuner in engine.tuners:
        assert len(engine_runs.logged_metric(engine.out / tuner)) == STEPS
        assert_same_logs(engine.out / tuner, one_process / tuner)
        assert_same_logs(engine.out / tuner, one_process / tuner, names=["acc"])


def test_a_checkpoint_has_the_files_and_tensors_of_one_process(engine, one_process):
    for tuner in engine.tuners:
        ours, plain = (root / tuner / "checkpoint-3" for root in (engine.out, one_process))
        per_rank = {"rng_state_0.pth", "rng_state_1.pth"} if engine.name in ON_RANKS else set()
        assert {path.name for path in ours.iterdir()} == {path.name for path in plain.iterdir()} | per_rank
        assert_same_weights(ours, plain, 1e-3)
        states = [torch.load(folder / "optimizer.pt", weights_only=True)["state"] for folder in (ours, plain)]
        torch.testing.assert_close(*states, rtol=1e-3, atol=1e-6)


def test_a_killed_run_resumes_to_the_same_weights(engine):
    whole, killed = engine.out / engine.tuners[0], engine.out / "killed"
    assert len(seen(killed)["passes"]) == STEPS - RESUMED_STEP
    rounding = 1e-6 if engine.name == "xla-sharded" else 0  # the compiler lays loaded state out in its own way
    assert_same_weights(killed / f"checkpoint-{STEPS}", whole / f"checkpoint-{STEPS}", rounding)
    torch.testing.assert_close(runs.logged(killed), runs.logged(whole), rtol=10 * rounding, atol=0)


def test_it_resumes_what_one_process_saved(engine, one_process):
    for tuner in engine.tuners:
        assert len(seen(engine.out / f"{tuner}-from-one")["passes"]) == STEPS - RESUMED_STEP
        assert_same_logs(engine.out / f"{tuner}-from-one", one_process / tuner)


def test_one_process_resumes_what_it_saved(engine, one_process, cli):
    for tuner in engine.tuners:
        saved = engine.out / tuner / f"checkpoint-{RESUMED_STEP}"
        ran = cli("sft", *engine_runs.flags(one_process, tuner, tuner, 1, "--resume_from_checkpoint", saved))
        assert f"at step {RESUMED_STEP} of {STEPS}" in ran.err
        assert_same_logs(tuner, one_process / tuner)


def test_only_the_weights_can_be_taken(engine):
    taken = engine.out / engine.tuners[-1] / f"checkpoint-{STEPS}"
    assert_same_weights(engine.out / "only-model/checkpoint-1", taken)


def test_the_run_ends_with_the_best_weights(engine):
    for tuner in engine.tuners:
        assert_same_weights(engine.out / f"{tuner}.at-end", engine.out / tuner / f"checkpoint-{BEST_STEP}")


def test_its_adapter_merges_into_what_stock_peft_computes(engine, one_process, cli):
    checkpoint = engine.out / f"lora/checkpoint-{STEPS}"
    cli("export", "--ckpt_dir", checkpoint, "--merge_lora", "--output_dir", "merged")
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(one_process / "model"), checkpoint)
    ids = torch.arange(20, 60).unsqueeze(0)
    merged = AutoModelForCausalLM.from_pretrained("merged")
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits, rtol=0, atol=1e-4)


def test_steps_are_shared_or_bucketed(engine):
    passes = seen(engine.out / "lora")["passes"]
    if engine.name in ON_XLA:
        assert {shape[1] for step in passes for shape in step} == {64, 128}
        assert "Tuned path: off, because XLA" in engine.printed[0]
        return
    others = seen(engine.out / "lora", rank=1)
    assert "Tuned path: on" in engine.printed[0]
    assert "Tuned path" not in engine.printed[1] and "step 1/" not in engine.printed[1]
    assert others["result"] == seen(engine.out / "lora")["result"]
    assert all(shape[0] == 1 for step in passes for shape in step)  # packed, not padded
    same_counts = list(map(len, passes)) == list(map(len, others["passes"]))
    assert same_counts == (engine.name != "ddp")
