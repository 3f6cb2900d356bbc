"""Running a function in the XLA environment, which has its own torch."""

import os
import subprocess
from pathlib import Path

import pytest


def python():
    if not (path := os.environ.get("XLA_PYTHON")):
        assert not os.environ.get("CI"), "XLA_PYTHON is not set"
        pytest.skip("needs XLA_PYTHON, from scripts/setup-xla")
    return path


def run(module, function, *args, devices=1, code=0, path=()):
    """`args` are written out with repr. Returns what it printed."""
    environment = {
        **os.environ,
        **{"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": str(devices)},
        # These tiny models take far longer to compile well than to run.
        "XLA_FLAGS": "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true",
        "PYTHONPATH": os.pathsep.join(map(str, [Path(__file__).parent, *path])),
    }
    program = f"import {module}, ftswift_cli.console as c\nwith c.console(): {module}.{function}(*{args!r})"
    ended = subprocess.run([python(), "-c", program], env=environment, capture_output=True, text=True, timeout=900)
    assert ended.returncode == code, ended.stderr[-6000:]
    return ended.stderr
