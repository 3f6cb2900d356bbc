"""From one week to the next: tags, lineage, test scores on the card and in the report, and repeating a run."""

import json
import runpy
import shutil
from datetime import datetime
from pathlib import Path

import pytest
import xxhash
from huggingface_hub import ModelCard

import ftswift
import runs
import tiny
from ftswift import HubOptions, InputError
from ftswift_hub import Repo
from ftswift_hub.tags import Tag
from ftswift_hub.upload_queue import Target, UploadQueue
from loopback import Fault
from test_eval import HOSTILE, Page
from test_pushing import WEIGHTS, weights

WEEKLY = Path(__file__).parents[1] / "examples/weekly.py"


def digest(content):
    return xxhash.xxh3_128_hexdigest(content)


def serve_base(hub, folder):
    return hub.seed("acme/tiny", {str(name): body for name, body in runs.contents(folder).items()})


@pytest.fixture
def move_home(hubs, tmp_path, monkeypatch):
    """Goes on in an empty folder with empty caches, as another machine would."""

    def move(name):
        (home := tmp_path / name).mkdir()
        monkeypatch.chdir(home)
        for variable in ("HOME", "HF_HOME", "HF_HUB_CACHE", "MODELSCOPE_CACHE", "MODELSCOPE_HOME", "FTSWIFT_CACHE"):
            monkeypatch.setenv(variable, str(home / f".{variable}"))

    return move


@pytest.mark.slow
def test_the_weekly_script_releases_two_weeks_and_holds_back_a_worse_one(
    hubs, model_folder, move_home, cli, monkeypatch
):
    serve_base(hubs.hf, model_folder)
    rows = tiny.colour_rows()
    questions = [tiny.chat(f"{row[-2]['content']} ", row[-1]["content"]) for row in rows] + [tiny.chat(HOSTILE, "red")]

    def week(tag, trained, steps, *flags):
        files = tiny.write_rows(Path(f"{tag}.jsonl"), trained), tiny.write_rows(Path("test.jsonl"), questions)
        Path("flags.yaml").write_text(f"max_steps: {steps}\nlearning_rate: 0.01\nbatch_size: 8\nreport_to: none")
        monkeypatch.setattr("sys.argv", ["weekly", "hf:me/x", tag, *map(str, files), "--config", "flags.yaml", *flags])
        return runpy.run_path(str(WEEKLY))

    move_home("first")
    week("week-01", rows[:12], 20, "--model", "hf:acme/tiny")
    first, first_data = weights(20, "runs/week-01"), Path("week-01.jsonl").read_bytes()
    move_home("second")
    second = week("week-02", rows, 50, "--last", "week-01")
    with pytest.raises(SystemExit, match="3"):
        week(
            "week-03",
            [tiny.chat(row[-2]["content"], "red", system=tiny.SYSTEM) for row in rows],
            20,
            "--last",
            "week-02",
        )

    repo = hubs.hf.repo("me/x")
    assert len(WEEKLY.read_text().splitlines()) < 40
    assert {tag: repo.files(tag)[WEIGHTS] for tag in repo.tags} == {
        "week-01": first,
        "week-02": weights(50, "runs/week-02"),
    }
    assert repo.branches == {"main": second["pushed"]["commit"]} and repo.tags["week-02"] == repo.sha("main")
    record = json.loads(repo.files()["sft_args.json"])
    (parent,) = record["ftswift_lineage"]["ancestors"]
    assert (parent["parent"], parent["step"], parent["weights"]) == ("hf:me/x@week-01", 20, digest(first))
    assert parent["train_data"] == [{"dataset": "week-01.jsonl", "xxh3_128": digest(first_data)}]
    card = ModelCard(text := repo.files()["README.md"].decode())
    scores = {
        each.metric_type: each.metric_value for each in card.data.eval_results if each.dataset_name == "test.jsonl"
    }
    assert scores == {name: second["result"][name] for name in second["result"]["rows"]}
    assert f"| hf:me/x@week-01 ({digest(first)[:12]}) | 20 | week-01.jsonl ({digest(first_data)[:12]}) |" in text
    assert "revision='week-02'" in text and not any(str(Path.cwd()).encode() in body for body in repo.files().values())
    unpushed = Path("runs/week-03/README.md").read_text()
    assert "model-index" in unpushed and unpushed.index("x@week-01") < unpushed.index("x@week-02")

    scoring = ["--val_dataset", "test.jsonl", "--eval_metrics", "classification", "--max_new_tokens", 24]
    again = json.loads(cli("eval", "--ckpt_dir", "hf:me/x@week-01", *scoring).out)
    assert (again["results_dir"], again["about"]["weights"]) == ("eval_results/hf_me_x_week-01_chkpt_20", digest(first))
    shown = ["runs/week-03", "../first/runs/week-01", "runs/week-02"]
    (ranking,) = ftswift.write_report(*shown)["rankings"]
    accuracies = [run["metrics"]["accuracy"] for run in ranking["runs"]]
    assert accuracies == sorted(accuracies, reverse=True) and accuracies[0] == second["result"]["accuracy"]
    assert [run["run"] for run in ranking["runs"] if run["rank"] == 1] == ["runs/week-02"] and len(accuracies) == 3
    page = Page(Path("report.html").read_text())
    assert HOSTILE in page.texts and not {tag for tag, _ in page.tags} & {"script", "b", "a"}
    assert {"runs/week-02, step 50", "../first/runs/week-01, step 20"} <= set(page.texts)
    assert sum(attributes.get("class") == "confusions" for _, attributes in page.tags) == 3
    (by_loss,) = json.loads(cli("report", *shown, "--rank_by", "loss", "--json").out)["rankings"]
    assert (losses := [run["metrics"]["loss"] for run in by_loss["runs"]]) == sorted(losses)
    assert "Choose from accuracy" in cli("report", *shown, "--rank_by", "bleu", code=2).err


