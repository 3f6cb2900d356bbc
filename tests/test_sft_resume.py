"""Resuming and listing from the command line."""

import shutil
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

import chat_templates
import runs
import tiny
from ftswift import sft_main
from ftswift.storage.run_record import RunRecord

FLAGS = "--batch_size 3 --gradient_accumulation_steps 2 --lora_dropout 0.2 --learning_rate 0.01 --num_train_epochs 1.5"
RUN = [*FLAGS.split(), "--save_steps", "5", "--logging_steps", "2", "--report_to", "none"]
AUTO = ["--resume_from_checkpoint", "auto"]
FIXTURE = Path(__file__).parent / "format_1"


@pytest.fixture(scope="module")
def finished(model_folder, dataset, tmp_path_factory):
    """Holds checkpoint-5 and checkpoint-6."""
    run = tmp_path_factory.mktemp("finished")
    sft_main(
        [
            "--model",
            str(model_folder),
            "--dataset",
            str(dataset),
            "--output_dir",
            str(run),
            *RUN,
            "--token_budget",
            "50",
        ]
    )
    return run


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "out")


def final_weights(run):
    return Path(run, "checkpoint-6/adapter_model.safetensors").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["truncated", "altered", "removed"])
def test_damage_to_any_file_falls_back_and_ends_the_same(how, sft, finished, out, cli):
    names = sorted(path.name for path in (out / "checkpoint-6").iterdir())
    assert len(names) == 16
    for name in names:
        runs.damage(out / "checkpoint-6" / name, how)
        assert f"damaged: {name}" in cli("checkpoints", "out", "--verify", code=1).out

        resumed = sft(*RUN, *AUTO)

        assert f"Skipping out/checkpoint-6: {name}" in resumed.err
        assert "Resuming from out/checkpoint-5" in resumed.err
        assert final_weights(out) == final_weights(finished)
        assert runs.logged(out) == runs.logged(finished)


@pytest.mark.slow
def test_a_copied_run_resumes_with_its_budget_and_a_lost_log_is_rebuilt(sft, finished, out):
    shutil.rmtree(out / "checkpoint-6")
    runs.damage(out / "logging.jsonl", "truncated")

    assert "budget 50 tokens" in sft(*RUN, "--resume_from_checkpoint", "out").err

    assert final_weights(out) == final_weights(finished)
    assert runs.logged(out) == runs.logged(finished)


@pytest.mark.slow
def test_a_template_that_prints_the_date_resumes_on_another_day(cli, dataset):
    tiny.save("dated", "llama", chat_templates.LLAMA3, eos="<|eot|>")
    command = ["--model", "dated", "--dataset", str(dataset), *RUN, *AUTO, "--output_dir"]

    @contextmanager
    def zone(name):
        try:
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("TZ", name)
                time.tzset()
                yield
        finally:
            time.tzset()

    with zone("WEST+12"), pytest.raises(runs.Killed):
        sft_main([*command, "out"], callbacks=[runs.KillAt(5)])
    with zone("EAST-14"):  # 26 hours on
        resumed, fresh = cli("sft", *command, "out"), cli("sft", *command, "fresh")

    began = RunRecord.read(Path("out/checkpoint-5")).date
    assert "at step 5 of 6" in resumed.err
    assert f"Today: {began:%d %b %Y}" in resumed.err
    assert f"Today: {began:%d %b %Y}" not in fresh.err


@pytest.mark.slow
def test_one_command_line_starts_continues_and_then_does_nothing(cli, model_folder, dataset, finished):
    command = ["sft", "--model", model_folder, "--dataset", dataset, *RUN, "--token_budget", 50, *AUTO]
    for step in (2, 5):  # before the first save, and after it
        with pytest.raises(runs.Killed):
            sft_main(list(map(str, command[1:])), callbacks=[runs.KillAt(step)])

    assert "at step 5 of 6" in cli(*command).err

    (run,) = Path("output", model_folder.name).iterdir()
    assert (final_weights(run), runs.logged(run)) == (final_weights(finished), runs.logged(finished))
    before, again = runs.contents(run), cli(*command)
    assert "nothing is left to resume" in again.err
    assert "Model:" not in again.err
    assert f"Checkpoint: {run}/checkpoint-6" in again.out
    assert runs.contents(run) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--resume_from_checkpoint out --num_train_epochs 1.5", "nothing is left to resume"),
        ("--model other", "not the one that the run to resume trained on"),
        ("--template_type default", "training rows differ"),
        ("--dataset_test_ratio 0.2", "--dataset_test_ratio is 0.2"),
        ("--batch_size 4", "is 8, but the run to resume had it 6"),
        ("--lora_rank 4", "--lora_rank is 4, but the run to resume had it 8"),
        ("--lora_rank 4 --resume_only_model --resume_from_checkpoint out", "--lora_rank is 4"),
        ("--learning_rate 0.5", "--learning_rate is 0.5"),
        ("--resume_from_checkpoint out/images", "holds no checkpoint"),
    ],
)
@pytest.mark.slow
def test_a_resume_that_would_be_another_run_is_refused_and_changes_nothing(sft, out, flags, message, model_folder):
    shutil.copytree(model_folder, "other")
    before = runs.contents(out)

    assert message in sft(*RUN, *AUTO, "--num_train_epochs", 2, *flags.split(), code=2).err
    assert runs.contents(out) == before


