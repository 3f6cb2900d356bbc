"""Telling a model card that nobody has edited from a README that is the user's own."""

import hashlib
import re

README = "README.md"
SIGNATURE = re.compile(r"\n<!-- Written by ftswift, which leaves it alone once it is edited\. (\w+) -->\n\Z")
FRONT_MATTER = re.compile(r"\A---\n.*?\n---", re.DOTALL)
MODELSCOPE_PLACEHOLDER = "当前模型的贡献者未提供更加详细的模型介绍"
PEFT_BLANK, PEFT_BLANKS = "[More Information Needed]", 39


def add_signature(card: str) -> str:
    """Returns the card with a comment that holds its hash, by which a later edit shows."""
    return f"{card}\n<!-- Written by ftswift, which leaves it alone once it is edited. {_digest(card)} -->\n"


def is_replaceable(readme: bytes) -> bool:
    """Says whether a README is our unedited card, blank, or the placeholder of ModelScope or PEFT."""
    text = readme.decode("utf-8", "replace").replace("\r\n", "\n")
    if signature := SIGNATURE.search(text):
        return signature[1] == _digest(text[: signature.start()])
    body = FRONT_MATTER.sub("", text).strip()
    return not body or MODELSCOPE_PLACEHOLDER in body or body.count(PEFT_BLANK) >= PEFT_BLANKS


def _digest(card: str) -> str:
    return hashlib.sha256(card.encode()).hexdigest()[:12]
