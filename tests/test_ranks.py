"""What two ranks must agree on, and a user's own Trainer on each engine."""

import errno
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import transformers

import engine_runs
import ranks
import runs
import tiny
from engine_runs import STEPS, assert_same_logs, assert_same_weights, flags, sft
from ftswift import FtswiftError, InputError, TrainingInterrupted

pytestmark = pytest.mark.slow

ZERO = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 10_000},
}
DRAWING = ["--lora_dropout", "0.2", "--group_by_length", "--token_budget", "100"]


def rank():
    return int(os.environ["RANK"])


def on_rank(which, step, action):
    return runs.At({step: action} if rank() == which else {})


def stop_and_resume(inputs, out):
    sft(flags(inputs, out / "whole", "lora", 2, *DRAWING))
    for step, more in ((4, []), (7, ["--resume_from_checkpoint", "auto"])):  # at an epoch's end, and within one
        with pytest.raises(TrainingInterrupted, match=f"SIGUSR1 after step {step}"):
            signalled = on_rank(1, step, lambda: os.kill(os.getpid(), signal.SIGUSR1))
            sft(flags(inputs, out / "stopped", "lora", 2, *DRAWING, *more), callbacks=[signalled])
    sft(flags(inputs, out / "stopped", "lora", 2, *DRAWING, "--resume_from_checkpoint", "auto"))


def test_a_signal_to_one_rank_saves_all_and_the_run_resumes_with_its_rng_state(one_process, tmp_path):
    ranks.run(tmp_path / "job", stop_and_resume, one_process, tmp_path)

    assert runs.steps(tmp_path / "stopped") == [3, 4, 6, 7, 9, 10]
    assert_same_weights(tmp_path / f"stopped/checkpoint-{STEPS}", tmp_path / f"whole/checkpoint-{STEPS}")


def other_settings(inputs, out):
    sft(flags(inputs, out / "plain", "lora", 2, "--fsdp", "--fast_path", "false"))
    sft(flags(inputs, out / "recomputed", "full", 2, "--fsdp", "--token_budget", 60))
    sft(flags(inputs, out / "recomputed-zero", "lora", 2, "--deepspeed", "zero3", "--token_budget", 60))
    sft(flags(inputs, out / "plain-zero", "full", 2, "--deepspeed", "zero2", "--fast_path", "false"))


def under_srun(rank, size):
    names = {"SLURM_STEP_NUM_TASKS": size, "SLURM_PROCID": rank, "SLURM_LOCALID": rank}
    return names | {"SLURM_STEP_NODELIST": "127.0.0.[1-2],spare"}


def test_under_srun_the_plain_path_and_rows_over_the_budget_match_one_process(one_process, tmp_path):
    ranks.run(tmp_path / "job", other_settings, one_process, tmp_path, variables=under_srun, deepspeed=True)

    for name, tuner in {"plain": "lora", "recomputed": "full", "recomputed-zero": "lora", "plain-zero": "full"}.items():
        assert_same_logs(tmp_path / name, one_process / tuner)


GROUPED = ["--lora_lr_ratio", "4", "--lora_modules_to_save", "norm", "--use_dora", "--max_steps", "4"]


def with_groups(inputs, out):
    for name, engine in {"fsdp": ["--fsdp"], "zero3": ["--deepspeed", "zero3"]}.items():
        sft(flags(inputs, out / name, "lora", 2, *engine, *GROUPED))
    resuming = ["--deepspeed", "zero2", "--resume_from_checkpoint", out / "zero3/checkpoint-3"]
    sft(flags(inputs, out / "zero2", "lora", 2, *resuming, *GROUPED))


def test_learning_rates_by_group_and_whole_modules_beside_an_adapter_survive_sharding(one_process, tmp_path):
    sft(flags(one_process, tmp_path / "one", "lora", 1, "--fast_path", "false", *GROUPED))
    ranks.run(tmp_path / "job", with_groups, one_process, tmp_path, deepspeed=True)

    assert any(name.endswith("norm.weight") for name in engine_runs.weights(tmp_path / "one/checkpoint-4"))
    for name in ("fsdp", "zero3", "zero2"):
        assert_same_logs(tmp_path / name, tmp_path / "one")
        assert_same_weights(tmp_path / name / "checkpoint-4", tmp_path / "one/checkpoint-4", 1e-3)


NEW_TOKENS = ["--new_special_tokens", "sky green", "--max_steps", "2"]


def corners(inputs, out):
    sft(flags(inputs, out / "tokens", "lora", 2, "--fsdp", *NEW_TOKENS))
    dropping = ["--model", out / "m2m", "--max_steps", 3, "--fsdp"]
    sft(flags(inputs, out / "dropping", "full", 2, *dropping))
    sft(flags(inputs, out / "bare", "lora", 2, "--deepspeed", "zero2", "--save_only_model", "--max_steps", 4))
    built = own_trainer(out / "half", 2, deepspeed=ZERO | {"bf16": {"enabled": True}}, bf16=True, max_steps=1)
    built.train()
    if built.is_world_process_zero():
        built.save_model(str(out / "alone"))


