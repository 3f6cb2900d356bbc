"""Converting a tokenizer to GGUF. llama.cpp has its own pre-tokenizers, chosen by name, so only known ones convert."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gguf import TokenType

from ftswift.data.templates.chat_template import adds_bos
from ftswift.export.gguf_tools import USE_CONVERTER
from ftswift.export.serving_settings import ServingSettings
from ftswift.utils.errors import InputError

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = "".join(r"[^\r\n\p{L}\p{N}]?" + word for word in (f"{_UPPER}*{_LOWER}+|", f"{_UPPER}+{_LOWER}*|"))
PRE_TOKENIZERS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_WORDS + r"\p{N}{1,3}" + _REST,): "llama-bpe",
    (_WORDS + r"\p{N}" + _REST,): "qwen2",
    (_CASED_WORDS + r"\p{N}" + _REST.replace(r"+[\r\n]*", r"+[\r\n/]*"),): "tekken",
}
SPACE_IN_A_MERGE = chr(ord(" ") + 256)


@dataclass(frozen=True)
class GgufTokenizer:
    """A tokenizer as GGUF describes it: tokens, merges and the name of llama.cpp's pre-tokenizer."""

    serving: ServingSettings
    description: Mapping[str, Any]
    pre_tokenizer: str | None
    """None for a SentencePiece vocabulary."""

    @classmethod
    def from_settings(cls, serving: ServingSettings) -> "GgufTokenizer":
        """Describes the loaded tokenizer, which transformers may have built differently from its file."""
        backend = getattr(serving.tokenizer, "backend_tokenizer", None)
        description = json.loads(backend.to_str()) if backend else {"model": {}}
        if description["model"].get("type") == "BPE":
            if description["model"].get("byte_fallback") and "<0x0A>" in description["model"]["vocab"]:
                return cls(serving, description, None)
            if pre_tokenizer := PRE_TOKENIZERS.get(
                tuple(filter(None, map(_rule, _steps(description["pre_tokenizer"]))))
            ):
                return cls(serving, description, pre_tokenizer)
        raise InputError(f"--to_gguf does not know this model's tokenizer. {USE_CONVERTER}")

    def write(self, writer: Any, rows: int) -> None:
        """Adds the tokenizer to a GGUF file.

        `rows` is the embedding's size, which may be padded beyond the last token.
        """
        tokenizer, serving = self.serving.tokenizer, self.serving
        known = {index: token for token, index in tokenizer.get_vocab().items()}
        added = {entry["id"]: entry["special"] for entry in self.description["added_tokens"]}
        ids = {name: getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "unk", "pad")}
        ids["eot"] = serving.end_of_turn_id
        # A special token with no role needs no row: a text-only Gemma 3 has the image token of its larger kin.
        if any(index >= rows and (not added.get(index) or index in ids.values()) for index in known):
            raise InputError(
                f"The tokenizer has {max(known) + 1} tokens, and the embedding {rows} rows. Check --model."
            )
        tokens = [known.get(index, f"[PAD{index}]") for index in range(rows)]
        writer.add_token_list(tokens)
        writer.add_token_types(
            [self._type(i, token, added) if i in known else TokenType.UNUSED for i, token in enumerate(tokens)]
        )
        merges = [m.split(" ") if isinstance(m, str) else m for m in self.description["model"]["merges"]]
        writer.add_tokenizer_model("gpt2" if self.pre_tokenizer else "llama")
        writer.add_tokenizer_pre(self.pre_tokenizer or "default")
        if self.pre_tokenizer:
            writer.add_token_merges([" ".join(part.replace(" ", SPACE_IN_A_MERGE) for part in m) for m in merges])
        else:
            # llama.cpp joins the pair whose result has the highest score.
            scores = {"".join(pair): -float(rank) for rank, pair in reversed(list(enumerate(merges)))}
            writer.add_token_scores([scores.get(token, -1e9) for token in tokens])
            writer.add_add_space_prefix(self._adds_space())
        for name, index in ids.items():
            if index is not None:
                getattr(writer, f"add_{name}_token_id")(index)
        # llama.cpp would add it to a chat too, where training had it only if the template writes it.
        writer.add_add_bos_token(adds_bos(tokenizer) and serving.probe_ids()[0] == tokenizer.bos_token_id)
        if serving.template:
            writer.add_chat_template(serving.gguf_template)

    def _type(self, index: int, token: str, added: Mapping[int, bool]) -> TokenType:
        record = self.serving.record
        # llama.cpp prints an added token as it is spelled, so SentencePiece's runs of spaces must be ordinary ones.
        if index in added and (added[index] or self.pre_tokenizer or token.strip("▁")):
            # llama.cpp prints no control token, and the run's new ones are part of its answers.
            is_printed = record and token in record.new_tokens and index != self.serving.end_of_turn_id
            return TokenType.CONTROL if added[index] and not is_printed else TokenType.USER_DEFINED
        is_byte = self.pre_tokenizer is None and len(token) == 6 and token.startswith("<0x")
        return TokenType.BYTE if is_byte else TokenType.NORMAL

    def _adds_space(self) -> bool:
        steps = [*_steps(self.description["normalizer"]), *_steps(self.description["pre_tokenizer"])]
        return any(step["type"] == "Prepend" or step.get("prepend_scheme") in ("first", "always") for step in steps)


def _steps(part: Mapping[str, Any] | None) -> Iterator[Mapping[str, Any]]:
    if part and part["type"] == "Sequence":
        for step in part.get("pretokenizers") or part.get("normalizers") or ():
            yield from _steps(step)
    elif part:
        yield part


def _rule(step: Mapping[str, Any]) -> str | None:
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return "words" if step["use_regex"] else None
    if step["type"] == "Digits" and step["individual_digits"]:
        return "digits"
    return step["pattern"].get("Regex", "unknown") if step["type"] == "Split" else "unknown"
