"""`ftswift eval`, scoring by generation during a run, and `ftswift report`."""

import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

import engine_runs
import ranks
import runs
import tiny
from ftswift import eval_main, sft_main

pytestmark = pytest.mark.slow

HOSTILE = "<script>alert(1)</script> **bold** & [x](y)\n\n# sun"
LEARNING = ["--max_steps", 30, "--save_steps", 15, "--learning_rate", 0.02, "--batch_size", 8, "--lora_dropout", 0.1]
SEEN = "--allow_val_overlap"  # a tiny model can answer only what it was trained on
GENERATING = ["--predict_with_generate", "--max_new_tokens", 6, "--eval_metrics", "exact_match", "rouge"]


@pytest.fixture(scope="module")
def questions(tmp_path_factory):
    rows = [*tiny.colour_rows()[3:13], tiny.chat(HOSTILE, "yellow", system=tiny.SYSTEM)]
    return tiny.write_rows(tmp_path_factory.mktemp("questions") / "questions.jsonl", rows)


@pytest.fixture(scope="module")
def run(model_folder, dataset, questions, tmp_path_factory):
    out = tmp_path_factory.mktemp("generating") / "<b>run"
    words = ["--model", model_folder, "--dataset", dataset, "--val_dataset", questions, SEEN, "--output_dir", out]
    sft_main([str(word) for word in (*words, *LEARNING, *GENERATING, "--metric_for_best_model", "exact_match")])
    return out


def predictions(folder):
    return tiny.read_lines(Path(folder, "predictions.jsonl").read_text())


def test_a_runs_answers_and_metrics_are_those_of_stock_peft_one_row_at_a_time(run, model_folder, questions):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder)
    base = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    model, expected = PeftModel.from_pretrained(base, run / "checkpoint-30"), []
    rows = [row["messages"] for row in tiny.read_lines(questions.read_text())]
    for *asked, _ in rows:
        ids = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")["input_ids"]
        answer = model.generate(input_ids=ids, max_new_tokens=6, eos_token_id=tokenizer.eos_token_id)
        expected.append(tokenizer.decode(answer[0, ids.shape[1] :], skip_special_tokens=True).strip())

    written = predictions(run / "eval_results/chkpt_30")
    assert [row["response"] for row in written] == expected
    assert [row["messages"] for row in written] == [row[:-1] for row in rows]
    matches = sum(said == row[-1]["content"] for said, row in zip(expected, rows, strict=True))
    logged = [entry for entry in tiny.read_lines((run / "logging.jsonl").read_text()) if "eval_loss" in entry]
    assert matches and logged[-1]["eval_exact_match"] == matches / len(rows)
    state = json.loads((run / "checkpoint-30/trainer_state.json").read_text())
    assert state["best_metric"] == max(entry["eval_exact_match"] for entry in logged)


def test_generating_changes_neither_the_training_nor_the_saved_settings(run, sft, questions):
    sft("--val_dataset", questions, SEEN, *LEARNING)

    engine_runs.assert_same_weights("out/checkpoint-30", run / "checkpoint-30")
    saved = [Path(folder, "checkpoint-30/generation_config.json").read_text() for folder in ("out", run)]
    assert saved[0] == saved[1]


def test_tensorboards_table_shows_the_users_text_as_text(run):
    events = EventAccumulator(str(next(run.glob("runs/*")))).Reload()

    table = events.Tensors("eval/predictions/text_summary")[-1].tensor_proto.string_val[0]
    assert {tag for tag, _ in Page(markdown_to_safe_html(table)).tags} == {"table", "tbody", "tr", "th", "td", "br"}
    assert "**bold**" in markdown_to_safe_html(table)


def test_eval_gives_the_runs_own_metrics_at_any_batch_size_and_keeps_earlier_results(run, cli):
    during = json.loads((run / "eval_results/chkpt_30/metrics.json").read_text())
    during["loss"] = engine_runs.logged_metric(run, "eval_loss")[30]
    rows_scored = during.pop("rows")

    for number, rows in enumerate((1, 4), start=2):
        words = ["--ckpt_dir", run / "checkpoint-30", *GENERATING[1:], "--batch_size", rows]
        metrics = json.loads(cli("eval", *words).out)
        assert metrics["results_dir"] == str(run / f"eval_results/chkpt_30-{number}")
        assert {name: metrics[name] for name in during} == pytest.approx(during, rel=1e-5)
        assert metrics["rows"].items() >= rows_scored.items()