def test_new_tokens_layerdrop_saves_without_state_and_a_save_by_rank_0_alone(one_process, tmp_path):
    tiny.save(tmp_path / "m2m", "m2m_100", encoder_layers=3, encoder_layerdrop=0.5, dropout=0.1)
    sft(flags(one_process, tmp_path / "one", "lora", 1, *NEW_TOKENS))
    printed, _ = ranks.run(tmp_path / "job", corners, one_process, tmp_path, deepspeed=True)

    assert_same_logs(tmp_path / "tokens", tmp_path / "one")
    assert printed.count("LayerDrop is off") == 1
    assert_same_weights(tmp_path / "bare.at-end", tmp_path / "bare/checkpoint-3")
    assert engine_runs.weights(tmp_path / "alone").keys() == engine_runs.weights(tmp_path / "half/checkpoint-1").keys()


class WritesItsPart(runs.MyTrainer):
    """As a subclass that keeps something for each rank. Each rank's disk is full once."""

    def _save_rng_state(self, output_dir):
        super()._save_rng_state(output_dir)
        if self.state.global_step == 2 + rank():
            raise OSError(errno.ENOSPC, "No space left on device")
        Path(output_dir, f"part-{rank()}.txt").write_text(str(self.state.global_step))


def failing(out):
    runs.trained(out / "parts", kind=WritesItsPart, save_steps=1, max_steps=4, fsdp=True)

    built = runs.trainer(out / "nan", save_steps=1)
    spoiled = built.model.get_input_embeddings()
    built.add_callback(on_rank(1, 2, lambda: spoiled.weight.data.fill_(torch.nan)))
    with pytest.raises(FtswiftError, match="loss became NaN or infinite at step 3"):
        built.train()


def test_a_checkpoint_appears_only_with_every_ranks_part_and_a_nan_stops_all(tmp_path):
    printed = ranks.run(tmp_path / "job", failing, tmp_path)

    assert runs.steps(tmp_path / "parts") == [1, 4]
    assert [(tmp_path / f"parts/checkpoint-4/part-{number}.txt").read_text() for number in (0, 1)] == ["4", "4"]
    assert [text.count("Training goes on") for text in printed] == [2, 0]
    assert runs.steps(tmp_path / "nan") == [1, 2]


def own_trainer(folder, devices, kind=runs.MyTrainer, **arguments):
    """12 rows, so that accelerate's loader repeats none; 5 to validate on, so that it does."""
    built = runs.trainer(
        folder,
        tiny.with_lora(tiny.model("llama")),
        kind=kind,
        rows=tiny.token_rows(12),
        gradient_accumulation_steps=2 // devices,
        **{"num_train_epochs": 2, "logging_steps": 1, "eval_strategy": "steps", "eval_steps": 3} | arguments,
        per_device_eval_batch_size=2,
    )
    built.eval_dataset = tiny.token_rows(5, seed=1)
    return built


def own_trainers(out):
    seen = {}
    for name, engine in {"ddp": {}, "fsdp": {"fsdp": True}, "zero2": {"deepspeed": ZERO}}.items():
        own_trainer(out / name, 2, **engine).train(str(out / "one/checkpoint-3"))
        built = own_trainer(out / f"{name}-whole", 2, **engine)
        built.train()
        seen[name] = [type(built.model_wrapped).__name__, type(built.model.get_input_embeddings().weight).__name__]
    (out / "seen.json").write_text(json.dumps(seen))

    own_trainer(out / "stock", 2, transformers.Trainer, deepspeed=ZERO).train()
    own_trainer(out / "after-stock", 2, deepspeed=ZERO).train(str(out / "stock/checkpoint-3"))


def test_a_users_own_trainer_matches_one_process_and_still_resumes_deepspeeds_files(tmp_path):
    own_trainer(tmp_path / "one", 1).train()
    printed, _ = ranks.run(tmp_path / "job", own_trainers, tmp_path, deepspeed=True)

    assert json.loads((tmp_path / "seen.json").read_text()) == {
        "ddp": ["DistributedDataParallel", "Parameter"],
        "fsdp": ["FSDPPeftModel", "DTensor"],
        "zero2": ["DeepSpeedEngine", "Parameter"],
    }
    for name in ("ddp", "fsdp", "zero2"):
        assert_same_logs(tmp_path / name, tmp_path / "one")
        assert_same_logs(tmp_path / f"{name}-whole", tmp_path / "one")
    assert printed.count("Checkpoints are the stock Trainer's") == 1
    assert_same_weights(tmp_path / "after-stock/checkpoint-6", tmp_path / "one/checkpoint-6", 1e-3)


def two_machines(rank, size):
    return ranks.torchrun_variables(rank, size) | {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}


