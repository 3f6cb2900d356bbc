"""Each metric against values worked out on paper."""

import json
import math
from dataclasses import replace

import pytest

import tiny
from ftswift import InputError
from ftswift.data.conversation import Conversation
from ftswift.evaluation.actions import ActionParser
from ftswift.evaluation.grounding import Click, grounding
from ftswift.evaluation.number_parsing import last_vector
from ftswift.evaluation.predictions import Prediction
from ftswift.evaluation.text_metrics import bleu, exact_match, rouge
from ftswift.evaluation.trajectories import group_episodes


def row(*texts, system=None, **extras):
    return Conversation.from_row({"messages": tiny.chat(*texts, system=system), **extras}, "rows.jsonl, line 1")


def said(response, label, **extras):
    return Prediction(row("?", **extras), label, response)


def test_exact_match_leaves_out_reasoning_and_outer_spaces_and_nothing_else():
    answers = [said("<think>hm</think>\n\nblue ", "blue"), said("Blue", "blue"), said("", "blue"), said("a b", "a b")]

    assert exact_match(answers) == {"exact_match": 0.5}


@pytest.mark.parametrize(
    ("response", "label", "scores"),
    [
        # 4 of 4 words against 5; 1 of 3 pairs against 4; the longest common run is "the cat down".
        ("The cat down sat", "the cat sat down, quickly", (8 / 9, 2 / 7, 6 / 9)),
        # 4 of 4 characters against 6; 2 of 3 pairs against 5.
        ("今天很好", "今天天气很好", (8 / 10, 4 / 8, 8 / 10)),
        ("über год", "Über год", (1, 1, 1)),
    ],
)
def test_rouge(response, label, scores):
    assert tuple(rouge([said(response, label)]).values()) == pytest.approx(scores)


@pytest.mark.parametrize(("response", "label"), [("a b c d x", "a b c d e f"), ("我们今天去", "我们今天很好")])
def test_bleu(response, label):
    precisions, brevity = 4 / 5 * 3 / 4 * 2 / 3 * 1 / 2, math.exp(1 - 6 / 5)

    assert bleu([said(response, label)])["bleu"] == pytest.approx(100 * brevity * precisions**0.25)


@pytest.mark.parametrize(
    ("text", "vector"),
    [
        ("Step 3: [0.1, -2, +.5e1]", [0.1, -2, 5]),
        ("dx=0.1, dy=0.2, dz=0.3 in step 4", [0.1, 0.2, 0.3]),
        ("动作-0.1 \u22120.2 0.3", [-0.1, -0.2, 0.3]),
        ("1 2 3 4", None),
        ("1e999 2 3", None),
    ],
)
def test_an_action_is_the_last_run_of_so_many_numbers(text, vector):
    assert last_vector(text, [3]) == vector


@pytest.mark.parametrize(
    "text",
    [
        "pyautogui.click(x=10, y=20, clicks=2)",
        '{"y": 20, "x": 10}',
        '<point x="10" y="20" alt="Tab 2">Tab 2</point>',
        '[{"bbox_2d": [5, 15, 15, 25], "label": "button 1"}]',
        '{"x1": 5, "y1": 15, "x2": 15, "y2": 25}',
        "<box_2>(5,15),(15,25)",
        "Step 1\n(10, 20) opens tab 2.",
        "点击坐标为10\uff0c20",
    ],
)
def test_a_click_is_read_as_models_write_it(text):
    assert Click.from_prediction(said(text, "", box=[0, 0, 1, 1])).point == (10, 20)


def test_actions_pair_in_order_and_a_broken_or_missing_one_counts_as_two():
    answers = [
        said("0.5 0[ea]", "0 0.25[ea]"),  # errors 0.5 and 0.25
        said("1[ea] 0.9 -1[ea] 0 0", "0 0[ea] 1 -0.5[ea] 1 1[ea]"),  # too short; 0.1 and 0.5; not ended
        said("0 0[ea] 9 9[ea]", "0.3 0[ea]"),  # 0.3 and 0; the spare one has no partner
    ]

    assert ActionParser(2, "[ea]").score(answers) == pytest.approx(
        {
            **{"action_mae": 9.65 / 10, "action_mae_dim0": 4.9 / 5, "action_mae_dim1": 4.75 / 5},
            **{"action_mae_parsed": 1.65 / 6, "action_mae_parsed_dim0": 0.9 / 3, "action_mae_parsed_dim1": 0.75 / 3},
            "action_unparsable": 2 / 5,
        }
    )


