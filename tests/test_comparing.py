"""Comparing two models and gating on the result, each row's prediction, and continuing after a kill."""

import json
import os
import random
import shutil
import signal
import sys
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch
import transformers
import xxhash
from peft import AutoPeftModelForCausalLM
from sklearn import metrics as sklearn

import current_vlms
import runs
import tiny
import tiny_vlm
from ftswift import EvalArguments, InputError, eval_main, sft_main
from ftswift.arguments.evaluation import MetricOptions
from ftswift.data.conversation import Conversation
from ftswift.evaluation.comparison import paired_bootstrap
from ftswift.evaluation.evaluator import GenerationEvaluator
from ftswift.evaluation.loss import RowLosses
from ftswift.generation.generator import Generator
from ftswift_cli.main import main

SCORING = ["--eval_metrics", "classification", "--max_new_tokens", 4]


def lines(*path):
    return tiny.read_lines(Path(*path).read_text())


@pytest.fixture(scope="module")
def run(model_folder, dataset, tmp_path_factory):
    """Its checkpoint-15 has learnt little, and its checkpoint-60 more."""
    out = tmp_path_factory.mktemp("compared") / "run"
    words = ["--model", model_folder, "--dataset", dataset, "--output_dir", out, "--report_to", "none"]
    words += ["--max_steps", 60, "--save_steps", 15, "--save_total_limit", 0, "--learning_rate", 0.01]
    sft_main(list(map(str, [*words, "--batch_size", 8])))
    return out


@pytest.fixture(scope="module")
def tickets(tmp_path_factory):
    """Questions like the training rows, without their system prompt, and one of those rows as the last line."""
    pairs = [(row[-2]["content"], row[-1]["content"]) for row in tiny.colour_rows()]
    pairs = [(f"{question} ", answer) for question, answer in pairs] + pairs[:1]
    rows = [{"id": 100 + at, "loss": "mine", "messages": tiny.chat(*pair)} for at, pair in enumerate(pairs)]
    path = tmp_path_factory.mktemp("tickets") / "tickets.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def compared(run, tickets):
    words = ["--ckpt_dir", run, "--baseline", run / "checkpoint-15", "--val_dataset", tickets, *SCORING]
    return eval_main(list(map(str, [*words, "--fail_if_worse"])))


@pytest.mark.slow
def test_a_result_says_what_it_is(compared, run, tickets):
    about, weights = compared["about"], (run / "checkpoint-60/adapter_model.safetensors").read_bytes()

    assert (about["checkpoint"], about["step"]) == (str(run / "checkpoint-60"), 60)
    assert about["weights"] == xxhash.xxh3_128_hexdigest(weights)
    assert about["data"] == [{"dataset": str(tickets), "xxh3_128": xxhash.xxh3_128_hexdigest(tickets.read_bytes())}]
    assert about["rows"] == {"read": 25, "trained_on": 1, "skipped": 0, "scored": 24}
    assert about["settings"].items() >= {"max_new_tokens": 4, "system": tiny.SYSTEM, "dtype": "fp32"}.items()
    assert (compared["comparison"]["baseline"]["step"], compared["failures"]) == (15, [])
    stored = json.loads(Path(compared["results_dir"], "metrics.json").read_text())
    assert stored | {"results_dir": str(run / "eval_results/chkpt_60")} == compared


@pytest.mark.slow
def test_each_row_keeps_its_columns_and_place_and_has_stock_pefts_loss(compared, run, tickets, cli, monkeypatch):
    monkeypatch.delattr(RowLosses, "_on_plain_path")
    model = AutoPeftModelForCausalLM.from_pretrained(run / "checkpoint-60")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "checkpoint-60")
    scored, hits, labels = lines(compared["results_dir"], "predictions.jsonl"), 0, 0
    inferred = tiny.read_lines(cli("infer", "--ckpt_dir", run, "--val_dataset", tickets, *SCORING[2:]).out)

    for line, (row, other) in enumerate(zip(scored, inferred[:-1], strict=True), start=1):
        prompt = tokenizer.apply_chat_template(row["messages"], add_generation_prompt=True)["input_ids"]
        answer = tokenizer.encode(row["label"] + "<|im_end|>", add_special_tokens=False)
        with torch.no_grad():
            logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(answer)).item()
        hits, labels = hits + (logits.argmax(-1) == torch.tensor(answer)).sum().item(), labels + len(answer)
        expected = {"id": 99 + line, "row_loss": "mine", "file": str(tickets), "line": line}
        expected |= {"loss": pytest.approx(loss, rel=1e-4), "correct": row["response"] == row["label"]}
        assert {name: row[name] for name in expected} == expected == {name: other[name] for name in expected}
    assert compared["acc"] == hits / labels