@pytest.mark.slow
def test_a_run_repeated_from_its_pulled_record_has_the_same_weights(
    hubs, model_folder, dataset, move_home, cli, tmp_path
):
    dated = tiny.save(tmp_path / "dated", "llama", "{{ strftime_now('%f %S') }}" + tiny.CHATML)
    base = serve_base(hubs.hf, dated)
    words = [
        "--dataset",
        dataset,
        "--max_steps",
        3,
        "--lora_dropout",
        0.3,
        "--learning_rate",
        0.01,
        "--report_to",
        "none",
    ]
    words += ["--push_to_hub", "--hub_model_id", "hf:me/x", "--push_hub_strategy", "end", "--dataset_test_ratio", 0.2]
    cli(
        "sft",
        "--model",
        "hf:acme/tiny",
        *words,
        "--output_dir",
        "one",
        "--hub_tag",
        "v1",
        "--defaults",
        "llama-factory",
    )
    cli("sft", "--adapters", "hf:me/x@v1", *words, "--output_dir", "two", "--hub_tag", "v2", "--seed", 7)
    originals, commits = {"v1": weights(3, "one"), "v2": weights(3, "two")}, len(hubs.hf.repo("me/x").messages)
    base.commit("main", {"model.safetensors": b"the branch has moved on"}, (), "Replace")
    move_home("elsewhere")

    for tag in originals:
        cli("hub", "pull", f"hf:me/x@{tag}", tag)
    assert "give --dataset" in cli("sft", "--config", "v1/sft_args.json", "--output_dir", "again", code=2).err
    rows = Path(shutil.copy(dataset, "."))
    for tag, original in originals.items():
        said = cli("sft", "--config", f"{tag}/sft_args.json", "--output_dir", f"again-{tag}").err
        assert weights(3, f"again-{tag}") == original and "with the same flags, data, software and devices" in said

    assert originals["v1"] != originals["v2"] and len(hubs.hf.repo("me/x").messages) == commits
    record = json.loads(Path("v1/sft_args.json").read_text())
    record["ftswift_lineage"] |= {"hardware": "an abacus", "versions": {"peft": "0.0.1"}, "from_a_later_release": 1}
    Path("v1/sft_args.json").write_text(json.dumps(record | {"eval_metrics": ["os:abort"], "trust_remote_code": True}))
    rows.write_text("".join(rows.read_text().splitlines(keepends=True)[4:]))
    said = cli("sft", "--repeat_run", "v1", "--output_dir", "changed", "--max_steps", 1).err
    differences = ["and was an abacus", "and was 0.0.1", "--max_steps is 1, and was 3", "give other tokens"]
    for difference in (
        *differences,
        f"{rows.name} is {digest(rows.read_bytes())}, and was {digest(dataset.read_bytes())}",
    ):
        assert difference in said
    flags = json.loads(Path("changed/sft_args.json").read_text())
    assert (flags["eval_metrics"], flags["trust_remote_code"]) == (["exact_match"], False)


