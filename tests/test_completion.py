"""Pressing Tab in real shells, on a terminal."""

import os
import pty
import re
import select
import shutil
import subprocess
from pathlib import Path

import pytest

STARTS = {"bash": ["--norc", "--noprofile", "-i"], "zsh": ["-f", "-i"]}
SETUPS = {"bash": "source completion", "zsh": "autoload -U compinit; compinit -D -u; source completion"}
COMPLETED = {
    "exp": "export",
    "--ver": "--version",
    "hub sy": "hub sync",
    "hub sync a b --dry": "hub sync a b --dry_run",
    "sft --lora_ra": "sft --lora_rank",
    "sft --model m --sft_type f": "sft --model m --sft_type full",
    "sft --train-type l": "sft --train-type lora",
    "sft --dtype=b": "sft --dtype=bf16",
    "export --merge_lora t": "export --merge_lora true",
    "infer --lora_ra": "infer --lora_ra",
    "sft --dataset tr": "sft --dataset train.xlsx",
    "data tr": "data train.xlsx",
    "cac": "cache",
    "cache --cl": "cache --clear",
    "completion z": "completion zsh",
}


def read_until(terminal, pattern):
    output = ""
    while not (found := re.search(pattern, output)):
        assert select.select([terminal], [], [], 60)[0], output
        output += os.read(terminal, 4096).decode(errors="replace")
    return found


@pytest.mark.parametrize("shell", STARTS)
def test_tab_completes_commands_flags_values_and_files(shell, cli):
    if (program := shutil.which(shell)) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{shell} is not on PATH")
    Path("completion").write_text(cli("completion", shell).out)
    Path("train.xlsx").touch()
    terminal, inner = pty.openpty()
    environment = {"PATH": os.environ["PATH"], "HOME": str(Path.cwd()), "TERM": "xterm", "INPUTRC": os.devnull}
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], inner)
    completed = {}

    with subprocess.Popen([program, *STARTS[shell]], env=environment, start_new_session=True, **streams) as process:
        try:
            # A stand-in for the command, which shows the line that it got.
            os.write(terminal, f'{SETUPS[shell]}; ftswift() {{ echo "<<$*>>"; }}; PS1=ready$((1+1)):\n'.encode())
            read_until(terminal, "ready2:")
            for typed in COMPLETED:
                os.write(terminal, f"ftswift {typed}\t\n".encode())
                completed[typed] = read_until(terminal, r"(?s)<<(.*)>>.*ready2:")[1]
        finally:
            process.kill()
            os.close(inner)
            os.close(terminal)

    assert completed == COMPLETED


def test_another_shell_is_refused(cli):
    assert "choose from bash, zsh" in cli("completion", "fish", code=2).err