@pytest.mark.slow
def test_the_figures_are_scikit_learns_and_the_intervals_scipys_on_the_saved_predictions(compared):
    folder = Path(compared["results_dir"])
    new, old = lines(folder, "predictions.jsonl"), lines(folder, "baseline/predictions.jsonl")
    true, said, said_before = (
        np.array([row[key] for row in rows]) for rows, key in ((new, "label"), (new, "response"), (old, "response"))
    )
    labels = sorted(set(true))

    def macro_f1(true, said):
        return sklearn.f1_score(true, said, labels=sorted(set(true)), average="macro", zero_division=0)

    assert 0 < compared["accuracy"] == sklearn.accuracy_score(true, said) < 1
    assert compared["macro_f1"] == pytest.approx(macro_f1(true, said))
    report = sklearn.classification_report(true, said, labels=labels, output_dict=True, zero_division=0)
    assert [list(figures.values()) for figures in compared["labels"].values()] == [
        list(report[label].values()) for label in labels
    ]
    assert (folder / "confusions.png").read_bytes().startswith(b"\x89PNG")
    # Another seed than ours, so the two agree only to the resampling's own error.
    interval = scipy.stats.bootstrap(
        (said == true, said_before == true),
        lambda one, other, axis: one.mean(axis) - other.mean(axis),
        paired=True,
        method="percentile",
        random_state=np.random.default_rng(0),
    ).confidence_interval
    figures = compared["comparison"]["metrics"]
    assert [figures["accuracy"][end] for end in ("low", "high")] == pytest.approx(list(interval), abs=1.01 / len(true))
    assert figures["macro_f1"]["difference"] == pytest.approx(macro_f1(true, said) - macro_f1(true, said_before))
    changes = {"fixed": (said == true) & (said_before != true), "broken": (said != true) & (said_before == true)}
    for kind, mask in changes.items():
        assert [row["id"] for row in lines(folder, f"{kind}.jsonl")] == (100 + mask.nonzero()[0]).tolist()
        assert compared["comparison"][kind] == mask.sum()
    assert changes["fixed"].any()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["t5", "mixtral", "mamba", "qwen2_vl", "gemma3"])
def test_a_rows_loss_is_the_same_on_both_paths(kind, dataset, cli, monkeypatch):
    if kind in tiny.ARCHITECTURES:
        model, rows = tiny.save(Path("model"), kind), f"{dataset}#16"
    else:
        model = (tiny_vlm if kind in tiny_vlm.KINDS else current_vlms).save(Path("model"), kind)
        rows = f"{tiny_vlm.write_rows(Path.cwd())}#16"
    words = ["eval", "--model", model, "--val_dataset", rows, "--max_new_tokens", 1]
    plain = json.loads(cli(*words, "--fast_path", "false").out)
    monkeypatch.delattr(RowLosses, "_on_plain_path")

    tuned = json.loads(cli(*words).out)

    losses = [[row["loss"] for row in lines(each["results_dir"], "predictions.jsonl")] for each in (tuned, plain)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4) and tuned["acc"] == plain["acc"]


@pytest.mark.parametrize(
    ("system", "labels"),
    [
        ("Reply with one of these: lost_card, top_up, new_pin.", ["lost_card", "new_pin", "top_up"]),
        ('Choose a label\n- "lost_card"\n- "new_pin"\n- "top_up"', ["lost_card", "new_pin", "top_up"]),
        ("Be brief, polite, exact: say lost_card or top_up.", ["lost_card", "top_up"]),
    ],
)
def test_a_label_that_the_system_prompt_lists_is_valid_without_a_row(system, labels):
    rows = [Conversation(tuple(tiny.chat("?", answer, system=system)), "here") for answer in ("lost_card", "top_up")]

    assert GenerationEvaluator(MetricOptions(eval_metrics=("classification",)), {"rows": rows}, []).labels == labels


