"""`ftswift sft`, on tiny models."""

import json
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import transformers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tiny
from ftswift import SftArguments, sft_main

LOGGED = {"global_step", "loss", "acc", "grad_norm", "learning_rate", "memory(GiB)", "train_speed(iter/s)", "tokens/s"}


def log(key="loss", run="out"):
    return [entry for entry in tiny.read_lines(Path(run, "logging.jsonl").read_text()) if key in entry]


def losses(run="out"):
    return [entry["loss"] for entry in log(run=run)]


def checkpoints(run="out"):
    return sorted(int(path.name.split("-")[1]) for path in Path(run).glob("checkpoint-*[0-9]"))


def test_a_run_shows_a_screenful_and_leaves_logs_a_curve_and_checkpoints(sft):
    finished = sft("--batch_size", 2, "--save_steps", 5)

    assert [entry["global_step"] for entry in log()] == [1, 5, 10, 12]
    assert all(entry.keys() >= LOGGED for entry in log())
    assert checkpoints() == [10, 12]
    assert Path("out/images/loss.png").read_bytes().startswith(b"\x89PNG")
    (events,) = Path("out/runs").iterdir()
    board = EventAccumulator(str(events)).Reload()
    assert [point.value for point in board.Scalars("train/loss")] == pytest.approx(losses())
    assert {"train/acc", "train/tokens/s", "train/memory(GiB)"} <= set(board.Tags()["scalars"])
    for shown in ("[[blue<|im_end|>]]", "24 rows; tokens a row", "Trainable: ", "Tuned path: on", " left"):
        assert shown in finished.err
    assert len(finished.err.splitlines()) < 20
    assert "ftswift export --ckpt_dir out --merge_lora true" in finished.out


