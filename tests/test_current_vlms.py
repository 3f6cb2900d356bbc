"""Today's vision-language architectures, against their own processors under plain transformers and PEFT."""

import json
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import current_vlms
import engine_runs
import tiny
import tiny_vlm
from current_vlms import stock_inputs, stock_step
from ftswift import InferArguments, infer_main
from ftswift.arguments.model import FreezeOptions
from ftswift.models.freezing import apply_freezing
from ftswift.models.vision.text_class import text_class_renaming
from test_vision import train

pytestmark = pytest.mark.slow

KINDS = [
    pytest.param(kind, marks=[] if kind in current_vlms.WITHOUT_TORCHVISION else [pytest.mark.torchvision])
    for kind in current_vlms.KINDS
]
ONE_STEP = ["--learning_rate", 0, "--max_grad_norm", 0, "--token_budget", 150]
# What the log says of each one's tuned path.
PADDED = "its linear_attention layers would mix rows"
PATHS = {"gemma3": "on (no padding in rows without images,", "qwen3_5": PADDED, "qwen3_5_moe": PADDED}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return cache(lambda kind, **text: current_vlms.save(tmp_path_factory.mktemp(kind), kind, **text))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny_vlm.write_rows(tmp_path_factory.mktemp("pictures"))


class Recorder(tiny.StepRecorder):
    def on_train_begin(self, args, state, control, model, **_):
        for name, weight in model.named_parameters():
            if "lora_B" in name:  # or every gradient of A is zero
                weight.data.normal_(std=0.05)


def stock_processor(folder, kind):
    has_all_parts = transformers.utils.is_torchvision_available() or "qwen" not in kind
    return transformers.AutoProcessor.from_pretrained(folder) if has_all_parts else current_vlms.processor(kind)


def assert_step_is_stock(folder, data, out, batches, *flags):
    """Returns the names of the weights that trained."""
    result = train(folder, data, out, *ONE_STEP, *flags, callbacks=[recorder := Recorder()], rows=len(batches))
    plain, (gradients,) = tiny_vlm.load(folder), recorder.gradients
    if "full" in flags:
        for name, weight in plain.named_parameters():
            weight.requires_grad_(name in gradients)
    else:
        plain = peft.PeftModel.from_pretrained(plain, result["last_model_checkpoint"], is_trainable=True)
    tiny.assert_same_step((result["log_history"][0]["loss"], gradients), stock_step(plain, batches))
    return list(gradients)


def parts(names):
    def part(name):
        if any(word in name for word in ("merger", "projector", "embed_vision", "image_newline")):
            return "aligner"
        return "audio" if "audio" in name else "tower" if "vis" in name else "language"

    return set(map(part, names))


