"""Rows as ms-swift, LLaMA-Factory, axolotl and Anthropic's API write them, and the advice that a refusal gives."""

import json
import re
import shlex

import pytest
from PIL import Image

import tiny
from datafiles import read
from ftswift import InputError

CALL = {"type": "function", "function": {"name": "gate", "arguments": '{"n": 4}'}}
CALL_JSON = '{"name": "gate", "arguments": {"n": 4}}'
QUESTION, ANSWER = tiny.chat("a", "b")
THOUGHT = "<think>\nhm\n</think>\n\n"


@pytest.fixture
def rows_of(tmp_path):
    def written_and_read(*rows, name="rows.jsonl", **flags):
        (tmp_path / name).write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
        return read(tmp_path / name, **flags)

    return written_and_read


def said(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def part(value, kind="text", **keys):
    return {"type": kind, "value": value, **keys}


@pytest.mark.parametrize(
    "mark",
    [{"loss_scale": 0.0}, {"train": False}, {"training": "False"}, {"loss_weight": "0.00"}, {"masked": True}],
    ids=str,
)
def test_a_masked_turn_is_not_trained(mark, rows_of):
    for masked in (said("x", **mark), said([part("x", **mark)])):
        (row,) = rows_of({"messages": [QUESTION, masked, QUESTION, said("b", loss_scale=1.0, masked=False)]})

        assert row["messages"] == [QUESTION, said("x", weight=0), QUESTION, ANSWER]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ([said(THOUGHT), said("b")], [said(THOUGHT + "b")]),
        ([said("", reasoning_content="hm"), said("b")], [said("b", reasoning_content="hm")]),
        ([said([part("hm", "reasoning"), part("b")])], [said("b", reasoning_content="hm")]),
        ([said([{"type": "thinking", "thinking": "hm"}, part("b")])], [said("b", reasoning_content="hm")]),
        ([said([part(CALL_JSON, "tool_call")])], [said(None, tool_calls=[CALL])]),
        ([{"from": "function_call", "value": THOUGHT + CALL_JSON}], [said(THOUGHT, tool_calls=[CALL])]),
        (
            [{"from": "function_call", "value": THOUGHT + f"<tool_call>\n{CALL_JSON}\n</tool_call>\n" * 2}],
            [said(THOUGHT, tool_calls=[CALL, CALL])],
        ),
    ],
)
def test_an_answer_in_pieces_is_one_turn(written, expected, rows_of):
    assert rows_of({"messages": [QUESTION, *written]}) == [{"messages": [QUESTION, *expected]}]


def test_anthropics_blocks_become_calls_and_replies(rows_of):
    use = {"type": "tool_use", "id": "t1", "name": "gate", "input": {"n": 4}}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": [{"type": "text", "text": "shut"}]}
    turns = [QUESTION, said([use]), {"role": "user", "content": [result, {"type": "text", "text": "a"}]}, ANSWER]
    tools = [{"name": "gate", "input_schema": {"type": "object"}}]

    (row,) = rows_of({"system": [{"type": "text", "text": "s"}], "messages": turns, "tools": tools})

    reply = {"role": "tool", "content": "shut", "tool_call_id": "t1"}
    called = said(None, tool_calls=[{"id": "t1", **CALL}])
    assert row["messages"] == [{"role": "system", "content": "s"}, QUESTION, called, reply, QUESTION, ANSWER]
    assert row["tools"] == [{"type": "function", "function": {"name": "gate", "parameters": {"type": "object"}}}]


@pytest.mark.parametrize("system", ["System Prompt", "system_message", "SystemPrompt", "system-instruction"])
def test_columns_are_known_by_their_usual_spellings(system, rows_of):
    rows = rows_of(f"{system},Instruction,Input Text,Output", "s,a,c,b", name="rows.csv")

    assert rows == [{"messages": tiny.chat("a\nc", "b", system="s")}]


def test_an_img_tag_around_a_file_is_an_image_and_any_other_is_text(rows_of, tmp_path):
    tagged = "<img>1.png</img> or <img>b c.JPG</img>?"
    expected = {
        "messages": tiny.chat("<image> or <image>?", "b"),
        "images": [f"{tmp_path}/1.png", f"{tmp_path}/b c.JPG"],
    }
    html = {"messages": tiny.chat("Is <img>alt</img> valid?", "Nor <img>1.png</img>")}
    for name in ("1.png", "b c.JPG"):
        Image.new("RGB", (4, 4)).save(tmp_path / name)

    assert rows_of({"query": tagged, "response": "b"}) == [expected]
    assert rows_of({"messages": tiny.chat(tagged, "b")}, html) == [expected, html]


