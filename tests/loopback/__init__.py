"""Servers on loopback that follow each hub's protocol, as its official client speaks it."""

from loopback.huggingface import HuggingFace
from loopback.modelscope import ModelScope
from loopback.server import USER, Fault, serving
from loopback.xet import HuggingFaceWithXet

__all__ = ["USER", "Fault", "HuggingFace", "HuggingFaceWithXet", "ModelScope", "serving"]
