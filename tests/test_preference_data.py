"""Preference data reads the same in every tool's shape, and what cannot be learnt from is dropped or refused."""

import csv
import json
from pathlib import Path

import pytest

import tiny
import tiny_vlm
from preference_runs import write

QUESTION, GOOD, BAD = "Colour of grass?", "It is green.", "It is loud."
USER, CHOSEN, REJECTED = *tiny.chat(QUESTION, GOOD), {"role": "assistant", "content": BAD}
PAIR = {"messages": [USER, CHOSEN], "rejected_messages": [USER, REJECTED]}
SHAREGPT = [{"from": "human", "value": QUESTION}]
SHAPES = {
    "ms-swift": {"messages": [USER, CHOSEN], "rejected_response": BAD},
    "ms-swift, turns": {"messages": [USER, CHOSEN], "rejected_response": [REJECTED]},
    "ms-swift, whole": PAIR,
    "ms-swift 2": {"query": QUESTION, "response": GOOD, "rejected_response": BAD},
    "TRL": {"prompt": QUESTION, "chosen": GOOD, "rejected": BAD},
    "TRL, turns": {"prompt": [USER], "chosen": [CHOSEN], "rejected": [REJECTED]},
    "TRL, no prompt": {"chosen": [USER, CHOSEN], "rejected": [USER, REJECTED]},
    "UltraFeedback": {
        "prompt": QUESTION,
        "chosen": [USER, CHOSEN],
        "rejected": [USER, REJECTED],
        "messages": [USER, CHOSEN],
    },
    "chosen repeated": {"messages": [USER, CHOSEN], "chosen": GOOD, "rejected": BAD},
    "HH": {key: f"\n\nHuman: {QUESTION}\n\nAssistant: {text}" for key, text in (("chosen", GOOD), ("rejected", BAD))},
    "alpaca": {"instruction": QUESTION, "input": "", "chosen": GOOD, "rejected": BAD},
    "ShareGPT": {
        "conversations": SHAREGPT,
        "chosen": {"from": "gpt", "value": GOOD},
        "rejected": {"from": "gpt", "value": BAD},
    },
    "chosen and rejected_response": {"prompt": QUESTION, "chosen": GOOD, "rejected_response": BAD},
    "other case": {"Question": QUESTION, " CHOSEN": GOOD, "Rejected": BAD, "id": 7},
}


def shown(cli, rows, *flags, method="dpo", code=0):
    finished = cli("data", write("rows.jsonl", rows), "--rlhf_type", method, *flags, code=code)
    return finished.err if code else tiny.read_lines(finished.out)


def shown_as_table(cli, row, method="dpo"):
    """Its cells hold lists and objects as pandas writes them."""
    with Path("rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row, row.values()])
    return tiny.read_lines(cli("data", "rows.csv", "--rlhf_type", method).out)


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_of_a_pair_reads_alike(cli, shape):
    assert shown(cli, [SHAPES[shape]] * 2) == shown_as_table(cli, SHAPES[shape]) * 2 == [PAIR] * 2


def test_a_spreadsheet_reads_alike_with_its_own_names_or_turns_in_its_cells(cli, tmp_path):
    rows = [
        ["Pairs, week 3"],
        [],
        ["Frage", "Gut", "Schlecht", "Margin"],
        [QUESTION, GOOD, json.dumps([REJECTED]), "0,5"],
    ]
    with (tmp_path / "pairs.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows(rows)
    columns = ["--columns", "Frage=prompt", "Gut=chosen", "Schlecht=rejected"]
    assert tiny.read_lines(cli("data", "pairs.csv", "--rlhf_type", "rm", *columns).out) == [PAIR | {"margin": 0.5}]


def test_texts_without_a_prompt_are_cut_where_they_part(cli):
    (row,) = shown(cli, [{"chosen": "The sky is blue.", "rejected": "The sky is black."}])
    assert row == {"messages": tiny.chat("The sky is", "blue."), "rejected_messages": tiny.chat("The sky is", "black.")}


def test_answers_that_begin_alike_do_not_stand_in_for_a_missing_prompt(cli):
    answers = {"chosen": GOOD, "rejected": BAD}
    assert 'line 2: the row has no "prompt"' in shown(cli, [SHAPES["TRL"], answers], code=2)
    assert shown(cli, [answers | {"my task": QUESTION}], "--columns", "my task=prompt") == [PAIR]
    (row,) = shown(cli, [answers | {"my task": QUESTION, "id": "a7"}], "--columns", "my task=_")
    assert row["messages"] == tiny.chat("It is", "green.")


@pytest.mark.parametrize("method", ["dpo", "kto"])
@pytest.mark.parametrize(
    ("answer", "text"),
    [*((it, it) for it in ("[]", "null", '[{"value": 3}]', '[{"role": "chef"}]')), (False, "false"), (0, "0")],
)
def test_an_answer_that_looks_empty_or_like_turns_is_text(cli, method, answer, text):
    rows = [
        {"prompt": QUESTION, "chosen": answer, "rejected": answer},
        {"prompt": QUESTION, "completion": answer, "rejected_response": answer},
    ]
    expected = {"messages": tiny.chat(QUESTION, text), "rejected_messages": tiny.chat(QUESTION, text)}
    assert [shown(cli, [row], method=method) for row in rows] == [[expected]] * 2


def test_a_rejected_response_replaces_the_whole_last_round_and_both_sides_keep_the_rest(cli):
    call = {"type": "function", "function": {"name": "look", "arguments": "{}"}}
    tools = [{"type": "function", "function": {"name": "look", "parameters": {}}}]
    last_round = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "green"},
        CHOSEN,
    ]
    prompt = tiny.chat("Hi", "Hello", QUESTION)

    (row,) = shown(cli, [{"messages": prompt + last_round, "rejected_response": BAD, "tools": tools}], "--system", "S")

    system = [{"role": "system", "content": "S"}]
    assert row == {
        "messages": system + prompt + last_round,
        "tools": tools,
        "rejected_messages": [*system, *prompt, REJECTED],
    }