def test_lone_answers_are_documents_but_not_among_conversations(rows_of):
    document, conversation = {"messages": [ANSWER]}, {"messages": [QUESTION, ANSWER]}

    assert rows_of(document, document) == [{"text": "b"}] * 2
    for rows, message in [((document, conversation), "began with a lone"), ((conversation, document), "no user turn")]:
        with pytest.raises(InputError, match=f"line 2: .*{message}"):
            rows_of(*rows)


def test_a_txt_holds_documents_unless_it_is_json_or_a_table(rows_of):
    lines = ["[1] Letters, messages, and calls.", "Answer", '"Quoted", she said; twice.']
    pair = [{"messages": [QUESTION, ANSWER]}]

    assert rows_of(lines[0] + " ", "", *lines[1:], name="a.txt") == [{"text": line} for line in lines]
    assert rows_of({"question": "a", "answer": "b"}, name="a.txt") == pair
    assert rows_of("My title", "Question\tAnswer", "a\tb", name="a.TXT") == pair
    assert rows_of("Frage;Antwort", "a;b", name="a.txt", columns=["frage=question", "antwort=answer"]) == pair
    with pytest.raises(InputError, match="do not say which is the question"):
        rows_of("Frage\tAntwort", "a\tb", name="a.txt")


def test_rows_in_a_wrapper_are_read_and_a_row_with_such_a_key_stays_a_row(rows_of):
    row, other = {"question": "a", "answer": "b"}, {"question": "c", "answer": "d"}

    assert (
        rows_of({"version": 2, "Data": [row, row]}, row | {"examples": [other]})
        == [{"messages": [QUESTION, ANSWER]}] * 3
    )
    with pytest.raises(InputError, match=r'line 1, item 2 of "rows": .*empty answer'):
        rows_of({"rows": [row, row | {"answer": ""}]})
    with pytest.raises(InputError, match="do not say which"):
        rows_of({"train": [row], "test": [other]})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [QUESTION, said([part("x", train=False), part("b")])]}, "only a part of message 2"),
        ({"messages": [QUESTION, said("x", loss=False), ANSWER]}, "only a part of the answer"),
        ({"messages": [QUESTION, said("b", train_detail=[{"begin_offset": 0}])]}, "only a part of message 2"),
        ({"messages": [QUESTION, said("b", loss_scale=2, weight=3)]}, "two different weights"),
        ({"messages": tiny.chat("Where?", "<bbox>"), "objects": {"bbox": [[1, 2, 3, 4]]}}, '"objects" is not filled'),
    ],
)
def test_a_row_that_would_train_something_else_is_refused(row, message, rows_of):
    with pytest.raises(InputError, match=message):
        rows_of(row)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "a", "chosen": "b", "rejected": "c"},
        {"prompt": "a", "chosen": [ANSWER], "rejected": [said("c")]},
        {"prompt": [QUESTION], "chosen": [ANSWER], "rejected": [said("c")]},
        {"prompt": "a", "chosen": [QUESTION, ANSWER], "rejected": [QUESTION, said("c")]},
        {"instruction": "a", "input": "", "chosen": "b", "rejected": "c"},
        {"conversations": [{"from": "human", "value": "a"}], "chosen": {"from": "gpt", "value": "b"}, "rejected": "c"},
        {"messages": [QUESTION], "chosen": "b", "rejected": "c"},
        {"messages": [QUESTION, ANSWER], "rejected_response": "c"},
        {"messages": [QUESTION, ANSWER], "kto_tag": False},
        {"text": "a", "label": "b"},
        {"question": "a", "choices": ["x", "y"], "answer": "b"},
        {"question": "a", "Option A": "x", "Option B": "y", "answer": "b"},
        {"question": "a", "A": "x", "B": "y", "answer": "b"},
    ],
    ids=json.dumps,
)
def test_the_columns_that_a_refusal_advises_work(row, rows_of):
    with pytest.raises(InputError) as refused:
        rows_of(row)
    advised = shlex.split(re.search(r"add --columns ((?:'[^']*' ?|\w+=\w+ ?)+)", str(refused.value))[1])

    assert rows_of(row, columns=advised) == [{"messages": [QUESTION, ANSWER]}]


def test_two_system_prompts_must_agree_and_choices_in_the_question_are_fine(rows_of):
    row = {"messages": tiny.chat("a", "b", system="s")}

    assert rows_of(row | {"system": "s "}) == rows_of(row | {"system": "t"}, columns="system=_") == [row]
    with pytest.raises(InputError, match=r"two different system prompts.*system=_"):
        rows_of(row | {"system": "t"})
    assert rows_of({"question": "x or y?", "choices": ["x", "y"], "answer": "x"}) == [
        {"messages": tiny.chat("x or y?", "x")}
    ]
