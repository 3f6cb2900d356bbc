"""Reading the examples in a checkout of ms-swift or LLaMA-Factory. Nothing in them is executed."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

SWIFT, FACTORY = "ms-swift", "llama-factory"
SWIFT_COMMAND = re.compile(r"(?:^|\s)(?:swift |\S*swift/cli/)(sft|pt|infer|export)(?:\.py)?\s(.*)$")
# Each is searched for in an example's path and flags.
LEFT_ASIDE = {
    "Megatron": r"megatron|mcore",
    "Ray": r"[/_]ray[/_.]|use_ray",
    "another inference engine": r"vllm|sglang|lmdeploy|ktransformers",
    "audio": r"audio|omni|_tts|phi-4-multimodal",
    "another tuner": (
        r"(tuner|finetuning)_type=(?!lora\b|full\b)|tuner_backend=unsloth|lisa_|lora-ga|galore_quantization|_freeze/"
        r"|mixture_of_depths"
    ),
    "another accelerator": r"ascend|[/_]amd[/_]|_npu\b",
}


@dataclass(frozen=True)
class Example:
    """One command of a peer's."""

    peer: str
    name: str
    command: str
    flags: dict[str, Any]
    """For ms-swift each flag's words, and for LLaMA-Factory each key's value."""

    @property
    def text(self) -> str:
        """The path and the flags in lower case, as `name=value`."""
        values = (" ".join(map(str, it)) if isinstance(it, list) else it for it in self.flags.values())
        return " ".join([self.name, *(f"{key}={value}" for key, value in zip(self.flags, values, strict=True))]).lower()

    @property
    def left_aside_for(self) -> str | None:
        """What it needs that ftswift does not aim to have, if anything."""
        return next((what for what, pattern in LEFT_ASIDE.items() if re.search(pattern, self.text)), None)


def swift_examples(checkout: Path) -> Iterator[Example]:
    """Yields each `sft`, `pt`, `infer` and `export` command in the shell scripts."""
    for script in sorted((checkout / "examples").rglob("*.sh")):
        text = re.sub(r"(?m)^\s*#.*\n", "", script.read_text(encoding="utf-8")).replace("\\\n", " ")
        commands = filter(None, map(SWIFT_COMMAND.search, _expanded(text).splitlines()))
        for number, found in enumerate(commands, start=1):
            # shlex would also take the # of FILE#500 for a comment.
            words = [word for word in shlex.split(re.sub(r"\s#[^'\"]*$", "", found[2])) if word != "&"]
            flags: dict[str, Any] = {}
            if not words[0].startswith("--"):
                settings = yaml.safe_load((checkout / words.pop(0)).read_text(encoding="utf-8"))
                flags = {key: list(map(str, it if isinstance(it, list) else [it])) for key, it in settings.items()}
            for word in words:
                if word.startswith("--"):
                    values = flags[word[2:]] = []
                else:
                    values.append(word)
            yield Example(SWIFT, f"{script.relative_to(checkout)}:{number}", found[1], flags)


def factory_examples(checkout: Path) -> Iterator[Example]:
    """Yields each supervised job and each merge among the YAML files, also those for its v1 engine."""
    for file in sorted((checkout / "examples").rglob("*.yaml")):
        job = yaml.safe_load(file.read_text(encoding="utf-8"))
        is_supervised = job.get("stage") in ("sft", "pt") or ("train_dataset" in job and "dpo" not in file.name)
        is_merge = "export_dir" in (job.get("peft_config") or job)
        if is_supervised or is_merge:
            yield Example(FACTORY, str(file.relative_to(checkout)), "export" if is_merge else "train", job)


def _expanded(script: str) -> str:
    """Fills in the variables that the script sets, and `$(expr 16 / $n)`."""
    for name, value in re.findall(r"(?m)^(\w+)=(\S+)$", script):
        script = re.sub(rf"\$(\{{{name}\}}|{name}\b)", lambda _, text=value: text.strip("\"'"), script)

    def quotient(found: re.Match[str]) -> str:
        result, *divisors = map(int, found[1].split("/"))
        for divisor in divisors:
            result //= divisor
        return str(result)

    return re.sub(r"\$\(expr ([\d /]+)\)", quotient, script)