def test_defaults_and_flags_reach_the_trainer(model_folder, dataset, tmp_path, monkeypatch):
    class Spy(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            self.args, self.lora = args, model.peft_config["default"]

    monkeypatch.chdir(tmp_path)
    spy = Spy()
    flags = {"lora_target_modules": ["q_proj"], "dataloader_num_workers": 1, "dataloader_prefetch_factor": 3}

    result = sft_main(SftArguments(model=model_folder, dataset=dataset, **flags), callbacks=[spy])

    args = spy.args
    assert (args.learning_rate, args.adam_beta2, args.weight_decay, args.warmup_steps) == (1e-4, 0.95, 0.1, 0.05)
    assert (args.lr_scheduler_type, args.train_batch_size, args.dataloader_prefetch_factor) == ("cosine", 16, 3)
    assert (spy.lora.r, spy.lora.lora_alpha, spy.lora.target_modules) == (8, 32, {"q_proj"})
    assert Path(result["last_model_checkpoint"]).match(f"output/{model_folder.name}/v0-*/checkpoint-2")


@pytest.mark.slow
@pytest.mark.parametrize("tuner", ["lora", "full"])
def test_the_losses_of_a_run_do_not_depend_on_its_micro_batches_or_path(sft, tuner):
    common = ["--sft_type", tuner, "--logging_steps", 1, "--learning_rate", 3e-3, "--num_train_epochs", 2]
    sft(*common, "--batch_size", 10, "--fast_path", "false", "--output_dir", "plain")

    for index, setup in enumerate(
        ["--batch_size 10", "--batch_size 5 --gradient_accumulation_steps 2", "--batch_size 10 --token_budget 16"]
    ):
        sft(*common, *setup.split(), "--output_dir", index)
        assert losses(str(index)) == pytest.approx(losses("plain"), rel=1e-4)
    assert len(losses("plain")) == 6


@pytest.mark.slow
def test_row_order_flags(model_folder, dataset, tmp_path):
    class Order(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, train_dataloader, **_):
            self.lengths = [length for batch in train_dataloader for length in batch["attention_mask"].sum(1).tolist()]

    def lengths(name, **flags):
        arguments = SftArguments(model=model_folder, dataset=dataset, output_dir=tmp_path / name, batch_size=2, **flags)
        sft_main(arguments, callbacks=[order := Order()])
        return order.lengths

    in_file = [len(ids) for ids in tiny.tokenizer().apply_chat_template(tiny.colour_rows())["input_ids"]]
    assert lengths("a", train_sampler_random=False, max_steps=1) == in_file
    assert lengths("b", max_steps=1) != in_file
    grouped = lengths("c", group_by_length=True, max_steps=1)
    assert (grouped[0], sorted(grouped)) == (max(in_file), sorted(in_file))
    assert sum(earlier < later for earlier, later in pairwise(grouped)) <= 4  # once for each sorted stretch


def test_each_validation_file_gets_its_own_loss(sft, model_folder, tmp_path):
    files = {"near": tiny.colour_rows()[:5], "far": [tiny.chat("Why?", "Because it is so, and always was.")]}
    for name, rows in files.items():
        tiny.write_rows(tmp_path / f"{name}.jsonl", rows)

    validating = ["--val_dataset", "near.jsonl", "far.jsonl", "--allow_val_overlap"]
    sft(*validating, "--learning_rate", 0, "--early_stopping_patience", 1)

    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(model_folder), tiny.tokenizer()

    def loss(conversations):
        rows = []
        for row in conversations:
            ids = tokenizer.apply_chat_template(row)["input_ids"]
            start = len(tokenizer.apply_chat_template(row[:-1], add_generation_prompt=True)["input_ids"])
            rows.append({"input_ids": ids, "labels": [-100] * start + ids[start:-1] + [-100]})
        return pytest.approx(model(**tiny.padded(rows)).loss.item(), rel=1e-5)

    assert log("eval_near_loss")[0]["eval_near_loss"] == loss(files["near"])
    assert log("eval_far_loss")[0]["eval_far_loss"] == loss(files["far"])
    assert log("eval_loss")[0]["eval_loss"] == loss(files["near"] + files["far"])


def test_early_stopping_saves_the_last_step_and_a_moved_run_still_knows_its_best(sft, cli):
    flags = "--dataset_test_ratio 0.25 --batch_size 1 --learning_rate 0 --eval_steps 2 --early_stopping_patience 2"
    sft(*flags.split())
    shutil.move("out", "moved")

    answered = cli("infer", "--ckpt_dir", "moved", "--load_dataset_config", "--max_new_tokens", 2)

    assert checkpoints("moved") == [2, 6]
    assert "moved/checkpoint-2" in answered.err
    held_out = tiny.read_lines(Path("moved/val_dataset.jsonl").read_text())
    assert [row["messages"] for row in tiny.read_lines(answered.out)] == [row["messages"][:-1] for row in held_out]
    assert len(held_out) == 4


@pytest.mark.parametrize("strategy", ["no", "epoch"])
@pytest.mark.slow
def test_the_last_step_is_saved_under_any_strategy(sft, strategy):
    sft("--save_strategy", strategy, "--batch_size", 2, "--max_steps", 3)

    assert checkpoints() == [3]


def test_dropping_the_last_batch_spares_validation(sft):
    sft("--dataset_test_ratio", 0.1, "--batch_size", 4, "--dataloader_drop_last")

    assert [entry["global_step"] for entry in log("eval_loss")] == [5]


@pytest.mark.slow
@pytest.mark.parametrize(("accumulation", "steps"), [(2, 4), (3, 4), (5, 2)])
def test_both_paths_and_the_plan_drop_the_same_last_batch(accumulation, steps, sft):
    flags = ["--batch_size", 5, "--gradient_accumulation_steps", accumulation, "--dataloader_drop_last"]
    flags += ["--num_train_epochs", 2, "--logging_steps", 1, "--overwrite_output_dir"]
    sft(*flags, "--fast_path", "false")
    plain = losses()

    sft(*flags)

    assert len(plain) == steps
    assert losses() == pytest.approx(plain, rel=1e-4)
    assert f" {steps} of {5 * accumulation} rows" in sft(*flags, "--dry_run").out


def test_a_models_folder_is_refused_as_the_output(sft, model_folder):
    assert "holds a model's config" in sft("--output_dir", model_folder, code=2).err


def test_a_state_space_model_trains_with_the_default_adapter(sft, tmp_path):
    assert "Packing is off" in sft("--model", tiny.save(tmp_path / "mamba", "mamba")).err


@pytest.mark.slow
def test_a_run_is_replaced_only_on_request_and_other_files_stay(sft):
    sft()
    kept = [Path("out/notes.txt"), Path("out/checkpoint-2-merged/config.json"), Path("out/images/mine.png")]
    for path in kept:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")

    assert "already holds a run" in sft(code=2).err
    sft("--overwrite_output_dir", "--max_length", 3, code=2)
    assert checkpoints() == [2]
    sft("--overwrite_output_dir", "--max_steps", 1)

    assert checkpoints() == [1]
    assert len(log()) == 1
    assert all(path.read_text() == "mine" for path in kept)


def test_overwriting_never_deletes_what_the_run_reads(sft):
    sft("--dataset_test_ratio", 0.2)

    refused = sft("--overwrite_output_dir", "--val_dataset", "out/val_dataset.jsonl", code=2)

    assert "would delete out/val_dataset.jsonl" in refused.err


def test_rows_that_are_dropped_are_counted_in_the_log(sft):
    lengths = [len(ids) for ids in tiny.tokenizer().apply_chat_template(tiny.colour_rows())["input_ids"]]
    limit = sorted(lengths)[12]

    dropped = sum(length > limit for length in lengths)

    assert f"{dropped} dropped as too long" in sft("--max_length", limit).err
    assert f"longer than `max_length`: {dropped}." in Path("out/README.md").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dataset dta/train.jsonl", "dta/train.jsonl: no such file"),
        ("--dataset empty.jsonl", "empty.jsonl is empty"),
        ("--dataset .", "empty.jsonl is empty"),
        ("--model ./models/none", "is not a folder"),
        ("--model .", "has no config.json"),
        ("--lora_rnak 4", "Did you mean --lora_rank?"),
        ("--max_length 8", "No label is left"),
        ("--max_length 8 --truncation_strategy right", "No label is left"),
        ("--lora_target_modules q_proj v_porj", "no 'v_porj'"),
        ("--output_dir s3://bucket/run", "not a local path"),
        ("--output_dir empty.jsonl/run", "is not a folder"),
        ("--lr_scheduler_type cosin", "cosin"),
        ("--lr_scheduler_type cosine_with_min_lr", "min_lr"),
        ("--optim adam9", "adam9"),
        ("--report_to nothing", "no such tracker"),
        ("--attn_impl quick", "quick"),
        ("--attn_impl flex_attention", "cannot train on a CPU"),
        ("--device_map cuda:7", "does not have"),
        ("--dtype fp16", "cannot train on a CPU"),
        ("--dataset_test_ratio 0.2 --metric_for_best_model bleu", "choose from loss, acc"),
        ("--resume_from_checkpoint gone", "no such folder"),
    ],
)
def test_bad_input_gets_one_line_exit_2_and_no_folder(sft, flags, message, tmp_path):
    (tmp_path / "empty.jsonl").write_text("\n")

    finished = sft(*flags.split(), code=2)

    (line,) = finished.err.splitlines()
    assert line.startswith("error: ")
    assert message in line
    assert [path.name for path in tmp_path.iterdir()] == ["empty.jsonl"]


def test_a_diverging_run_stops_with_advice(sft):
    stopped = sft("--sft_type", "full", "--learning_rate", 1e30, "--batch_size", 2, code=1)

    assert "Lower --learning_rate" in stopped.err.splitlines()[-1]


def test_remote_code_runs_only_on_request(sft, model_folder, tmp_path):
    custom = shutil.copytree(model_folder, tmp_path / "custom")
    config = json.loads((custom / "config.json").read_text())
    config |= {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    (custom / "config.json").write_text(json.dumps(config))
    (custom / "mine.py").write_text("raise SystemExit('the code ran')")

    assert "add --trust_remote_code" in sft("--model", custom, code=2).err


def test_chat_markers_that_the_model_never_trained_are_named(sft, tmp_path):
    model = tiny.model("llama")
    model.lm_head.weight.data[[2, 5, 6]] = torch.randn(32)
    model.save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")

    assert "never trained <|im_end|>" in sft("--model", "base").err
    assert "never trained" not in sft("--model", "base", "--sft_type", "full", "--output_dir", "full").err