def on_two_ranks(run, words, out):
    metrics = eval_main(
        ["--ckpt_dir", str(run / "checkpoint-30"), "--output_dir", str(out), *words[-5:], "--batch_size=2"]
    )
    (out / "returned.json").write_text(json.dumps(metrics))
    for name, engine in {"ddp": [], "fsdp": ["--fsdp"], "zero3": ["--deepspeed", "zero3"]}.items():
        sft_main([*words, "--output_dir", str(out / name), "--batch_size", "4", *engine])


def test_two_ranks_give_one_processes_answers(run, model_folder, dataset, questions, cli, tmp_path):
    words = ["--model", model_folder, "--dataset", dataset, "--val_dataset", questions, SEEN, "--report_to", "none"]
    words += ["--max_steps", 2, "--learning_rate", 0.02, "--eval_batch_size", 4, *GENERATING]
    cli("sft", *words, "--output_dir", "one", "--batch_size", 8)

    ranks.run(tmp_path / "job", on_two_ranks, run, list(map(str, words)), tmp_path, deepspeed=True)

    assert predictions("eval_results/chkpt_30")[0]["messages"]
    answers = [[row["response"] for row in predictions(folder / "eval_results/chkpt_30")] for folder in (tmp_path, run)]
    assert answers[0] == answers[1]
    loss = json.loads(Path("returned.json").read_text())["loss"]
    assert loss == pytest.approx(engine_runs.logged_metric(run, "eval_loss")[30], rel=1e-5)
    for name in ("ddp", "fsdp", "zero3"):
        assert predictions(f"{name}/eval_results/chkpt_2") == predictions("one/eval_results/chkpt_2")


def test_a_users_metric_can_choose_the_best_without_a_loss_pass_over_several_files(sft, questions, dataset):
    Path("own_metric.py").write_text("def labels_seen(responses, labels):\n    return len(labels)\n")
    scoring = ["--predict_with_generate", "--skip_loss_eval", "--eval_metrics", "own_metric:labels_seen"]

    sft("--val_dataset", questions, f"{dataset}#3", SEEN, "--max_steps", 1, "--max_new_tokens", 2, *scoring)

    (entry,) = (
        entry for entry in tiny.read_lines(Path("out/logging.jsonl").read_text()) if "eval_labels_seen" in entry
    )
    scores = {name: value for name, value in entry.items() if name.startswith("eval_")}
    assert scores == {"eval_labels_seen": 14, "eval_questions_labels_seen": 11, "eval_colours_labels_seen": 3}
    assert json.loads(Path("out/checkpoint-1/trainer_state.json").read_text())["best_metric"] == 14


def test_episodes_alone_can_validate_a_run_whose_every_action_is_unparsable(sft):
    steps = [{"messages": tiny.chat(f"at {at}", "0.5 1[ea]"), "episode": f"../{at % 2}"} for at in range(4)]
    Path("episodes.jsonl").write_text("".join(json.dumps(step) + "\n" for step in steps))
    scoring = ["--eval_trajectories", "episodes.jsonl", "--only_vis_eval", "--action_dim", 2, "--hist_len", 1]

    sft("--max_steps", 1, "--max_new_tokens", 2, *scoring, "--metric_for_best_model", "trajectory_action_mae_parsed")

    results = Path("out/eval_results/chkpt_1")
    metrics = json.loads((results / "metrics.json").read_text())
    assert (metrics["trajectory_action_mae"], metrics["trajectory_action_mae_parsed"]) == (2, None)
    assert sorted(path.name for path in results.glob("*.png")) == ["trajectory_1_0.png", "trajectory_2_1.png"]
    assert [len(row["messages"]) for row in predictions(results)] == [1, 3, 1, 3]
    assert torch.load("out/checkpoint-1/training_args.bin", weights_only=False).greater_is_better is False


def test_special_tokens_of_the_true_answers_are_scored_even_as_the_end_token(sft, cli):
    data = tiny.write_rows(Path("actions.jsonl"), [tiny.chat("go", "<s>1 2[ea]")] * 4)
    ending = ["--new_special_tokens", "[ea]", "--save_eos_token", "[ea]", "--sft_type", "full"]
    sft(*ending, "--max_steps", 25, "--learning_rate", 0.02, "--batch_size", 1, data=data)

    scoring = ["--eval_metrics", "action", "exact_match", "--action_dim", 2, "--max_new_tokens", 8]
    metrics = json.loads(cli("eval", "--ckpt_dir", "out", "--val_dataset", data, SEEN, *scoring).out)
    assert (metrics["acc"], metrics["action_mae"], metrics["exact_match"]) == (1, 0, 1)


