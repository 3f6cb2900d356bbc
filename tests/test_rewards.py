"""GRPO's rows and rewards: the built-in ones, TRL's functions and ms-swift's plugins."""

import asyncio
import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import online_runs
import tiny
from ftswift import RlhfArguments
from ftswift.checkpoint.resume.recorded_flags import without_untrusted_flags
from ftswift.data.formats.prompts import PromptParser
from ftswift.rollouts.rewards import Rewards
from ftswift.rollouts.rollout import Rollout
from ftswift.storage.run_record import RunRecord
from ftswift.utils.errors import FtswiftError, InputError
from preference_runs import train, write

PLUGIN = """
import asyncio
from swift.rewards import ORM, AsyncORM, orms
from swift.rollout.multi_turn import MultiTurnScheduler, multi_turns
from swift.utils import get_logger

logger = get_logger()


class Mentions(ORM):
    def __call__(self, completions, word, messages, finish_reason, response_token_ids, **kwargs):
        assert [turns[-1]["content"] for turns in messages] == completions
        assert finish_reason == ["stop"] * len(response_token_ids) and self.args.max_completion_length == 10
        return [None if it is None else float(it in text) for text, it in zip(completions, word)]


class Length(AsyncORM):
    async def __call__(self, completions, **kwargs):
        await asyncio.sleep(0)
        return [len(text) for text in completions]


multi_turns["unused"] = type("Unused", (MultiTurnScheduler,), {})
orms["mentions"], orms["length"] = Mentions, Length
"""


def rollout(text, tokens=1, **columns):
    prompt = {"input_ids": [1], "labels": [1], "columns": {"row": {"messages": tiny.chat("Why?"), **columns}}}
    return Rollout(
        prompt=prompt, group=0, generation=0, ids=[7] * tokens, text=text, is_truncated=False, sampler_logps=[]
    )


def scores(functions, rollouts, **flags):
    args = RlhfArguments(
        rlhf_type="grpo", model="m", dataset=["d"], reward_funcs=functions, max_completion_length=10, **flags
    )
    Rewards(args).score(rollouts)
    return [each.reward for each in rollouts]


@pytest.mark.slow
def test_accuracy_compares_values_and_cosine_weighs_them_by_length():
    answers = {r"So \boxed{\frac{1}{2}}": 1, "<answer>0.5</answer>": 1, r"\boxed{2}": 0, "0.5 or so, or 7": 0, "": 0}
    by_length = [rollout(rf"\boxed{{{answer}}}", tokens, solution=3) for answer in (3, 4) for tokens in (0, 5, 10)]

    assert scores(["accuracy"], [rollout(text, solution="$1/2$") for text in answers]) == list(answers.values())
    for solution, right, wrong in [
        (r"2\sqrt{3}", r"\boxed{\sqrt{12}}", r"\boxed{2}"),
        (r"2\sqrt{3}", r"<answer>2\sqrt 3</answer>", r"<answer>2\sqrt{5}</answer>"),
        ("(3, 4)", r"\boxed{(3,4)}", r"\boxed{4}"),
        ("New York", r"\boxed{\text{new york}}", "<answer>York</answer>"),
        ("48/2 = 24 more.\n#### 1,072", "<answer>It is 1072.</answer>", r"\boxed{24}"),
        ("1 000", "<answer>1000</answer>", "<answer></answer>"),
    ]:
        assert scores(["accuracy"], [rollout(text, solution=solution) for text in (right, wrong)]) == [1, 0], solution
    assert scores(["cosine"], by_length) == pytest.approx([1, 0.75, 0.5, -0.5, -0.25, 0])


@pytest.mark.slow
def test_a_row_without_a_solution_is_found_before_training(cli, model_folder, tmp_path):
    (tmp_path / "sums.csv").write_text("question,result\n1+1?,2\n2+2?,\n")
    words = ["grpo", "--model", model_folder, "--dataset", "sums.csv", "--reward_funcs", "accuracy", "--dry_run"]

    assert "'1+1?' has no" in cli(*words, code=2).err
    assert "'2+2?' has no" in cli(*words, "--columns", "result=solution", code=2).err


def test_format_repetition_and_length():
    texts = [
        "<think>a\nb</think>\n<answer>c</answer>",
        "<think>a</think><answer>c</answer> More.",
        "<answer>c</answer>",
    ]

    assert scores(["format"], list(map(rollout, texts))) == [1, 0, 0]
    assert scores(["repetition"], [rollout("a b c A B C"), rollout("a b")]) == [-0.25, 0]
    assert scores(["soft_overlong"], [rollout("", n) for n in (2, 6, 8, 10)], soft_cache_length=4) == [0, 0, -0.5, -1]


