"""Each row format gives the conversation that it means, and an unclear row is refused."""

import json

import pytest

import tiny
from datafiles import FILE_TYPES, read
from ftswift import InputError
from ftswift.arguments.commands import DataArguments

TIDE = {"name": "tide", "parameters": {"type": "object", "properties": {"Port": {"type": "string"}, "at": {"min": 1}}}}
CALL = {"type": "function", "function": {"name": "tide", "arguments": '{"Port": "Brest", "at": 2.5}'}}
WITH_TOOLS = {
    "messages": [
        {"role": "user", "content": "When?"},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "content": '{"hour": 14}'},
        {"role": "assistant", "content": "At two."},
    ],
    "tools": [{"type": "function", "function": TIDE}],
}
BARE_CALL = {"name": "tide", "arguments": {"Port": "Brest", "at": 2.5}}


@pytest.fixture
def rows_of(tmp_path):
    def written_and_read(*rows, name="rows.jsonl", **flags):
        (tmp_path / name).write_bytes(FILE_TYPES[name](list(rows)))
        return read(tmp_path / name, **flags)

    return written_and_read


@pytest.mark.parametrize(
    ("row", "texts"),
    [
        ({"instruction": "a", "input": "b", "output": "c", "text": "spare"}, ["a\nb", "c"]),
        ({" Instruction": "a", "input": None, "RESPONSE": 0}, ["a", "0"]),
        ({"input": "a", "output": True}, ["a", "true"]),
        ({"query": "c", "response": "d", "history": "[['a', 'b']]"}, ["a", "b", "c", "d"]),
        ({"question": "a", "answer": "b", "conversation": "17"}, ["a", "b"]),
        ({"prompt": "spare", "answer": "spare", "messages": tiny.chat("a", "b")}, ["a", "b"]),
        ({"messages": tiny.chat("a", "b"), "chosen": "b", "rejected": "c", "images": []}, ["a", "b"]),
    ],
)
def test_a_row_gives_its_turns(row, texts, rows_of):
    assert rows_of(row) == [{"messages": tiny.chat(*texts)}]


def turns(*pairs):
    return [{"from": role, "value": value} for role, value in pairs]


@pytest.mark.parametrize(
    "row",
    [
        WITH_TOOLS,
        {
            "conversations": turns(
                ("human", "When?"),
                ("function_call", json.dumps(BARE_CALL)),
                ("observation", {"hour": 14}),
                ("gpt", "At two."),
            ),
            "tools": json.dumps([TIDE]),
        },
        {
            "messages": [
                {"role": "user", "content": "When?"},
                {"role": "assistant", "content": "", "function_call": BARE_CALL},
                {"role": "function", "content": '{"hour": 14}'},
                {"role": "assistant", "content": "At two.", "tool_calls": None},
            ],
            "functions": [TIDE],
        },
    ],
    ids=["openai", "sharegpt", "older openai"],
)
def test_tools_and_arguments_keep_their_keys_order_and_numbers(row, rows_of):
    assert json.dumps(rows_of(row)) == json.dumps([WITH_TOOLS])


def test_calls_in_turns_of_their_own_join_the_assistants_turn(rows_of):
    said = turns(("human", "When?"), ("gpt", "One moment."), ("tool_call", BARE_CALL), ("tool_call", BARE_CALL))

    (row,) = rows_of({"conversations": said})

    assert row["messages"][1:] == [{"role": "assistant", "content": "One moment.", "tool_calls": [CALL, CALL]}]


def test_tools_do_not_gain_each_others_parameters_from_arrow(rows_of):
    other = {"name": "alarm", "parameters": {"type": "object", "properties": {"hour": {"type": "integer"}}}}
    rows = [{"messages": tiny.chat("a", "b"), "tools": [{"type": "function", "function": f}]} for f in (TIDE, other)]

    assert rows_of(*rows, name="rows.parquet") == rows


def test_only_the_completion_of_a_conversational_prompt_is_to_be_learnt(rows_of):
    (row,) = rows_of({"prompt": tiny.chat("a", "b", "c"), "completion": [{"role": "assistant", "content": "d"}]})

    assert [(m["content"], m.get("weight")) for m in row["messages"]] == [
        ("a", None),
        ("b", 0),
        ("c", None),
        ("d", None),
    ]


