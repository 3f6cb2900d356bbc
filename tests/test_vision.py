"""Vision-language training, answers and export, against plain transformers."""

import json
import shutil
from dataclasses import replace
from datetime import datetime
from functools import cache
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import engine_runs
import ranks
import runs
import tiny
import tiny_vlm
from ftswift import InferArguments, InputError, SftArguments, SwiftOptions, Trainer, infer_main, sft_main
from ftswift.arguments.data import LabelOptions, LengthOptions, ReaderOptions
from ftswift.arguments.inference import SamplingOptions
from ftswift.arguments.model import ModelSourceOptions
from ftswift.data.collation import PaddingCollator
from ftswift.data.conversation_reader import ConversationReader
from ftswift.data.dataset_splits import read_datasets
from ftswift.data.preprocessor import load_preprocessor
from ftswift.data.templates.label_masking import ExampleBuilder
from ftswift.fast.batching import TokenLimits
from ftswift.fast.tuned_model import Optimizations, TunedModel
from ftswift.generation.generator import Generator
from ftswift.models.source import locate_model
from ftswift.run.data_setup import load_data
from ftswift.run.vision_setup import configure_vision_training
from ftswift_backends.choice import Engine

pytestmark = pytest.mark.slow

FAMILIES = ("llava", "idefics3", "qwen2_vl", "blip-2")
PROJECTORS = {"llava": "multi_modal_projector", "idefics3": "connector", "qwen2_vl": "merger"}
PROJECTORS["blip-2"] = "language_projection"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return cache(lambda kind: tiny_vlm.save(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny_vlm.write_rows(tmp_path_factory.mktemp("pictures"))


def train(model, data, out, *flags, callbacks=(), rows=6):
    words = ["--model", model, "--dataset", data, "--output_dir", out, "--report_to", "none", "--logging_steps", 1]
    words += ["--batch_size", 1, "--gradient_accumulation_steps", rows, "--learning_rate", 0.02, "--warmup_ratio", 0]
    return sft_main([str(word) for word in (*words, *flags)], callbacks=callbacks)


class Watcher(tiny.StepRecorder):
    """Makes every gradient non-zero, and notes what the head and the tower's last layer give out."""

    def on_train_begin(self, args, state, control, model, **_):
        self.logit_rows, self.tower_graphs = [], []
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.data.normal_(std=0.05)
        model.get_output_embeddings().register_forward_hook(
            lambda _, __, logits: self.logit_rows.append(logits.shape[:-1].numel())
        )
        mlps = [m for name, m in model.named_modules() if "vis" in name and name.endswith("1.mlp")]
        mlps[-1].register_forward_hook(lambda _, __, output: self.tower_graphs.append(output.requires_grad))


SETUPS = {
    "lora": [],
    "lora, recomputed": ["--gradient_checkpointing", "--token_budget", 70, "--mm_projector_lr", 0],
    "all weights": ["--sft_type", "full", "--freeze_vit", "false", "--token_budget", 70],
    "plain path": ["--sft_type", "full", "--fast_path", "false"],
}


CASES = [(kind, setup) for kind in FAMILIES for setup in list(SETUPS)[1:3]]
CASES += [("idefics3", "lora"), ("qwen2_vl", "lora"), ("llava", "plain path"), ("qwen2_5_vl", "all weights")]


@pytest.mark.parametrize(("kind", "setup"), CASES)
def test_loss_and_gradients_equal_plain_transformers(models, data, tmp_path, caplog, kind, setup):
    watcher = Watcher()
    with caplog.at_level("INFO", "ftswift"):
        flags = [*SETUPS[setup], "--learning_rate", 0, "--max_grad_norm", 0]
        result = train(models(kind), data, tmp_path, *flags, callbacks=[watcher])

    plain, (gradients,) = tiny_vlm.load(models(kind)), watcher.gradients
    if "lora" in setup:
        plain = peft.PeftModel.from_pretrained(plain, result["last_model_checkpoint"], is_trainable=True)
    else:
        for name, weight in plain.named_parameters():
            weight.requires_grad_(name in gradients)
    tiny.assert_same_step((result["log_history"][0]["loss"], gradients), tiny_vlm.plain_step(plain, kind, data))

    in_tower = [name for name in gradients if "vis" in name and "merger" not in name]
    assert bool(in_tower) == any(watcher.tower_graphs) == (setup == "all weights") and watcher.tower_graphs
    assert any(PROJECTORS.get(kind, "merger") in name for name in gradients) == (setup != "lora")
    if setup != "plain path":
        assert "Tuned path: on (no padding, shared prefixes, label-only logits" in caplog.text
        assert sum(watcher.logit_rows) < 40


@pytest.mark.parametrize("kind", tiny_vlm.KINDS)
def test_batched_answers_equal_those_of_transformers_one_at_a_time(models, data, kind):
    plain, tokenizer, expected = tiny_vlm.load(models(kind)), tiny_vlm.processor(kind).tokenizer, []
    for row in tiny.read_lines(data.read_text()):
        inputs = tiny_vlm.plain_inputs(kind, row, data.parent, as_question=True)
        written = plain.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        expected.append(tokenizer.decode(written, skip_special_tokens=True).strip())

    for size in (1, 4):
        asked = InferArguments(model=models(kind), val_dataset=[data], max_new_tokens=6, max_batch_size=size)
        assert [row["response"] for row in infer_main(asked)] == expected
    assert expected[1] != expected[2]  # which only their pixels tell apart


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_blank_image_changes_neither_a_padded_step_nor_an_answer(models, data, kind):
    text = load_preprocessor(locate_model(ModelSourceOptions(model=str(models(kind)))), "auto", date=datetime.now())
    blanked = replace(text, encoder=replace(text.encoder, vision=replace(text.vision, always_run_vision=True)))
    rows, model = (
        list(read_datasets([str(data)], ConversationReader(ReaderOptions()), seed=0)),
        tiny_vlm.load(models(kind)),
    )
    expected = tiny_vlm.plain_step(model, kind, data)

    model.zero_grad()
    examples = ExampleBuilder(text.encoder, LengthOptions(), LabelOptions()).build(rows).examples
    tuned = TunedModel(model, Optimizations(label_logits=True), vision=blanked.vision)
    parts = tuned.split(PaddingCollator(2, text.vision)(examples), TokenLimits(100, 800))
    loss = sum(tuned(part).total for part in parts) / sum(len(part.targets) for part in parts)
    loss.backward()
    tiny.assert_same_step((loss.item(), tiny.gradients(model)), expected)
    assert all("pixel_values" in part.inputs for part in parts)
    assert any(set(part.label_rows.tolist()) <= {0, 4} for part in parts)

    questions = [replace(row, messages=row.messages[:-1]) for row in rows if not row.images]
    sampling = SamplingOptions(max_new_tokens=6)
    assert len({tuple(Generator(model, each, sampling, None).generate(questions)) for each in (text, blanked)}) == 1


def test_a_projector_is_pushed_with_a_card_that_loads_it(models, data, hubs, tmp_path):
    pushing = ["--push_to_hub", "--hub_model_id", "hf:me/x", "--use_im_start_end"]
    train(models("llava"), data, tmp_path, "--tune_mm_mlp_adapter", *pushing)

    files, checkpoint = hubs.hf.repo("me/x").files(), tmp_path / "checkpoint-1"
    assert files["mm_projector.bin"] == (checkpoint / "mm_projector.bin").read_bytes()
    snippet, names = files["README.md"].decode().split("```python")[1].partition("```")[0], {}
    exec(snippet.replace("me/x", str(checkpoint)).replace("BASE_MODEL_FOLDER", str(models("llava"))), names)
    loaded = names["model"].state_dict()[
        "base_model.model.model.multi_modal_projector.modules_to_save.default.linear_1.bias"
    ]
    assert loaded.equal(torch.load(checkpoint / "mm_projector.bin")["model.mm_projector.0.bias"])
    assert names["processor"].image_token == "<image>"


def test_xla_is_refused_by_name_unless_the_rows_are_text(models, data, dataset):
    text = load_preprocessor(locate_model(ModelSourceOptions(model=str(models("llava")))), "auto", date=datetime.now())

    def on_xla(rows):
        args = SftArguments(model="m", dataset=[rows])
        return configure_vision_training(text, args, Engine(kind="xla"), load_data(args))

    with pytest.raises(InputError, match="cannot run on XLA"):
        on_xla(data)
    assert on_xla(dataset).vision is None


@pytest.mark.parametrize("kind", ["llava", "qwen2_vl", "blip-2"])
def test_two_stages_resume_and_merge_with_the_processor(models, data, cli, kind):
    first = ["--tune_mm_mlp_adapter", "--use_im_start_end", "--max_pixels", 200, "--max_steps", 4, "--save_steps", 1]
    train(models(kind), data, "one", *first, rows=2)
    train(models(kind), data, "again", *first, "--resume_from_checkpoint", "one/checkpoint-3", rows=2)
    assert runs.steps("one") == [3, 4]
    engine_runs.assert_same_weights("again/checkpoint-4", "one/checkpoint-4")
    saved, stored = engine_runs.weights("one/checkpoint-4"), torch.load("one/checkpoint-4/mm_projector.bin")
    assert all(PROJECTORS[kind] in name or name.endswith("tokens_delta") for name in saved)
    assert stored.pop("model.embed_tokens.weight").shape == (2, 32)
    assert kind != "llava" or set(stored) == {f"model.mm_projector.{n}.{p}" for n in "02" for p in ("weight", "bias")}

    second = ["--pretrain_mm_mlp_adapter", "one", "--use_im_start_end", "--max_pixels", 200, "--max_steps", 2]
    train(models(kind), data, "two", *second, "--mm_projector_lr", 0, "--dataloader_num_workers", 1)
    carried = engine_runs.weights("two/checkpoint-2")
    assert all(carried[name].equal(tensor) for name, tensor in saved.items() if PROJECTORS[kind] in name)

    for run in ("one", "two"):
        assert "Verified" in cli("export", "--ckpt_dir", run, "--merge_lora", "--output_dir", f"{run}-merged").err
    asking = ["--val_dataset", data, "--max_new_tokens", 5]
    whole = tiny.read_lines(cli("infer", "--model", "two-merged", *asking).out)
    adapted = tiny.read_lines(cli("infer", "--ckpt_dir", "two", *asking).out)
    assert whole == [row | {"loss": pytest.approx(row["loss"], rel=1e-4)} for row in adapted]
    merged = tiny_vlm.load("one-merged").state_dict()
    trained = {name.removeprefix("base_model.model."): t for name, t in saved.items() if PROJECTORS[kind] in name}
    base = tiny_vlm.load(models(kind)).state_dict()
    assert all(merged[name].equal(tensor) and not base[name].equal(tensor) for name, tensor in trained.items())


def test_ms_swifts_max_pixels_variable_is_one_of_its_defaults(models, model_folder, dataset, cli, monkeypatch):
    monkeypatch.setenv("MAX_PIXELS", "100")
    tiny_vlm.noise(0, (90, 90)).save("big.png")
    Path("big.jsonl").write_text(json.dumps({"image": "big.png", "query": "?", "response": "red"}))
    flags = ["--max_steps", 1, "--report_to", "none", "--defaults", "ms-swift"]

    cli("sft", "--model", model_folder, "--dataset", dataset, "--output_dir", "text", *flags)
    log = cli("sft", "--model", models("qwen2_vl"), "--dataset", "big.jsonl", "--output_dir", "run", *flags).err

    assert "Not read" not in log
    assert json.loads(Path("run/sft_args.json").read_text())["ftswift"]["images"]["max_pixels"] == 100
    assert "Not read: MAX_PIXELS." in cli("data", "big.jsonl", "--model", models("qwen2_vl")).err


@pytest.mark.parametrize(("kind", "tokens"), [("idefics3", (20, 1)), ("qwen2_vl", (25, 1))])
def test_max_pixels_bounds_an_image_in_training_in_answers_and_after_export(models, cli, kind, tokens):
    tiny_vlm.noise(0, (90, 90)).save("big.png")
    Path("big.jsonl").write_text(json.dumps({"image": "big.png", "query": "?", "response": "red"}))
    token = tiny_vlm.processor(kind).image_token_id
    for flags, count in zip(([], ["--max_pixels", 100]), tokens, strict=True):
        shown = cli("data", "big.jsonl", "--model", models(kind), "--tokens", *flags).out
        assert json.loads(shown)["input_ids"].count(token) == count

    train(models(kind), "big.jsonl", "run", "--max_pixels", 100)
    asking = ["--prompt", "?", "--images", "big.png", "--max_new_tokens", 8]
    answers = [cli("infer", "--ckpt_dir", "run", *asking, *more).out for more in ([], ["--max_pixels", 100])]
    assert answers[0] == answers[1] != cli("infer", "--ckpt_dir", "run", *asking, "--max_pixels", 9999).out
    cli("export", "--ckpt_dir", "run", "--merge_lora", "--output_dir", "merged")
    if kind == "idefics3":
        stock = transformers.AutoProcessor.from_pretrained("merged")
        assert stock(text="<image>", images=[tiny_vlm.noise(0, (90, 90))])["input_ids"][0].count(token) == 1
    else:
        stock = transformers.AutoImageProcessor.from_pretrained("merged")
        assert stock([tiny_vlm.noise(0, (90, 90))])["image_grid_thw"].tolist() == [[1, 2, 2]]


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_keeps_each_image_whole_or_drops_it(models, data, cli, side):
    row = tiny.read_lines(data.read_text())[3]
    row["images"] = [str(data.with_name(name)) for name in row["images"]]
    Path("row.jsonl").write_text(json.dumps(row))
    made, seen = tiny_vlm.processor("qwen2_vl"), set()
    whole = tiny_vlm.plain_inputs("qwen2_vl", row, data.parent)
    sizes = dict(zip(row["images"], (whole["image_grid_thw"].prod(1) // 4).tolist(), strict=True))
    length = whole["input_ids"].shape[1]
    for limit in range(length - 24, length, 3) if side == "right" else range(14, length, 7):
        truncation = ["--max_length", limit, "--truncation_strategy", side, "--train_on", "all"]
        example = json.loads(cli("data", "row.jsonl", "--model", models("qwen2_vl"), "--tokens", *truncation).out)
        ids, images = example["input_ids"], example.get("images", [])
        assert len(ids) <= limit and made.image_token_id not in example["labels"]
        assert ids.count(made.image_token_id) == sum(sizes[image] for image in images)
        assert made.tokenizer.decode(ids).count("<|vision_") == 2 * len(images)
        assert images == (row["images"][: len(images)] if side == "right" else row["images"][3 - len(images) :])
        seen.add(len(images))
    assert len(seen) > 1


def test_what_does_not_fit_is_refused_before_the_weights_load(models, model_folder, data, dataset, cli):
    weightless = Path(shutil.copytree(models("llava"), "weightless"))
    (weightless / "model.safetensors").write_bytes(b"")
    mute = Path(shutil.copytree(weightless, "mute"))
    (mute / "chat_template.jinja").write_text(tiny_vlm.IN_PARTS.replace("IMAGE", ""))
    tiny.write_rows(Path("literal.jsonl"), [tiny.chat("What is an <image> tag?", "HTML")])
    for model, rows, flags, message in [
        (model_folder, data, [], "rows.jsonl, line 2: the row has an image, which this model cannot be given"),
        (model_folder, dataset, ["--max_pixels", 99], "--max_pixels has no effect"),
        (model_folder, dataset, ["--tune_mm_mlp_adapter"], "--tune_mm_mlp_adapter has no effect"),
        (mute, data, [], "line 2: the chat template shows 0 of the row's 1 image(s)"),
        (weightless, "literal.jsonl", [], "line 1: the row has 1 <image> mark(s) and 0 image(s)"),
        (weightless, data, ["--vit_lr", 0.1], "frozen vision tower"),
        (weightless, data, ["--tune_mm_mlp_adapter", "--lora_rank", 2], "--lora_rank has no effect"),
        (weightless, data, ["--pretrain_mm_mlp_adapter", "mute"], "there is no mute/mm_projector.bin"),
        (weightless, data, ["--save_eos_token", "<no>"], "not a special or added token"),
        (models("qwen2_vl"), data, ["--max_pixels", 9], "needs 64 for a single token"),
    ]:
        assert message in cli("sft", "--model", model, "--dataset", rows, "--output_dir", "out", *flags, code=2).err
    assert "--image: the image" in cli("infer", "--model", mute, "--prompt", "?", "--image", "no.png", code=2).err
    assert "line 2: the chat template shows 0" in cli("infer", "--model", mute, "--val_dataset", data, code=2).err


def test_a_stream_a_plain_template_and_four_bits_take_images(models, data, tmp_path):
    ordered = ["--train_sampler_random", "false", "--max_steps", 3, "--template_type", "default"]
    train(models("qwen2_vl"), data, tmp_path / "listed", *ordered, rows=2)
    train(models("qwen2_vl"), data, tmp_path / "streamed", *ordered, "--streaming", rows=2)
    engine_runs.assert_same_weights(tmp_path / "streamed/checkpoint-3", tmp_path / "listed/checkpoint-3")

    log = train(models("llava"), data, tmp_path / "quantized", "--quantization_bit", 4, "--max_steps", 3)["log_history"]
    assert log[2]["loss"] < log[0]["loss"]


def test_a_changed_image_stops_a_resume(models, tmp_path):
    data = tiny_vlm.write_rows(tmp_path)
    grouped = ["--group_by_modality_length", "--max_steps", 6, "--save_steps", 4]
    train(models("llava"), data, tmp_path / "run", *grouped, rows=2)
    resuming = [*grouped, "--resume_from_checkpoint", tmp_path / "run/checkpoint-4"]
    train(models("llava"), data, tmp_path / "same", *resuming, rows=2)
    engine_runs.assert_same_weights(tmp_path / "same/checkpoint-6", tmp_path / "run/checkpoint-6")

    tiny_vlm.noise(77).save(tmp_path / "0.png")
    with pytest.raises(InputError, match="training rows differ"):
        train(models("llava"), data, tmp_path / "changed", *resuming, rows=2)


def test_a_users_lengths_group_its_steps(tmp_path):
    class Rows(list):
        pass

    def steps(**options):
        seen = []

        def collate(batch):
            seen.append([rows.index(row) for row in batch])
            return tiny.padded(batch)

        strategy = "random" if options else "group_by_length"
        arguments = tiny.training_arguments(
            tmp_path, per_device_train_batch_size=4, num_train_epochs=2, train_sampling_strategy=strategy
        )
        Trainer(tiny.model("llama"), arguments, collate, rows, swift_options=SwiftOptions(**options)).train()
        return seen

    rows = Rows(tiny.token_rows(18))
    with pytest.raises(InputError, match="needs a data set with modality_lengths"):
        steps(group_by_modality_length=True)
    rows.modality_lengths, rows.lengths = [(n + 1) * (-1) ** n for n in range(18)], [1] * 17 + [99]
    seen = steps(group_by_modality_length=True)
    assert [len({row % 2 for row in step}) for step in seen] == [1, 1, 1, 1, 2] * 2 and seen[:5] != seen[5:]
    assert sorted(row for step in seen[:5] for row in step) == list(range(18))
    assert steps()[0][0] == 17


ENGINES = {
    "ddp-plain": ("qwen2_vl", [], ["--mm_projector_lr", 0.01, "--fast_path", "false"]),
    "fsdp": ("idefics3", ["--fsdp"], ["--token_budget", 70]),
    "zero3-frozen": ("qwen2_vl", ["--deepspeed", "zero3"], []),
    "zero3": ("llava", ["--deepspeed", "zero3"], ["--tune_mm_mlp_adapter"]),
}


def on_engines(folders, data, processes):
    """In the rows' own order, so that one rank has no image in the first step and in the last."""
    for name, (kind, engine, flags) in ENGINES.items():
        flags = [*flags, "--train_sampler_random", "false", "--val_dataset", data, "--eval_batch_size", 2]
        flags += ["--allow_val_overlap"]
        out, engine = (f"one-{name}", []) if processes == 1 else (name, engine)
        train(folders[kind], data, out, *flags, *engine, "--learning_rate", 0.003, rows=2 // processes)


def test_ranks_without_an_image_keep_step_and_match_one_process(models, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = {kind: models(kind) for kind in FAMILIES}
    on_engines(folders, data, 1)
    ranks.run(tmp_path / "job", on_engines, folders, data, 2, deepspeed=True)

    for name in ENGINES:
        engine_runs.assert_same_logs(name, f"one-{name}")
    gathered, alone = (torch.load(f"{run}/checkpoint-3/mm_projector.bin") for run in ("zero3", "one-zero3"))
    torch.testing.assert_close(gathered, alone, rtol=0, atol=1e-3)
    assert len(load_file("zero3/checkpoint-3/adapter_model.safetensors")) == len(gathered) == 4
