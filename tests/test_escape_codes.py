"""Control characters in a path, a flag or a row are shown as text, on the terminal and in the card."""

import io
import json
import logging
import re
import shutil
from pathlib import Path

import pytest

import tiny
from ftswift.publishing.model_card import CardDetails, ModelCardData, render_card
from ftswift_cli.console import console

CODES = "\x1b]0;title\x07\x1b[31m\x9b2J\x7f"
SHOWN = r"\x1b]0;title\x07\x1b[31m\x9b2J\x7f"
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@pytest.mark.slow
def test_no_command_on_a_run_prints_them(cli, hubs, model_folder, dataset, caplog, recwarn):
    model, data, out = (f"{name}{CODES}" for name in ("model", "rows", "out"))
    shutil.copytree(model_folder, model)
    Path(data).write_text(dataset.read_text() + "broken\n")
    flags = ["--model", model, "--dataset", data, "--output_dir", out, "--system", CODES, "--skip_bad_rows"]
    flags += ["--max_steps", 1, "--dataset_test_ratio", 0.25]
    commands = [
        ["sft", *flags, "--dry_run"],
        ["sft", *flags, "--push_to_hub", "--hub_model_id", "hf:me/x", "--hub_private_repo", "false"],
        ["sft", *flags, "--resume_from_checkpoint", "auto", "--max_steps", 2],
        ["infer", "--ckpt_dir", out, "--load_dataset_config", "--max_new_tokens", 1],
        ["eval", "--ckpt_dir", out, "--max_new_tokens", 1],
        ["export", "--ckpt_dir", out, "--merge_lora"],
        ["report", out, "--output", f"{out}.html"],
        ["hub", "pull", "hf:me/x", f"copy{CODES}"],
    ]

    printed = "".join((done := cli(*command)).out + done.err for command in commands)

    assert f"{SHOWN}/checkpoint-2" in printed
    assert not CONTROL.search(printed + caplog.text + "".join(str(warning.message) for warning in recwarn))
    cards = [path.read_text() for path in Path().rglob("README.md")]
    assert any(f"`rows{SHOWN}`" in card for card in cards)
    assert not CONTROL.search("".join(cards))


def test_another_librarys_log_does_not_print_them():
    library = logging.getLogger("a_library")
    library.addHandler(handler := logging.StreamHandler(log := io.StringIO()))

    with console():
        library.warning("\x1b[1mLOAD REPORT\x1b[0m from: %s", "model\x1b]0;title\x07")

    library.removeHandler(handler)
    assert log.getvalue() == "LOAD REPORT from: model\\x1b]0;title\\x07\n"


def test_json_escapes_them_and_keeps_its_value(cli):
    tiny.write_rows(Path(f"rows{CODES}.jsonl"), [tiny.chat("a", "b")])

    done = cli("data", f"rows{CODES}.jsonl", "--system", CODES)

    assert json.loads(done.out)["messages"][0]["content"] == CODES
    assert f"rows{SHOWN}.jsonl" in done.err
    assert not CONTROL.search(done.out + done.err + cli("data", CODES, code=2).err)


@pytest.mark.slow
def test_only_our_own_colours_get_through(sft, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    tiny.write_rows(Path("rows.jsonl"), [tiny.chat("a", "b")])

    log = sft("--max_steps", 1, "--system", CODES, data="rows.jsonl").err

    assert SHOWN in log
    assert set(re.findall("\x1b[^m]*m", log)) == {"\x1b[1;32m", "\x1b[0m"}


def test_a_card_shows_them_as_text_even_in_a_file_name_that_is_not_utf8():
    data = ModelCardData(
        base_name=CODES, task="text-generation", has_template=True, system=CODES, data=["caf\udce9.csv"]
    )

    card = render_card(data, None, CardDetails(model_name=CODES, tags=CODES, dataset=CODES), has_curve=False)

    assert not CONTROL.search(card)
    assert rb"`caf\udce9.csv`" in card.encode()
