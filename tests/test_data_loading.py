"""Loading data: encodings, bad rows, warnings, sampling and the validation split."""

import json
from pathlib import Path

import pytest

import tiny
from datafiles import read
from ftswift import InputError
from ftswift.arguments.commands import DataArguments
from ftswift.run.data_setup import load_data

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
        ('{"frage": "a", "antwort": "b"}', 'no "messages"'),
        ('{"text": "a"}', 'no "messages"'),
        ("[1, 2]", "not a JSON object"),
        ("// a note", "a comment"),
        (GOOD.replace("}]}", "},]}"), "a comma after the last item"),
        (GOOD.replace("assistant", "user"), "no assistant turn"),
        (GOOD.replace('"user"', '"narrator"'), "unknown role 'narrator'"),
        (GOOD.replace('"0"', '" "'), "empty answer"),
        (GOOD.replace('"0"', '"0", "content": "1"'), "given twice"),
        (GOOD.replace('"0"', '"0", "weight": 0'), "no assistant turn of weight 1"),
        (GOOD.replace('"0"', '"0", "weight": -0.5'), "a number from 0 to"),
        (GOOD.replace('"0"', '{"a": 1}'), "not text"),
        (GOOD.replace('"0"', '[{"type": "image_url", "image_url": "a.png"}]'), "'image_url'"),
        (GOOD.replace('"user"', '"tool"'), "follows no call"),
        (GOOD.replace('"0"', 'null, "tool_calls": [{"name": "f", "arguments": "{"}]'), "not valid JSON"),
        (GOOD.replace('{"messages"', '{"images": ["a.png"], "messages"'), "a.png is missing"),
        (GOOD.replace('{"messages"', '{"rejected_response": "1", "messages"'), "preference data"),
        (GOOD.replace('{"messages"', f'{{"x": {"[" * 64}{"]" * 64}, "messages"'), "limit of 64 levels"),
        (GOOD.replace('"0"', '"\\ud83d"'), "surrogate"),
        (GOOD.replace('{"messages"', '{"tools": [{}], "messages"'), 'a tool has no "name"'),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_row_is_refused_with_its_physical_line(line, cause, tmp_path):
    (tmp_path / "rows.jsonl").write_text(f"{GOOD}\n\n{line}\n{line}\n")

    with pytest.raises(InputError, match=f"rows.jsonl, line 3: .*{cause}.*rows.jsonl, line 4: the same"):
        read(tmp_path / "rows.jsonl")


def test_the_first_few_bad_rows_are_named_and_the_rest_counted_or_all_are_listed(cli, tmp_path):
    Path("rows.jsonl").write_text("".join(f"{GOOD}\n{GOOD[:-cut]}\n" for cut in range(1, 10)))

    refused = cli("data", "rows.jsonl", code=2)
    skipped = cli("data", "rows.jsonl", "--skip_bad_rows")

    assert refused.out == ""
    assert all(f"line {line}:" in refused.err for line in (2, 4, 6, 8))
    assert "Bad rows after these: 5." in refused.err
    assert tiny.read_lines(skipped.out) == [json.loads(GOOD)] * 9
    listed = Path(skipped.err.partition("listed in ")[2].partition(". ")[0]).read_text()
    assert [row["row"] for row in tiny.read_lines(listed)] == [f"rows.jsonl, line {n}" for n in range(2, 19, 2)]


@pytest.mark.slow
def test_a_run_lists_the_rows_that_it_skips_and_an_overwrite_drops_the_list(sft, dataset):
    Path("rows.jsonl").write_text(dataset.read_text() + "{\n")

    assert "line 25" in sft(data="rows.jsonl", code=2).err
    assert "listed in out/skipped_rows.jsonl" in sft("--skip_bad_rows", "--max_steps", 1, data="rows.jsonl").err
    (listed,) = tiny.read_lines(Path("out/skipped_rows.jsonl").read_text())
    sft("--overwrite_output_dir", "--max_steps", 1)

    assert listed["row"] == "rows.jsonl, line 25"
    assert not Path("out/skipped_rows.jsonl").exists()


def test_duplicates_shared_rows_and_control_tokens_are_pointed_out(cli, model_folder):
    rows = [tiny.chat("a", "b"), tiny.chat("c<|eot|>", "d"), tiny.chat("a", "b"), tiny.chat("<|other|>", "f")]
    tiny.write_rows(Path("train.jsonl"), rows)
    tiny.write_rows(Path("val.jsonl"), [tiny.chat("x", "y"), rows[0]])

    warned = cli("data", "train.jsonl", "--val_dataset", "val.jsonl").err

    assert "1 row(s) are duplicates of an earlier row; the first is train.jsonl, line 3" in warned
    assert "left out of the scores; the first is val.jsonl, line 2" in warned
    assert "2 row(s) hold a control token" in warned
    assert "1 row(s) hold a control token" in cli("data", "train.jsonl", "--model", model_folder).err
    assert "warning" not in cli("data", "val.jsonl").err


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
    rows = load_data(DataArguments(dataset=f"{dataset}#72", dataset_test_ratio=0.25))

    (held_out,) = rows.validation.values()
    assert (len(held_out), len(rows.train)) == (4, 60)
    assert not any(row.messages == other.messages for row in held_out for other in rows.train)
    # A file that grows between two releases depends on this very choice.
    assert [tiny.colour_rows().index(list(row.messages)) for row in held_out] == [13, 17, 18, 21]
