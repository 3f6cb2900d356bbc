"""The vision recipes in examples/, on a tiny model; and one step of a real one."""

import json
import runpy
from pathlib import Path

import pytest
import torch
import transformers

import engine_runs
import runs
import tiny
import tiny_vlm

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def test_the_two_stage_recipe(tmp_path, capsys):
    model = tiny_vlm.save(tmp_path / "model", "llava")
    runpy.run_path(EXAMPLES / "two_stage.py")["main"](["--model", str(model), "--output_dir", str(tmp_path)])

    assert (tmp_path / "projector/checkpoint-12/mm_projector.bin").is_file()
    assert runs.logged(tmp_path / "lora")[-1]["loss"] < runs.logged(tmp_path / "projector")[0]["loss"]
    assert [line.endswith(" of 24") for line in capsys.readouterr().out.splitlines()] == [True, True]


def test_the_action_recipe(tmp_path, cli):
    model = tiny_vlm.save(tmp_path / "model", "idefics3")
    words = ["--model", str(model), "--output_dir", str(tmp_path), "--episodes", "8", "--learning_rate", "0.02"]
    words += ["--num_train_epochs", "6", "--save_steps", "60", "--eval_on_start", "--hist_len", "1"]
    runpy.run_path(EXAMPLES / "action_policy.py")["main"](words)

    before, after = (json.loads(Path(f"run/eval_results/chkpt_{step}/metrics.json").read_text()) for step in (0, 60))
    assert (before["action_mae"], before["action_unparsable"]) == (2, 1)
    assert after["action_mae"] < 0.5 and after["action_unparsable"] == 0
    steps = tiny.read_lines(Path("run/eval_results/chkpt_60/predictions.jsonl").read_text())[-5:]
    assert [len(step["images"]) for step in steps] == [1, 2, 2, 2, 2]
    assert len(list(Path("run/eval_results/chkpt_60").glob("trajectory_*.png"))) == 2

    clicks = [row | {"box": [0, 0, 1, 1]} for row in tiny.read_lines(Path("run/val_dataset.jsonl").read_text())]
    Path("clicks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in clicks))
    scoring = ["--eval_metrics", "grounding", "action", "--action_dim", 3, "--max_new_tokens", 20, "--batch_size", 3]
    metrics = json.loads(cli("eval", "--ckpt_dir", "run/checkpoint-60", "--val_dataset", "clicks.jsonl", *scoring).out)
    assert metrics["action_mae"] == pytest.approx(after["action_mae"])
    assert metrics["loss"] == pytest.approx(engine_runs.logged_metric("run", "eval_loss")[60], rel=1e-4)
    assert Path(metrics["results_dir"], "grounding.png").read_bytes().startswith(b"\x89PNG")


def test_the_gui_recipe(tmp_path, cli):
    model, recipe = tiny_vlm.save(tmp_path / "model", "idefics3"), runpy.run_path(EXAMPLES / "gui_pointer.py")
    trainer = recipe["main"](["--model", str(model), "--output_dir", str(tmp_path), "--steps", "20"])

    first, *_, last = (entry for entry in trainer.state.log_history if "loss" in entry)
    assert last["text_loss"] < first["text_loss"] and 0 <= last["hits"] <= 1
    assert last["loss"] == pytest.approx(last["text_loss"] + last["pointer_loss"], rel=1e-4)
    merged, processor = (
        recipe["PointerModel"].from_pretrained("merged"),
        transformers.AutoProcessor.from_pretrained("merged"),
    )
    batch = recipe["collate"](processor, recipe["draw_screens"](2, seed=5))
    torch.testing.assert_close(dict(merged(**batch)), dict(trainer.model.eval()(**batch)), rtol=1e-3, atol=1e-4)
    assert processor.tokenizer.decode(merged.generation_config.eos_token_id) == "</pointer>"
    tiny_vlm.noise(0).save("screen.png")
    asking = ["--prompt", "Click.", "--image", "screen.png", "--max_new_tokens", 4]
    assert cli("infer", "--ckpt_dir", "run", *asking).out == cli("infer", "--model", "merged", *asking).out


def test_smolvlms_loss_is_that_of_its_own_processor_and_template(cli):
    (image := tiny_vlm.noise(0, (200, 120))).save("a.png")
    Path("rows.jsonl").write_text(json.dumps({"messages": tiny.chat("<image>What is it?", "Noise"), "image": "a.png"}))
    flags = ["--max_pixels", 128 * 128, "--max_steps", 1, "--output_dir", "out", "--report_to", "none"]
    said = cli("sft", "--model", f"hf:{SMOL_VLM}", "--dataset", "rows.jsonl", *flags).err

    processor = transformers.AutoProcessor.from_pretrained("out/checkpoint-1")
    question = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}
    prompt = processor.apply_chat_template([question], add_generation_prompt=True)
    inputs = processor(text=prompt + " Noise<end_of_utterance>", images=[image], return_tensors="pt")
    answer = processor.tokenizer.encode(" Noise<end_of_utterance>", add_special_tokens=False)
    labels = inputs["input_ids"].clone()
    labels[:, : -len(answer)] = -100
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOL_VLM, dtype=torch.float32)
    assert runs.logged("out")[0]["loss"] == pytest.approx(model(**inputs, labels=labels).loss.item(), rel=1e-4)
    assert (inputs["input_ids"] == model.config.image_token_id).sum() == 4 and "Tuned path: on (no padding" in said
