"""A row, cell or image past its limit is a bad row, and is never unpacked, tokenized or decoded whole."""

import io
import json
import random
import struct
import zipfile
import zlib
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import tiny
import tiny_vlm
from datafiles import read, workbook
from ftswift import InputError
from ftswift.data.bad_rows import BadRowError
from ftswift.data.images.references import open_image
from ftswift.data.readers import columnar, workbook_limits
from ftswift.data.templates import label_masking, long_documents

GOOD = {"question": "a", "answer": "b"}
LONG = "é" * 2_000_001


def write(*rows):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return "rows.jsonl"


@pytest.mark.slow
@pytest.mark.parametrize(
    "row",
    [
        GOOD | {"question": LONG},
        GOOD | {"reasoning_content": LONG},
        GOOD | {"tools": [{"name": "f", "description": LONG}]},
        {
            "messages": [
                {"role": "user", "content": "a"},
                {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"x": LONG}}]},
            ]
        },
    ],
    ids=["turn", "reasoning", "tools", "call"],
)
def test_a_conversation_past_the_limit_is_a_bad_row(row, cli):
    rows = write(GOOD | {"question": LONG[100:]}, row)

    assert "line 2: the conversation has 4,000," in cli("data", rows, code=2).err
    assert len(cli("data", rows, "--skip_bad_rows").out.splitlines()) == 1


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(long_documents, "WINDOW", 400)
    monkeypatch.setattr(long_documents, "OVERLAP", 160)


def document():
    words = ["The sky", " is", " blue", ".", "\n\n", "  ", "1234567", " 长江", "😀", "<|im_end|>", "a" * 500, " " * 300]
    return "".join(random.Random(0).choices(words, [30] * 10 + [1, 1], k=3000))


@pytest.mark.slow
def test_a_long_document_is_tokenized_in_windows_to_the_ids_of_the_whole(cli, model_folder, small_windows, monkeypatch):
    tokenizer = tiny.tokenizer()
    whole = [*tokenizer(document(), add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
    monkeypatch.setattr(label_masking, "CHARACTERS_AT_ONCE", 400)
    lengths, call = [], type(tokenizer).__call__

    def recorded(self, text, **options):
        lengths.append(len("".join(text)))
        return call(self, text, **options)

    monkeypatch.setattr(type(tokenizer), "__call__", recorded)
    rows = write(short := {"text": "Short. " * 40}, short, {"text": document()}, short)

    first, second, *pieces, last = tiny.read_lines(cli("data", rows, "--model", model_folder, "--tokens").out)

    assert [token for piece in pieces for token in piece["input_ids"][1:]][-len(whole) + 1 :] == whole[1:]
    assert first == second == last
    assert max(lengths) == 400


def test_a_long_document_whose_windows_cannot_be_joined_is_a_bad_row(small_windows):
    def one_token(text, **options):  # as WordPiece reads an endless word
        return {"input_ids": [0], "offset_mapping": [(0, len(text))]}

    with pytest.raises(BadRowError, match="no break near character 400"):
        long_documents.tokenize_in_windows("a" * 1000, one_token)


@pytest.fixture
def small_cells(monkeypatch):
    monkeypatch.setattr(workbook_limits, "MAX_ROW_CHARACTERS", 5000)
    monkeypatch.setattr(workbook_limits, "BLOCK_BYTES", 7)


def test_a_huge_cell_never_reaches_openpyxl_and_is_a_bad_row(cli, small_cells):
    questions = ["a < b", "é" * 800, "x" * 5001, "z"]
    Path("book.xlsx").write_bytes(workbook(Data=[["question", "answer"], *([text, "b"] for text in questions)]))

    assert "sheet Data, row 4: the row is larger than the limit" in cli("data", "book.xlsx", code=2).err
    kept = tiny.read_lines(cli("data", "book.xlsx", "--skip_bad_rows").out)
    assert [row["messages"][0]["content"] for row in kept] == ["a < b", "é" * 800, "z"]
    with Path("book.xlsx").open("rb") as file:
        bounded = openpyxl.load_workbook(workbook_limits.without_huge_texts(file, "book.xlsx"))
    assert len(bounded["Data"]["A4"].value) < 20


def test_a_workbook_of_many_nearly_huge_cells_is_refused(cli, small_cells):
    with zipfile.ZipFile("book.xlsx", "w", zipfile.ZIP_DEFLATED) as book:
        book.writestr("xl/sharedStrings.xml", f"<si><t>{'a' * 4900}</t></si>" * 100)

    assert "unpacks to over 300 times its size" in cli("data", "book.xlsx", code=2).err


def test_a_huge_parquet_row_is_refused_by_its_metadata(cli, monkeypatch):
    monkeypatch.setattr(columnar, "MAX_ROW_CHARACTERS", 1000)
    table = pa.table({"question": ["a", "b", "c", "d" * 10_000], "answer": ["b"] * 4})
    pq.write_table(table, "rows.parquet", row_group_size=2, write_statistics=False)

    assert "rows.parquet, one of rows 3 to 4: the row is larger" in cli("data", "rows.parquet", code=2).err


def png_header(width, height):
    """A PNG that claims this size, and would be called broken if it were decoded."""
    Image.new("RGBA", (1, 1)).save(file := io.BytesIO(), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + (content := file.getvalue())[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [(8193, 8192), (13_000, 13_000), (50_000, 50_000)])
def test_an_image_past_the_limit_is_refused_by_its_header(size, cli):
    Path("huge.png").write_bytes(png_header(*size))
    rows = write(GOOD, GOOD | {"images": ["huge.png"]})

    refusal = cli("data", rows, code=2).err

    assert "line 2: the image" in refusal and "past the limit of 67,108,864 pixels" in refusal
    assert len(cli("data", rows, "--skip_bad_rows").out.splitlines()) == 1


def test_an_image_from_python_has_the_same_limit():
    with pytest.raises(InputError, match="row 1: an image is 8,193 x 8,192, past the limit"):
        read([GOOD | {"images": [Image.new("1", (8193, 8192))]}])


@pytest.mark.slow
def test_an_image_that_the_processor_would_make_huge_is_a_bad_row(cli):
    Image.new("RGB", (1, 1_000_000)).save("thin.png")
    model = tiny_vlm.save(Path("model"), "llava")

    assert (
        "would enlarge 1 x 1,000,000"
        in cli("data", write(GOOD | {"images": ["thin.png"]}), "--model", model, code=2).err
    )


def test_every_transparency_becomes_white_as_in_alpha_compositing(tmp_path):
    values = Image.linear_gradient("L")
    (image := Image.merge("RGBA", [values] * 3 + [values.rotate(90)])).save(path := tmp_path / "all.png")

    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")

    assert open_image(str(path)).tobytes() == expected.tobytes()