@pytest.mark.parametrize(
    ("row", "label"),
    [
        ({"messages": [USER, CHOSEN], "label": False}, False),
        ({"prompt": QUESTION, "completion": GOOD, "label": 1}, True),
        ({"prompt": [USER], "completion": [CHOSEN], "label": "FALSE"}, False),
        ({"instruction": QUESTION, "output": GOOD, "kto_tag": "true"}, True),
        ({"question": QUESTION, "answer": GOOD, "label": 0}, False),
    ],
)
def test_every_shape_of_a_rated_row_reads_alike(cli, row, label):
    assert (
        shown(cli, [row], method="kto")
        == shown_as_table(cli, row, "kto")
        == [{"messages": [USER, CHOSEN], "label": label}]
    )


@pytest.mark.parametrize(
    ("method", "row", "cause"),
    [
        ("dpo", {"messages": [USER, CHOSEN]}, "has no rejected answer"),
        ("dpo", {"prompt": QUESTION, "chosen": GOOD, "rejected": " "}, 'no "rejected", or an empty one'),
        ("dpo", {"chosen": "Yes.", "rejected": "No."}, 'no "prompt"'),
        ("dpo", {"messages": [USER, REJECTED], "chosen": GOOD, "rejected": BAD}, "is not the chosen one"),
        ("dpo", {"messages": [USER, CHOSEN, USER], "rejected_response": BAD}, "does not end with an answer"),
        ("dpo", {"prompt": "", "chosen": GOOD, "rejected": BAD}, 'no "prompt", or an empty one'),
        ("dpo", {"my task": QUESTION, "chosen": GOOD, "rejected": BAD}, "--columns 'my task=prompt'"),
        ("dpo", {"context": [USER], "chosen": GOOD, "rejected": BAD}, "--columns context=prompt"),
        ("dpo", {"task": "草是什么颜色", "chosen": GOOD, "rejected": BAD}, "--columns task=prompt"),
        ("dpo", SHAPES["ms-swift"] | {"rejected_response": [USER, REJECTED]}, "rejected_response=rejected_messages"),
        ("dpo", SHAPES["TRL, no prompt"] | {"prompt": tiny.chat(QUESTION, system="S")}, "without the system prompt"),
        ("dpo", SHAPES["TRL, turns"] | {"rejected": [REJECTED | {"content": ""}]}, "on the rejected side"),
        ("rm", SHAPES["TRL"] | {"margin": "wide"}, "\"margin\" is 'wide'"),
        ("kto", {"messages": [USER, CHOSEN]}, 'no "label"'),
        ("kto", {"messages": [USER, CHOSEN], "label": 0.7}, "write true for a good answer"),
    ],
)
def test_a_bad_row_is_named_with_its_cause(cli, method, row, cause):
    error = shown(cli, [row], method=method, code=2)
    assert "rows.jsonl, line 1" in error and cause in error


@pytest.mark.parametrize("row", [SHAPES["TRL"], SHAPES["ms-swift"], PAIR, {"messages": [USER, CHOSEN], "label": False}])
def test_sft_refuses_preferences_and_names_the_command(sft, row):
    assert "ftswift rlhf" in sft(data=write("rows.jsonl", [row]), code=2).err


def scored_text(example):
    return tiny.tokenizer().decode([label for label in example["labels"] if label != -100])


def test_only_the_last_round_is_scored_unless_the_method_or_a_flag_says_otherwise(cli, model_folder):
    rows = [{"messages": tiny.chat("Hi", "Hello", QUESTION, GOOD), "rejected_response": BAD}]

    def scored(*flags, method="dpo"):
        (example,) = shown(cli, rows, "--model", model_folder, "--tokens", *flags, method=method)
        return [scored_text(side).split("<|im_end|>")[:-1] for side in (example, example["partner"])]

    assert scored() == [[GOOD], [BAD]]
    assert scored(method="orpo") == scored("--loss_scale", "default") == [["Hello", GOOD], ["Hello", BAD]]