@pytest.mark.parametrize("kind", KINDS)
def test_lora_on_images_equals_stock_peft_and_answers_and_merges(kind, models, data, cli, caplog):
    folder, rows = models(kind), tiny.read_lines(data.read_text())
    made = stock_processor(folder, kind)
    with caplog.at_level("INFO", "ftswift"):
        trained = assert_step_is_stock(folder, data, "run", [stock_inputs(made, row, data.parent) for row in rows])
    assert parts(trained) == {"language"}
    assert PATHS.get(kind, "on (no padding, shared prefixes") in caplog.text

    plain, expected = peft.PeftModel.from_pretrained(tiny_vlm.load(folder), "run/checkpoint-1"), []
    for row in rows:
        inputs = stock_inputs(made, row, data.parent, as_question=True)
        written = plain.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        expected.append(made.tokenizer.decode(written, skip_special_tokens=True).strip())
    asked = InferArguments(ckpt_dir="run", val_dataset=[data], max_new_tokens=4, max_batch_size=3)
    assert [row["response"] for row in infer_main(asked)] == expected

    said = cli("export", "--ckpt_dir", "run", "--merge_lora", "--output_dir", "merged").err
    assert "Verified" in said and "through PEFT" not in said
    assert load_file("merged/model.safetensors").keys() == load_file(folder / "model.safetensors").keys()
    scoring = ["--val_dataset", data, "--max_new_tokens", 1]
    scores = [
        json.loads(cli("eval", *words, *scoring).out)
        for words in (["--model", "merged"], ["--ckpt_dir", "run", "--allow_val_overlap"])
    ]
    assert scores[0]["loss"] == pytest.approx(scores[1]["loss"], rel=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_full_training_equals_transformers_and_keeps_every_tensor(kind, models, data, dataset, tmp_path):
    folder = models(kind)
    made = stock_processor(folder, kind)
    batches = [stock_inputs(made, row, data.parent) for row in tiny.read_lines(data.read_text())]

    trained = assert_step_is_stock(
        folder, data, tmp_path / "images", batches, "--sft_type", "full", "--freeze_vit", "false"
    )
    train(folder, dataset, tmp_path / "text", "--sft_type", "full", "--max_steps", 1)

    assert parts(trained) == {"language", "aligner", "tower"}
    base, tuned = engine_runs.weights(folder), engine_runs.weights(tmp_path / "text/checkpoint-1")
    assert tuned.keys() == base.keys()
    assert parts(name for name in base if not base[name].equal(tuned[name])) == {"language"}
    declared = [
        json.loads((each / "config.json").read_text())["architectures"]
        for each in (folder, tmp_path / "text/checkpoint-1")
    ]
    assert declared[0] == declared[1]


@pytest.mark.parametrize(
    ("kind", "flags", "expected"),
    [
        ("qwen3_vl", "--freeze_aligner false", {"language", "aligner"}),
        ("qwen3_vl", "--freeze_llm --freeze_vit false", {"tower"}),
        ("gemma3", "--freeze_llm --freeze_aligner false", {"aligner"}),
        ("gemma3", "--sft_type full --freeze_aligner", {"language"}),
        ("gemma3", "--sft_type full --freeze_llm", {"aligner"}),
        pytest.param(
            "gemma4",
            "--freeze_aligner false --freeze_vit false",
            {"language", "aligner", "tower"},
            marks=pytest.mark.torchvision,
        ),
    ],
)
def test_the_freeze_flags_choose_what_trains(kind, flags, expected, models, data, tmp_path):
    made = stock_processor(models(kind), kind)
    batches = [stock_inputs(made, row, data.parent) for row in tiny.read_lines(data.read_text())]

    trained = assert_step_is_stock(models(kind), data, tmp_path, batches, *flags.split())

    assert parts(trained) == expected
    assert any("deepstack" in name for name in trained) == (kind == "qwen3_vl" and "aligner" in expected)


@pytest.mark.torchvision
def test_gemma_4_with_bidirectional_images_pads_those_rows(models, data, tmp_path, caplog):
    folder = models("gemma4", use_bidirectional_attention="vision")
    batches = [
        stock_inputs(stock_processor(folder, "gemma4"), row, data.parent) for row in tiny.read_lines(data.read_text())
    ]

    with caplog.at_level("INFO", "ftswift"):
        assert_step_is_stock(folder, data, tmp_path, batches)

    assert PATHS["gemma3"] in caplog.text


@pytest.mark.torchvision
@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma4", "internvl"])
def test_a_video_file_and_a_list_of_frames_train_as_the_stock_processor_has_them(kind, models, cli):
    from transformers.video_utils import VideoMetadata

    folder, frames = models(kind), [tiny_vlm.noise(seed, (32, 16)) for seed in range(12)]
    current_vlms.write_clip("clip.mkv", frames, per_second=4)
    for number, frame in enumerate(frames[:4]):
        frame.save(f"{number}.png")
    rows = [
        {"messages": tiny.chat("<video>Colour of the sky", "blue"), "videos": ["clip.mkv"]},
        {
            "messages": tiny.chat("Is <image> in\n<video>?", "rose"),
            "images": ["0.png"],
            "videos": [[f"{n}.png" for n in range(4)]],
        },
        {"messages": tiny.chat("What is a <video> tag?", "white")},
    ]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    made = stock_processor(folder, kind)
    from_file = {
        "videos": [np.stack(frames)],
        "video_metadata": [VideoMetadata(total_num_frames=12, fps=4, duration=3)],
    }
    if not made.video_processor.do_sample_frames:  # then two a second, from the first to the last
        from_file = {"videos": [np.stack(frames)[[0, 2, 4, 7, 9, 11]]]}
    listed = {"videos": [np.stack(frames[:4])], "do_sample_frames": False}
    listed["video_metadata"] = [VideoMetadata(total_num_frames=4, fps=2, frames_indices=[0, 1, 2, 3])]
    batches = [
        stock_inputs(made, row, Path(), videos=videos) for row, videos in zip(rows, (from_file, listed), strict=False)
    ]
    ids = torch.tensor(
        [
            made.tokenizer.encode(
                "<|im_start|>user\nWhat is a <video> tag?<|im_end|>\n<|im_start|>assistant\nwhite<|im_end|>\n",
                add_special_tokens=False,
            )
        ]
    )
    batches.append({"input_ids": ids, "labels": tiny_vlm.answer_labels(ids, made.tokenizer)})

    assert_step_is_stock(folder, "rows.jsonl", "run", batches)

    answers = tiny.read_lines(
        cli("infer", "--ckpt_dir", "run", "--val_dataset", "rows.jsonl", "--max_new_tokens", 2).out
    )
    assert len(answers) == 3


@pytest.mark.torchvision
def test_a_bad_video_is_a_bad_row(models, cli):
    Path("list.mp4").write_text("ffconcat version 1.0\nfile clip.mkv\n")  # a playlist, which must not be followed
    current_vlms.write_clip("clip.mkv", [tiny_vlm.noise(0, (16, 16))] * 4, per_second=2)
    for kind, video, message in [
        ("qwen3_vl", "list.mp4", "list.mp4 cannot be read"),
        ("qwen3_vl", "gone.mp4", "gone.mp4 is missing"),
        ("qwen3_vl", "http://127.0.0.1:9/a.mp4", "no URL is fetched"),
        ("mistral3", "clip.mkv", "takes no videos"),
    ]:
        Path("row.jsonl").write_text(json.dumps({"messages": tiny.chat("?", "red"), "video": video}))
        assert message in cli("data", "row.jsonl", "--model", models(kind), code=2).err


def test_a_model_whose_processor_does_not_load_trains_on_text_and_says_why_not_on_images(models, data, dataset, cli):
    folder = Path(shutil.copytree(models("gemma3"), "bare", ignore=shutil.ignore_patterns("*processor_config.json")))
    (folder / "chat_template.jinja").write_text(tiny.CHATML)

    train(folder, dataset, "run", "--max_steps", 1)

    assert parts(engine_runs.weights("run/checkpoint-1")) == {"language"}
    for rows, flags, message in [
        (data, [], "line 2: the row has an image, which this model cannot be given: it has no processor files"),
        (dataset, ["--freeze_vit", "false"], "Only the language model can train"),
    ]:
        assert message in cli("sft", "--model", folder, "--dataset", rows, "--output_dir", "out", *flags, code=2).err
    assert (
        "nothing to train"
        in cli("sft", "--model", models("gemma3"), "--dataset", data, "--output_dir", "out", "--freeze_llm", code=2).err
    )


@pytest.mark.parametrize("flags", ["--async_save false", "--async_save true", "--checkpoint_format sharded"])
def test_a_full_checkpoint_keeps_the_weights_that_transformers_does_not_load(flags, models, dataset, cli):
    base = Path(shutil.copytree(models("qwen3_5"), "base"))
    stored = load_file(base / "model.safetensors") | {"mtp.fc.weight": torch.rand(3, 2)}
    save_file({name: tensor.clone() for name, tensor in stored.items()}, "with_head", {"format": "pt"})
    Path("with_head").replace(base / "model.safetensors")
    words = ["sft", "--model", base, "--dataset", dataset, "--output_dir", "out", "--sft_type", "full", *flags.split()]

    cli(*words, "--max_steps", 2, "--save_steps", 1, "--batch_size", 2)
    resumed = cli(*words, "--max_steps", 3, "--save_total_limit", 3, "--resume_from_checkpoint", "out/checkpoint-2")

    assert "at step 2 of 3" in resumed.err
    for folder in map(Path, ["out/final-model"] if "sharded" in flags else ["out/checkpoint-1", "out/checkpoint-3"]):
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        places = index["weight_map"]
        assert places.keys() == stored.keys()
        assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in stored.values())
        assert load_file(folder / places["mtp.fc.weight"])["mtp.fc.weight"].equal(stored["mtp.fc.weight"])
        loading = transformers.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)[1]
        assert not any(loading.values())