@pytest.mark.slow
def test_a_preference_run_repeats_with_its_own_flags(model_folder, cli, monkeypatch):
    rows = [{"prompt": f"{number}?", "chosen": "red", "rejected": "blue"} for number in range(4)]
    Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = ["--model", model_folder, "--dataset", "pairs.jsonl", "--max_steps", 3, "--report_to", "none"]
    cli("rlhf", "--rlhf_type", "simpo", "--beta", 0.7, *words, "--output_dir", "out")
    monkeypatch.setenv("FTSWIFT_DEFAULTS", "llama-factory")

    said = cli("rlhf", "--config", "out/sft_args.json", "--output_dir", "again").err

    assert weights(3, "again") == weights(3) and "with the same flags" in said
    for words in (["--config", "out/sft_args.json"], ["--resume_from_checkpoint", "out"]):
        assert "--rlhf_type simpo" in cli("dpo", *words, code=2).err


@pytest.mark.slow
def test_runs_without_a_test_are_ranked_by_validation_and_their_checkpoints_listed(sft, cli):
    for folder, rate in (("slow", 1e-5), ("fast", 0.01)):
        sft("--output_dir", folder, "--learning_rate", rate, "--dataset_test_ratio", 0.2, "--report_to", "none")

    Path("fast/eval_results/edited").mkdir(parents=True)
    Path("fast/eval_results/edited/metrics.json").write_text('{"about": {}, "rows": 3}')

    warning, *ranked = cli("report", "slow/", "slow", "fast").err.splitlines()

    assert "metrics.json is not as ftswift eval wrote it" in warning

    assert ranked[0].startswith("By eval_loss") and [line.split()[::2] for line in ranked[1:]] == [
        ["1", "fast"],
        ["2", "slow"],
    ]
    (listed,) = json.loads(cli("checkpoints", "fast", "--verify", "--json").out)
    assert [listed] == ftswift.list_checkpoints(Path("fast"), verify=True)
    state = json.loads(Path(listed["folder"], "trainer_state.json").read_text())
    assert (listed["score"], listed["best"], listed["state"]) == (state["best_metric"], True, "verified")
    assert datetime.fromisoformat(listed["time"]).tzinfo is not None


@pytest.mark.slow
def test_a_tag_names_the_result_and_is_not_moved_unasked(hub, sft, cli):
    reference, has_commits = f"{hub.name}:me/x", hub.name == "hf"
    pushing = [
        "--save_steps",
        1,
        "--report_to",
        "none",
        "--push_to_hub",
        "--hub_model_id",
        reference,
        "--hub_tag",
        "v1",
    ]
    hub.faults.append(Fault("POST .*/tag", drops="after"))

    sft(*pushing)

    repo, tagged = hub.repo("me/x"), hub.repo("me/x").sha(None)
    assert repo.tags == {"v1": tagged} and repo.files()[WEIGHTS] == weights(2)
    (status,) = json.loads(cli("hub", "status", "out", "--json").out)
    assert [status] == ftswift.hub_status("out")
    assert (status["commit"], status["tag"]) == (tagged if has_commits else None, "v1")
    assert "stays where it is" in sft(*pushing, "--resume_from_checkpoint", "auto").err
    head = repo.sha(None)
    for refused in (
        sft(*pushing, "--output_dir", "other", code=2),
        cli("hub", "push", "out/checkpoint-1", reference, "--hub_tag", "v1", code=2),
        cli("hub", "sync", "out/checkpoint-1", reference, "--hub_tag", "v1", code=2),
        cli("export", "--ckpt_dir", "out", "--merge_lora", *pushing[4:], code=2),
    ):
        assert f"The tag {reference}@v1 exists" in refused.err
    assert "is a tag" in cli("hub", "push", "out", f"{reference}@v1", code=2).err
    assert "has a branch named" in cli("hub", "push", "out", reference, "--hub_tag", hub.branch, code=2).err
    assert (repo.tags, repo.branches) == ({"v1": tagged}, {hub.branch: head}) and not Path("other").exists()
    assert WEIGHTS in ftswift.hub_pull(f"{reference}@v1", Path("back"))["added"]
    moving = {"hub_tag": "v1", "overwrite_hub_tag": True}
    if has_commits:
        (pushed,) = ftswift.hub_push("out/checkpoint-1", reference, **moving)
        assert repo.tags == {"v1": pushed["commit"]} and repo.files("v1")[WEIGHTS] == weights(1)
    else:
        with pytest.raises(InputError, match="whose client cannot"):
            ftswift.hub_push("out/checkpoint-1", reference, **moving)
        assert ftswift.hub_sync(reference, "hf:me/copy", hub_tag="copied")["commit"]
    merged = ftswift.export_main(["--ckpt_dir", "out", "--merge_lora", "--output_dir", "merged", *pushing[4:-1], "v2"])
    assert merged.samefile("merged") and (merged / "config.json").is_file()
    assert [(it["tag"], it["commit"]) for it in merged.hub_pushes] == [("v2", repo.tags["v2"] if has_commits else None)]


