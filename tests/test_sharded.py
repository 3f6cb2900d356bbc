"""Sharded checkpoints, against the single ones of one process on the plain path.

`format_2` was trained from `format_1/base` under FSDP2 on two ranks, and stopped after step 2 of 4. The same run with
single checkpoints gave `at_step_4.safetensors`. These files are never made again."""

import json
import os
import pickle
import shutil
import signal
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, load_file

import engine_runs
import ranks
import runs
import tiny
from engine_runs import BEST_STEP, RESUMED_STEP, STEPS, assert_same_logs, assert_same_weights
from ftswift import InputError
from ftswift.checkpoint.save.policy import SaveMemory
from ftswift.models.consolidation import consolidate
from ftswift.storage import shard_files
from ftswift.storage.checkpoint_list import SavedCheckpoint, list_checkpoint_folders
from ftswift.storage.shard_files import ShardFolder, write_chunks, write_index
from ftswift_backends import host_memory
from ftswift_backends.base import Backend
from ftswift_backends.shards import LocalShard

TESTS = Path(__file__).parent
SHARDED = ["--checkpoint_format", "sharded"]
ENGINES = {
    "fsdp": ["--fsdp", "--async_save"],
    "ddp": [],
    "zero1": ["--deepspeed", "zero1", "--async_save"],
    "zero2": ["--deepspeed", "zero2-offload"],
    "zero3": ["--deepspeed", "zero3", "--async_save"],
}
# What each of those resumes on three ranks.
ON_THREE = {"fsdp": "zero3", "zero2": "fsdp", "zero3": "zero1"}
FROZEN_BF16 = ["--dtype", "bf16", "--freeze_parameters", "model.layers.0", "--max_steps", 5]


def train(inputs, run, devices, *more):
    engine_runs.sft(engine_runs.flags(inputs, run, "full", devices, *more))


def resumed_from(run, step=RESUMED_STEP):
    return ["--resume_from_checkpoint", run / f"checkpoint-{step}"]


def on_two_ranks(inputs, out):
    for name, engine in ENGINES.items():
        train(inputs, out / name, 2, *engine, *SHARDED)
        train(inputs, out / f"{name}-again", 2, *engine, *resumed_from(out / name))
    for form in ("single", "sharded"):
        train(inputs, out / f"bf16-{form}", 2, *ENGINES["zero3"], *FROZEN_BF16, "--checkpoint_format", form)
    train(inputs, out / "bf16-again", 2, *ENGINES["zero3"], *resumed_from(out / "bf16-sharded", 3), *FROZEN_BF16)


def on_three_ranks(inputs, out):
    for name, saved_by in ON_THREE.items():
        train(inputs, out / f"{name}-on-three", 3, *ENGINES[name], *resumed_from(out / saved_by))


