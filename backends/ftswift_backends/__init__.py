"""One interface over the engines that run a training step. Internal to ftswift."""

from ftswift_backends.base import Backend
from ftswift_backends.native import NativeBackend, default_device

__all__ = ["Backend", "NativeBackend", "default_device"]
