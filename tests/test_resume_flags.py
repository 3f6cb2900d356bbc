"""A resume takes from the run's record what it is not given, and a warm start is safe to repeat."""

import json
import shutil
from pathlib import Path

import pytest

import runs
import tiny
from ftswift import InputError, SftArguments, sft_main

pytestmark = pytest.mark.slow

AUTO = ["--resume_from_checkpoint", "auto"]


def killed_at(step, *words):
    with pytest.raises(runs.Killed):
        sft_main(list(map(str, words)), callbacks=[runs.KillAt(step)])


def weights(checkpoint):
    return Path(checkpoint, "adapter_model.safetensors").read_bytes()


@pytest.fixture
def inputs(model_folder, dataset, cli):
    return ["--model", model_folder, "--dataset", dataset]


@pytest.fixture(scope="module")
def first_run(model_folder, dataset, tmp_path_factory):
    """Its best checkpoint is that of step 1, since the loss should rise, and its last that of step 4."""
    run = tmp_path_factory.mktemp("first")
    words = ["--model", model_folder, "--dataset", dataset, "--output_dir", run, "--dataset_test_ratio", 0.2]
    words += ["--max_steps", 4, "--save_steps", 1, "--learning_rate", 0.01, "--greater_is_better", "true"]
    result = sft_main([*map(str, words), "--warmup_ratio", "0"])
    assert Path(result["best_model_checkpoint"]).name == "checkpoint-1"
    return run


@pytest.fixture
def parent(first_run, cli):
    return shutil.copytree(first_run, Path("parent"))


@pytest.mark.parametrize("repeats_inputs", [True, False])
def test_a_retry_that_leaves_out_flags_is_the_same_run(cli, inputs, repeats_inputs):
    flags = ["--num_train_epochs", 3, "--save_steps", 2, "--lora_dropout", 0.1, "--lr_scheduler_type", "linear"]
    cli("sft", *inputs, *flags, "--output_dir", "whole")
    killed_at(2, *inputs, *flags, "--output_dir", "out")

    retried = cli("sft", *inputs * repeats_inputs, "--output_dir", "out", *AUTO)

    assert "at step 2 of 6" in retried.err and "--num_train_epochs" in retried.err
    assert weights("out/checkpoint-6") == weights("whole/checkpoint-6")


def test_a_given_flag_replaces_the_runs_own_and_its_rival(sft):
    sft("--max_steps", 1, "--warmup_steps", 0)

    assert "at step 1 of 4" in sft(*AUTO, "--num_train_epochs", 2, "--warmup_ratio", 0.5).err


def test_a_changed_loss_is_named(sft):
    sft("--max_steps", 1, "--label_smoothing_factor", 0.1)

    said = sft(*AUTO, "--max_steps", 2, "--label_smoothing_factor", 0.2, "--neftune_noise_alpha", 5).err

    assert "--label_smoothing_factor is 0.2, and was 0.1" in said
    assert "--neftune_noise_alpha is 5, and was unset" in said


def test_a_changed_loss_is_named_in_a_users_own_trainer(tmp_path, caplog):
    runs.killed_at(3, tmp_path)

    runs.trained(tmp_path, resume="auto", label_smoothing_factor=0.1, neftune_noise_alpha=5.0)

    assert "label_smoothing_factor is 0.1, and was 0.0" in caplog.text
    assert "neftune_noise_alpha is 5.0, and was None" in caplog.text


def test_rows_from_python_must_be_given_again(model_folder, cli):
    rows = [{"messages": row} for row in tiny.colour_rows()]
    sft_main(SftArguments(model=model_folder, dataset=rows, output_dir="out", max_steps=1))
    again = {"output_dir": "out", "resume_from_checkpoint": "auto", "max_steps": 2}

    with pytest.raises(InputError, match="give them again"):
        sft_main(SftArguments(**again))
    assert sft_main(SftArguments(dataset=rows, **again))["global_step"] == 2