def test_equal_pairs_and_those_cut_before_their_answer_are_dropped_and_counted(cli, model_folder):
    rows = [
        {"prompt": "sky", "chosen": "blue", "rejected": "red"},
        {"prompt": "sky", "chosen": "blue", "rejected": "blue"},
        {"prompt": "sky", "chosen": "blue " * 60 + "sky", "rejected": "blue " * 60 + "grass"},
        {"prompt": "sky " * 60, "chosen": "blue", "rejected": "red"},
    ]
    flags = ["--model", model_folder, "--tokens", "--max_length", 40, "--truncation_strategy", "right"]

    finished = cli("data", write("rows.jsonl", rows), "--rlhf_type", "dpo", *flags)

    assert len(tiny.read_lines(finished.out)) == 1
    assert "2 dropped because the two answers are the same" in finished.err
    assert "1 dropped with no label left" in finished.err
    assert "the two answers are the same" in shown(cli, rows[1:2], *flags, code=2)


def test_a_cut_on_the_left_leaves_both_answers_the_same_prompt(cli, model_folder):
    row = {"prompt": "sky grass " * 30, "chosen": "blue", "rejected": "red and green and red"}
    flags = ["--model", model_folder, "--tokens", "--max_length", 40, "--truncation_strategy", "left"]

    (example,) = shown(cli, [row], *flags)

    chosen, rejected = (
        side["input_ids"][: next(at for at, label in enumerate(side["labels"]) if label != -100)]
        for side in (example, example["partner"])
    )
    assert chosen == rejected and len(example["partner"]["input_ids"]) == 40


def test_a_margin_is_refused_where_it_would_be_ignored(cli, model_folder):
    rows = [SHAPES["TRL"] | {"margin": 1}]
    assert "--columns margin=_" in shown(cli, rows, "--model", model_folder, code=2)
    assert shown(cli, rows, "--model", model_folder, "--tokens", "--columns", "margin=_")


def test_a_prompts_pairs_stay_on_one_side_of_a_split(cli):
    rows = [{"prompt": f"q{number % 10}", "chosen": f"a{number}", "rejected": "b"} for number in range(60)]
    prompts = [row["messages"][0]["content"] for row in shown(cli, rows, "--dataset_test_ratio", 0.4)]
    assert 0 < len(prompts) < 60 and all(prompts.count(prompt) == 6 for prompt in prompts)


def test_a_rejected_side_may_have_its_own_image_which_is_checked_too(cli, tmp_path):
    for seed in (0, 1):
        tiny_vlm.noise(seed).save(tmp_path / f"{seed}.png")
    row = {"messages": [USER, CHOSEN], "images": ["0.png"], "rejected_images": ["1.png"]}

    (read,) = shown(cli, [row])

    assert (read["images"], read["rejected_images"]) == ([str(tmp_path / "0.png")], [str(tmp_path / "1.png")])
    assert read["messages"] == read["rejected_messages"] == tiny.chat(f"<image>{QUESTION}", GOOD)
    assert "gone.png" in shown(cli, [row | {"rejected_images": ["gone.png"]}], code=2)


def test_turns_in_a_tables_cells_are_turns_for_every_method(cli):
    row = {"prompt": [USER], "completion": [CHOSEN]}
    assert shown_as_table(cli, row, "gkd") == [{"messages": [USER, CHOSEN]}]
    assert shown_as_table(cli, {"prompt": [USER]}, "grpo") == [{"messages": [USER]}]
    (judged,) = shown_as_table(cli, row | {"completion": "Polite."}, "gkd")
    assert judged["messages"][0]["content"] == str([USER])


def test_two_methods_share_no_cached_tokens(cli, model_folder):
    Path("pairs.jsonl").write_text(json.dumps({"prompt": QUESTION, "chosen": GOOD, "rejected": BAD}))
    words = ["data", "pairs.jsonl", "--model", model_folder, "--tokens", "--rlhf_type"]

    rated, (pair,) = (tiny.read_lines(cli(*words, method).out) for method in ("kto", "dpo"))

    assert [row["columns"]["label"] for row in rated] == [True, False]
    assert [pair["input_ids"], pair["partner"]["input_ids"]] == [row["input_ids"] for row in rated]


@pytest.mark.parametrize(
    ("flags", "table"),
    [
        ("--rlhf_type dpo", "yours,better,worse\nSky?,Blue.,Red.\n"),
        ("--rlhf_type kto", "yours,other,rating\nSky?,Blue.,1\n"),
        ("--task_type seq_cls --num_labels 2", "yours,other\nFine.,1\n"),
    ],
)
def test_the_advice_on_an_unknown_header_works_for_each_kind_of_row(flags, table, cli):
    Path("rows.csv").write_text(table)
    advice = cli("data", "rows.csv", *flags.split(), code=2).err.partition("as in ")[2].partition(";")[0]
    assert len(tiny.read_lines(cli("data", "rows.csv", *flags.split(), *advice.split()).out)) == 1