def test_a_turn_without_an_image_stays_a_string_for_a_template_that_takes_one(models, data, cli):
    """Gemma 4's prints a system prompt's parts as a Python list."""
    folder = Path(shutil.copytree(models("gemma3"), "base"))
    template = (folder / "chat_template.jinja").read_text()
    as_is = "{% if m.content is string or m.role == 'system' %}{{ m.content }}{% endif %}{% for part in"
    (folder / "chat_template.jinja").write_text(template.replace("{% for part in", as_is))

    shown = cli("data", data, "--model", folder).out

    assert f"system\n{tiny.SYSTEM}<|im_end|>" in shown and "<soft>" in shown and "'type'" not in shown


def test_a_stream_of_text_leaves_the_projector_alone_and_a_broken_processor_blocks_no_text(models, dataset, cli):
    folder = Path(shutil.copytree(models("gemma3"), "base"))
    words = ["sft", "--model", folder, "--dataset", dataset, "--max_steps", 1]

    cli(*words, "--output_dir", "out", "--sft_type", "full", "--streaming", "true")
    (folder / "processor_config.json").write_text('{"processor_class": "Gemma3Processor"}')
    (folder / "chat_template.jinja").write_text(tiny.CHATML)
    cli(*words, "--output_dir", "broken")

    base, tuned = engine_runs.weights(folder), engine_runs.weights("out/checkpoint-1")
    assert parts(name for name in base if not base[name].equal(tuned[name])) == {"language"}


@pytest.mark.parametrize("frozen", [("0.25",), ("model.embed_tokens", "model.layers.0")])
def test_freezing_means_the_same_as_on_the_text_only_class(frozen, models):
    whole = tiny_vlm.load(models("qwen3_5"))
    text_only = transformers.AutoModelForCausalLM.from_pretrained(models("qwen3_5"))

    for model in (whole, text_only):
        apply_freezing(model, FreezeOptions(freeze_parameters=frozen))

    expected = {name for name, weight in text_only.named_parameters() if not weight.requires_grad}
    actual = {name for name, weight in whole.named_parameters() if not weight.requires_grad}
    assert {name.replace("language_model.", "") for name in actual} == expected


def test_llama_4s_text_only_names_are_renamed():
    with torch.device("meta"):
        model = transformers.Llama4ForConditionalGeneration(
            transformers.Llama4Config(text_config={"num_hidden_layers": 1})
        )

    renamed = map(text_class_renaming(model), model.language_model.state_dict())

    assert set(renamed) == {name for name in model.state_dict() if name.startswith("language_model.")}