def test_a_warm_start_takes_the_model_that_the_runs_name_means_elsewhere(sft, cli, parent):
    sft("--resume_from_checkpoint", parent, "--resume_only_model", "--learning_rate", 0, "--max_steps", 1)

    assert weights("out/checkpoint-1") == weights("parent/checkpoint-1") != weights("parent/checkpoint-4")
    assert "parent/checkpoint-1" in cli("infer", "--ckpt_dir", parent, "--prompt", "a", "--max_new_tokens", 1).err
    resumed = sft(*AUTO, "--output_dir", parent, "--max_steps", 5)
    assert "Resuming from parent/checkpoint-4" in resumed.err
    assert "ftswift eval --ckpt_dir parent" in resumed.out


@pytest.mark.parametrize("folder", ["out", "parent"])
@pytest.mark.parametrize("retry", ["auto", "the same command"])
def test_a_killed_warm_start_goes_on_from_its_parent_and_then_from_its_own_saves(cli, inputs, parent, folder, retry):
    warm = [*inputs, "--resume_from_checkpoint", parent, "--resume_only_model"]
    warm += ["--max_steps", 6, "--save_steps", 3, "--learning_rate", 0.02]
    cli("sft", *warm, "--output_dir", "whole")
    again = [*([*inputs, *AUTO] if retry == "auto" else warm), "--output_dir", folder]

    killed_at(1, *warm, "--output_dir", folder)
    killed_at(4, *again)
    resumed = cli("sft", *again)

    assert "at step 3 of 6" in resumed.err
    assert weights(f"{folder}/checkpoint-6") == weights("whole/checkpoint-6")
    before = runs.contents(folder)
    assert "nothing is left to resume" in cli("sft", *again).err
    assert runs.contents(folder) == before


def test_a_warm_start_whose_parent_is_gone_does_not_train_from_the_bare_base(sft, inputs, parent):
    killed_at(1, *inputs, "--resume_from_checkpoint", parent, "--resume_only_model", "--output_dir", "out")
    shutil.rmtree(parent)

    assert "which is gone" in sft(*AUTO, code=2).err


def test_a_warm_start_takes_the_adapters_shape_and_template_but_not_the_runs_length(sft, cli, dataset):
    sft("--max_steps", 1, "--lora_rank", 2, "--template_type", "default")

    cli("sft", "--dataset", dataset, "--resume_from_checkpoint", "out", "--resume_only_model", "--output_dir", "next")

    record = json.loads(Path("next/checkpoint-2/sft_args.json").read_text())
    assert (record["lora_rank"], record["ftswift"]["template_type"]) == (2, "default")
    assert record["ftswift"]["parent"] == str(Path("out/checkpoint-1").resolve())


def test_a_retry_starts_as_many_ranks_as_the_run_had(sft, cli):
    sft("--nproc_per_node", 2, "--batch_size", 4, "--max_steps", 1, "--report_to", "none")

    cli("sft", "--output_dir", "out", *AUTO, "--max_steps", 2)

    assert json.loads(Path("out/checkpoint-2/sft_args.json").read_text())["ftswift"]["devices"] == 2


@pytest.mark.parametrize("request_", ["hf:me/x", "pulled"])
def test_a_record_from_a_hub_chooses_no_push_and_no_import(request_, sft, cli, hubs):
    Path("theirs.py").write_text("score = lambda said, true: 1\n")
    scoring = ["--dataset_test_ratio", 0.2, "--predict_with_generate", "--max_new_tokens", 1]
    pushing = ["--push_to_hub", "--hub_model_id", "hf:me/x", "--push_hub_strategy", "checkpoint"]
    sft("--max_steps", 1, *scoring, "--eval_metrics", "exact_match", "theirs:score", *pushing)

    if request_ == "pulled":
        cli("hub", "sync", "hf:me/x", "pulled")
        (request_,) = Path("pulled").glob("*checkpoint*")
    sft("--output_dir", "mine", "--resume_from_checkpoint", request_, "--max_steps", 2)

    record = json.loads(Path("mine/checkpoint-2/sft_args.json").read_text())
    assert (record["dataset_test_ratio"], record["push_to_hub"], record["eval_metrics"]) == (
        0.2,
        False,
        ["exact_match"],
    )
