"""The kernels beneath the fused layers, against torch's autograd. Triton's need no GPU to be run or compiled."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import triton_checks
from ftswift.fast.kernels.eager import EAGER


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_kernels_in_torchs_operators(dtype):
    triton_checks.assert_right(EAGER, dtype, "cpu")


@pytest.mark.slow
@pytest.mark.parametrize(("check", "interprets"), [("interpret", "1"), ("compile_for_gpus", "0")])
def test_the_triton_kernels(check, interprets, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": interprets, "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", f"import triton_checks; triton_checks.{check}()"]

    subprocess.run(command, env=environment, cwd=Path(__file__).parent, check=True)
