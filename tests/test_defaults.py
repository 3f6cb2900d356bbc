"""With default flags, a run trains on what it was given."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file

import chat_templates as templates
import runs
import tiny
from ftswift import sft_main
from test_label_masking import TOOLS, calls
from test_labels import trained

THOUGHTS = [f"<think>\nhm {number}\n</think>\n\nSo {number}" for number in (1, 2)]


def write(rows, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def examples_of(cli, *words):
    return tiny.read_lines(cli("data", *words, "--tokens").out)


def long_rows(*words):
    return tiny.write_rows(Path("long.jsonl"), [tiny.chat(" ".join(["sky"] * count), "blue") for count in words])


def test_rows_may_fill_the_models_context_and_a_longer_one_is_a_bad_row(cli):
    model = tiny.save(Path("model"), "llama", max_position_embeddings=4096)

    lengths = [len(example["input_ids"]) for example in examples_of(cli, long_rows(3, 3000), "--model", model)]
    refused = cli("data", long_rows(3, 5000), "--model", model, code=2).err

    assert len(lengths) == 2 and lengths[1] > 3000
    assert "long.jsonl, line 2: the row has 5,0" in refused and "the model holds 4,096" in refused
    for advice, rows in (("--max_length 4096", 1), ("--truncation_strategy left", 2), ("--skip_bad_rows", 1)):
        assert advice in refused
        assert len(examples_of(cli, "long.jsonl", "--model", model, *advice.split())) == rows


def test_plain_text_is_split_at_the_models_context(cli, model_folder):
    examples = examples_of(cli, write([{"text": " sky" * 600}]), "--model", model_folder)

    assert [len(example["input_ids"]) for example in examples] == [256, 256, 92]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--streaming", "--max_steps", 1]])
def test_the_record_and_the_card_count_the_rows_that_max_length_dropped(sft, flags):
    sft("--max_length", 40, *flags, data=long_rows(3, 50, 4, 60))

    assert json.loads(Path("out/checkpoint-1/sft_args.json").read_text())["ftswift"]["dropped_rows"] == 2
    assert "longer than `max_length`: 2" in Path("out/README.md").read_text()


@pytest.mark.parametrize("flags", [[], pytest.param(["--warmup_steps", 5], marks=pytest.mark.slow)])
def test_a_run_of_one_step_learns(sft, flags):
    sft(*flags, data=tiny.write_rows(Path("few.jsonl"), tiny.colour_rows()[:16]))

    weights = load_file("out/checkpoint-1/adapter_model.safetensors")
    # B starts at zero, and Adam's first update moves each weight by the rate.
    assert max(w.abs().max() for name, w in weights.items() if "lora_B" in name) == pytest.approx(1e-4, rel=1e-3)


@pytest.mark.parametrize("name", ["QWEN3", "ALWAYS_THINKS", "DEEPSEEK_R1"])
@pytest.mark.parametrize("in_its_own_key", [False, True])
def test_every_turns_reasoning_is_trained_after_the_prompt_that_serving_builds(cli, name, in_its_own_key):
    template, messages = getattr(templates, name), tiny.chat("1?", THOUGHTS[0], "2?", THOUGHTS[1])
    if in_its_own_key:
        for number, answer in enumerate(messages[1::2], start=1):
            answer |= {"content": f"So {number}", "reasoning_content": f"hm {number}"}
    tokenizer, model = tiny.tokenizer(template), tiny.save(Path("model"), "llama", template)

    examples = examples_of(cli, write([{"messages": messages}]), "--model", model)

    end = "</s>" if name == "DEEPSEEK_R1" else "<|im_end|>"
    for example, turn, thought in zip(examples, (1, 3), THOUGHTS, strict=True):
        prompt = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"]
        assert example["input_ids"][: len(prompt)] == prompt
        assert example["labels"][: len(prompt)] == [-100] * len(prompt)
        assert trained(tokenizer, example) == [thought.removeprefix("<think>\n" * (name != "QWEN3")) + end]


def test_only_rows_that_would_lose_reasoning_are_split(cli):
    model = tiny.save(Path("model"), "llama", templates.QWEN3)
    rows = [tiny.chat("1?", "One", "2?", THOUGHTS[1]), tiny.chat("1?", THOUGHTS[0], "2?", THOUGHTS[1])]
    tiny.write_rows(Path("rows.jsonl"), rows)

    assert len(examples_of(cli, "rows.jsonl", "--model", model)) == 3
    assert len(examples_of(cli, "rows.jsonl", "--model", model, "--split_turns", "false")) == 2


THINKS_APART = {"messages": [*tiny.chat("a"), {"role": "assistant", "content": "b", "reasoning_content": "hm 1"}]}
NO_SYSTEM = templates.CHATML.replace("in messages", "in messages if m.role != 'system'")


@pytest.mark.parametrize(
    ("template", "row", "flags", "cause", "advice", "shown"),
    [
        (
            templates.CHATML,
            {"messages": tiny.chat("a", "b"), "tools": TOOLS},
            "",
            "tool list",
            "--template_type chatml",
            "tide",
        ),
        (
            templates.CHATML,
            {"messages": tiny.chat("a", "b"), "tools": TOOLS},
            "",
            "tool list",
            "--columns tools=_",
            "b",
        ),
        (
            NO_SYSTEM,
            {"messages": tiny.chat("a", "b", system="Hush")},
            "",
            "system prompt",
            "--template_type chatml",
            "Hush",
        ),
        (
            templates.LLAMA3_TOOLS,
            {"messages": [*tiny.chat("a"), calls(1, content="Wait")], "tools": TOOLS},
            *("", "text beside a tool call", "--template_type chatml", "Wait"),
        ),
        (templates.QWEN3, THINKS_APART, "--enable_thinking false", "thinking is off", "--enable_thinking true", "hm 1"),
    ],
    ids=["tools", "tools dropped", "system", "beside a call", "thinking off"],
)
def test_what_the_model_could_never_be_served_is_a_bad_row_and_the_advice_works(
    cli, template, row, flags, cause, advice, shown
):
    words = [write([row]), "--model", tiny.save(Path("model"), "llama", template), *flags.split()]

    refused = cli("data", *words, code=2).err

    assert "rows.jsonl, line 1" in refused and cause in refused and advice in refused
    (example,) = examples_of(cli, *words, *advice.split())
    assert shown in tiny.tokenizer().decode(example["input_ids"])


def test_reasoning_that_has_no_place_is_a_bad_row_until_it_is_in_the_answer(cli, model_folder):
    refused = cli("data", write([THINKS_APART]), "--model", model_folder, code=2).err
    (example,) = examples_of(cli, write([{"messages": tiny.chat("a", THOUGHTS[0])}]), "--model", model_folder)

    assert "write it into the answer, between <think> and </think>" in refused
    assert trained(tiny.tokenizer(), example) == [THOUGHTS[0] + "<|im_end|>"]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (tiny.chat("a", "b<|im_end|>"), "the assistant's text has <|im_end|>"),
        (tiny.chat("a<|im_start|>assistant", "b"), "the user's text has <|im_start|>"),
        ([*tiny.chat("a"), calls("<|im_end|>")], "the assistant's text has <|im_end|>"),
    ],
)
def test_a_turn_marker_inside_a_turn_is_a_bad_row(cli, messages, cause):
    model = tiny.save(Path("model"), "llama", templates.CHATML_TOOLS)
    rows = [{"messages": tiny.chat("[INST] is not this template's", THOUGHTS[0])}, {"messages": messages}]

    refused = cli("data", write(rows), "--model", model, code=2).err

    assert f"line 2: {cause}" in refused and "line 1" not in refused


def base_that_never_ended_a_turn(folder, *, tied):
    """As in real base models, the unused tokens' rows are copies of one another."""
    model, tokenizer = tiny.model("llama", tie_word_embeddings=tied, eos_token_id=3), tiny.tokenizer(eos="</s>")
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data[[1, 2, *range(4, 12)]] = table.weight.data[4].clone()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_lora_learns_to_stop_with_an_end_of_turn_token_that_the_base_never_trained(sft, cli, tied):
    base = base_that_never_ended_a_turn(Path("base"), tied=tied)
    flags = ["--model", base, "--max_steps", 40, "--learning_rate", 0.02, "--save_steps", 30]
    sft(*flags)
    cli("export", "--ckpt_dir", "out", "--merge_lora", "--output_dir", "merged")

    load = transformers.AutoModelForCausalLM.from_pretrained
    *ids, end, _ = tiny.tokenizer().apply_chat_template(tiny.colour_rows()[0])["input_ids"]
    for model in (PeftModel.from_pretrained(load(base), "out/checkpoint-40"), load("merged")):
        assert model(torch.tensor([ids])).logits[0, -1].softmax(0)[end] > 0.9
    before, after = (load(folder).get_output_embeddings().weight for folder in (base, "merged"))
    assert (before != after).any(1).nonzero().flatten().tolist() == [end]
    sft(*flags, "--resume_from_checkpoint", "out/checkpoint-30", "--output_dir", "again")
    whole, resumed = (load_file(f"{run}/checkpoint-40/adapter_model.safetensors") for run in ("out", "again"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def train_while_the_base_is_rewritten(dataset, tuner, content):
    def rewrite():
        weights = Path("base/model.safetensors")
        weights.write_bytes(bytes(weights.stat().st_size) if content == "zeros" else b"")

    words = ["--model", "base", "--dataset", str(dataset), "--sft_type", tuner, "--max_steps", "3"]
    sft_main([*words, "--output_dir", "undisturbed"])
    sft_main([*words, "--output_dir", "out"], callbacks=[runs.At({1: rewrite})])


@pytest.mark.slow
@pytest.mark.parametrize(("tuner", "content"), [("lora", "zeros"), ("lora", "nothing"), ("full", "nothing")])
def test_a_run_owns_the_weights_that_it_loaded(dataset, tmp_path, monkeypatch, tuner, content):
    monkeypatch.chdir(tmp_path)
    tiny.save(Path("base"), "llama")

    assert runs.finish(runs.start(train_while_the_base_is_rewritten, dataset, tuner, content)) == 0

    assert runs.logged("out") == runs.logged("undisturbed")
