"""Compares ftswift's labels with those that TRL's chat templates mark as generated.

    python benchmarks/template_labels.py TRL/chat_templates [--only NAME ...]

ftswift gets each model's own template. The reference is its `_training` twin, or the template itself if it has
generation marks, rendered by transformers alone. A turn is right if its labels are the text that the reference marks,
apart from white space at either end or around think tags, an empty think block, and what the prompt supplies.
"""

import argparse
import json
import re
from collections import Counter
from datetime import datetime
from itertools import groupby, product
from pathlib import Path
from typing import Any

import jinja2
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from ftswift.arguments.data import LabelOptions, LengthOptions
from ftswift.data.constants import IGNORE_INDEX
from ftswift.data.conversation import Conversation, Message
from ftswift.data.templates.chat_template import ChatTemplate
from ftswift.data.templates.encoder import ChatEncoder
from ftswift.data.templates.label_masking import ExampleBuilder
from ftswift.data.templates.rendering import NO_PLACE_FOR_REASONING

# The collection has no tokenizers, so whatever looks like a special token is taken for one.
SPECIAL_TOKEN = re.compile(r"<[|\uff5c][^\s<>'\"{}]+>|<\w+\|>|</?[a-z_]+>|\[/?[A-Z_]{3,}\]")
ROLE_TOKENS = ["<|system|>", "<|user|>", "<|assistant|>"]  # some templates build these from the role
GENERATION_MARK = re.compile(r"\{%-?\s*generation\s*-?%\}")
EMPTY_THINK_BLOCK = re.compile(r"\A\s*<think>\s*</think>")
AROUND_THINK_TAGS = re.compile(r"\s*(</?think>)\s*")
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tides.", "parameters": PARAMETERS}}]


def user(text: str) -> Message:
    """Returns a user's turn."""
    return {"role": "user", "content": text}


def answer(text: str, thought: str | None = None) -> Message:
    """Returns an assistant's turn."""
    return {"role": "assistant", "content": text} | ({"reasoning_content": thought} if thought else {})


def call(port: str, text: str = "", thought: str | None = None) -> list[Message]:
    """Returns a turn that calls the tool, and its reply."""
    function, call_id = {"name": "tide", "arguments": json.dumps({"port": port})}, port.ljust(9, "0")
    turn = answer(text, thought) | {"tool_calls": [{"id": call_id, "type": "function", "function": function}]}
    return [turn, {"role": "tool", "content": "noon", "tool_call_id": call_id, "name": "tide"}]


CONVERSATIONS = {
    "plain": [user("Sky?"), answer("Blue."), user("Grass?"), answer("Green.")],
    "reasoning": [user("Sky?"), answer("Blue.", "Rayleigh."), user("Grass?"), answer("Green.", "Chlorophyll.")],
    "calls": [user("Tides?"), *call("Brest"), *call("Cork"), answer("Midday."), user("Sky?"), answer("Blue.")],
    "text beside a call": [user("Tide?"), *call("Brest", "Wait."), answer("Midday.")],
    "reasoning before a call": [user("Tide?"), *call("Brest", thought="Almanac."), answer("Midday.", "Convert.")],
}