@pytest.fixture(scope="module")
def out(one_process, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    ranks.run(folder / "two", on_two_ranks, one_process, folder, deepspeed=True)
    return folder


def tensors(folder):
    return {name: tensor.read() for name, tensor in ShardFolder.open(folder).items()}


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_the_ranks_write_equal_parts_of_what_one_process_saves(engine, out, one_process):
    ours, plain = (root / f"checkpoint-{RESUMED_STEP}" for root in (out / engine, one_process / "full"))

    assert_same_logs(out / engine, one_process / "full")
    torch.testing.assert_close(tensors(ours / "model_shards"), engine_runs.weights(plain), rtol=0, atol=1e-3)
    moments = [value for state in torch.load(plain / "optimizer.pt")["state"].values() for value in state.values()]
    stored = list(tensors(ours / "optimizer_shards").values())
    torch.testing.assert_close(stored, [value for value in moments if value.ndim], rtol=1e-3, atol=1e-6)
    counts = [0, 0]
    for tensor in ShardFolder.open(ours / "optimizer_shards").values():
        for chunk in tensor.chunks:
            counts[int(chunk.relative_path[4:9])] += chunk.count
    # Of what both ranks hold, rank 0 saves the small tensors, and here all but the embedding are small.
    assert min(counts) > (0.2 if engine == "ddp" else 0.4) * sum(counts)
    assert SavedCheckpoint.from_folder(ours).find_damage() is None
    assert [json.loads((each / "ftswift_manifest.json").read_text())["format_version"] for each in (ours, plain)] == [
        2,
        1,
    ]
    assert not list(ours.glob("*.safetensors"))


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_a_resume_on_the_same_ranks_is_bit_identical(engine, out):
    again, whole = (tensors(out / run / f"checkpoint-{STEPS}/model_shards") for run in (f"{engine}-again", engine))

    torch.testing.assert_close(again, whole, rtol=0, atol=0)
    assert runs.logged(out / f"{engine}-again") == runs.logged(out / engine)


@pytest.mark.slow
def test_bf16_keeps_the_master_weights_and_the_frozen_ones(out):
    single = engine_runs.weights(out / "bf16-single/checkpoint-5")

    for run in ("bf16-sharded", "bf16-again"):
        torch.testing.assert_close(tensors(out / run / "checkpoint-5/model_shards"), single, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_the_run_ends_with_its_best_weights_and_leaves_them_as_plain_safetensors(engine, out, one_process):
    final = out / engine / "final-model"
    assert engine_runs.seen(out / engine)["result"]["final_model"] == str(final)

    assert_same_weights(final, one_process / f"full/checkpoint-{BEST_STEP}", 1e-3)
    assert_same_weights(out / f"{engine}.at-end", final)
    _, report = transformers.AutoModelForCausalLM.from_pretrained(final, output_loading_info=True)
    assert not any(report.values())


@pytest.mark.slow
def test_three_ranks_of_another_engine_resume(out, one_process):
    ranks.run(out / "three", on_three_ranks, one_process, out, codes=(0, 0, 0), deepspeed=True)

    for name in ON_THREE:
        assert len(engine_runs.seen(out / f"{name}-on-three")["passes"]) == STEPS - RESUMED_STEP
        assert_same_logs(out / f"{name}-on-three", one_process / "full")


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
def test_one_process_resumes(engine, out, one_process, cli):
    said = cli("sft", *engine_runs.flags(one_process, "run", "full", 1, *resumed_from(out / engine))).err

    assert f"at step {RESUMED_STEP} of {STEPS}" in said
    assert_same_logs("run", one_process / "full")


# Rank, then Python's audit event and text in its arguments, all in the save of step 6.
KILLS = {
    "a rank's weights": (1, "open", "checkpoint-6/model_shards/"),
    "between the ranks and the index": (0, "open", "checkpoint-6/model_shards/index.json"),
    "a rank's optimizer state": (1, "os.rename", "checkpoint-6/optimizer_shards/rank00001"),
    "the manifest": (0, "os.rename", "checkpoint-6/ftswift_manifest.json"),
    "publishing": (0, "os.rename", "saving/checkpoint-6', '"),
    "the final model": (0, "open", "final-model/model.safetensors"),
}


def killed_on(inputs, run, rank, event, text):
    def watch(name, arguments):
        if name == event and text in repr(tuple(map(str, arguments))) and os.environ["RANK"] == str(rank):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    train(inputs, run, 2, *ENGINES["fsdp"], *SHARDED, "--resume_from_checkpoint", "auto")


@pytest.mark.slow
def test_a_kill_in_each_phase_and_a_damaged_shard_lose_nothing(out, one_process, tmp_path):
    run = tmp_path / "run"
    for phase, (rank, *trigger) in KILLS.items():
        codes = (1, -signal.SIGKILL) if rank else (-signal.SIGKILL, 1)
        ranks.run(tmp_path / "job", killed_on, one_process, run, rank, *trigger, codes=codes)
        assert runs.steps(run) == ([3, 6, 9, 10] if phase == "the final model" else [3]), phase
        assert not any(saved.find_damage() for saved in list_checkpoint_folders(run))
        assert not (run / "final-model").exists()

    runs.damage(run / "checkpoint-10/optimizer_shards/rank00001-000.distcp", "changed")
    runs.damage(run / "checkpoint-9/model_shards/rank00001-000.distcp", "removed")
    printed, _ = ranks.run(tmp_path / "last", killed_on, one_process, run, 0, "no event", "")

    assert "rank00001-000.distcp has changed" in printed and "rank00001-000.distcp is missing" in printed
    assert "at step 6 of 10" in printed
    for folder in (f"checkpoint-{STEPS}/model_shards", f"checkpoint-{STEPS}/optimizer_shards"):
        torch.testing.assert_close(tensors(run / folder), tensors(out / "fsdp" / folder), rtol=0, atol=0)
    assert_same_weights(run / "final-model", out / "fsdp/final-model")


def choosing(inputs, out):
    short = ["--fsdp", "--max_steps", 1]
    train(inputs, out / "roomy", 2, *short)
    with pytest.raises(InputError, match="rank 1 cannot write in rank 0's"):
        train(inputs, out / f"machine-{os.environ['RANK']}", 2, *short, *SHARDED)

    estimate = SaveMemory.estimate
    SaveMemory.estimate = lambda *args, **more: SaveMemory(**vars(estimate(*args, **more)) | {"free": 1000})
    train(inputs, out / "tight", 2, *short)
    engine_runs.sft(engine_runs.flags(inputs, out / "adapter", "lora", 2, *short))


@pytest.mark.slow
def test_auto_shards_only_a_full_model_that_rank_0_cannot_hold_and_needs_a_shared_folder(one_process, tmp_path):
    printed, _ = ranks.run(tmp_path / "job", choosing, one_process, tmp_path)

    sharded = [(tmp_path / run / "checkpoint-1/model_shards").exists() for run in ("roomy", "tight", "adapter")]
    assert sharded == [False, True, False]
    before, _, after = printed.partition("Checkpoints are sharded, because a single one needs")
    assert before.count("step 1/1: loss") == 1 and after.count("step 1/1: loss") == 2
    assert runs.steps(tmp_path / "machine-0") == []


def with_experts(inputs, model, out):
    for form in ("single", "sharded"):
        words = ["--fsdp", "--model", model, "--max_steps", 4]
        train(inputs, out / form, 2, *words, "--checkpoint_format", form)
        train(inputs, out / f"{form}-again", 2, *words, *resumed_from(out / form, 3))


@pytest.mark.slow
def test_a_mixture_of_experts_loads_saves_and_resumes_under_fsdp(one_process, tmp_path):
    model = tiny.save(tmp_path / "model", "mixtral")
    train(one_process, tmp_path / "one", 1, "--model", model, "--max_steps", 4, "--fast_path", "false")

    ranks.run(tmp_path / "job", with_experts, one_process, model, tmp_path)

    for run in ("single-again", "sharded-again"):
        assert_same_logs(tmp_path / run, tmp_path / "one")
    for folder in ("single/checkpoint-3", "sharded/final-model"):
        assert_same_weights(tmp_path / folder, tmp_path / "one/checkpoint-3", 1e-3)


def test_a_single_save_of_70b_needs_12_bytes_a_parameter(monkeypatch):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**sizes, num_attention_heads=64, num_key_value_heads=8)
        )
    monkeypatch.setattr(host_memory, "available", lambda: 500 * 10**9)

    memory = SaveMemory.estimate(model, Backend(torch.device("cuda")), only_model=False)

    assert (memory.state, memory.free) == (pytest.approx(847e9, rel=0.001), 500e9)


