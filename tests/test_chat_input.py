"""In a terminal, the chat takes a paste as one message, and has line editing and history."""

import json
import os
import pty
import select
import subprocess
import sys

import pytest

PROGRAM = """
import json, sys
from ftswift_cli.chat_input import read_messages
for message in read_messages():
    print(json.dumps(message), file=sys.stderr, flush=True)
"""
KEYS_AND_MESSAGES = [
    ("\x1b[200~  def f():\r\rexit\x1b[201~\r", "  def f():\n\nexit"),  # a terminal that marks a paste
    ("one\rtwo\rthree\r", "one\ntwo\nthree"),  # and one that does not
    ("bue\x1b[D\x1b[Dl\r", "blue"),
    ("\x1b[A sky\r", "blue sky"),
]


def wait_for_prompt(terminal):
    shown = b""
    while b"> " not in shown:
        assert select.select([terminal], [], [], 60)[0], shown
        shown += os.read(terminal, 1)


@pytest.mark.slow
def test_pasting_editing_and_history():
    pytest.importorskip("readline")
    terminal, device = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "INPUTRC": os.devnull}
    command = [sys.executable, "-c", PROGRAM]
    with subprocess.Popen(command, stdin=device, stdout=device, stderr=subprocess.PIPE, env=environment) as chat:
        try:
            for keys, message in KEYS_AND_MESSAGES:
                wait_for_prompt(terminal)
                os.write(terminal, keys.encode())
                assert select.select([chat.stderr], [], [], 60)[0]
                assert json.loads(chat.stderr.readline()) == message
            wait_for_prompt(terminal)
            os.write(terminal, b"\x04")
            assert chat.wait(60) == 0
        finally:
            chat.kill()
            os.close(terminal)
            os.close(device)
