"""Label masking for tool calls, the choice of turns, thinking and plain text."""

import json
from pathlib import Path

import pytest
import transformers

import chat_templates as templates
import tiny
from ftswift.arguments.data import LabelOptions
from ftswift.data.templates.chat_template import BUILT_IN_TEMPLATES, ChatTemplate
from test_labels import DATE, encode, labelled, trained

TOOLS = [{"type": "function", "function": {"name": "tide"}}]


def calls(*ports, content=None, **more):
    made = [{"type": "function", "function": {"name": "tide", "arguments": json.dumps({"at": port})}} for port in ports]
    return {"role": "assistant", "content": content, "tool_calls": made, **more}


WITH_CALLS = [
    *(*tiny.chat("When?"), calls("Brest"), {"role": "tool", "content": "14"}),
    *({"role": "assistant", "content": "At two."}, *tiny.chat("And tide?"), calls("Cork")),
]


@pytest.fixture
def data(cli):
    """`ftswift data` with a model of this template: what it shows, and each row's tokens."""

    def run(template, rows, *flags, code=0):
        tiny.save(Path("model"), "llama", template)
        Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        finished = cli("data", "rows.jsonl", "--model", "model", "--tokens", *flags, code=code)
        return finished.err, tiny.read_lines(finished.out)

    return run


@pytest.mark.parametrize(
    ("template", "call", "end"),
    [
        (templates.CHATML_TOOLS, '<call>tide{"at": "%s"}</call><|im_end|>', "<|im_end|>"),
        (templates.QWEN3_TOOLS, '<call>tide{"at": "%s"}</call><|im_end|>', "<|im_end|>"),
        (templates.LLAMA3_TOOLS, 'tide{"at": "%s"}<|end|>', "<|eot|>"),
        (templates.MISTRAL_TOOLS, '#call tide{"at": "%s"}</s>', "</s>"),
        (
            BUILT_IN_TEMPLATES["chatml"],
            '<tool_call>{"name": "tide", "arguments": {"at": "%s"}}</tool_call><|im_end|>',
            "<|im_end|>",
        ),
    ],
    ids=["chatml", "qwen3", "llama3", "mistral", "built in"],
)
def test_calls_and_answers_have_labels_and_replies_have_none(template, call, end, caplog):
    tokenizer = tiny.tokenizer(template)

    (example,) = encode(tokenizer, WITH_CALLS, TOOLS)

    assert trained(tokenizer, example) == [call % "Brest", f"At two.{end}", call % "Cork"]
    assert "tide" in tokenizer.decode(example["input_ids"]).partition("When?")[0]
    assert "leaves out" not in caplog.text


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("CHATML_TOOLS", 'Wait.<call>tide{"at": 1}</call><call>tide{"at": 2}</call><|im_end|>'),
        ("MISTRAL_TOOLS", 'Wait.#call tide{"at": 1}#call tide{"at": 2}</s>'),
        ("QWEN3_TOOLS", '<think>\nhm\n</think>\n\nWait.<call>tide{"at": 1}</call><call>tide{"at": 2}</call><|im_end|>'),
    ],
)
def test_text_reasoning_and_several_calls_in_one_turn(name, expected):
    tokenizer = tiny.tokenizer(getattr(templates, name))

    thought = {"reasoning_content": "hm"} if "think" in expected else {}

    (example,) = encode(tokenizer, [*tiny.chat("When?"), calls(1, 2, content="Wait.", **thought)], TOOLS)

    assert trained(tokenizer, example) == [expected]


def test_arguments_as_text_or_object_give_the_ids_of_transformers(data):
    tools = [{"type": "function", "function": {"name": "tide", "parameters": {"z": None, "A": [1, "x"]}}}]
    as_object = [*tiny.chat("When?"), calls(1, content="")]
    as_object[1]["tool_calls"][0]["function"]["arguments"] = {"z": 1.5, "A": None}
    as_text = json.loads(json.dumps(as_object))
    as_text[1]["tool_calls"][0]["function"]["arguments"] = '{"z":1.5,"A":null}'

    _, examples = data(templates.CHATML_TOOLS, [{"messages": row, "tools": tools} for row in (as_object, as_text)])

    expected = tiny.tokenizer(templates.CHATML_TOOLS).apply_chat_template(as_object, tools=tools)["input_ids"]
    assert [example["input_ids"] for example in examples] == [expected] * 2


@pytest.mark.parametrize("name", ["CHATML", "GEMMA"])
def test_a_template_that_would_drop_the_calls_refuses_the_row(name):
    result = labelled(ChatTemplate(tiny.tokenizer(getattr(templates, name)), DATE), WITH_CALLS)

    assert not result.examples
    assert "would drop the row's tool calls" in result.bad_rows[0][1]


def test_train_on_and_weights_choose_the_turns():
    tokenizer, messages = tiny.tokenizer(), tiny.chat("a", "b", "c", "d", "e", "f")
    messages[-1]["weight"] = 0
    whole = tokenizer.apply_chat_template(messages, tokenize=False)

    def chosen(train_on):
        return trained(tokenizer, *encode(tokenizer, messages, options=LabelOptions(train_on=train_on)))

    assert chosen("assistant") == ["b<|im_end|>", "d<|im_end|>"]
    assert chosen("last") == ["d<|im_end|>"]
    assert chosen("all") == whole.removeprefix("<|im_start|>").split("f<|im_end|>")


