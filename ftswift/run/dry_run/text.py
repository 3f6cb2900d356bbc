"""Formatting a run's plan for the terminal."""

from typing import Any

from ftswift.utils.disk_space import format_size


def describe_plan(plan: dict[str, Any]) -> str:
    """Returns the plan as the lines that `--dry_run` prints."""
    trainable, total, memory = plan["trainable_parameters"], plan["total_parameters"], plan["memory_bytes"]
    several = plan["devices"] > 1
    parts = ", ".join(f"{name} {format_size(size)}" for name, size in memory.items())
    lines = {
        "Trainable": f"{trainable:,} of {total:,} parameters ({trainable / total:.2%})",
        "Steps": f"{plan['steps']:,} of {plan['step_rows']} rows" + f", on {plan['devices']} devices" * several,
        "Tokens": f"about {plan['tokens']:,}, {plan['sampled']['labels'] / plan['sampled']['tokens']:.0%} labelled",
        "Tuned path": _savings(plan["sampled"], plan["token_budget"]),
        "Memory": f"about {format_size(sum(memory.values()))}{' on each device' * several} ({parts})",
        "Disk": f"up to {format_size(plan['disk_bytes'])}, at {format_size(plan['checkpoint_bytes'])} a checkpoint",
    }
    return "\n".join(f"{name + ':':12}{text}" for name, text in lines.items())


def _savings(sampled: dict[str, int], budget: int | None) -> str:
    if budget is None:
        return "off"
    tokens, logits = (1 - sampled[name] / sampled["padded_tokens"] for name in ("computed_tokens", "computed_logits"))
    if tokens < 0:
        return f"adds {-tokens:.0%} of padding, to run fewer and larger batches; budget {budget} tokens"
    return f"skips {tokens:.0%} of the padded batches' tokens and {logits:.0%} of their logits; budget {budget} tokens"