@pytest.mark.slow
def test_a_run_with_no_intact_checkpoint_is_not_started_over(sft, out):
    for step in (5, 6):
        (out / f"checkpoint-{step}/optimizer.pt").unlink()

    assert "checkpoint-5: optimizer.pt is missing" in sft(*RUN, *AUTO, code=2).err
    assert "is damaged" in sft(*RUN, "--resume_from_checkpoint", "out/checkpoint-6", code=2).err
    sft(
        *RUN,
        "--resume_from_checkpoint",
        "out",
        "--resume_only_model",
        "--max_steps",
        2,
        "--save_steps",
        1,
        "--learning_rate",
        0,
        "--batch_size",
        1,
    )

    assert runs.steps(out) == [1, 2, 6]  # the earlier run keeps its last
    assert [entry["global_step"] for entry in runs.logged(out)] == [1, 2]


def test_resuming_only_the_model_starts_a_new_run_from_its_weights(cli, model_folder, tmp_path, finished):
    other = tiny.write_rows(tmp_path / "other.jsonl", tiny.colour_rows()[:3])
    flags = ["--resume_from_checkpoint", finished, "--resume_only_model", "--learning_rate", 0]

    cli("sft", "--model", model_folder, "--dataset", other, *flags)

    (weights,) = Path("output").glob("*/v0-*/checkpoint-1/adapter_model.safetensors")
    assert weights.read_bytes() == final_weights(finished)


def test_sft_continues_a_stock_trainers_run(sft, cli, model_folder, dataset):
    rows = tiny.read_lines(cli("data", dataset, "--model", model_folder, "--tokens").out)
    base = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"))
    like_sft = {"adam_beta2": 0.95, "weight_decay": 0.1, "warmup_steps": 0.05, "per_device_train_batch_size": 3}
    runs.trained("stock", model, kind=transformers.Trainer, rows=rows, num_train_epochs=1.5, **like_sft)

    sft(*RUN, "--lora_dropout", 0, "--resume_from_checkpoint", "stock/checkpoint-3")

    ours, stock = (load_file(f"{run}/checkpoint-6/adapter_model.safetensors") for run in ("out", "stock"))
    torch.testing.assert_close(ours, stock, rtol=0, atol=1e-4)
    assert [entry["global_step"] for entry in runs.logged("out")] == [2, 4, 6]
    assert "ok, no manifest" in cli("checkpoints", "stock", "--verify").out


def test_the_listing_shows_step_time_size_metric_best_and_state(sft, cli):
    sft(*"--dataset_test_ratio 0.2 --learning_rate 0 --max_steps 4 --save_steps 1 --save_total_limit 1".split())  # noqa: SIM905
    score = next(entry["eval_loss"] for entry in runs.logged("out") if "eval_loss" in entry)
    size = sum(map(len, runs.contents("out/checkpoint-1").values()))
    runs.damage(Path("out/checkpoint-4/adapter_model.safetensors"), "altered")

    header, best, last = (line.split() for line in cli("checkpoints", "out").out.splitlines())

    assert header == ["step", "time", "size", "metric", "best", "state"]
    assert [best[0], *best[3:]] == ["1", f"{size / 1024:.1f}", "KiB", "eval_loss", f"{score:.4f}", "best", "ok"]
    assert [last[0], *last[-2:]] == ["4", "-", "ok"]
    assert "damaged: adapter_model.safetensors has changed" in cli("checkpoints", "--verify", "out", code=1).out
    assert "verified" in cli("checkpoints", "out/checkpoint-1", "--verify").out
    assert "is damaged" in cli("export", "--ckpt_dir", "out/checkpoint-4", "--merge_lora", code=2).err
    assert "no such folder" in cli("checkpoints", "gone", code=2).err