@given(st.integers(0, 40), st.lists(st.integers(0, 40), max_size=4), st.integers(0, 40), st.integers(0, 40))
def test_any_range_is_read_from_any_split(tmp_path_factory, size, cuts, one, other):
    folder, full = tmp_path_factory.mktemp("ranges"), torch.arange(size * 2.0).view(size, 2)
    bounds = [0, *sorted(min(cut, full.numel()) for cut in cuts), full.numel()]
    parts = [{"w": LocalShard(full.shape, a, full.view(-1)[a:b])} for a, b in pairwise(bounds)]
    write_index(parts[0], [write_chunks(part, folder, rank) for rank, part in enumerate(parts)], folder)
    start, stop = sorted(min(place, full.numel()) for place in (one, other))

    ShardFolder.open(folder)["w"].read_range(start, values := torch.full([stop - start], -1.0))

    assert values.tolist() == list(range(start, stop))


def test_a_ranks_part_is_split_into_files_of_bounded_size(tmp_path, monkeypatch):
    monkeypatch.setattr(shard_files, "FILE_BYTES", 100)
    state = {str(number): torch.full([10], float(number)) for number in range(5)}
    shards = {name: LocalShard.whole(tensor) for name, tensor in state.items()}

    write_index(shards, [write_chunks(shards, tmp_path, 0)], tmp_path)

    assert len(list(tmp_path.glob("*.distcp"))) == 3
    torch.testing.assert_close(tensors(tmp_path), state)