def own_metric(responses, labels):
    return max(len(response) - len(label) for response, label in zip(responses, labels, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("metric", "answers"),
    [
        ("classification", ["a", "b", "c", "d"]),
        ("exact_match", ["a", "b"]),
        ("rouge", ["the cat sat", "a cat ran off", "the dog sat down"]),
        ("bleu", ["the cat sat on the mat", "a cat sat on the old mat .", "the cat ran"]),
        ("action", ["1 2[ea]", "0 1[ea]3 1[ea]"]),
        ("grounding", ["0 0 9 9", "5 5 20 20"]),
        (own_metric, ["a", "bbb", "cc"]),
    ],
)
def test_an_interval_is_scipys_paired_bootstrap_of_the_metric_itself(metric, answers):
    draw = random.Random(0)
    rows = [Conversation(tuple(tiny.chat("?", draw.choice(answers))), "here") for _ in range(12)]
    names = EvalArguments(model="m", val_dataset="v", eval_metrics=[metric]).eval_metrics
    evaluator = GenerationEvaluator(MetricOptions(eval_metrics=names, action_dim=2), {"rows": rows}, [])
    ((_, scorer, pending),) = evaluator.jobs(evaluator.pending)
    new, old = ([replace(row, response=draw.choice([*answers, "what?"])) for row in pending] for _ in range(2))

    figures = paired_bootstrap(scorer.resample(new), scorer.resample(old), len(rows), 100, seed=1)

    def differences(indices):
        after, before = (scorer.score([side[index] for index in indices]) for side in (new, old))
        return [after[name] - before[name] for name in figures]

    settings = {"n_resamples": 100, "method": "percentile", "random_state": np.random.default_rng(1)}
    low, high = scipy.stats.bootstrap([np.arange(12)], differences, vectorized=False, **settings).confidence_interval
    ours = [[each[name] for each in figures.values()] for name in ("difference", "low", "high")]
    np.testing.assert_allclose(ours, [differences(range(12)), low, high], atol=1e-9)
    assert (low < high).any()


@pytest.mark.slow
def test_a_missed_threshold_has_its_own_exit_code_and_keeps_the_results(run, tickets, compared, cli):
    scoring = ["--val_dataset", tickets, *SCORING, "--output_dir", "."]
    accuracy = compared["accuracy"]

    worse = cli("eval", "--ckpt_dir", run / "checkpoint-15", "--baseline", run, *scoring, "--fail_if_worse", code=3)

    assert f"worse than the baseline's {accuracy:.6g}" in worse.err and json.loads(worse.out)["failures"]
    assert [path.name for path in Path("eval_results").iterdir()] == ["chkpt_15"]
    same = ["--baseline", run, "--fail_if_worse", "--fail_above", "broken=0", "--fail_below", f"accuracy={accuracy}"]
    cli("eval", "--ckpt_dir", run, *scoring, *same)
    limits = ["--fail_below", "blue.recall=1.5", "loss=0", "--fail_above", "loss=0", "--eval_labels", "pink"]
    result = json.loads(cli("eval", "--ckpt_dir", run, *scoring, *limits, code=3).out)
    assert [failure.split()[0] for failure in result["failures"]] == ["blue.recall", "loss"]
    assert result["labels"]["pink"]["support"] == 0 and result["macro_f1"] == compared["macro_f1"]


@pytest.mark.slow
def test_the_base_is_asked_as_the_run_is_and_a_metric_may_be_a_function(run, tickets, model_folder, cli):
    flags = {"val_dataset": f"{tickets}#6", "max_new_tokens": 4, "output_dir": "."}
    flags |= {"eval_metrics": [own_metric, "classification"]}

    result = eval_main(EvalArguments(ckpt_dir=run, baseline="base", allow_val_overlap=True, **flags))

    alone = eval_main(EvalArguments(model=model_folder, system=tiny.SYSTEM, **flags))
    answers = lines(alone["results_dir"], "predictions.jsonl")
    assert lines(result["results_dir"], "baseline/predictions.jsonl") == answers
    assert result["comparison"]["metrics"]["own_metric"]["baseline"] == alone["own_metric"]
    assert sum(alone["not_labels"].values()) == 6 * alone["label_unparsable"] > 0
    with pytest.raises(InputError, match="cannot pass to other processes"):
        eval_main(EvalArguments(ckpt_dir=run, nproc_per_node=2, **flags))


def test_a_solution_is_the_reference_unless_it_is_empty(model_folder, cli):
    rows = [{"question": "Colour?", "solution": solution} for solution in (None, "", "red", 0, ["red"])]
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    answers = cli("infer", "--model", model_folder, "--val_dataset", "rows.jsonl", "--max_new_tokens", 1).out

    assert [row["label"] for row in tiny.read_lines(answers)] == [None, None, "red", "0", '["red"]']


def killed_in_batch(number, words):
    generate, calls = Generator.generate, count(1)

    def dying(*args):
        if next(calls) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        return generate(*args)

    Generator.generate = dying
    sys.stderr.reconfigure(line_buffering=True)
    return main(list(map(str, words)))


@pytest.mark.slow
def test_a_killed_eval_goes_on_to_the_same_samples(run, tickets, cli):
    words = ["eval", "--ckpt_dir", run, "--baseline", "base", "--val_dataset", tickets, *SCORING, "--temperature", 2]
    whole = json.loads(cli(*words, "--output_dir", "whole").out)

    assert runs.finish(runs.start(killed_in_batch, 5, [*words, "--output_dir", "."], output="log")) == -signal.SIGKILL
    with next(Path("eval_results").glob("*/baseline")).open("a") as journal:
        journal.write('[{"response": "cut sh')
    assert "Continuing" not in cli(*words, "--output_dir", ".", "--seed", 1).err
    again = cli(*words, "--output_dir", ".")

    assert "Answered 8 of 24 rows" in Path("log").read_text()
    assert "Continuing: 24 of 24" in again.err and "Continuing: 8 of 24" in again.err
    for name in ("predictions.jsonl", "baseline/predictions.jsonl"):
        assert lines(json.loads(again.out)["results_dir"], name) == lines(whole["results_dir"], name)
    assert sorted(path.name for path in Path("eval_results").iterdir()) == ["chkpt_60", "chkpt_60-2"]


@pytest.mark.slow
def test_a_killed_infer_finishes_its_own_file_and_no_other(run, tickets, cli):
    words = ["infer", "--ckpt_dir", run, "--val_dataset", shutil.copy(tickets, "."), *SCORING[2:], "--result_path"]
    cli(*words, "whole.jsonl")

    assert runs.finish(runs.start(killed_in_batch, 3, [*words, "new/answers.jsonl"])) == -signal.SIGKILL

    begun = (path := Path("new/answers.jsonl")).read_bytes()
    assert begun.count(b"\n") == 16
    assert "other settings" in cli(*words, path, "--system", "Hush.", code=2).err
    path.write_bytes(b"mine\n")
    assert "has changed" in cli(*words, path, code=2).err and path.read_bytes() == b"mine\n"
    path.write_bytes(begun[:-30])
    assert "Continuing: 16 of 25" in cli(*words, path).err
    assert runs.contents("new") == {Path(path.name): Path("whole.jsonl").read_bytes()}
    assert "already exists" in cli(*words, path, code=2).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fail_if_worse", "no effect without --baseline"),
        ("--fail_below exact_match", "write FIGURE=NUMBER"),
        ("--fail_below exact_match=nan", "write FIGURE=NUMBER"),
        ("--fail_below exact_macth=0.5", "Did you mean exact_match?"),
        ("--fail_above loss=1 --skip_loss_eval", "does not compute"),
        ("--fail_above broken=0", "add --baseline"),
        ("--baseline base", "add --ckpt_dir"),
        ("--baseline gone", "--baseline gone: no such folder"),
        ("--eval_labels a b", "without --eval_metrics classification"),
    ],
)
def test_a_bad_comparison_is_refused_before_the_weights_load(cli, unloadable_model, dataset, flags, message):
    assert message in cli("eval", "--model", unloadable_model, "--val_dataset", dataset, *flags.split(), code=2).err
    assert not list(Path().iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("validation", ["--dataset_test_ratio 0.5", "--val_dataset rows.csv --allow_val_overlap"])
def test_a_runs_own_validation_rows_keep_their_ids(validation, sft, cli):
    lines = [f"t{number},question {number},red,false,{'long ' * 50}" for number in range(8)]
    Path("rows.csv").write_text("\n".join(["id,question,answer,text,note", *lines]))
    sft(*validation.split(), "--max_steps", 1, "--report_to", "none", data="rows.csv")

    result = json.loads(cli("eval", "--ckpt_dir", "out", "--max_new_tokens", 1).out)

    rows = tiny.read_lines(Path(result["results_dir"], "predictions.jsonl").read_text())
    assert rows and all(row["id"] == f"t{row['messages'][0]['content'][-1]}" for row in rows)
    assert all(row["text"] == "false" and "note" not in row for row in rows)
