"""Every file type gives the rows that it holds, however it was saved, or one clear error."""

import datetime
import gzip
import json
import os
from pathlib import Path

import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tiny
from datafiles import FILE_TYPES, ROW_FORMATS, read, workbook
from ftswift import InputError
from ftswift.data.formats.values import MAX_ROW_CHARACTERS
from ftswift.utils.text_files import CHUNK_SIZE

# What other readers retype, split or evaluate.
AWKWARD = [
    "007",
    "NA",
    "null",
    "1e5",
    "TRUE",
    "=1+1",
    "[]",
    '"',
    ",",
    ";",
    "\t",
    "\n",
    " ",
    "}{",
    "\\",
    "\u2028",
    "é😀",
]
TEXTS = st.lists(st.sampled_from(AWKWARD), min_size=1, max_size=4).map("".join).filter(str.strip)
PAIRS = st.lists(st.lists(TEXTS, min_size=2, max_size=2), min_size=1, max_size=3)
CONVERSATIONS = st.lists(st.tuples(st.just("") | TEXTS, PAIRS), min_size=1, max_size=3)
IN_A_FOLDER = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
SAMPLE = [ROW_FORMATS["messages"]("Be brief.", [["Où?", "Ici."], ["1 - 1", "0"]])] * 2


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def texts(name, content=None, **flags):
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [[message["content"] for message in row["messages"]] for row in read(name, **flags)]


@pytest.mark.slow
@pytest.mark.parametrize("name", FILE_TYPES)
@settings(IN_A_FOLDER, max_examples=12)
@given(conversations=CONVERSATIONS)
def test_any_conversation_in_any_row_format_and_file_type_reads_back(name, conversations):
    expected = [tiny.chat(*(text for pair in pairs for text in pair), system=system) for system, pairs in conversations]

    for shape in ROW_FORMATS.values():
        Path(name).write_bytes(FILE_TYPES[name]([shape(*conversation) for conversation in conversations]))

        assert [row["messages"] for row in read(name)] == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", FILE_TYPES)
@IN_A_FOLDER
@given(
    at=st.floats(0, 1), noise=st.binary(max_size=8), removed=st.sampled_from([None, 0, 9, 10**6]), skip=st.booleans()
)
def test_any_bytes_give_rows_or_our_own_error(name, at, noise, removed, skip):
    whole = FILE_TYPES[name](SAMPLE)
    start = int(at * len(whole))
    Path(name).write_bytes(whole[:start] + noise + whole[start + (len(noise) if removed is None else removed) :])

    try:
        rows = read(name, skip_bad_rows=skip)
    except InputError as error:
        assert name in str(error)
    else:
        assert rows
        assert all(isinstance(message["content"], str) for row in rows for message in row["messages"])


@pytest.mark.parametrize("name", FILE_TYPES)
def test_a_file_type_is_detected_without_its_suffix(name):
    assert texts("data", FILE_TYPES[name](SAMPLE)) == [["Be brief.", "Où?", "Ici.", "1 - 1", "0"]] * 2


@pytest.mark.parametrize(
    "content",
    [
        'question,answer\r\n\r\n"a, b",007\r\n,\r\n',
        '\ufeffsep=;\n"Our ""best\n\n Answer ;ID;QUESTION\n007;1;a, b\n',
        'question, answer\n"a, b", "007"',
        'Text\n,question,answer,,\n0,"a, b",007,,\n,question,answer,,\n',
        "question|answer\na, b|007\r",
    ],
    ids=["crlf and blanks", "title and semicolons", "spaces", "index and joined files", "pipes"],
)
def test_ways_of_typing_a_table_read_alike(content):
    assert texts("rows.csv", content) == [["a, b", "007"]]


