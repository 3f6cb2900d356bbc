"""`ftswift train`: `sft` from a LLaMA-Factory job, which `commands.parse_arguments` translates."""

from ftswift_cli.sft import ARGUMENTS, run

__all__ = ["ARGUMENTS", "run"]
