"""The built package works away from the checkout."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).resolve().parents[1]
PACKAGES = ("ftswift", "ftswift_hub", "ftswift_backends", "ftswift_cli")


def test_the_demo_runs_from_a_wheel_and_shows_a_gain(tmp_path):
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, CHECKOUT], check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, wheel], check=True)

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output([sys.executable, *command], cwd=tmp_path, env=environment, text=True)

    homes = run("-c", f"for name in {PACKAGES}: print(__import__(name).__file__)").splitlines()
    shown = run(site / "bin/ftswift", "demo")

    assert [Path(home).parents[1] for home in homes] == [site] * len(PACKAGES)
    before, after = map(int, re.search(r"(\d) of 6 before, (\d) of 6 after", shown).groups())
    assert before == 0
    assert after >= 3
