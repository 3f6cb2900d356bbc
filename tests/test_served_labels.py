"""Whatever the template, labels are what the model must generate in serving, up to the token that stops it."""

from itertools import groupby
from pathlib import Path

import pytest

import chat_templates as templates
import tiny
from ftswift.arguments.data import LabelOptions
from ftswift.data.conversation import Conversation
from ftswift.data.templates.chat_template import ChatTemplate
from ftswift.data.templates.encoder import ChatEncoder
from ftswift.utils.json_files import read_json
from test_label_masking import calls
from test_labels import DATE, labelled

Q, REPLY = {"role": "user", "content": "Q"}, {"role": "tool", "content": "R"}
A = {"role": "assistant", "content": "A"}
REASONED, TAGGED = A | {"reasoning_content": "hm"}, A | {"content": "<think>\nhm\n</think>\n\nA"}
CALL = '#tide{"at": 1}'
ASKED = "<start_of_turn>user\nQ<end_of_turn><start_of_turn>model\n"

CASES = {
    "two closing marks": ("PARTS", [Q, REASONED], ["[INST]Q<|end|><|header|>«~hm<|end|><|header|>A<|end|><|eot|>»"]),
    "a header for each part of a call": (
        "PARTS",
        [Q, calls(1, content="Wait", reasoning_content="hm"), REPLY, calls(1)],
        [
            f"[INST]Q<|end|><|header|>«~hm<|end|><|header|>Wait<|end|><|header|>{CALL}<|end|><|eot|>»"
            f"[INST]R<|end|><|header|>«{CALL}<|end|><|eot|>»"
        ],
    ),
    "history ends an answer with no stop": (
        "CHANNELS",
        [Q, A, Q, A],
        [
            "[INST]Q<|end|><|header|>«final:A</s>»",
            "[INST]Q<|end|><|header|>final:A<|end|>[INST]Q<|end|><|header|>«final:A</s>»",
        ],
    ),
    "history drops the text beside a call": (
        "CHANNELS",
        [Q, calls(1, content="Wait"), REPLY, A],
        [
            f"[INST]Q<|end|><|header|>«aside:Wait<|end|><|header|>{CALL}<|eot|>»",
            f"[INST]Q<|end|><|header|>{CALL}<|eot|>[INST]R<|end|><|header|>«final:A</s>»",
        ],
    ),
    **{
        f"reasoning {name} goes to the template's key": (
            "CHANNELS",
            [Q, turn],
            ["[INST]Q<|end|><|header|>«aside:hm<|end|><|header|>final:A</s>»"],
        )
        for name, turn in {"in a field": REASONED, "in tags": TAGGED}.items()
    },
    "the prompt has an empty thought": ("THOUGHT_CHANNEL", [Q, A], [f"{ASKED}<|header|><|/header|>«A<end_of_turn>»"]),
    **{
        f"reasoning {name} switches thinking on, and gets the template's marks": (
            "THOUGHT_CHANNEL",
            [Q, turn],
            [f"Think.{ASKED}«<|header|>hm<|/header|>A<end_of_turn>»"],
        )
        for name, turn in {"in a field": REASONED, "in tags": TAGGED}.items()
    },
    "a reply inside the turn": (
        "THOUGHT_CHANNEL",
        [Q, calls(1, reasoning_content="hm"), REPLY, A],
        [f"Think.{ASKED}«<|header|>hm<|/header|>{CALL}[INST]»R[/INST]«A<end_of_turn>»"],
    ),
    "the next role ends a turn": (
        "NEXT_ROLE",
        [Q, calls(1), REPLY, A, Q, calls(1)],
        [f"[INST]Q[/INST]«{CALL}<|end|><|header|>»R[/INST]«A[INST]»Q[/INST]«{CALL}<|end|><|header|>»"],
    ),
    "history ends a call otherwise": (
        "LAST_ENDS_WITH_EOS",
        [Q, calls(1), REPLY],
        [f"<|im_start|>user:Q<|im_end|><|im_start|>assistant:«{CALL}</s>»"],
    ),
    "calls need null, and follow a reply with no header": (
        "NULL_CONTENT",
        [Q, calls(1), REPLY, calls(1), REPLY, A],
        [f"[INST]Q[/INST]<|header|><think></think>«{CALL}</s>»[INST]R[/INST]«{CALL}</s>»[INST]R[/INST]«A</s>»"],
    ),
}


def shown(name, messages, **options):
    """Each example's text, with what is trained between « and »."""
    tokenizer = tiny.tokenizer(getattr(templates, name), eos="</s>")
    template = ChatTemplate(tokenizer, DATE).with_thinking_for_data(Conversation(tuple(messages), "").has_reasoning)
    result = labelled(template, messages, options=LabelOptions(**options))

    def text(example):
        runs = groupby(zip(example["input_ids"], example["labels"], strict=True), lambda pair: pair[1] != -100)
        return "".join(("«%s»" if on else "%s") % tokenizer.decode([token for token, _ in run]) for on, run in runs)

    return [*map(text, result.examples), *(cause for _, cause in result.bad_rows)]


@pytest.mark.parametrize(("name", "messages", "expected"), CASES.values(), ids=CASES)
def test_labels_follow_the_prompt_of_serving_and_end_with_its_stop(name, messages, expected):
    assert shown(name, messages) == expected


def test_a_row_kept_whole_counts_turns_without_a_stop_and_refuses_lost_text(caplog):
    (whole,) = shown("CHANNELS", [Q, A, Q, A], split_turns=False)
    (refusal,) = shown("CHANNELS", [Q, calls(1, content="Wait"), REPLY, A], split_turns=False)

    assert whole == "[INST]Q<|end|><|header|>«final:A<|end|>»[INST]Q<|end|><|header|>«final:A</s>»"
    assert "1 turn(s) that the chat template ends differently" in caplog.text
    assert "leaves out text beside a tool call" in refusal


@pytest.mark.parametrize("eos", ["<|eot|>", "</s>"])
def test_the_mark_that_ends_the_reasoning_too_is_no_stop_token(eos):
    tokenizer = tiny.tokenizer(templates.PARTS, eos)

    assert tokenizer.decode(ChatEncoder(ChatTemplate(tokenizer, DATE), False).end_of_turn_ids) == "<|eot|>"


@pytest.mark.slow
def test_a_merged_model_stops_only_at_the_end_of_its_turn(sft, cli):
    sft("--model", tiny.save(Path("parts"), "llama", templates.PARTS), "--max_steps", 1)

    cli("export", "--ckpt_dir", "out", "--merge_lora", "--verify", "false", "--output_dir", "merged")

    stops = read_json(Path("merged/generation_config.json"))["eos_token_id"]
    assert tiny.tokenizer().convert_ids_to_tokens(stops) == ["<|im_end|>", "<|eot|>"]