@pytest.fixture
def stored(cli, tmp_path):
    shutil.copytree(TESTS / "format_2", tmp_path, dirs_exist_ok=True)
    shutil.copytree(TESTS / "format_1/base", "base")
    shutil.copy(TESTS / "format_1/rows.jsonl", ".")
    return Path("run/checkpoint-2")


def test_the_fixture_verifies_and_resumes_in_one_process(stored, cli):
    assert "verified" in cli("checkpoints", "run", "--verify").out

    finished = cli(
        "sft",
        "--model",
        "base",
        "--output_dir",
        "run",
        "--resume_from_checkpoint",
        "auto",
        "--nproc_per_node",
        1,
        "--batch_size",
        4,
    )

    assert "at step 2 of 4" in finished.err and "Model:      run/final-model" in finished.out
    expected = load_file("at_step_4.safetensors")
    torch.testing.assert_close(load_file("run/final-model/model.safetensors"), expected, rtol=0, atol=1e-4)

    cli("sft", "--model", "base", "--output_dir", "run", "--resume_from_checkpoint", "auto", "--max_steps", 5)
    assert [SavedCheckpoint.from_folder(folder).step for folder in Path("run").glob("final-model*")] == [5]


@pytest.mark.slow
def test_infer_eval_and_export_take_it(stored, cli):
    cli("export", "--ckpt_dir", "run", "--to_hf")
    assert "--to_hf writes it" in cli("export", "--ckpt_dir", "run", "--merge_lora", code=2).err
    assert "is not one" in cli("export", "--ckpt_dir", "run/checkpoint-2-hf", "--to_hf", code=2).err

    plain = transformers.AutoModelForCausalLM.from_pretrained("run/checkpoint-2-hf").state_dict()
    for name, tensor in tensors(stored / "model_shards").items():
        assert torch.equal(plain[name], tensor)
    assert not list(Path("run/checkpoint-2-hf").glob("*_shards"))
    for words in (["infer", "--prompt", "sky?"], ["eval", "--val_dataset", "rows.jsonl", "--allow_val_overlap"]):
        ours, theirs = (cli(*words, "--ckpt_dir", it, "--max_new_tokens", 4).out for it in (stored, f"{stored}-hf"))
        # What follows a result's figures names the checkpoint.
        assert ours.partition('"about"')[0] == theirs.partition('"about"')[0] != ""
        assert words[0] == "infer" or '"loss"' in ours.partition('"about"')[0]


@pytest.mark.slow
def test_a_repos_root_is_plain_and_its_checkpoint_resumes(stored, hubs, cli):
    cli("hub", "push", "run", "hf:me/x", "ms:me/x", "--push_hub_strategy", "checkpoint")
    cli("hub", "push", stored, "hf:me/y")

    for repo in (hubs.hf.repo("me/x"), hubs.ms.repo("me/x"), hubs.hf.repo("me/y")):
        torch.testing.assert_close(load(repo.files()["model.safetensors"]), tensors(stored / "model_shards"))
        assert not [name for name in repo.files() if name.startswith(("model_shards", "optimizer"))]
    assert not Path("run/_ftswift_uploads/consolidated").exists()
    cli("infer", "--ckpt_dir", "ms:me/x/last-checkpoint", "--prompt", "sky?", "--max_new_tokens", 2)
    words = ["--model", "base", "--dataset", "rows.jsonl", "--batch_size", 4, "--output_dir", "back"]
    assert "at step 2 of 4" in cli("sft", *words, "--resume_from_checkpoint", "hf:me/x").err