@pytest.mark.parametrize("name", ["QWEN3", "MISTRAL_TOOLS"])
def test_split_turns_trains_each_turn_after_the_prompt_that_serving_builds(name, data):
    template = getattr(templates, name)
    tokenizer, answers = tiny.tokenizer(template), [f"<think>\nhm {n}\n</think>\n\nSo {n}" for n in (1, 2)]
    messages = tiny.chat("1?", answers[0], "2?", answers[1], system="Count.")

    warned, examples = data(template, [{"messages": messages}], "--split_turns")

    assert "leaves out" not in warned
    for example, turn, answer in zip(examples, (2, 4), answers, strict=True):
        prompt = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"]
        assert example["input_ids"][: len(prompt)] == prompt
        assert example["labels"][: len(prompt)] == [-100] * len(prompt)
        assert trained(tokenizer, example)[0].startswith(answer)
    # One template would lose the first turn's reasoning, and the other the system prompt.
    assert data(template, [{"messages": messages}])[1] == examples


@pytest.mark.slow
def test_enable_thinking_holds_for_training_and_answers_and_needs_a_switch(sft, cli, monkeypatch):
    model = tiny.save(Path("qwen"), "llama", templates.QWEN3_TOOLS)
    Path("ask.jsonl").write_text(json.dumps({"question": "Hi", "tools": TOOLS}))
    prompts = []
    generate = transformers.LlamaForCausalLM.generate

    def recording(self, **inputs):
        prompts.append(tiny.tokenizer().decode(inputs["input_ids"][0]))
        return generate(self, **inputs)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "generate", recording)
    sft("--model", model, "--enable_thinking", "--max_steps", 1)  # against the data, which has no reasoning
    ask = ("infer", "--ckpt_dir", "out", "--val_dataset", "ask.jsonl", "--max_new_tokens", 1)
    cli(*ask)
    cli(*ask, "--enable_thinking", "false")

    assert [prompt.rpartition("assistant\n")[2] for prompt in prompts] == ["", "<think>\n\n</think>\n\n"]
    assert all(prompt.startswith(json.dumps(TOOLS)) for prompt in prompts)
    assert "has no effect" in sft("--enable_thinking", "--output_dir", "other", code=2).err


def test_eval_prompts_as_training_did_and_so_does_a_merged_template(sft, cli, monkeypatch):
    tiny.write_rows(Path("ask.jsonl"), [tiny.chat("Hi", "blue")])
    prompts, generate = [], transformers.LlamaForCausalLM.generate

    def recording(self, **inputs):
        prompts.append(tiny.tokenizer().decode(inputs["input_ids"][0]))
        return generate(self, **inputs)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "generate", recording)
    sft("--model", tiny.save(Path("qwen"), "llama", templates.QWEN3), "--max_steps", 1)  # rows with no reasoning

    cli("eval", "--ckpt_dir", "out", "--val_dataset", "ask.jsonl", "--max_new_tokens", 1)

    assert [prompt.rpartition("assistant\n")[2] for prompt in prompts] == ["<think>\n\n</think>\n\n"]
    cli("export", "--ckpt_dir", "out", "--merge_lora", "--verify", "false", "--output_dir", "merged")
    merged = transformers.AutoTokenizer.from_pretrained("merged")
    assert merged.apply_chat_template(tiny.chat("Hi"), add_generation_prompt=True, tokenize=False) == prompts[0]


@pytest.mark.parametrize("has_bos", [True, False])
def test_a_long_text_is_split_and_every_token_is_trained_once(has_bos, cli):
    tokenizer, text = tiny.tokenizer(None), "The sky is blue and the grass is green. " * 5
    tokenizer.bos_token = "<s>" if has_bos else None
    tiny.model("llama").save_pretrained("base")
    tokenizer.save_pretrained("base")
    Path("rows.jsonl").write_text(json.dumps({"text": text}))

    examples = tiny.read_lines(cli("data", "rows.jsonl", "--model", "base", "--tokens", "--max_length", 16).out)

    whole = [*tokenizer(text, add_special_tokens=has_bos)["input_ids"], tokenizer.eos_token_id]
    assert [label for example in examples for label in example["labels"][1:]] == whole[1:]
    assert [example["input_ids"][0] for example in examples] == (
        whole[:1] * len(examples) if has_bos else whole[:-1:15]
    )
    assert all(row["labels"] == [-100, *row["input_ids"][1:16]] for row in examples)


@pytest.mark.parametrize("has_offsets", [True, False])
def test_the_work_of_labelling_grows_in_line_with_the_turns(has_offsets, monkeypatch):
    template = templates.CHATML_TOOLS.replace("<|im_end|>", "</s>")
    tokenizer = tiny.tokenizer(template) if has_offsets else transformers.ByT5Tokenizer(chat_template=template)
    handled = []

    def counting(method):
        def counted(self, given, *args, **keywords):
            handled.append(len(str(given)))
            return method(self, given, *args, **keywords)

        return counted

    for name in ("__call__", "encode", "apply_chat_template"):
        monkeypatch.setattr(type(tokenizer), name, counting(getattr(type(tokenizer), name)))

    def characters(repeats):
        handled.clear()
        (example,) = encode(tokenizer, WITH_CALLS[:4] * repeats, TOOLS, max_length=10**6)
        assert len(trained(tokenizer, example)) == 2 * repeats
        return sum(handled)

    assert characters(50) < 11 * characters(5)