def disagreeing(inputs, out):
    swapped = [out / "empty", inputs / "lora"][rank()]
    with pytest.raises(InputError, match="checkpoints are on the machine of rank 1"):
        sft(flags(inputs, swapped, "lora", 2, "--resume_from_checkpoint", "auto"))
    with pytest.raises(InputError, match="machines have different rows"):
        sft(flags(inputs, out / "run", "lora", 2, "--max_length", 70 + 30 * rank()))
    with pytest.raises(InputError, match=r"x devices is 12, but the run to resume had it 6"):
        sft(flags(inputs, out / "run", "lora", 1, "--resume_from_checkpoint", inputs / "lora/checkpoint-3"))


def test_machines_that_disagree_are_all_told(one_process, tmp_path):
    ranks.run(tmp_path / "job", disagreeing, one_process, tmp_path, variables=two_machines)

    assert not (tmp_path / "run").exists() and not (tmp_path / "empty").exists()


BF16 = ["--dtype", "bf16", "--lora_modules_to_save", "norm", "--max_steps", 3]
BF16_ENGINES = {"ddp": [], "fsdp": ["--fsdp"], "zero2": ["--deepspeed", "zero2"], "zero3": ["--deepspeed", "zero3"]}


def in_bf16(inputs, out):
    for name, engine in BF16_ENGINES.items():
        sft(flags(inputs, out / name, "lora", 2, *BF16, *engine))
    collectives = torch.distributed.group.WORLD._get_backend(torch.device("cpu"))
    assert collectives.options._timeout.total_seconds() == 1800  # not the day that a download may take


def test_each_engine_trains_an_adapter_and_whole_modules_in_bf16(one_process, tmp_path):
    sft(flags(one_process, tmp_path / "one", "lora", 1, *BF16, "--fast_path", "false"))

    ranks.run(tmp_path / "job", in_bf16, one_process, tmp_path, deepspeed=True)

    for name in BF16_ENGINES:
        for metric in ("loss", "grad_norm", "eval_loss"):
            actual, expected = (engine_runs.logged_metric(tmp_path / run, metric) for run in (name, "one"))
            assert actual == pytest.approx(expected, rel=0.05), (name, metric)
        assert {weight.dtype for weight in engine_runs.weights(tmp_path / name / "checkpoint-3").values()} == {
            torch.float32
        }


QLORA = ["--quantization_bit", 4, "--max_steps", 6]
QLORA_ENGINES = {
    "fsdp": ["--fsdp"],
    "fsdp-plain": ["--fsdp", "--fast_path", "false"],
    "zero3": ["--deepspeed", "zero3"],
}


def with_qlora(inputs, out):
    for name, engine in QLORA_ENGINES.items():
        sft(flags(inputs, out / name, "lora", 2, *QLORA, *engine))
        resumed = ["--resume_from_checkpoint", out / "one/checkpoint-3"]
        sft(flags(inputs, out / f"{name}-from-one", "lora", 2, *QLORA, *engine, *resumed))


def test_qlora_over_sharded_weights_matches_one_process(one_process, tmp_path):
    inputs = shutil.copytree(one_process, tmp_path / "inputs", ignore=shutil.ignore_patterns("model", "lora*", "full*"))
    tiny.save(inputs / "model", "llama", hidden_size=64, intermediate_size=128)  # whole blocks of 64
    sft(flags(inputs, tmp_path / "one", "lora", 1, *QLORA, "--fast_path", "false"))

    printed, _ = ranks.run(tmp_path / "job", with_qlora, inputs, tmp_path, deepspeed=True)

    assert "label-only logits, fused layers" in printed
    for name in QLORA_ENGINES:
        for run in (name, f"{name}-from-one"):
            engine_runs.assert_same_logs(tmp_path / run, tmp_path / "one")


EXPERT_ENGINES = {"fsdp": ["--fsdp"], "zero3": ["--deepspeed", "zero3"]}


def with_experts(inputs, out):
    for name, engine in EXPERT_ENGINES.items():
        resumed = ["--resume_from_checkpoint", out / "one/checkpoint-3"]
        sft(flags(inputs, out / name, "lora", 2, "--max_steps", 6, *engine, *resumed))


def test_adapters_on_experts_over_sharded_weights_match_one_process(one_process, tmp_path):
    inputs = shutil.copytree(one_process, tmp_path / "inputs", ignore=shutil.ignore_patterns("model", "lora*", "full*"))
    tiny.save(inputs / "model", "qwen3_moe")
    sft(flags(inputs, tmp_path / "one", "lora", 1, "--max_steps", 6, "--fast_path", "false"))

    printed, _ = ranks.run(tmp_path / "job", with_experts, inputs, tmp_path, deepspeed=True)

    assert "experts.gate_up_proj" in printed
    for name in EXPERT_ENGINES:
        engine_runs.assert_same_logs(tmp_path / name, tmp_path / "one")
