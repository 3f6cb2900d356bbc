"""Token ids are the template's, and labels cover the answers and nothing else."""

from datetime import datetime
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

import chat_templates as templates
import tiny
from ftswift.arguments.data import LabelOptions, LengthOptions
from ftswift.data.collation import PaddingCollator
from ftswift.data.conversation import Conversation
from ftswift.data.templates.chat_template import BUILT_IN_TEMPLATES, ChatTemplate
from ftswift.data.templates.encoder import ChatEncoder
from ftswift.data.templates.label_masking import ExampleBuilder

DATE = datetime(2031, 5, 17)
END_OF_TURN = {
    "CHATML": "<|im_end|>",
    "LLAMA3": "<|eot|>",
    "MISTRAL": "</s>",
    "GEMMA": "<end_of_turn>",
    "PHI3": "<|end|>",
    "QWEN3": "<|im_end|>",
    "ALWAYS_THINKS": "<|im_end|>",
}
# Words that also occur in the templates' own text, to mislead a search.
TEXTS = st.lists(st.sampled_from(["assistant", "user", "model", "é", "你好", "😀", "a\nb", "<b>", "0"]), min_size=1)
EXCHANGES = st.lists(st.tuples(TEXTS.map(" ".join), TEXTS.map(" ".join)), min_size=1, max_size=4)


def labelled(template, messages, tools=(), *, is_encoder_decoder=False, options=None, **lengths):
    builder = ExampleBuilder(
        ChatEncoder(template, is_encoder_decoder),
        LengthOptions(**lengths).for_model(context=None, position_limit=None),
        options or LabelOptions(),
    )
    result = builder.build([Conversation(tuple(messages), "rows.jsonl, line 3", tools)])
    if result.examples:
        builder.report(result.adjustments, rows=1, examples=len(result.examples), name="the data")
    return result


def encode(tokenizer, messages, tools=(), **keywords):
    result = labelled(ChatTemplate(tokenizer, DATE), messages, tools, **keywords)
    assert not result.bad_rows
    return result.examples


def trained(tokenizer, example):
    runs = groupby(example["labels"], key=lambda label: label != -100)
    return [tokenizer.decode(list(run)) for labelled, run in runs if labelled]


@pytest.mark.parametrize("name", END_OF_TURN)
@given(exchanges=EXCHANGES, system=st.sampled_from([None, "Be brief."]))
def test_labels_are_each_answer_and_its_end_of_turn_token(name, exchanges, system):
    tokenizer = tiny.tokenizer(getattr(templates, name))
    messages = tiny.chat(*(text for pair in exchanges for text in pair), system=None if name == "GEMMA" else system)

    (example,) = encode(tokenizer, messages)

    dated = tokenizer.chat_template.replace("strftime_now('%d %b %Y')", "'17 May 2031'")
    assert example["input_ids"] == tokenizer.apply_chat_template(messages, chat_template=dated)["input_ids"]
    expected = [answer + END_OF_TURN[name] for _, answer in exchanges]
    if name == "ALWAYS_THINKS":  # serving opens the block, so closing it is the model's job
        expected[-1] = "\n</think>\n\n" + expected[-1]
    assert trained(tokenizer, example) == expected
    assert all(label in (-100, token) for token, label in zip(example["input_ids"], example["labels"], strict=True))


def test_a_trimmed_answer_a_last_question_and_exactly_one_bos():
    tokenizer = tiny.tokenizer(templates.LLAMA3)

    (example,) = encode(tokenizer, tiny.chat("Hi", "  hello \n", "And then?"))

    assert trained(tokenizer, example) == ["hello<|eot|>"]
    assert example["input_ids"].count(tokenizer.bos_token_id) == 1
    assert "Today: 17 May 2031" in tokenizer.decode(example["input_ids"])


def test_an_answer_that_quotes_the_template_is_labelled_whole():
    """A mark of one ordinary character is text too."""
    tokenizer = tiny.tokenizer(templates.CHATML.replace("<|im_end|>", "%").replace("<|im_start|>", "#"))
    quote = "a%\n#user\nq%\n#assistant\nb"

    (example,) = encode(tokenizer, tiny.chat("q", quote, "q", "c"))

    assert trained(tokenizer, example) == [quote + "%", "c%"]


@pytest.mark.parametrize(
    "last",
    [
        {"content": "<think>\nsecond thought\n</think>\n\nTwo"},
        {"content": "second thought</think>Two"},
        {"content": "Two", "reasoning_content": "second thought"},
    ],
)
@pytest.mark.parametrize(("name", "opening"), [("QWEN3", "<think>\n"), ("ALWAYS_THINKS", "")])
def test_in_a_row_kept_whole_reasoning_is_trained_once_and_what_is_dropped_is_counted(name, opening, last, caplog):
    tokenizer = tiny.tokenizer(getattr(templates, name))
    messages = [*tiny.chat("1?", "<think>first thought</think>One", "2?"), {"role": "assistant", **last}]

    (example,) = encode(tokenizer, messages, options=LabelOptions(split_turns=False))

    assert trained(tokenizer, example) == ["One<|im_end|>", f"{opening}second thought\n</think>\n\nTwo<|im_end|>"]
    assert tokenizer.decode(example["input_ids"]).count("<think>") == 1
    assert "1 turn(s) whose reasoning the chat template leaves out" in caplog.text