def byte_tokenizer(source: str) -> Any:
    """Returns a tokenizer of single bytes and the template's special tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    backend.add_special_tokens(sorted({*SPECIAL_TOKEN.findall(source), *ROLE_TOKENS}))
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", chat_template=source)


def marked_text(source: str, messages: list[Message], tools: Any, settings: dict[str, Any]) -> str | None:
    """Returns what the reference marks in the last turn, or None if no spelling of it shows all that the turn says."""
    last = messages[-1]
    said = [last["content"], last.get("reasoning_content", "")]
    said += [json.loads(each["function"]["arguments"])["port"] for each in last.get("tool_calls", ())]
    keys = ["reasoning_content", "thinking", "reasoning", *["tags"] * ("reasoning_content" not in source)]
    for key, parse, empty in product(keys, (json.loads, str), (None, "")):
        spelled = [_spelled(message, key, parse, empty) for message in messages]
        try:
            (text,), (ranges,) = render_jinja_template([spelled], tools, None, source, True, **settings)
        except (jinja2.TemplateError, TypeError):
            continue
        question = next(m["content"] for m in reversed(messages) if m["role"] != "assistant")
        marked = "".join(text[start:end] for start, end in ranges if start > text.rfind(question))
        if all(part in marked for part in said) and "{'port'" not in marked and "None" not in marked:
            return marked
    return None


def _spelled(message: Message, key: str, parse: Any, empty: str | None) -> Message:
    message = dict(message, content=message["content"] or empty)
    if thought := message.pop("reasoning_content", None):
        tagged = f"<think>\n{thought}\n</think>\n\n{message['content'] or ''}"
        message |= {"content": tagged} if key == "tags" else {key: thought}
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [
            each | {"function": each["function"] | {"arguments": parse(each["function"]["arguments"])}}
            for each in calls
        ]
    return message


def agrees(prompt: str, ours: str, theirs: str) -> bool:
    """Tells whether the labels are the marked text, less what ends the prompt."""
    prompt, ours, theirs = (AROUND_THINK_TAGS.sub(r"\1", text).strip() for text in (prompt, ours, theirs))
    if ours == EMPTY_THINK_BLOCK.sub("", theirs).strip():
        return True
    return bool(ours) and theirs.endswith(ours) and prompt.endswith(theirs.removesuffix(ours).strip())


def differences(source: str, reference: str, messages: list[Message], *, in_tags: bool) -> list[str] | None:
    """Returns how the labels of a conversation differ, or None if the reference cannot show it."""
    tokenizer, row = byte_tokenizer(source), Conversation(tuple(messages), "")
    template = ChatTemplate(tokenizer, datetime.now()).with_thinking_for_data(row.has_reasoning)
    tools = TOOLS if any("tool_calls" in message for message in messages) and template.shows_tools else None
    thinking = {} if template.enable_thinking is None else {"enable_thinking": template.enable_thinking}
    turns = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    wanted = [marked_text(reference, messages[: t + 1], tools, tokenizer.special_tokens_map | thinking) for t in turns]
    if None in wanted:
        return None
    lengths = LengthOptions().for_model(context=None, position_limit=None)
    given = [_spelled(message, "tags", str, "") for message in messages] if in_tags else messages
    builder = ExampleBuilder(ChatEncoder(template, False), lengths, LabelOptions())
    result = builder.build([Conversation(tuple(given), "", tools or ())])
    if result.bad_rows:
        if not in_tags and result.bad_rows[0][1] == NO_PLACE_FOR_REASONING and "<think>" in wanted[0]:
            return differences(source, reference, messages, in_tags=True)  # as the refusal advises
        return [f"refused: {result.bad_rows[0][1]}"]
    found = []
    for example in result.examples:
        pairs = zip(example["input_ids"], example["labels"], strict=True)
        runs = [
            tokenizer.decode([token for token, _ in run]) for _, run in groupby(pairs, lambda p: p[1] == IGNORE_INDEX)
        ]
        found += zip(runs[::2], runs[1::2], strict=False)
    if len(found) != len(wanted):
        return [f"{len(found)} labelled turns of {len(wanted)}"]
    return [
        f"after {prompt[-30:]!r}: ours {ours!r}, theirs {theirs!r}"
        for (prompt, ours), theirs in zip(found, wanted, strict=True)
        if not agrees(prompt, ours, theirs)
    ]


def main() -> None:
    """Prints each difference, and then the counts."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="*")
    args = parser.parse_args()
    counts: Counter[str] = Counter()
    for path in sorted(args.folder.glob("*.jinja")):
        if path.stem.endswith("_training") or (args.only and path.stem not in args.only):
            continue
        source, twin = path.read_text(encoding="utf-8"), path.with_stem(f"{path.stem}_training")
        reference = twin.read_text(encoding="utf-8") if twin.is_file() else source
        if not GENERATION_MARK.search(reference):
            counts["without a reference"] += 1
            continue
        if marked_text(reference, CONVERSATIONS["plain"], None, {"bos_token": "", "eos_token": ""}) is None:
            counts["that take no plain text"] += 1
            continue
        results = {name: differences(source, reference, row, in_tags=False) for name, row in CONVERSATIONS.items()}
        results["reasoning in tags"] = differences(source, reference, CONVERSATIONS["reasoning"], in_tags=True)
        counts["differ" if any(results.values()) else "agree"] += 1
        counts["conversations compared"] += sum(result is not None for result in results.values())
        for name, result in results.items():
            for line in result or ():
                print(f"{path.stem}, {name}: {line}")
    print(", ".join(f"{count} {what}" for what, count in counts.items()))


if __name__ == "__main__":
    main()
