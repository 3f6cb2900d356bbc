"""The model and rows that every tool is given, and what plain transformers makes of them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging

from settings import ROWS_PER_STEP

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The model's template inserts this. The peers' own templates insert nothing, or other words.
DEFAULT_SYSTEM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Row:
    """A tokenized conversation and the positions of its answers."""

    tokens: list[int]
    answers: list[range]  # each assistant turn's positions, up to and including its end-of-turn token

    @property
    def labels(self) -> list[int]:
        """The tokens of the answers, with -100 elsewhere."""
        labelled = {position for answer in self.answers for position in answer}
        return [token if position in labelled else -100 for position, token in enumerate(self.tokens)]


def copy_model(folder: Path, layers: int | None) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Save the model in fp32, since LLaMA-Factory takes its dtype from the model's config."""
    logging.set_verbosity_error()  # or `layers` lists every weight that it leaves out
    logging.disable_progress_bar()
    depth = {} if layers is None else {"num_hidden_layers": layers}
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, **depth)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def copy_rows(source: Path, target: Path) -> list[Messages]:
    """Copy a data file with the system prompt spelled out, so that every tool sees the same text."""
    with source.open(encoding="utf-8") as lines:
        rows = [json.loads(line)["messages"] for line in lines if line.strip()]
    system = {"role": "system", "content": DEFAULT_SYSTEM}
    rows = [messages if messages[0]["role"] == "system" else [system, *messages] for messages in rows]
    target.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in rows))
    return rows


def encode_step(
    tokenizer: PreTrainedTokenizerBase, rows: list[Messages], step: int, last_only: bool = False
) -> list[Row]:
    """Tokenizes the rows of one step. `last_only` labels only each row's last answer."""
    encoded = [encode_row(tokenizer, row) for row in rows[step * ROWS_PER_STEP : (step + 1) * ROWS_PER_STEP]]
    return [Row(row.tokens, row.answers[-1:]) for row in encoded] if last_only else encoded


def encode_row(tokenizer: PreTrainedTokenizerBase, messages: Messages) -> Row:
    """Tokenizes a conversation and finds its answers, independently of ftswift."""

    def render(turns: Messages, **options: Any) -> list[int]:
        return tokenizer.apply_chat_template(turns, return_dict=False, **options)

    tokens = render(messages)
    # Found in the tokens: rendering each turn's beginning would take a long row's length squared.
    opening = render(messages[:1], add_generation_prompt=True)[len(render(messages[:1])) :]
    starts = [end for end in range(len(opening), len(tokens)) if tokens[end - len(opening) : end] == opening]
    return Row(tokens, [range(start, tokens.index(tokenizer.eos_token_id, start) + 1) for start in starts])


def count_tokens(rows: list[Row]) -> dict[str, int]:
    """Count a step's tokens. Two are the same token when everything up to them is the same too."""
    prefixes: dict[tuple[int, int], int] = {}
    for row in rows:
        prefix = -1
        for token in row.tokens:
            prefix = prefixes.setdefault((prefix, token), len(prefixes))
    return {
        "all": sum(len(row.tokens) for row in rows),
        "distinct": len(prefixes),
        "labels": sum(len(answer) for row in rows for answer in row.answers),
    }


@torch.no_grad()
def reference_losses(model: PreTrainedModel, rows: list[Row]) -> dict[str, float]:
    """Return the untrained model's mean loss, under each way in which the tools end a turn's labels."""
    answers, newlines = [], []
    for row in rows:
        tokens = torch.tensor(row.tokens)
        logits = model(tokens[None], use_cache=False).logits[0]
        losses = cross_entropy(logits[:-1], tokens[1:], reduction="none")  # losses[i] is token i + 1's
        answers += [losses[answer.start - 1 : answer.stop - 1] for answer in row.answers]
        newlines += [losses[answer.stop - 1 : answer.stop] for answer in row.answers]
    return {
        "answers": torch.cat(answers).mean().item(),
        "answers + newline": torch.cat(answers + newlines).mean().item(),
    }
