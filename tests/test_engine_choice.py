"""What is decided before any process starts: refusals, DeepSpeed's settings, and each rank's node and rows."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tiny
from ftswift import InputError, SftArguments
from ftswift.distributed.engines import engine_from_flags, resolve_deepspeed_config, translate_backend_errors
from ftswift.trainer.bucketing import BucketPadder
from ftswift.trainer.samplers import balance_by_tokens
from ftswift_backends import choice
from ftswift_backends.placement import Job, find_job

TWO = "--nproc_per_node 2"


@pytest.fixture
def with_xla(monkeypatch):
    """Only so that the refusals past a missing torch_xla are reached."""
    real = choice.find_spec
    monkeypatch.setattr(choice, "find_spec", lambda name: object() if name == "torch_xla" else real(name))


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        ("--deepspeed zero3 --sft_type full --use_galore", {}, "--use_galore cannot go with DeepSpeed ZeRO-3"),
        (f"{TWO} --sft_type full --use_galore --galore_optim_per_parameter", {}, "per_parameter cannot go with DDP"),
        ("--backend xla --quantization_bit 4", {}, "--quantization_bit cannot go with XLA"),
        (f"{TWO} --fsdp --quantization_bit 8", {}, "--quantization_bit 8 cannot go with FSDP2"),
        ("--deepspeed zero2 --optim adamw_8bit", {}, "--optim adamw_8bit cannot go with DeepSpeed ZeRO-2"),
        (f"{TWO} --device_map auto", {}, "--device_map cannot go with DDP"),
        (f"{TWO} --deepspeed zero2 --fsdp", {}, "two engines"),
        (f"{TWO} --backend xla", {}, "from one process"),
        ("--fsdp", {}, "Add --nproc_per_node"),
        ("--nproc_per_node 3 --fsdp_num 2", {}, "does not divide"),
        ("--deepspeed zero4", {}, "one of zero1, zero2"),
        ('--deepspeed {"zero_optimization":{"stage":0}}', {}, "stage is not 1, 2 or 3"),
        ("--ddp_timeout 60", {}, "no effect in one process"),
        ("--local_rank 0", {}, "for the deepspeed launcher"),
        ("--backend native", {"USE_TORCHACC": "1"}, "disagree"),
        ("", {"NPROC_PER_NODE": "two"}, "NPROC_PER_NODE is 'two'"),
        ("", {"NNODES": "2"}, "its own NODE_RANK"),
        ("", {"NNODES": "2", "NODE_RANK": "1"}, "MASTER_ADDR is not set"),
        ("", {"WORLD_SIZE": "2"}, "RANK or LOCAL_RANK is not"),
        ("", {"ACCELERATE_USE_FSDP": "true"}, "add --fsdp"),
    ],
)
def test_a_mix_that_cannot_work_is_refused_before_the_model_is_looked_for(
    cli, with_xla, monkeypatch, flags, variables, message
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    assert message in cli("sft", "--model", "./none", "--dataset", "none.jsonl", *flags.split(), code=2).err


def test_the_deepspeed_launchers_flag_may_come_first(cli, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")

    assert "none.jsonl" in cli("--local_rank=0", "sft", "--model", "./none", "--dataset", "none.jsonl", code=2).err


def test_accelerates_precision_cannot_override_the_flag(sft, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")

    assert "configured for bf16, and --dtype is fp32" in sft(code=2).err


def test_xla_without_torch_xla_says_what_to_install(sft):
    assert "pip install torch==2.9.0 torch_xla" in sft("--backend", "xla", code=2).err


def settings_for(config, **flags):
    args = SftArguments(model="m", dataset="d", deepspeed=json.dumps(config), **flags)
    with translate_backend_errors():
        return resolve_deepspeed_config(engine_from_flags(args, 2), args, dtype="bf16", devices=2).deepspeed_config


ZERO_2 = {"zero_optimization": {"stage": 2, "overlap_comm": True}}


def test_a_users_settings_are_kept_and_the_flags_decide_the_rest():
    blocks = {
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": [0.9, 0.95]}},
        "scheduler": {"type": "WarmupCosineLR", "params": {"total_num_steps": "auto"}},
    }

    settings = settings_for(ZERO_2 | blocks | {"train_batch_size": 16, "fp16": {"loss_scale_window": 9}})

    assert settings["zero_optimization"] == ZERO_2["zero_optimization"]
    assert not blocks.keys() & settings.keys()
    assert settings["fp16"] == {"loss_scale_window": 9, "enabled": "auto"}
    assert settings["train_batch_size"] == settings["gradient_clipping"] == settings["bf16"]["enabled"] == "auto"


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"gradient_clipping": 0.5}, "gradient_clipping = 0.5, but --max_grad_norm gives 1.0"),
        ({"train_batch_size": 8}, "train_batch_size = 8, but .* gives 16"),
        ({"fp16": {"enabled": True}}, "fp16.enabled = true, but --dtype bf16 gives false"),
        ({"optimizer": {"type": "Lamb"}}, "remove the optimizer block"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 0.1}}}, "optimizer.params.lr = 0.1, but --learning_rate"),
        ({"scheduler": {"type": "WarmupLR"}}, 'scheduler.type = "WarmupLR", but --lr_scheduler_type gives "cosine"'),
        ({"scheduler": {"params": {"cos_min_ratio": 0.1}}}, "scheduler.params.cos_min_ratio"),
    ],
)
def test_a_conflict_with_a_flag_is_named(more, message):
    with pytest.raises(InputError, match=message):
        settings_for(ZERO_2 | more)


def test_under_srun_each_nodes_launcher_finds_its_node_rank(monkeypatch):
    slurm = {"STEP_NUM_TASKS": "3", "STEP_NUM_NODES": "3", "NODEID": "2", "STEP_NODELIST": "gpu[07-08,11],big1"}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", value)

    assert find_job(4) == Job(processes=4, nodes=3, node_rank=2, address="gpu07", port=29500)


@given(st.lists(st.integers(1, 500), min_size=1, max_size=40), st.integers(1, 8))
def test_each_row_goes_to_one_rank_and_no_move_of_a_row_would_even_the_fullest_out(lengths, ranks):
    shares = balance_by_tokens(lengths, ranks)

    loads = [sum(lengths[row] for row in share) for share in shares]
    assert sorted(row for share in shares for row in share) == list(range(len(lengths)))
    assert max(loads) - min(loads) <= min(lengths[row] for row in shares[loads.index(max(loads))])


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt2", "bloom", "lfm2", "t5"])
def test_a_bucket_leaves_the_loss_as_it_was(kind):
    model, batch = tiny.model(kind).eval(), tiny.padded(tiny.token_rows(3))
    buckets = BucketPadder(model, torch.device("cpu"))

    shaped = buckets.with_causal_mask(buckets.pad(batch, 4))

    assert shaped["input_ids"].shape == (4, 32)
    torch.testing.assert_close(model(**shaped).loss, model(**batch).loss)
