"""The docs are true of the code: their commands parse, their links lead somewhere, and their tables are current."""

import re
import shlex
from pathlib import Path

import pytest

import write_docs
from ftswift.arguments.command_line import parse_command_line
from ftswift_cli.commands import COMMANDS, find_command, split_command

CHECKOUT = Path(__file__).resolve().parents[1]
DOCS = sorted(CHECKOUT.glob("docs/*.md"))
PAGES = [CHECKOUT / "README.md", CHECKOUT / "CONTRIBUTING.md", *DOCS]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
SHELL_OPERATORS = {"|", ">", "&&", ";", ")", "<("}


def whole_commands(text):
    """Those on a line of their own. `...` stands for a model and rows, and a block may set variables."""
    variables = dict(re.findall(r'^(\w+)="(.*)"$', text, re.MULTILINE))
    for line in text.replace("\\\n", " ").splitlines():
        if match := re.match(r" *(?:\$ |source <\()?(?:\w+=\S+ )*ftswift (.*)", line):
            command = re.sub(r"\$(\w+)", lambda name: variables[name[1]], match[1])
            words = shlex.shlex(command.replace(" ... ", " --model M --dataset D "), posix=True, punctuation_chars=True)
            words.whitespace_split = True
            yield list(iter(lambda words=words: None if (w := words.get_token()) in SHELL_OPERATORS else w, None))


def commands_in(page):
    text = page.read_text(encoding="utf-8")
    blocks = [block for _, block in FENCED.findall(text)] if page.suffix == ".md" else [text]
    return [words for block in blocks for words in whole_commands(block)]


WHOLE = [
    pytest.param(words, id=f"{page.name}: {' '.join(words)}")
    for page in (*PAGES, *sorted(CHECKOUT.glob("examples/*.py")))
    for words in commands_in(page)
]


def test_the_commands_are_found():
    assert {split_command(case.values[0])[0] for case in WHOLE} >= set(COMMANDS) - {"demo", "train"}


@pytest.mark.parametrize("words", WHOLE)
def test_a_command_parses_and_its_flags_go_together(words):
    name, flags = split_command(words)
    arguments = find_command(name).ARGUMENTS

    parsed = arguments(**parse_command_line(arguments, flags))

    assert len(parsed.given) >= len({word for word in flags if word.startswith("--")})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_command_within_a_sentence_has_that_commands_flags(page):
    """Such a command may leave out what is required."""
    spans = re.findall(r"`(?:srun )?ftswift\s([^`]+)`", FENCED.sub("", page.read_text(encoding="utf-8")))
    unknown = []
    for name, flags in (split_command(span.split()) for span in spans):
        if name not in ("COMMAND", "--help", "--version"):
            known = {"help", "config", *find_command(name).ARGUMENTS.all_options()}
            unknown += [f"{name} {flag}" for flag in flags if flag.startswith("--") and flag[2:] not in known]

    assert unknown == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", FENCED.sub("", path.read_text(encoding="utf-8")), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    broken = []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{file}#{anchor}")

    assert broken == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")

    assert [page.name for page in DOCS if f"](docs/{page.name}) |" not in readme] == []


def test_the_generated_pages_are_current():
    stale = [page.name for page, text in write_docs.pages().items() if page.read_text(encoding="utf-8") != text]

    assert stale == [], "run: python scripts/write_docs.py"
