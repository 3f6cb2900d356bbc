"""The built package works away from the checkout."""

import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import openpyxl
import pytest

import llama_cpp
import runs
import tiny

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).resolve().parents[1]
PACKAGES = ("ftswift", "ftswift_hub", "ftswift_backends", "ftswift_cli")


def install(source, site):
    flags = ["-q", "--no-deps", "--no-compile", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, source], check=True)
    return site


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, CHECKOUT], check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def from_wheel(built):
    return install(next(built.glob("*.whl")), built / "from-wheel")


@pytest.fixture(scope="module")
def from_git(built):
    """A new repository of the source archive, so that changes that are not yet committed count."""
    subprocess.run(["tar", "xzf", next(built.glob("*.tar.gz"))], cwd=built, check=True)
    source = next(built.glob("ftswift-*/"))
    environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    for words in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm Source"):
        subprocess.run(["git", *words.split()], cwd=source, env=environment, check=True)
    return install(f"git+{source.as_uri()}", built / "from-git")


def start(site, line):
    program, *words = shlex.split(line)
    environment = os.environ | {"PYTHONPATH": str(site)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, site / "bin" / program, *words], env=environment, text=True, **pipes)


def run(site, line):
    process = start(site, line)
    out, err = process.communicate()
    assert process.returncode == 0, err
    return out, err


def test_a_wheel_and_a_git_address_install_the_same_typed_packages(from_wheel, from_git, tmp_path):
    script = f"for name in {PACKAGES}: print(__import__(name).__file__)"
    environment = os.environ | {"PYTHONPATH": str(from_wheel)}

    def sources(site):
        files = {(name, path): body for name in PACKAGES for path, body in runs.contents(site / name).items()}
        return {key: body for key, body in files.items() if key[1].suffix != ".pyc"}

    homes = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)

    assert [Path(home).parents[1] for home in homes.splitlines()] == [from_wheel] * len(PACKAGES)
    assert sources(from_git) == sources(from_wheel)
    assert (from_wheel / "ftswift/py.typed").is_file()
    assert "--lora_rank" in run(from_wheel, "ftswift completion zsh")[0]


def test_the_demo_runs_from_a_wheel_and_shows_a_gain(from_wheel, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    output, _ = run(from_wheel, "ftswift demo")

    before, after = map(int, re.search(r"(\d) of 6 before, (\d) of 6 after", output).groups())
    assert before == 0
    assert after >= 3


def test_from_a_spreadsheet_through_an_interruption_and_both_hubs_to_llama_cpp(
    from_git, hubs, model_folder, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    hubs.ms.seed("acme/tiny", {path.name: path.read_bytes() for path in model_folder.iterdir()})
    faq = {f"What colour is {thing}?": colour for thing, colour in tiny.COLOURS.items()}
    book = openpyxl.Workbook()
    for row in (["Our FAQ"], [], ["No.", "Question", "Answer"], *([n, *pair] for n, pair in enumerate(faq.items()))):
        book.active.append(row)
    book.save("faq.xlsx")

    rows, _ = run(from_git, "ftswift data faq.xlsx")
    assert tiny.read_lines(rows) == [{"messages": tiny.chat(*pair)} for pair in faq.items()]

    flags = "--max_steps 600 --learning_rate 3e-3 --push_to_hub --hub_model_id hf:me/lora ms:me/lora"
    flags += " --lora_modules_to_save lm_head"  # a random head cannot be steered to each answer
    with start(from_git, f"ftswift sft --model acme/tiny --dataset faq.xlsx --output_dir out {flags}") as training:
        assert any(line.startswith("step 5/600") for line in training.stderr)
        training.send_signal(signal.SIGINT)
        stopped = training.stderr.read()
    assert training.returncode == 128 + signal.SIGINT, stopped

    _, resumed = run(from_git, stopped.splitlines()[-1])
    assert re.search(r"which is saved in (\S+)\.", stopped)[1] == re.search(r"Resuming from (\S+),", resumed)[1]
    adapter = Path("out/checkpoint-600/adapter_model.safetensors").read_bytes()
    assert [hub.repo("me/lora").files()["adapter_model.safetensors"] for hub in (hubs.hf, hubs.ms)] == [adapter] * 2

    run(from_git, "ftswift export --ckpt_dir hf:me/lora --to_gguf f16 --output_dir merged")
    run(from_git, "ftswift hub push merged hf:me/faq ms:me/faq")
    run(from_git, "ftswift hub pull ms:me/faq pulled")
    assert hubs.hf.repo("me/faq").files()["model-f16.gguf"] == Path("pulled/model-f16.gguf").read_bytes()

    with llama_cpp.serving("pulled/model-f16.gguf") as post:
        replies = [post("v1/chat/completions", messages=tiny.chat(q), temperature=0, max_tokens=8) for q in faq]
    assert [reply["choices"][0]["message"]["content"] for reply in replies] == list(faq.values())
