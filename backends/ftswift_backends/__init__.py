"""One interface over the engines that run a training step. Internal to ftswift.

`choice`, `launcher`, `placement`, `ranks` and `zero_config` import no torch, so that flags are checked at once.
"""
