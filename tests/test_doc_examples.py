"""Every Python example in the README and docs/ runs as written, with the tiny model in place of the hub's."""

import re
import textwrap
from pathlib import Path

import pytest
import transformers

import ftswift
import runs
import tiny
from test_docs import FENCED, PAGES

pytestmark = pytest.mark.slow

HUB_MODEL = re.compile(r"(?:hf:|ms:)?HuggingFaceTB/[\w.-]+")
EXAMPLES = [
    pytest.param(page, block.start(2), block[2], id=f"{page.name}-{number}")
    for page in PAGES
    for number, block in enumerate(
        (block for block in FENCED.finditer(page.read_text(encoding="utf-8")) if block[1] in ("python", "py")), start=1
    )
]


def assumed_names(source):
    """Returns the objects that the docs leave to the reader. An example that imports anything must import it all."""
    tokenizer, rows = tiny.tokenizer(), tiny.token_rows()
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    arguments = tiny.training_arguments("out", learning_rate=0.01, save_strategy="epoch")
    names = {
        "model": tiny.with_lora(tiny.model("llama")),
        "training_args": arguments,
        "training_arguments": arguments,
        "collator": collator,
        "dataset": [row | {"weight": 0.5 + index} for index, row in enumerate(rows)],
        "data": {"data_collator": collator, "train_dataset": rows, "eval_dataset": tiny.token_rows(4, seed=1)},
    }
    if not re.search(r"^ *(import|from) ", source, re.MULTILINE):
        names |= {name: getattr(ftswift, name) for name in ftswift.__all__}
        names |= {"transformers": transformers, "MyTrainer": runs.MyTrainer}
    return names


def test_no_example_is_overlooked():
    fences = sum(len(re.findall(r"```+ *py", page.read_text(encoding="utf-8"), re.IGNORECASE)) for page in PAGES)

    assert len(EXAMPLES) == fences > 0


@pytest.mark.usefixtures("hubs")
@pytest.mark.parametrize(("page", "offset", "source"), EXAMPLES)
def test_an_example_runs(page, offset, source, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_rows(Path("train.jsonl"), tiny.colour_rows())
    Path("notes.md").write_text("Notes on this run.\n")
    names = assumed_names(source) | {"__name__": "__main__"}
    # Blank lines in front make a traceback name the page's own line.
    lines_before = "\n" * page.read_text(encoding="utf-8").count("\n", 0, offset)
    code = lines_before + HUB_MODEL.sub(model_folder.as_posix(), textwrap.dedent(source))

    exec(compile(code, page, "exec"), names)

    if "trainer.train(" in source:
        assert names["trainer"].state.global_step > 0
