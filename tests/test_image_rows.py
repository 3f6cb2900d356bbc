"""Reading rows with images."""

import base64
import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import tiny
from ftswift.data.images.references import open_image, upright_size

QUESTION = tiny.chat("<image>What?", "red")


def png(colour="red"):
    Image.new("RGB", (6, 4), colour).save(encoded := io.BytesIO(), "PNG")
    return encoded.getvalue()


def in_parts(part):
    return [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}, QUESTION[1]]


def write(path, *rows):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path(path).with_name("a.png").write_bytes(png())


def test_each_way_of_giving_an_image_reads_alike_and_from_any_folder(cli):
    text = base64.b64encode(png()).decode()
    llava = [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "red"}]
    write(
        "set/rows.jsonl",
        {"messages": QUESTION, "images": ["a.png"], "bbox": [0, 0.5, 2, 3], "episode": "e1", "step": 2},
        {"messages": QUESTION, "images": [text]},
        {"messages": in_parts({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{text}"}})},
        {"messages": in_parts({"type": "image", "image": "a.png"})},
        {"messages": in_parts({"type": "image"}), "images": ["a.png"]},
        {"conversations": llava, "image": "a.png"},
        {"query": "What?", "response": "red", "image": "a.png"},
    )
    Path("set/rows.csv").write_text('query,response,images\nWhat?,red,"[""a.png""]"\n')
    table = {"query": ["What?"], "response": ["red"], "image": [{"bytes": png(), "path": "gone.png"}]}
    pq.write_table(pa.table(table), "set/rows.parquet")

    printed = cli("data", "set").out
    rows = tiny.read_lines(printed)
    assert [row["messages"] for row in rows] == [QUESTION] * 9
    assert all(open_image(row["images"][0]).getcolors() == [(24, (255, 0, 0))] for row in rows)
    assert (rows[1]["box"], rows[1]["episode"], rows[1]["step"]) == ([0, 0.5, 2, 3], "e1", 2)
    Path("moved.jsonl").write_text(printed)
    assert cli("data", "moved.jsonl").out == printed


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"images": ["gone.png"]}, "gone.png is missing"),
        ({"images": ["rows.jsonl"]}, "rows.jsonl is broken"),
        ({"images": [base64.b64encode(png()[:48]).decode()]}, "base64 is broken"),
        ({"images": ["http://127.0.0.1:9/a.png"]}, "none is fetched"),
        ({"images": ["a.png", "a.png"]}, "1 <image> mark(s) and 2 image(s)"),
        ({"images": [3.5, None]}, "neither a path nor base64"),
        ({"messages": tiny.chat("What?", "<image>")}, "an answer holds <image>"),
        ({"messages": in_parts({"type": "image", "image": "a.png"})}, "in two places"),
        ({"box": [1, 2, 3]}, "not four numbers"),
    ],
)
def test_a_bad_image_is_named_with_its_row_or_skipped(cli, changes, message):
    good = {"messages": QUESTION, "images": ["a.png"]}
    write("rows.jsonl", good, good | changes)

    refusal = cli("data", "rows.jsonl", code=2).err
    assert "rows.jsonl, line 2" in refusal and message in refusal
    assert len(tiny.read_lines(cli("data", "rows.jsonl", "--skip_bad_rows").out)) == 1


def test_the_cache_does_not_hide_an_image_that_broke(cli):
    write("rows.jsonl", {"messages": QUESTION, "images": ["a.png"]})
    cli("data", "rows.jsonl")
    Path("a.png").write_bytes(png()[:48])
    assert "a.png is broken" in cli("data", "rows.jsonl", code=2).err


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "seen"),
    [
        ("RGBA", (0, 0, 255, 0), "png", (255, 255, 255)),
        ("LA", (0, 128), "png", (127, 127, 127)),
        ("P", (0, 128, 0), "gif", (0, 128, 0)),
        ("CMYK", (0, 255, 255, 0), "jpg", (255, 0, 0)),
        ("I;16", 257 * 100, "png", (100, 100, 100)),
    ],
)
def test_every_mode_becomes_rgb(tmp_path, mode, colour, suffix, seen):
    Image.new(mode, (8, 8), colour).save(path := tmp_path / f"a.{suffix}")
    assert open_image(str(path)).getpixel((4, 4)) == pytest.approx(seen, abs=2)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff", "webp"])
def test_a_turned_photograph_is_upright(tmp_path, suffix):
    image, exif = Image.new("RGB", (32, 16), "black"), Image.Exif()
    image.paste("white", (0, 0, 16, 16))
    exif[0x0112] = 6  # its left edge is the scene's top
    image.save(path := tmp_path / f"a.{suffix}", exif=exif)

    upright = open_image(str(path))
    assert upright.size == upright_size(str(path)) == (16, 32)
    assert upright.getpixel((8, 4))[0] > 240 > 15 > upright.getpixel((8, 28))[0]


@pytest.mark.parametrize(("name", "mode", "grey"), [("a.pgm", "I", 128 * 257), ("a.tiff", "F", 128 / 255)])
def test_a_depth_maps_grey_stays_grey(name, mode, grey, tmp_path):
    Image.new(mode, (2, 2), grey).save(tmp_path / name)

    assert open_image(str(tmp_path / name)).getpixel((0, 0)) == pytest.approx((128, 128, 128), abs=1)