@pytest.mark.parametrize("answer", ["Two", "<think>\nhm\n</think>\n\nTwo"])
@pytest.mark.parametrize("name", ["QWEN3", "ALWAYS_THINKS", "GLM"])
def test_serving_prompts_with_exactly_the_tokens_that_had_no_label(name, answer):
    template = ChatTemplate(tiny.tokenizer(getattr(templates, name)), DATE).with_thinking_for_data("think" in answer)
    encoder, messages = ChatEncoder(template, False), tiny.chat("2?", answer)

    (example,) = labelled(template, messages).examples

    prompt = encoder.prompt_ids(messages[:1])
    assert example["input_ids"][: len(prompt)] == prompt
    assert next(at for at, label in enumerate(example["labels"]) if label != -100) == len(prompt)


def test_a_template_that_trains_otherwise_than_it_serves_is_reported(caplog):
    encode(tiny.tokenizer(templates.QWEN3), tiny.chat("a", "b"))

    assert "differently than at inference" in caplog.text


def test_a_last_answer_that_only_the_next_turn_would_end_is_trained_to_stop():
    tokenizer = tiny.tokenizer(templates.GLM)

    (example,) = labelled(
        ChatTemplate(tokenizer, DATE).with_thinking_for_data(False), tiny.chat("a", "b", "c", "d")
    ).examples

    assert trained(tokenizer, example) == ["b[INST]", "d[INST]"]


def test_an_end_of_turn_mark_of_ordinary_tokens_is_labelled():
    tokenizer = tiny.tokenizer(templates.CHATML.replace("<|im_end|>", "[over]").replace("<|im_start|>", "#"))

    (example,) = encode(tokenizer, tiny.chat("a", "b", "c", "d"))

    assert trained(tokenizer, example) == ["b[over]", "d[over]"]


def test_a_tokenizer_without_offsets_gets_the_same_labels():
    import transformers

    tokenizer = transformers.ByT5Tokenizer(chat_template=BUILT_IN_TEMPLATES["default"])

    (example,) = encode(tokenizer, tiny.chat("a", "bé", "c", "d"))

    assert not tokenizer.is_fast
    assert trained(tokenizer, example) == ["bé</s>", "d</s>"]


def test_padding_with_the_eos_token_leaves_its_labels():
    tokenizer = tiny.tokenizer()
    examples = [*encode(tokenizer, tiny.chat("a", "b")), *encode(tokenizer, tiny.chat("a", "b c d e f g"))]

    batch = PaddingCollator(tokenizer.eos_token_id)(examples)

    assert (batch["labels"] == tokenizer.eos_token_id).sum(1).tolist() == [1, 1]
    assert batch["attention_mask"].sum(1).tolist() == [len(example["input_ids"]) for example in examples]


def test_a_row_truncated_mid_answer_gets_no_eos(caplog):
    tokenizer, messages = tiny.tokenizer(), tiny.chat("a", "1 2 3 4 5 6 7 8 9")
    whole = tokenizer.apply_chat_template(messages)["input_ids"]

    (example,) = encode(tokenizer, messages, max_length=len(whole) - 6, truncation_strategy="right")

    assert example["input_ids"] == whole[:-6]
    assert trained(tokenizer, example) == ["1 2 3 4 5 6 7"]
    assert "1 cut on the right" in caplog.text


def test_a_row_truncated_on_the_left_keeps_its_bos_and_its_answer():
    tokenizer = tiny.tokenizer(templates.LLAMA3)

    (example,) = encode(tokenizer, tiny.chat("1 2 3 4 5 6 7 8 9", "blue"), max_length=12, truncation_strategy="left")

    assert (len(example["input_ids"]), example["input_ids"][0]) == (12, tokenizer.bos_token_id)
    assert trained(tokenizer, example) == ["blue<|eot|>"]


def test_an_encoder_decoder_gets_one_example_for_each_answer():
    tokenizer = tiny.tokenizer(BUILT_IN_TEMPLATES["default-generation"], eos="</s>")

    examples = encode(tokenizer, tiny.chat("a", "b", "c", "d"), is_encoder_decoder=True)

    assert [example["input_ids"] for example in examples] == tokenizer(["a\n", "a\nb</s>c\n"])["input_ids"]
    assert [example["labels"] for example in examples] == tokenizer(["b", "d"])["input_ids"]


def test_a_row_that_the_template_refuses_is_named(cli, tmp_path):
    model = tiny.save(tmp_path / "gemma", "llama", templates.GEMMA)
    tiny.write_rows(tmp_path / "rows.jsonl", [tiny.chat("a", "b"), tiny.chat("a", "b", system="s")])

    refused = cli("data", "rows.jsonl", "--model", model, code=2)
    skipped = cli("data", "rows.jsonl", "--model", model, "--skip_bad_rows")

    assert "rows.jsonl, line 2: the chat template refuses this row (No system role here)" in refused.err
    assert "1 rows; tokens" in skipped.out
    assert "Skipped 1 bad row" in skipped.err