@pytest.mark.parametrize(
    ("rows", "message", "columns"),
    [
        ([{"Frage": "a", "Antwort": "b"}], "'frage', 'antwort'.*--columns", ["frage=question", "Antwort=answer"]),
        ([{"prompt": "a", "chosen": "b", "rejected": "c"}], "preference data.*chosen=answer", '{"chosen": "answer"}'),
        ([{"prompt": "a", "input": "c", "output": "b"}], "part of the question.*input=input", "input=_"),
        ([{"instruction": "a", "query": "c", "output": "b"}], "part of the question", "query=_"),
        ([{"prompt": "a", "completion": "b", "label": 0}], "marks the answer as a bad one", "label=_"),
        ([{"messages": tiny.chat("a", "b"), "label": False}], "marks the answer as a bad one", "label=_"),
        ([{"text": "a", "label": "b"}], "question or a document", {"text": "question", "label": "answer"}),
        ([{"question": "a", "answer": "b", "prompt": "c", "completion": "d"}], "could be", "prompt=_"),
        (
            [{"question": "a", "answer": "c", "fixed": "b", "output": "d", "instruction": "e"}],
            "could be",
            ["fixed=answer"],
        ),
    ],
)
def test_an_unclear_row_is_refused_until_columns_settle_it(rows, message, columns, rows_of):
    with pytest.raises(InputError, match=message):
        rows_of(*rows)
    assert rows_of(*rows, columns=columns) == [{"messages": tiny.chat("a", "b")}]


def test_a_context_joins_any_question_and_a_mapped_column_is_never_ignored(rows_of):
    row = {"question": "a", "context": "c", "answer": "b"}

    assert rows_of(row, columns="context=input") == [{"messages": tiny.chat("a\nc", "b")}]
    with pytest.raises(InputError, match="has no use for"):
        rows_of({"messages": tiny.chat("a", "b"), "context": "c"}, columns="context=input")


def test_keys_that_are_null_or_false_are_absent(rows_of):
    spare = {"chosen": None, "rejected": None, "image": False, "rejected_response": False, "system": True}

    assert rows_of({"messages": tiny.chat("a", "b"), **spare}) == [{"messages": tiny.chat("a", "b")}]


def test_a_mistyped_key_is_not_taken_for_another_format(rows_of):
    good, mistyped = {"instruction": "a", "input": "b", "output": "c"}, {"instrution": "a", "input": "b", "output": "c"}

    for rows in ([good, mistyped], [mistyped, good]):
        with pytest.raises(InputError, match=r"line 2: the row is .*, but the file began as"):
            rows_of(*rows)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"columns": "frage=question"}, "'frage', which no row has"),
        ({"columns": "question=frage"}, "After the = comes one of"),
        ({"columns": "frage"}, "write YOURS=OURS"),
        ({"encoding": "base64"}, "is unknown"),
        ({"train_on": "last"}, "no effect without --model"),
    ],
)
def test_a_reading_flag_that_cannot_take_effect_is_refused(flags, message, rows_of):
    with pytest.raises(InputError, match=message):
        rows_of({"question": "a", "answer": "b"}, **flags)


def test_a_config_file_is_read_with_the_same_care(tmp_path):
    (tmp_path / "a.yaml").write_text("Dataset:\xa0a.csv\r\ncolumns: {Frage: question}\r\n", encoding="utf-16")
    (tmp_path / "a.json").write_text('{"dataset": "a", "system": "a \u2028 b\x85"}', encoding="utf-8")
    (tmp_path / "deep.yaml").write_text("dataset: &a [*a]")

    args = DataArguments(config=tmp_path / "a.yaml")

    assert (args.dataset, args.columns) == (("a.csv",), ("Frage=question",))
    assert DataArguments(config=tmp_path / "a.json").system == "a \u2028 b\x85"
    with pytest.raises(InputError, match="line 1: the value is nested"):
        DataArguments(config=tmp_path / "deep.yaml")