def test_tab_separated_text_may_lack_quoting():
    assert texts("rows.tsv", 'question\tanswer\n"Hi" means?\t27" wide\n') == [['"Hi" means?', '27" wide']]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'question,answer\n"a\n\nb",c\n\nd,\n', "line 6: the row has an empty answer"),
        ("a.csv", "question,answer\na,b, and c\n", "line 2: the row has 3 cells"),
        ("a.csv", 'question,answer\na,"b\nc,d\n', "line 2: a cell's quotes"),
        ("a.csv", "question,answer,Answer\na,b,c\n", "line 1: the column 'answer' is given twice"),
        ("a.csv", "Title\nFrage;Antwort\na;b\n", "'Frage', 'Antwort'.*--columns"),
        ("a.csv", "question,answer\n", "is empty"),
        ("a.csv", "```csv\nquestion,answer\na,b\n```", "code fence"),
        ("a.csv", "question,answer\n".encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        ("a.json", '[{"question": "a", "answer": "b"},\n{"question": "c", "answer": "d"}', "cut short"),
        ("a.json", '[{"question": "a", "answer": "b"}, {"question": "c", "answer": ""}]', "line 1, item 2"),
        ("a.jsonl", "", "is empty"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "save it as xlsx"),
        ("a.xlsx", workbook(A=[["question", "answer"], [], ["a", "#N/A"]]), "sheet A, row 3: cell B3 shows the error"),
        ("a.gz", FILE_TYPES["rows.jsonl.gz"](SAMPLE)[:-9], "damaged gzip"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_a_file_that_cannot_be_read_is_refused_with_its_place(name, content, message):
    with pytest.raises(InputError, match=message):
        texts(name, content)


def test_skipping_finds_the_next_pretty_printed_row_but_never_guesses_inside_an_array():
    rows = [json.dumps({"question": text, "answer": "{\n}", "x": {"y": []}}, indent=2) for text in "abc"]
    rows[1] = rows[1].replace('"b"', "b")

    for joint in ("", "\n"):
        assert [row[0] for row in texts("a.json", joint.join(rows), skip_bad_rows=True)] == ["a", "c"]
    with pytest.raises(InputError, match="line 7: not valid JSON"):
        texts("a.json", f"[{','.join(rows)}]", skip_bad_rows=True)


@pytest.mark.parametrize("name", ["rows.jsonl", "array.json", "pretty.json", "rows.csv"])
def test_rows_are_read_across_chunks(name):
    pairs = [["é" * length, "\\😀"] for length in (*range(1, 500), 3 * CHUNK_SIZE)]

    assert texts(name, FILE_TYPES[name]([{"question": q, "answer": a} for q, a in pairs])) == pairs


@pytest.mark.slow
@pytest.mark.parametrize(("name", "start"), [("a.jsonl", '{"text": "'), ("a.csv", "text\nb\n")])
def test_a_row_past_the_size_limit_is_refused(name, start):
    with pytest.raises(InputError, match="limit of 32,000,000 characters"):
        texts(name, start + "a" * (MAX_ROW_CHARACTERS + 2 * CHUNK_SIZE))


@pytest.mark.parametrize(("encoding", "word"), [("gbk", "长江"), ("cp1252", "Käse")])
def test_a_legacy_encoding_is_refused_by_name_and_read_with_its_flag(encoding, word):
    text = "question,answer\n" + "a,b\n" * 2 + f"c,{word}\n"

    with pytest.raises(InputError, match=f"line 4: not UTF-8.*--encoding {encoding}"):
        texts("old.csv", text.encode(encoding))
    assert texts("old.csv", encoding=encoding)[-1] == ["c", word]
    assert texts("new.csv", text, encoding=encoding)[-1] == ["c", word]


@pytest.mark.parametrize("saved_as", ["gbk", "utf-8"])
def test_the_encoding_is_decided_far_into_a_gzipped_pipe(saved_as):
    text = "question,answer\n" + "a" * 2 * CHUNK_SIZE + ",b\nc,长江\n"
    read_end, write_end = os.pipe()
    os.write(write_end, gzip.compress(text.encode(saved_as)))
    os.close(write_end)

    assert texts(f"/dev/fd/{read_end}", encoding="gbk")[-1] == ["c", "长江"]
    os.close(read_end)


def test_a_spreadsheets_cells_are_read_as_it_shows_them():
    shown = {
        **{"007": (7, "000"), "2.50": (2.5, "0.00"), "13%": (0.125, "0%"), "1,234.50": (1234.5, "#,##0.00")},
        **{"0.3": 0.1 + 0.2, "42": 42, "0": 0, "TRUE": True, "2031-05-17": datetime.date(2031, 5, 17), "1e5": "1e5"},
    }
    rows = [["Spring"], [], ["Question", None, "Answer"], *(["q", None, cell] for cell in shown.values())]

    assert [row[1] for row in texts("a.xlsx", workbook(Notes=[["Read me"]], Rows=rows))] == list(shown)


def test_of_several_sheets_with_rows_one_must_be_named():
    header = ["question", "answer"]

    with pytest.raises(InputError, match=r"a\.xlsx:Train"):
        texts("a.xlsx", workbook(Train=[header, ["a", "b"]], Test=[header, ["c", "d"]]))
    assert texts("a.xlsx:test#2") == [["c", "d"]] * 2


def test_a_folder_gives_its_data_files_without_other_splits_and_a_glob_what_it_matches():
    Path("data/more").mkdir(parents=True)
    for name in ("train.csv", "more/extra.CSV", "test.csv", ".hidden.csv", "notes.md"):
        Path("data", name).write_text(f"question,answer\n{name},a\n")

    assert [row[0] for row in texts("data")] == ["more/extra.CSV", "train.csv"]
    assert [row[0] for row in texts("data/t*.csv")] == ["test.csv", "train.csv"]


def test_a_pipe_is_read():
    out, into = os.pipe()
    os.write(into, b"question,answer\na,b\n")
    os.close(into)

    assert texts(f"/dev/fd/{out}") == [["a", "b"]]
    os.close(out)


@pytest.mark.slow
def test_rows_come_from_python_as_a_list_a_generator_or_a_dataset():
    import datasets

    table = datasets.Dataset.from_list(SAMPLE)
    table.save_to_disk("saved")

    for given_rows in (SAMPLE, iter(SAMPLE), table, table.to_iterable_dataset(), table.to_pandas(), "saved"):
        assert read(given_rows) == SAMPLE
    assert read([table, SAMPLE, "saved"]) == SAMPLE * 3
    with pytest.raises(InputError, match="one split"):
        read(datasets.DatasetDict(train=table))
    with pytest.raises(InputError, match="rows from Python, row 2: the row has an empty answer"):
        read([{"question": "a", "answer": 0}, {"question": "b", "answer": float("nan")}])


@pytest.mark.slow
def test_a_hub_data_set_has_subsets_and_splits(hub):
    def table(word):
        return FILE_TYPES["rows.parquet"]([{"question": word, "answer": "a"}])

    card = b"""---
configs:
- config_name: easy
  default: true
  data_files: [{split: train, path: x/0-*}, {split: extra, path: [x/1-*]}]
- {config_name: hard, data_files: y.parquet}
---
"""
    listed = {"README.md": card, "x/0-0.parquet": table("0"), "x/1-0.parquet": table("1"), "y.parquet": table("y")}
    hub.seed("acme/card", listed, kind="datasets")
    names = ("en/train-0", "en/test-0", "de/train-0")
    hub.seed("acme/folders", {f"{name}.parquet": table(name) for name in names}, kind="datasets")

    expected = {"card": "0", "card::extra": "1", "card:hard": "y", "folders:de": names[2], "folders:en:test": names[1]}
    assert {name: texts(f"{hub.name}:acme/{name}") for name in expected} == {n: [[q, "a"]] for n, q in expected.items()}
    for name, message in {"card:none": "easy, hard", "card::none": "train, extra", "folders": "de, en"}.items():
        with pytest.raises(InputError, match=message):
            texts(f"{hub.name}:acme/{name}")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "Frage,Antwort,Typ\nWer?,Ich,text\nWo?,Da,code\n", "'Frage', 'Antwort', 'Typ'"),
        ("a.csv", "question,answer,\nHello, how are you?,Fine\n", "line 2.*put quotes"),
        ("a.tsv", 'question\tanswer\nstory?\t"It was dark\nheight?\t6 ft 2"\n', "line 2.*runs on"),
    ],
)
def test_a_table_that_would_be_misread_is_refused(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)

    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


def test_a_value_that_is_a_known_name_is_not_a_header(tmp_path):
    (tmp_path / "a.csv").write_text("text,source\nHello,conversation\n")

    assert read(tmp_path / "a.csv") == [{"text": "Hello"}]


def test_a_merged_cell_counts_in_each_row_and_a_formula_needs_its_result(tmp_path):
    book = openpyxl.Workbook()
    for cells in (["system", "question", "answer"], ["s", "a", "b"], [None, "c", "d_x000A_e"], [None, "f", "g"]):
        book.active.append(cells)
    book.active.merge_cells("A2:A3")
    book.save(tmp_path / "a.xlsx")
    book.active["A4"] = "=A2"
    book.save(tmp_path / "b.xlsx")

    chats = [tiny.chat("a", "b", system="s"), tiny.chat("c", "d\ne", system="s"), tiny.chat("f", "g")]
    assert read(tmp_path / "a.xlsx") == [{"messages": chat} for chat in chats]
    with pytest.raises(InputError, match="row 4: a formula has no saved result"):
        read(tmp_path / "b.xlsx")
