"""Files become the rows that they hold, or one clear error."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tiny
from ftswift import InputError
from ftswift.arguments.data import DatasetOptions, ValidationOptions
from ftswift.data.reading import read_conversations
from ftswift.data.selection import select_rows

ROWS = [tiny.chat("Où?\u2028Ici?", " 你好 ", system="Be brief."), tiny.chat("1 - 1", "0")]
TEXT = "".join(json.dumps({"messages": row}, ensure_ascii=False) + "\n" for row in ROWS)
GOOD = TEXT.split("\n")[1]


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n\r\n").encode(),
        TEXT.rstrip("\n").encode(),
        TEXT.replace('"messages"', '"id": 7, " Messages"').replace('"user"', '"User "').encode(),
        TEXT.replace('"0"', "0").encode(),
        TEXT.replace('"0"', '[{"type": "text", "text": "0"}], "tool_calls": null').encode(),
    ],
    ids=["plain", "bom", "utf-16", "crlf", "no last newline", "case and extras", "number", "parts"],
)
def test_ways_of_saving_a_file_read_alike(content, cli, tmp_path):
    (tmp_path / "rows.jsonl").write_bytes(content)

    assert tiny.read_lines(cli("data", "rows.jsonl").out) == [{"messages": row} for row in ROWS]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (GOOD[:-3], "not valid JSON"),
        ('{"query": "a", "response": "b"}', 'no "messages" list'),
        (GOOD.replace("assistant", "user"), "no assistant turn"),
        (GOOD.replace('"user"', '"narrator"'), "unknown role 'narrator'"),
        (GOOD.replace('"0"', '" "'), "empty answer"),
        (GOOD.replace('"0"', '"0", "content": "1"'), "given twice"),
        (GOOD.replace('"0"', '"0", "weight": 0'), "its own weight"),
        (GOOD.replace('"0"', '"\\ud83d"'), "surrogate"),
        (GOOD.replace('{"messages"', '{"tools": [{}], "messages"'), "'tools'"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_row_is_refused_with_its_physical_line(line, cause, tmp_path):
    (tmp_path / "rows.jsonl").write_text(f"{GOOD}\n\n{line}\n{line}\n")

    with pytest.raises(InputError, match=f"rows.jsonl, line 3: .*{cause}.*Other bad lines: 1"):
        read_conversations(tmp_path / "rows.jsonl")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(at=st.integers(0, len(TEXT)), noise=st.binary(max_size=6), removed=st.integers(0, 12))
def test_damaged_bytes_give_rows_or_our_own_error(at, noise, removed, tmp_path):
    (tmp_path / "rows.jsonl").write_bytes(TEXT.encode()[:at] + noise + TEXT.encode()[at + removed :])

    try:
        rows = read_conversations(tmp_path / "rows.jsonl")
    except InputError as error:
        assert "rows.jsonl" in str(error)
    else:
        assert all(isinstance(message["content"], str) for row in rows for message in row.messages)


def test_files_are_joined_and_sampled(cli, dataset, tmp_path):
    tiny.write_rows(tmp_path / "take#1", ROWS)

    def rows(*words):
        return [row["messages"] for row in tiny.read_lines(cli("data", *words).out)]

    sample = rows(f"{dataset}#5")
    assert len({json.dumps(row) for row in sample}) == 5
    assert all(row in tiny.colour_rows() for row in sample)
    assert rows(f"{dataset}#5", "take#1") == sample + ROWS
    assert rows(f"{dataset}#5", "--dataset_seed", 1) != sample
    assert rows("take#1#4") == ROWS * 2


def test_system_fills_in_only_where_a_row_has_none(cli, tmp_path):
    tiny.write_rows(tmp_path / "rows.jsonl", ROWS)

    shown = tiny.read_lines(cli("data", "rows.jsonl", "--system", "Count.").out)

    assert [row["messages"][0]["content"] for row in shown] == ["Be brief.", "Count."]


def test_a_repeated_row_is_never_on_both_sides_of_the_split(dataset):
    rows = select_rows(DatasetOptions(dataset=(f"{dataset}#72",)), ValidationOptions(dataset_test_ratio=0.25), None)

    (held_out,) = rows.validation.values()
    assert (len(held_out), len(rows.train)) == (6, 54)
    assert not any(row in rows.train for row in held_out)


def test_data_with_a_model_shows_labels_statistics_or_tokens(cli, dataset, model_folder, monkeypatch):
    tokens = tiny.read_lines(cli("data", dataset, "--model", model_folder, "--tokens").out)
    plain = cli("data", dataset, "--model", model_folder).out
    monkeypatch.setenv("FORCE_COLOR", "1")
    coloured = cli("data", dataset, "--model", model_folder).out

    expected = tiny.tokenizer().apply_chat_template(tiny.colour_rows())["input_ids"]
    assert [row["input_ids"] for row in tokens] == expected
    assert all(row.keys() == {"input_ids", "labels"} for row in tokens)
    assert "assistant\n[[blue<|im_end|>]]" in plain
    assert f"24 rows; tokens a row: min {min(map(len, expected))}" in plain
    assert "assistant\n\x1b[1;32mblue<|im_end|>\x1b[0m" in coloured


def test_a_rows_text_cannot_drive_the_terminal(cli, model_folder, tmp_path):
    tiny.write_rows(tmp_path / "rows.jsonl", [tiny.chat("\x1b[2Jgone", "ok")])

    assert "\\x1b[2Jgone" in cli("data", "rows.jsonl", "--model", model_folder).out