class MakesAFile:
    def __reduce__(self):
        return open, ("ran", "w")


def test_nothing_arbitrary_is_unpickled_and_no_file_outside_is_read(stored, cli):
    (stored / "ftswift_manifest.json").unlink()  # as a stranger's checkpoint would not be caught by its hashes
    (stored / "model_shards/.metadata").write_bytes(pickle.dumps(MakesAFile()))
    torch.save(MakesAFile(), stored / "model_shards/other.distcp")
    index_file = stored / "model_shards/index.json"
    index = json.loads(index_file.read_text())
    chunk = next(iter(index["tensors"].values()))["chunks"][0]

    for change, message in (
        (
            {
                "relative_path": "other.distcp",
                "offset": 0,
                "length": (stored / "model_shards/other.distcp").stat().st_size,
            },
            "holds more than a tensor",
        ),
        ({"relative_path": "../optimizer.pt"}, "index.json is damaged"),
        ({"relative_path": "other.distcp", "count": 1}, "index.json is damaged"),
    ):
        chunk.update(change)
        index_file.write_text(json.dumps(index))
        assert message in cli("export", "--ckpt_dir", stored, "--to_hf", code=2).err
    assert not Path("ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mixtral", "t5"])
def test_consolidated_and_background_weights_are_those_of_save_pretrained(kind, tmp_path):
    """A mixture's experts are stored one by one, and T5 ties three weights."""
    settings = {"max_steps": 2, "save_steps": 1}
    for name, options in (
        ("stock", {}),
        ("background", {"async_save": True}),
        ("sharded", {"checkpoint_format": "sharded"}),
    ):
        runs.trained(tmp_path / name, tiny.model(kind), options=options, **settings)
    consolidate(tmp_path / "sharded/checkpoint-1", tmp_path / "plain")

    for folder in ("background/checkpoint-1", "plain"):
        assert_same_weights(tmp_path / folder, tmp_path / "stock/checkpoint-1")
        assert (tmp_path / folder / "config.json").read_text() == (
            tmp_path / "stock/checkpoint-1/config.json"
        ).read_text()
    assert_same_weights(tmp_path / "sharded/final-model", tmp_path / "stock/checkpoint-2")


def test_the_final_model_follows_the_run_and_deletes_no_other(tmp_path, caplog):
    (tmp_path / "final-model").mkdir()
    (tmp_path / "final-model/notes.txt").write_text("mine")
    sharded = {"model": "full", "options": {"checkpoint_format": "sharded"}}

    runs.trained(tmp_path, **sharded, max_steps=1)
    longer = runs.trained(tmp_path, **sharded, max_steps=2, resume="auto")

    assert (tmp_path / "final-model-kept/notes.txt").read_text() == "mine"
    final = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final-model")
    torch.testing.assert_close(final.state_dict(), longer.model.state_dict(), rtol=0, atol=0)
    runs.trained(tmp_path, "full", max_steps=3, resume="auto")
    assert "final-model is an earlier result, of step 2" in caplog.text
    assert len(list(tmp_path.glob("final-model*/model.safetensors"))) == 2


def test_what_cannot_be_sharded_is_refused(sft, stored, tmp_path):
    assert "an adapter is small" in sft(*SHARDED, code=2).err
    assert "no .bin files" in sft(*SHARDED, "--sft_type", "full", "--save_safetensors", "false", code=2).err
    assert "is a sharded checkpoint" in sft("--model", stored, code=2).err
    with pytest.raises(InputError, match="an adapter is small"):
        runs.trained(tmp_path / "own", options={"checkpoint_format": "sharded"})