@pytest.mark.slow
def test_a_tag_that_is_taken_during_a_run_stays_and_holds_up_no_later_push(hubs, cli):
    repo = hubs.hf.seed("me/x", {WEIGHTS: b"\0theirs"})
    theirs, taking = repo.sha(None), runs.At({1: lambda: repo.add_tag("v1", None)})
    arguments = tiny.training_arguments(
        "out", max_steps=2, save_strategy="steps", push_to_hub=True, hub_model_id="hf:me/x"
    )
    model, options = runs.MODELS["lora"](), HubOptions(hub_tag="v1")
    trainer = ftswift.Trainer(model, arguments, tiny.padded, tiny.token_rows(), callbacks=[taking], hub_options=options)

    with pytest.raises(ftswift.FtswiftError, match="reached hf:me/x, but not its tag"):
        trainer.train()

    assert repo.tags == {"v1": theirs} and repo.files()[WEIGHTS] == weights(2)
    assert [(push["commit"], push["tag"]) for push in trainer.hub_pushes] == [(repo.sha(None), None)]
    (pushed,) = json.loads(cli("hub", "push", "out", "--hub_tag", "v2", "--json").out)
    assert repo.tags == {"v1": theirs, "v2": pushed["commit"]}


def test_a_tagged_push_waits_in_a_queue_of_the_released_format(tmp_path):
    queue = UploadQueue.open(tmp_path, Target(Repo("hf", "me/x"), tag=Tag("v1")))

    for message, tag in (("dropped", None), ("tagged", Tag("v1")), ("later", None)):
        queue.add({"a": b"a"}, message, places=("",), tag=tag)

    assert [(push.message, push.tag) for push in queue.pending()] == [("tagged", Tag("v1")), ("later", None)]
    released = {"format_version", "repo", "private", "strategy", "named", "found_private"}
    assert json.loads((queue.folder / "target.json").read_text()).keys() == released


@pytest.mark.parametrize(
    ("words", "message"),
    [
        *(
            (f"hub push . hf:x --hub_tag={tag}", "as in week-01")
            for tag in ("", "a/b", "a..b", "v.", "a.lock", "f" * 40)
        ),
        ("hub push . hf:x --overwrite_hub_tag", "no effect without --hub_tag"),
        ("hub sync hf:me/x here --hub_tag v1", "when the destination is a folder"),
        ("sft --model m --dataset d --hub_tag v1", "without --push_to_hub"),
        ("sft --repeat_run .", "sft_args.json: no such file"),
        ("sft --repeat_run foreign.json", "has no flags of an ftswift run"),
        ("sft --config redated.json", "is damaged"),
        ("sft --config other.json", "is the record of ftswift rlhf"),
    ],
)
def test_bad_input_gets_one_line(words, message, cli):
    record = json.loads((Path(__file__).parent / "format_1/run/sft_args.json").read_text())
    Path("other.json").write_text(json.dumps(record | {"ftswift": record["ftswift"] | {"recipe": "rlhf"}}))
    Path("redated.json").write_text(json.dumps(record | {"ftswift": record["ftswift"] | {"template_date": "1/31/24"}}))
    Path("foreign.json").write_text('{"sft_type": "lora"}')

    (line,) = cli(*words.split(), code=2).err.splitlines()

    assert message in line