def test_near_the_end_of_a_position_table_each_row_has_its_own_room(cli, dataset):
    model = tiny.save(Path("gpt2"), "gpt2", n_positions=48)
    rows = [tiny.chat("sky " * count, "blue") for count in (1, 24, 60)]
    scoring = ["--model", model, "--val_dataset", tiny.write_rows(Path("long.jsonl"), rows), "--max_new_tokens", 20]

    training = ["--dataset", dataset, "--output_dir", "out", "--predict_with_generate"]
    assert "line 3 has" in cli("sft", *scoring, *training, "--max_length", 48, code=2).err
    assert not Path("out").exists()
    for size in (1, 2):
        assert "Not answered: long.jsonl, line 3" in cli("eval", *scoring, "--skip_bad_rows", "--batch_size", size).err
    assert predictions("eval_results/chkpt_0") == predictions("eval_results/chkpt_0-2")


def test_a_metric_that_fails_late_costs_no_other_metric_and_a_files_name_does_not_set_greater_is_better(
    sft, dataset, cli
):
    Path("late.py").write_text("acc = lambda said, true: 1\nfails = lambda said, true: 1 / (said == true)\n")
    files = [tiny.write_rows(Path(name), tiny.colour_rows()[:2]) for name in ("a.jsonl", "error_cases.jsonl")]
    scoring = ["--val_dataset", *files, SEEN, "--predict_with_generate", "--max_new_tokens", 2, "--max_steps", 1]

    assert "second metric named 'acc'" in sft(*scoring, "--eval_metrics", "late:acc", code=2).err
    ran = sft(
        *scoring, "--eval_metrics", "late:fails", "exact_match", "--metric_for_best_model", "error_cases_exact_match"
    )

    assert "ZeroDivisionError" in ran.err and "eval_error_cases_exact_match 0.0000" in ran.err
    assert torch.load("out/checkpoint-1/training_args.bin", weights_only=False).greater_is_better is True


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--eval_metrics rogue", "choose from exact_match, classification"),
        ("--eval_metrics no_such_module:f", "cannot be imported"),
        ("--eval_metrics math:sqrt", "It must take lists of responses and labels"),
        ("--eval_metrics action", "line 1: the answer is not actions of 7 numbers"),
        ("--eval_metrics grounding", "line 1 has no target"),
        ("--action_dim 3", "no effect without"),
        ("--only_vis_eval", "name them with --eval_trajectories"),
    ],
)
def test_what_cannot_be_scored_is_refused_before_the_weights_load(cli, unloadable_model, dataset, flags, message):
    assert message in cli("eval", "--model", unloadable_model, "--val_dataset", dataset, *flags.split(), code=2).err


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def test_a_report_overlays_runs_keeps_text_as_text_and_loads_nothing(run, sft, cli):
    sft("--max_steps", 2, "--learning_rate", 0.5, "--system", HOSTILE)
    with Path("out/logging.jsonl").open("a") as log:
        log.write('{"global_step": 3, "lo')
    newest = run / "eval_results/chkpt_31/predictions.jsonl"
    newest.parent.mkdir()
    newest.write_text(json.dumps(predictions(run / "eval_results/chkpt_30")[-1]) + "\n")

    assert cli("report", run, "out").out == "report.html\n"

    page = Page(text := Path("report.html").read_text())
    assert not {tag for tag, _ in page.tags} & {"script", "b", "link", "a"}
    assert page.texts.count(HOSTILE) >= 2 and str(run) in page.texts  # a setting, and a row in each table of results
    pictures = [attributes for tag, attributes in page.tags if tag == "img"]
    assert all(picture["src"].startswith("data:image/svg+xml") for picture in pictures)
    titles = {picture["alt"].removesuffix(" by step") for picture in pictures}
    assert titles >= {"Loss", "Learning rate", "Tokens a second", "Memory, GiB", "eval_exact_match"}
    assert re.search("<th>learning_rate</th><td>0.02</td><td>0.5</td>", text) and "<th>seed</th>" not in text
    assert [str(step) in "".join(page.texts) for step in runs.steps(run)] == [True, True]
    assert "is not a report" in cli("report", run, "--output", "out/logging.jsonl", code=2).err
    assert "has no logging.jsonl" in cli("report", ".", code=2).err