def test_with_no_parsable_action_there_is_still_a_result():
    metrics = ActionParser(1, ";").score([said("left", "0.5;")])

    assert (metrics["action_mae"], metrics["action_mae_parsed"], metrics["action_unparsable"]) == (2, None, 1)


def test_a_click_counts_inside_its_box_edges_included():
    box = [10, 20, 30, 40]
    answers = [said(text, "(20, 30)", box=box) for text in ("(30, 20)", "(31, 25)", "[0, 0, 40, 60]", "there")]

    metrics = grounding([*answers, said("(0.5, 0.5)", "[0.4, 0.4, 0.6, 0.6]")])

    assert metrics == {"grounding_accuracy": 3 / 5, "grounding_unparsable": 1 / 5}


@pytest.mark.parametrize("score", [grounding, ActionParser(7, "[ea]").score])
def test_a_true_answer_that_cannot_be_read_is_refused_with_its_row(score):
    with pytest.raises(InputError, match=r"rows\.jsonl, line 1"):
        score([said("", "1 2[ea]")])


def test_only_the_last_answer_is_asked_for_and_it_is_not_in_the_question():
    asked = Prediction.from_conversation(row("a", "b", "c", "d", "trailing"))

    assert ([message["content"] for message in asked.question.messages], asked.label) == (["a", "b", "c"], "d")


def test_each_step_of_an_episode_sees_its_true_history():
    steps = [row(f"q{step}", f"a{step}", system="s", episode="e", step=step) for step in (10, 2, 1)]

    episodes = group_episodes([[*steps, row("other", "answer", episode="f")]], history=1)

    assert [[message["content"] for message in step.question.messages] for step in episodes["e"]] == [
        ["s", "q1"],
        ["s", "q1", "a1", "q2"],
        ["s", "q2", "a2", "q10"],
    ]
    assert [step.label for step in episodes["f"]] == ["answer"]
    assert list(map(len, group_episodes([steps, steps], history=0).values())) == [3, 3]


def calling(response, written=""):
    made = [("tide", {"at": "007", "days": 2}), ("wind", {})]
    calls = [{"type": "function", "function": {"name": name, "arguments": json.dumps(given)}} for name, given in made]
    answer = {"role": "assistant", "content": None, "tool_calls": calls}
    asked = Prediction.from_conversation(Conversation((*tiny.chat("?"), answer), "rows.jsonl, line 1"))
    return replace(asked, response=response).with_rendered_calls(lambda *_: written)


@pytest.mark.parametrize(
    "response",
    [
        '<tool_call>\n{"name": "wind", "arguments": {}}\n</tool_call>\n'
        '<tool_call>{"arguments":{"days":2.0,"at":"007"},"name":"tide"}</tool_call>',
        '{"name": "tide", "parameters": {"at": "007", "days": 2}}; {"name": "wind", "parameters": {}}',
        '[TOOL_CALLS]tide[ARGS]{"at": "007", "days": 2}[TOOL_CALLS]wind[ARGS]{}',
        'function<sep>tide\n```json\n{"at": "007", "days": 2}\n```function<sep>wind\n```json\n{}\n```',
        "<tool_call>\n<function=tide>\n<parameter=at>\n007\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>\n"
        "</tool_call><tool_call>\n<function=wind>\n</function>\n</tool_call>",
        "<tool_call>tide\n<arg_key>at</arg_key>\n<arg_value>007</arg_value><arg_key>days</arg_key><arg_value>2</arg_value>"
        "</tool_call><tool_call>wind\n</tool_call>",
    ],
    ids=["Hermes", "Llama 3", "Mistral", "DeepSeek", "Qwen3 Coder", "GLM"],
)
def test_tool_calls_are_compared_as_calls_in_each_familys_form(response):
    wrong = [response.replace(*change) for change in (("007", "7"), ("2", "3"), ("wind", "rain"))]

    assert exact_match([calling(response), calling("<think>{hm}</think>" + response)]) == {"exact_match": 1}
    assert rouge([calling(response)])["rougeL"] == 1
    assert exact_match([calling(each) for each in (*wrong, response * 2, response[:40], "")]) == {"exact_match": 0}


def test_a_call_needs_the_templates_opening_and_an_unknown_form_must_be_exact():
    tagged, pythonic = (
        '<call>tide{"at": "007", "days": 2}</call><call>wind{}</call>',
        '[tide(at="007", days=2), wind()]',
    )

    assert calling(tagged.replace(": ", ":"), tagged).matches
    assert not calling(tagged.replace("<call>", ""), tagged).matches
    assert calling(pythonic, pythonic).matches
    assert not calling(pythonic.replace("2", "3"), pythonic).matches