def test_a_run_of_format_1_opens(cli, tmp_path):
    """The fixture is never made again: every release must open it as it is."""
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True)
    expected = load_file("expected.safetensors")

    assert "verified" in cli("checkpoints", "run", "--verify").out
    cli("export", "--ckpt_dir", "run", "--model", "base", "--merge_lora", "--output_dir", "merged")
    cli("infer", "--ckpt_dir", "run", "--model", "base", "--prompt", "sky?", "--max_new_tokens", 2)
    resumed = cli("sft", "--config", "run.yaml", "--model", "base", *AUTO)

    assert "at step 3 of 6" in resumed.err
    # Not bit for bit: another machine sums in another order.
    torch.testing.assert_close(load_file("run/checkpoint-6/adapter_model.safetensors"), expected, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_a_retry_finds_a_run_without_optimizer_state_finished_and_its_best_damaged(sft, dataset, tmp_path):
    flags = [*AUTO, "--save_only_model", "--val_dataset", dataset, "--save_steps", 1, "--greater_is_better", "true"]
    flags += ["--allow_val_overlap"]
    sft(*flags)
    runs.damage(Path("out/checkpoint-1/adapter_model.safetensors"), "truncated")

    again = sft(*flags)

    assert "is damaged" in again.err
    assert "Best" not in again.out
    assert "is damaged" in sft(*flags, "--load_best_model_at_end", code=1).err
    assert "no optimizer state" in sft(*flags, "--max_steps", 9, code=2).err
    assert "at every retry" in sft(*flags, "--resume_only_model", code=2).err
    fewer = tiny.write_rows(tmp_path / "fewer.jsonl", tiny.colour_rows()[:3])
    assert "validation rows differ" in sft(*flags, "--val_dataset", fewer, code=2).err


def test_an_additional_file_that_cannot_be_read_costs_no_checkpoint(model_folder, dataset, sft):
    Path("assets").mkdir()
    Path("assets/link").symlink_to("../target")
    assert "assets/link cannot be read" in sft("--additional_saved_files", "assets", code=2).err
    Path("target").write_text("x")
    Path("README.md").write_text("mine")
    words = ["--model", model_folder, "--dataset", dataset, "--output_dir", "out", "--additional_saved_files"]

    sft_main([*map(str, words), "assets", "README.md"], callbacks=[runs.At({1: Path("target").unlink})])

    assert Path("out/checkpoint-2/README.md").read_text() == "mine"


@pytest.mark.parametrize(
    "shape",
    [
        {"r": 3, "lora_alpha": 5.0, "use_rslora": True, "modules_to_save": ["norm"]},
        {"r": 2, "use_dora": True, "layers_to_transform": 0},
    ],
)
def test_a_warm_start_takes_the_shape_of_another_tools_adapter(sft, model_folder, shape):
    base = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM", **shape)
    (adapted := get_peft_model(base, config)).save_pretrained("foreign")

    assert f"{adapted.get_nb_trainable_parameters()[0]:,} of" in sft("--adapters", "foreign", "--dry_run").out
    assert "There is no folder foriegn to start from" in sft("--adapters", "foriegn", code=2).err
    sft("--adapters", "foreign", "--max_steps", 1, "--learning_rate", 0)

    before, after = (load_file(f"{it}/adapter_model.safetensors") for it in ("foreign", "out/checkpoint-1"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    saved = LoraConfig.from_pretrained("out/checkpoint-1")
    assert {name: getattr(saved, name) for name in shape} == shape


@pytest.mark.parametrize("init", ["pissa", "olora"])
def test_an_adapter_that_changed_its_base_trains_on_only_merged(sft, cli, model_folder, init):
    """Its matrices would otherwise go on the base as stored, which is another model."""
    base = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    adapted = get_peft_model(base, LoraConfig(target_modules=["q_proj"], init_lora_weights=init, task_type="CAUSAL_LM"))
    adapted.save_pretrained("foreign")

    assert "Merge it with ftswift export" in sft("--adapters", "foreign", code=2).err
    cli("export", "--ckpt_dir", "foreign", "--merge_lora", "true", "--output_dir", "merged")

    merged, ids = transformers.AutoModelForCausalLM.from_pretrained("merged"), torch.tensor([[0, 5, 6, 9]])
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits, rtol=0, atol=1e-4)
