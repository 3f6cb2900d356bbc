"""A turn's weight scales its labels' loss, channels get a loss each, and an empty think block can go unlabelled."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import tiny
import tiny_vlm
from ftswift import InputError, SftArguments, sft_main
from ftswift.data import row_stream

ROWS = [
    ("maths", [("Sky?", "blue", 0.25), ("And snow?", "white, they say", 2)]),
    ("maths", [("Coal?", "black", 0), ("Rose?", "red", 1)]),
    ("art", [("What colour is the sun?", "yellow", 1)]),
    (None, [("Grass?", "green", 0.5)]),
]


def write(rows, name="rows.jsonl"):
    def turns(question, answer, weight):
        return [{"role": "user", "content": question}, {"role": "assistant", "content": answer, "loss_scale": weight}]

    lines = ({"messages": [it for each in row for it in turns(*each)], "channel": channel} for channel, row in rows)
    Path(name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return name


def weighted_losses(model, exchanges, keep, is_dft=False):
    """Each label's weighted loss, from ChatML that is written out here. Only the last `keep` tokens are read."""
    encode, ids, weights = lambda text: tiny.tokenizer().encode(text, add_special_tokens=False), [], []
    for question, answer, weight in exchanges:
        prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        for text, scale in ((prompt, 0), (f"{answer}<|im_end|>", weight), ("\n", 0)):
            ids, weights = ids + encode(text), weights + [scale] * len(encode(text))
    ids, weights = torch.tensor(ids[-keep:]), torch.tensor(weights[-keep:][1:])
    losses = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
    if is_dft:
        weights = weights * model(ids[None]).logits[0, :-1].softmax(-1).gather(1, ids[1:, None])[:, 0].detach()
    return (losses * weights)[weights > 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keep", "flags"),
    [(99, {}), (99, {"fast_path": False}), (29, {"max_length": 29, "truncation_strategy": "left", "token_budget": 40})],
)
def test_the_loss_its_gradients_and_each_channels_loss_are_the_textbooks(keep, flags, cli, model_folder):
    model, recorder = transformers.AutoModelForCausalLM.from_pretrained(model_folder), tiny.StepRecorder()
    by_row = [weighted_losses(model, exchanges, keep) for _, exchanges in ROWS]
    (expected := torch.cat(by_row).mean()).backward()
    flags = flags | {"sft_type": "full", "batch_size": 2, "gradient_accumulation_steps": 2, "max_grad_norm": 0}
    arguments = SftArguments(
        model=model_folder, dataset=write(ROWS), enable_channel_loss=True, report_to="none", **flags
    )

    log = sft_main(arguments, callbacks=[recorder])["log_history"][0]

    torch.testing.assert_close(recorder.gradients[0], tiny.gradients(model), rtol=1e-3, atol=1e-5)
    channels = {"maths": torch.cat(by_row[:2]), "art": by_row[2], None: by_row[3]}
    assert log["loss"] == pytest.approx(expected.item(), abs=1e-4)
    assert {name: log[f"loss_{name}"] for name in channels} == pytest.approx(
        {name: losses.mean().item() for name, losses in channels.items()}, abs=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("fast_path", [True, False])
def test_dft_weights_a_label_by_its_probability_in_training_only(fast_path, cli, model_folder):
    model, recorder = transformers.AutoModelForCausalLM.from_pretrained(model_folder), tiny.StepRecorder()
    torch.cat([weighted_losses(model, exchanges, 99, is_dft=True) for _, exchanges in ROWS]).mean().backward()
    held_out = [("Sea?", "blue", 1)]
    flags = {"sft_type": "full", "batch_size": 4, "max_grad_norm": 0, "learning_rate": 0, "fast_path": fast_path}
    flags |= {"dataset": write(ROWS), "val_dataset": write([(None, held_out)], "val.jsonl"), "report_to": "none"}

    result = sft_main(SftArguments(model=model_folder, enable_dft_loss=True, **flags), callbacks=[recorder])

    torch.testing.assert_close(recorder.gradients[0], tiny.gradients(model), rtol=1e-3, atol=1e-7)
    assert result["best_metric"] == pytest.approx(weighted_losses(model, held_out, 99).mean().item(), abs=1e-4)


@pytest.mark.parametrize("flags", [["--split_turns"], ["--train_on", "all"]])
def test_weights_follow_their_turns_when_a_row_is_split_or_all_trained(flags, cli, model_folder):
    shown = tiny.read_lines(cli("data", write(ROWS[:1]), "--model", model_folder, "--tokens", *flags).out)

    texts = {}
    for example in shown:
        labels = iter(label for label in example["labels"] if label != -100)
        for weight, count in example["columns"]["label_weights"]:
            texts[weight] = tiny.tokenizer().decode([next(labels) for _ in range(count)])
        assert next(labels, None) is None
    assert (texts[0.25], texts[2]) == ("blue<|im_end|>", "white, they say<|im_end|>")


@pytest.mark.slow
def test_weights_stay_on_their_labels_around_images(cli, tmp_path):
    tiny_vlm.noise(0).save("0.png")
    rows = write([(None, [("<image>Sky?", "blue", 0.25), ("And <image>", "red", 2)])])
    Path(rows).write_text(json.dumps(json.loads(Path(rows).read_text()) | {"images": ["0.png", "0.png"]}))
    model = tiny_vlm.save(tmp_path / "model", "llava")

    (example,) = tiny.read_lines(cli("data", rows, "--model", model, "--tokens", "--train_on", "all").out)

    weights = [weight for weight, count in example["columns"]["label_weights"] for _ in range(count)]
    pairs = list(zip((label for label in example["labels"] if label != -100), weights, strict=True))
    decode = transformers.AutoTokenizer.from_pretrained(model).decode
    assert [decode([label for label, own in pairs if own == weight]) for weight in (0.25, 2)] == [
        "blue<|im_end|>",
        "red<|im_end|>",
    ]


@pytest.mark.parametrize("weight", [-1, "half", "nan", 1e30])
def test_a_weight_is_a_modest_number(weight, cli):
    assert "a weight is true, false or a number" in cli("data", write([(None, [("a", "b", weight)])]), code=2).err


@pytest.mark.slow
def test_no_weight_is_dropped_in_silence(cli, model_folder, monkeypatch):
    monkeypatch.setattr(row_stream, "CHECKED_AHEAD", 1)
    usual = {"model": model_folder, "dataset": write(ROWS[2:]), "report_to": "none"}

    with pytest.raises(InputError, match="weight other than 0 or 1 cannot go with --label_smoothing_factor"):
        sft_main(SftArguments(**usual, label_smoothing_factor=0.1))
    with pytest.raises(InputError, match=r"line 2.*move such a row to the start"):
        sft_main(SftArguments(**usual, streaming=True, max_steps=1))


@pytest.mark.parametrize(
    ("loss_scale", "labelled"),
    [
        (
            "default",
            "<think>\n\n</think>\n\nblue<|im_end|><think>hm</think>red<|im_end|><think></think>black<|im_end|>",
        ),
        ("ignore_empty_think", "blue<|im_end|><think>hm</think>red<|im_end|>black<|im_end|>"),
        ("last_round+ignore_empty_think", "black<|im_end|>"),
    ],
)
def test_an_empty_think_block_gets_no_labels_on_request(loss_scale, labelled, cli, model_folder):
    answers = ["<think>\n\n</think>\n\nblue", "<think>hm</think>red", "<think></think>black"]
    rows = write([(None, [("Why?", answer, 1) for answer in answers])])

    (example,) = tiny.read_lines(cli("data", rows, "--model", model_folder, "--tokens", "--loss_scale", loss_scale).out)

    assert tiny.tokenizer().decode([label for label in example["labels"] if label != -100]) == labelled


def test_with_every_token_trained_only_the_empty_block_is_left_out(cli, model_folder):
    rows = write([(None, [("Why?", "<think>\n</think>\nblue", 1)])])

    shown = cli("data", rows, "--model", model_folder, "--tokens", "--loss_scale", "all+ignore_empty_think").out

    (example,) = tiny.read_lines(shown)
    masked = [token for token, label in zip(example["input_ids"], example["labels"], strict=True) if label == -100]
    assert tiny.tokenizer().decode(masked[1:]) == "<think>\n</think>\n"