def test_an_ms_swift_plugin_runs_unchanged_and_leaves_no_stand_in(tmp_path):
    (plugin := tmp_path / "plugin.py").write_text(PLUGIN)
    rollouts = [rollout("the sky", word="sky"), rollout("sea", word="sky"), rollout("sky")]

    given = scores(["mentions", "length"], rollouts, external_plugins=[str(plugin)], reward_weights=[10, 1])

    assert given == [17, 3, 3] and rollouts[2].rewards == {"mentions": None, "length": 3}
    assert "swift" not in sys.modules
    plugin.write_text("from swift.infer_engine import TransformersEngine\nTransformersEngine()")
    with pytest.raises(InputError, match="a plugin gets only ORM"):
        scores(["format"], rollouts, external_plugins=[str(plugin)])


def test_a_function_is_called_as_trl_calls_it():
    def recording(**keywords):
        calls.append(keywords)
        return [0.5]

    calls = []
    assert scores([recording], [rollout("So.", 2, level=3)]) == [0.5]

    answers = [[{"role": "assistant", "content": "So."}]]
    assert calls == [
        {
            "prompts": [tiny.chat("Why?")],
            "completions": answers,
            "completion_ids": [[7, 7]],
            "level": [3],
            "trainer_state": None,
        }
    ]


def test_a_text_prompt_gives_texts_and_columns_keep_their_types():
    def recording(prompts, completions, answer, question, **_):
        calls.append((prompts, completions, answer, question))
        return [0, 0]

    rows = [{"prompt": "Why?", "answer": 4}, {"prompt": tiny.chat("How?"), "question": "raw", "answer": ["a", "b"]}]
    calls, parsed = [], [PromptParser({}).parse(row, "") for row in rows]

    scores([recording], [rollout("So.", messages=list(row.messages), **row.columns) for row in parsed])

    completions = ["So.", [{"role": "assistant", "content": "So."}]]
    assert calls == [(["Why?", tiny.chat("How?")], completions, [4, ["a", "b"]], [None, "raw"])]


def test_an_async_function_keeps_its_loop_even_inside_another():
    async def judge(**_):
        loops.append(asyncio.get_running_loop())
        return [1]

    async def notebook_cell():
        rewards.score([rollout("")])

    loops, rewards = [], Rewards(RlhfArguments(rlhf_type="grpo", model="m", dataset=["d"], reward_funcs=[judge]))
    rewards.score([rollout("")])
    asyncio.run(notebook_cell())

    assert loops[0] is loops[1]


@pytest.mark.parametrize(
    ("result", "message"), [([], "0 values for 1"), (["a"], "failed"), ([float("inf")], "infinite")]
)
def test_a_wrong_result_names_its_function(result, message):
    def mine(**_):
        return result

    with pytest.raises(FtswiftError, match=f"The reward mine .*{message}"):
        scores([mine], [rollout("")])


def test_each_shape_of_prompt_reads_alike(cli, tmp_path):
    files = {
        "swift.jsonl": json.dumps({"messages": tiny.chat("1+1?"), "solution": "2", "level": "easy"}),
        "trl.jsonl": json.dumps({"prompt": tiny.chat("1+1?"), "solution": "2", "level": "easy"}),
        "answered.jsonl": json.dumps({"messages": tiny.chat("1+1?", "2"), "level": "easy"}),
        "math.jsonl": json.dumps({"problem": "1+1?", "solution": "2", "level": "easy"}),
        "math.csv": "Problem,Solution,level\n1+1?,2,easy",
        "sheet.csv": "Sums\n\nQuestion;Solution;level\n1+1?;2;easy",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
        shown = cli("data", name, "--rlhf_type", "grpo")
        (row,) = tiny.read_lines(shown.out)
        assert "not used" not in shown.err
        assert row == {"messages": tiny.chat("1+1?"), "columns": {"solution": "2", "level": "easy"}}, name


@pytest.mark.slow
def test_a_reward_sees_the_templates_opening_tag_and_special_tokens(tmp_path):
    template = tiny.CHATML + "{% if add_generation_prompt %}<think>{% endif %}"
    model, data = tiny.save(tmp_path / "model", "llama", template), write(tmp_path / "rows.jsonl", [{"query": "Why?"}])
    more = ["--model", model, "--dataset", data, "--num_generations", 128, "--batch_size", 128, "--max_steps", 1]

    train(
        online_runs.flags(tmp_path, "grpo", *more, "--max_completion_length", 32, "--temperature", 5), tmp_path / "out"
    )

    texts = [row["completion"] for row in online_runs.completions(tmp_path / "out")]
    assert all(text.startswith("<think>") and "<|im_end|>" not in text for text in texts)
    assert any("<|im_start|>" in text for text in texts)


def test_a_strangers_record_imports_nothing_and_names_no_server():
    flags = {
        "reward_funcs": ["format", "os:abort"],
        "external_plugins": ["a.py"],
        "vllm_server_base_url": "http://x",
        "beta": 1,
    }
    record = RunRecord.read(Path(__file__).parent / "format_1/run")

    assert without_untrusted_flags(replace(record, flags=flags)).flags == {"beta": 1}
