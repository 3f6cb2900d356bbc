"""Stands in for TorchAcc, which cannot be installed here: the names that ftswift uses, over real torch_xla.

It shows that ftswift's side of the seam runs, and says nothing of the vendor's side.
"""

from types import SimpleNamespace

from torch_xla import sync

from .accelerate import Config, accelerate

__all__ = ["Config", "accelerate", "dist", "sync"]

dist = SimpleNamespace(BACKEND_NAME="gloo")
